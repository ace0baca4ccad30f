"""The row parser, against scikit-learn's reader and a plain Python one."""

import bz2
import gzip
import io
import math
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from helpers import child_environment
from mutations import mutants
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from gpusvm import load_data
from gpusvm.formats import rows as rows_module
from gpusvm.formats.files import reading, writing
from gpusvm.formats.rows import ParsedRows, join, read_blocks

CLEAN = b"1 1:0.5 3:-0.000114\n-1 2:1200\n2\n1 1:1 2:2 3:3\n"
X_CLEAN = [[0.5, 0, -0.000114], [0, 1200, 0], [0, 0, 0], [1, 2, 3]]
SPELLINGS = {
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "tabs": CLEAN.replace(b" ", b"\t"),
    "padding": CLEAN.replace(b" ", b"  ").replace(b"\n", b" \n "),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "comments": b"# \xe9 1:2\n" + CLEAN.replace(b"\n", b"# 9:9, x\n"),
    "no last break": CLEAN[:-1],
    "qid": b"1 qid:7 1:0.5 3:-0.000114\n-1 qid:7 2:1200\n2 qid:8\n1 qid:8 1:1 2:2 3:3\n",
    "unsorted": b"1 3:-0.000114 1:0.5\n-1 2:1200\n2\n1 2:2 3:3 1:1\n",
    "from zero": b"1 0:0.5 2:-0.000114\n-1 1:1200\n2\n1 0:1 1:2 2:3\n",
    "java": b"+1.0 1:.5 3:-1.14E-4\n-1.0 2:1.2E+3 3:1e-400\n2.\n1 01:+1 2:2.0 3:3\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_read_as_the_clean_file(name):
    X, y = load_data(io.BytesIO(SPELLINGS[name]))
    assert_array_equal(X.toarray(), X_CLEAN)
    assert_array_equal(y, [1, -1, 2, 1])
    assert X.has_canonical_format


@pytest.mark.parametrize("name", SPELLINGS)
def test_block_size_changes_neither_rows_nor_line_numbers(name):
    lines = SPELLINGS[name].removeprefix(b"\xef\xbb\xbf").splitlines()
    expected = [i + 1 for i, line in enumerate(lines) if line.split(b"#")[0].strip()]
    for size in range(1, 24):
        with reading(io.BytesIO(SPELLINGS[name])) as reader:
            rows = join(read_blocks(reader, block_bytes=size))
        assert_array_equal(rows.to_matrix(rows.first_index, 3), X_CLEAN)
        assert rows.lines.tolist() == expected


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2)])
def test_compressed_files_read_and_damaged_ones_are_named(tmp_path, suffix, module):
    path, packed = tmp_path / f"data{suffix}", module.compress(CLEAN)
    path.write_bytes(packed)
    assert_array_equal(load_data(path)[0].toarray(), X_CLEAN)
    for damaged in packed[:-9], CLEAN, packed[:14] + b"\xff" * 9 + packed[23:]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"data\{suffix}: cannot be decompressed"):
            load_data(path)


