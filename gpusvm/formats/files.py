"""Opens paths and file objects: decompresses on the way in, and writes whole or not at all."""

from __future__ import annotations

import contextlib
import io
import os
import re
import signal
import stat
import threading
import zlib
from collections.abc import Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import IO, Any

File = str | os.PathLike[str] | IO[Any]
PATH_TYPES = str, os.PathLike

COMPRESSORS = {".gz": "gzip", ".bz2": "bz2"}
MAX_HEADER_LINES = 1000
MAX_HEADER_LINE_BYTES = 1 << 28
# These end a process without unwinding it. Only the main thread may catch them.
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]

_scratch_files: set[str] = set()


class FormatError(ValueError):
    """A file that cannot be read. The message names the file, the line if any, and the cause."""

    def __init__(self, message: str, name: str | None = None, line: int | None = None) -> None:
        place = name if line is None else f"{name}, line {line}"
        super().__init__(message if name is None else f"{place}: {message}")


def name_of(file: Any) -> str:
    name = file if isinstance(file, PATH_TYPES) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, PATH_TYPES) else "<stream>"


def suffix_of(file: Any) -> str:
    """The suffix of a file's name in lower case, passing over one that asks for compression."""
    stem, suffix = os.path.splitext(name_of(file).lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSORS else suffix


def _compressed(stream: IO[bytes], path: Any, mode: str) -> Any:
    """A context for the stream, through the compressor that the path's suffix names, if any."""
    module = COMPRESSORS.get(os.path.splitext(os.fsdecode(path))[1].lower())
    return import_module(module).open(stream, mode) if module else contextlib.nullcontext(stream)


class Reader:
    """Reads bytes from a binary or text stream, and can look ahead."""

    def __init__(self, stream: IO[Any], name: str) -> None:
        self.name = name
        self._stream = stream
        self.line = 1  # the number of the next line that `words` reads
        self.open_end = b""  # the last row, if it has no line break
        self.tail = b""  # the last bytes of the rows read so far, comments included
        self._peeked = b""

    def read(self, size: int) -> bytes:
        """At least one byte unless the stream has ended; about `size` where there are so many."""
        peeked, self._peeked = self._peeked[:size], self._peeked[size:]
        if len(peeked) == size:
            return peeked
        try:
            data = self._stream.read(size - len(peeked))
        except (EOFError, zlib.error, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise FormatError(f"cannot be decompressed or read: {error}", self.name) from error
        return peeked + (data.encode() if isinstance(data, str) else data)

    def read_exactly(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end. A false `size` allocates nothing extra."""
        parts = []
        while size > 0 and (part := self.read(min(size, 1 << 26))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def peek(self, size: int) -> bytes:
        data = self.read_exactly(size)
        self._peeked = data + self._peeked
        return data

    def words(self) -> Iterator[tuple[int, list[str]]]:
        """The number and words of each line of a header, passing over blanks and comments."""
        for _ in range(MAX_HEADER_LINES):
            size = 1 << 12
            while True:
                data = self.peek(size)
                end = re.search(rb"\r\n|\n|\r(?!\Z)", data)
                if end or len(data) < size:
                    break
                if size >= MAX_HEADER_LINE_BYTES:
                    cause = f"longer than the limit of {size} bytes"
                    raise FormatError(cause, self.name, self.line)
                size *= 4
            if not data:
                return
            text = self.read_exactly(end.end() if end else len(data))
            self.line += 1
            if words := text.split(b"#")[0].decode("utf-8-sig", errors="replace").split():
                yield self.line - 1, words
        raise FormatError(f"the header is longer than {MAX_HEADER_LINES} lines", self.name)


@contextlib.contextmanager
def reading(file: Any) -> Iterator[Reader]:
    """Open a path, decompressing by its suffix, or borrow a file object."""
    if isinstance(file, PATH_TYPES):
        with open(file, "rb") as raw, _compressed(raw, file, "rb") as stream:
            yield Reader(stream, name_of(file))
    elif hasattr(file, "read"):
        yield Reader(file, name_of(file))
    else:
        raise TypeError(f"Expected a path or an open file, got {type(file).__name__}.")


@contextlib.contextmanager
def seekable_copy(reader: Reader) -> Iterator[str]:
    """The path of a temporary file that holds the rest of a stream."""
    import tempfile

    with contextlib.ExitStack() as stack:
        copy, scratch = _new_file(stack, tempfile.gettempdir(), 0o600)
        copy.writelines(iter(lambda: reader.read(1 << 20), b""))
        copy.flush()
        yield scratch or f"/proc/self/fd/{copy.fileno()}"


@contextlib.contextmanager
def writing(file: Any, *, text: bool = True) -> Iterator[Any]:
    """A sink for bytes. A path keeps its old content unless the block ends without an error."""
    if isinstance(file, PATH_TYPES):
        with _replacing(os.fsdecode(file)) as stream, _compressed(stream, file, "wb") as sink:
            yield sink
    elif not hasattr(file, "write"):
        raise TypeError(f"Expected a path or an open file, got {type(file).__name__}.")
    elif not isinstance(file, io.TextIOBase):
        yield file
    elif text:
        yield SimpleNamespace(write=lambda data: file.write(data.decode()))
    else:
        raise TypeError(f"{name_of(file)} is open for text, but the format is binary: use 'wb'.")


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    # Pipes and devices cannot be replaced, and /dev/stdout may lead to a file open elsewhere.
    if old and (not stat.S_ISREG(old.st_mode) or path.startswith(("/dev/std", "/dev/fd/"))):
        with open(path, "ab") as device:
            yield device
        return
    if old and not os.access(path, os.W_OK):
        raise PermissionError(13, os.strerror(13), path)
    target = os.path.realpath(path)
    folder, mode = os.path.dirname(target), stat.S_IMODE(old.st_mode) if old else 0o666
    with contextlib.ExitStack() as stack:
        with _errors_naming(path):
            stream, scratch = _new_file(stack, folder, mode)
        descriptor = stream.fileno()
        if old:
            os.chmod(scratch or descriptor, mode)
        yield stream
        stream.flush()
        os.fsync(descriptor)
        if scratch is None:
            with contextlib.suppress(FileExistsError):
                _link(descriptor, target)
                return
            # A link replaces nothing, so the file has another name for an instant.
            _link(descriptor, scratch := stack.enter_context(_scratch_path(folder)))
        stream.close()  # Windows renames no open file
        with _errors_naming(path):
            os.replace(scratch, target)


@contextlib.contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _new_file(stack: contextlib.ExitStack, folder: str, mode: int) -> tuple[IO[bytes], str | None]:
    """An empty file that lasts as long as `stack`, and its path.

    Where the system allows, it has none, so that it vanishes with the process however that ends.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
            return stack.enter_context(os.fdopen(descriptor, "wb")), None
    scratch = stack.enter_context(_scratch_path(folder))
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    return stack.enter_context(os.fdopen(descriptor, "wb")), scratch


def _link(descriptor: int, path: str) -> None:
    # Python follows the link only if it is given a descriptor, which an absolute path then ignores.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


@contextlib.contextmanager
def _scratch_path(folder: str) -> Iterator[str]:
    """A new name in `folder`. Its file is removed when the block or the process ends."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = [each for each in STOP_SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]
    path = os.path.join(folder, f".gpusvm-{os.urandom(8).hex()}")
    try:
        _scratch_files.add(path)
        for each in stops:
            signal.signal(each, _clean_up_and_stop)
        yield path
    finally:
        _remove(path)
        for each in stops:
            signal.signal(each, signal.SIG_DFL)


def _remove(scratch: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(scratch)
    _scratch_files.discard(scratch)


def _clean_up_and_stop(number: int, _: object) -> None:
    for path in list(_scratch_files):
        _remove(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container ignores the signal