def test_large_file_matches_scikit_learn_and_faults_keep_their_line(tmp_path):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random(3000, 200, 0.05, "csr", random_state=0)
    X.data = rng.normal(size=X.nnz) * 10.0 ** rng.integers(-300, 300, X.nnz)
    path = str(tmp_path / "data")
    dump_svmlight_file(X, rng.normal(size=3000), path, zero_based=False)
    (ours, our_y), (theirs, their_y) = load_data(path), load_svmlight_file(path)
    assert ours.shape == theirs.shape and (ours != theirs).nnz == 0
    assert_array_equal(our_y, their_y)
    with open(path, "ab") as file:
        file.write(b"1 2:x\n")
    with pytest.raises(ValueError, match="data, line 3001: the value in '2:x'"):
        load_data(path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1,0.5,2", "CSV"),
        (b"a;b", "CSV"),
        (b"1\t0.5", "CSV"),
        (b"spam 1:2", "'spam' is not a number"),
        (b"1:2 2:3", "no label"),
        (b"1,2 1:3", "several labels"),
        (b"1 1:0,5", "decimal point"),
        (b"1 1:nan", "not finite"),
        (b"1 1:-Infinity", "not finite"),
        (b"1 1:1e999", "not finite"),
        (b"1 1:", "not a number"),
        (b"1 1:+-2", "not a number"),
        (b"1 1: 2", "not a number"),
        (b"1 -1:2", "whole index"),
        (b"1 1.5:2", "whole index"),
        (b"1 1:2 3", "found '3'"),
        (b"1 2147483648:1", "limit of 2147483646"),
        (b"1 " + b"9" * 40 + b":1", "limit"),
        (b"1 4:1 2:1 4:2 9:1", "index 4 occurs twice"),
        (b"svm_type c_svc", "model file"),
    ],
)
def test_faults_name_the_line_and_cause(line, cause):
    with pytest.raises(ValueError, match=f"line 3: .*{re.escape(cause)}"):
        load_data(io.BytesIO(b"1 1:1\r\n\r\n" + line + b"\r\n1 1:1\r\n"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no rows"),
        (b"# nothing\n", "no rows"),
        (gzip.compress(CLEAN), "gzip"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
    ],
    ids=["empty", "comment", "gzip", "utf-16"],
)
def test_other_content_is_named(data, cause):
    with pytest.raises(ValueError, match=cause):
        load_data(io.BytesIO(data))


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_LINE_BYTES", 100)
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        load_data(io.BytesIO(b"1" + b" " * 200))


def test_width_base_and_dtype_options():
    X, _ = load_data(io.StringIO("1 2:1\n"), 4, zero_based=True, dtype=np.float32)
    assert X.dtype == np.float32 and X.toarray().tolist() == [[0, 0, 1, 0]]
    assert load_data(io.StringIO("1 2147483646:1 0:1\n"))[0].shape == (1, 2**31 - 1)
    for text, options, cause in [
        ("1 1:1\n1 3:1", {"n_features": 2}, "line 2: index 3 is beyond n_features=2"),
        ("1\n1 0:1", {"zero_based": False}, "line 2: index 0"),
        ("1 1:1e39", {"dtype": np.float32}, "too large for float32"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_data(io.StringIO(text), **options)


def test_unknown_labels_are_nan():
    assert_array_equal(load_data(io.StringIO("nan 1:1\n-NaN 1:2\n3 1:3"))[1], [np.nan, np.nan, 3])


def test_a_dense_file_that_is_one_column_short_needs_its_base_named():
    text = "1 1:5 2:6\n2 1:7 2:8\n"
    with pytest.raises(ValueError, match=r"neither index 0 nor index 3.*zero_based=True"):
        load_data(io.StringIO(text), 3)
    for zero_based, row in (True, [0, 5, 6]), (False, [5, 6, 0]):
        assert_array_equal(
            load_data(io.StringIO(text), 3, zero_based=zero_based)[0].toarray()[0], row
        )
    assert load_data(io.StringIO("1 1:5\n2 9:7\n"), 10)[0][0, 0] == 5


def test_written_numbers_round_trip_and_match_printf():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(900, 30)) * 10.0 ** rng.integers(-320, 300, (900, 30))
    rows = ParsedRows.of_matrix(X[:, :1], X)
    assert_array_equal(load_data(io.BytesIO(rows.text()))[0].toarray(), X)
    printed = ParsedRows.of_matrix(X[:, :2]).text(17, 6, trailing_space=False)
    assert printed == b"".join(b"%.17g %g\n" % (a, b) for a, b in X[:, :2])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and links")
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_failed_write_leaves_the_old_file_and_a_good_one_keeps_its_mode(
    tmp_path, monkeypatch, has_unnamed_files
):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(0o600)
    handler = signal.getsignal(signal.SIGTERM)
    link.symlink_to(path)
    with pytest.raises(KeyboardInterrupt), writing(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
    with writing(link) as stream:
        stream.write(b"new")
    assert signal.getsignal(signal.SIGTERM) == handler
    assert path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="the system has no unnamed files")
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_a_signal_during_another_threads_write_leaves_nothing(tmp_path, stop):
    stop = signal.Signals[stop]
    script = f"""if True:
        import os, sys, threading
        from gpusvm.formats.files import writing
        def save():
            with writing(sys.argv[1]) as stream:
                stream.write(bytes(100_000))
                os.kill(os.getpid(), {stop:d})
                threading.Event().wait(60)
        threading.Thread(target=save).start()
    """
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    (path := tmp_path / "file").write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", script, path], env=child_environment())
    assert done.returncode == -stop
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def reference_rows(data):
    """The grammar, in Python. Raises ValueError for what the parser must refuse."""

    def number(text, finite=True):
        if not finite and re.fullmatch(rb"(?i)[-+]?(nan|inf|infinity)", text):
            return float(text)
        if not re.fullmatch(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            raise ValueError
        if finite and not math.isfinite(float(text)):
            raise ValueError
        return float(text)

    rows = []
    for line in data.splitlines():
        words = re.findall(rb"[^ \t]+", line.removeprefix(b"\xef\xbb\xbf").split(b"#")[0])
        if words[1:] and words[1].startswith(b"qid:"):
            number(words.pop(1)[4:], finite=False)
        entries = {}
        for word in words[1:]:
            index, value = word.split(b":")
            if not re.fullmatch(rb"\+?\d+", index) or int(index) in entries:
                raise ValueError
            if int(index) > 2**31 - 2:
                raise ValueError
            entries[int(index)] = number(value)
        if words:
            rows.append((number(words[0]), sorted(entries.items())))
    return rows


def attempt(read, data):
    try:
        return read(data)
    except ValueError:
        return None


def parsed_rows(data):
    with reading(io.BytesIO(data)) as reader:
        rows = join(read_blocks(reader))
    entries = list(zip(rows.indices.tolist(), rows.values.tolist(), strict=True))
    return [(rows.leading[i, 0], entries[slice(*rows.indptr[i : i + 2])]) for i in range(len(rows))]


def all_mutants(count):
    return [m for seed, data in enumerate(SPELLINGS.values()) for m in mutants(data, count, seed)]


def test_mutants_read_as_the_grammar_says():
    for mutant in all_mutants(300):
        assert attempt(parsed_rows, mutant) == attempt(reference_rows, mutant), mutant


def test_parser_stays_in_bounds_under_the_sanitisers(tmp_path):
    here, compiler = Path(__file__).parent, shutil.which("c++")
    if not compiler:
        pytest.skip("no C++ compiler")
    flags = ["-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = tmp_path / "driver"
    command = [compiler, *flags, "-I", here.parents[1] / "kernels", here / "parse_driver.cpp"]
    built = subprocess.run([*command, "-o", program], capture_output=True, text=True)
    if re.search(r"cannot find .*(asan|ubsan|clang_rt)", built.stderr):
        pytest.skip("no sanitiser libraries")
    assert built.returncode == 0, built.stderr
    inputs = all_mutants(400) + [data[:n] for data in SPELLINGS.values() for n in range(len(data))]
    stream = b"".join(struct.pack("I", len(data)) + data for data in inputs)
    run = subprocess.run([program], input=stream, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert int(run.stdout) == sum(attempt(reference_rows, data) is not None for data in inputs)


@pytest.mark.parametrize("digits", [1, 6, 8, 17])
def test_numbers_are_written_as_printf_writes_them(digits):
    rng = np.random.default_rng(digits)
    drawn = rng.normal(size=20_000) * 10 ** rng.uniform(-6, 10, 20_000)
    powers = 10.0 ** np.arange(-6, 19)[:, None] * [1, 1 - 2e-16, 1 - 4e-7, 1 - 5e-7, 1 - 6e-7, -9.5]
    ties = np.arange(1, 3000) / 128 + 1000
    values = np.concatenate([drawn, drawn.round(), drawn.round(3), powers.ravel(), ties])
    rows = ParsedRows.of_matrix(values[:, None])
    assert rows.text(digits).split() == [b"%.*g" % (digits, value) for value in values]
    assert list(map(float, rows.text().split())) == values.tolist()
