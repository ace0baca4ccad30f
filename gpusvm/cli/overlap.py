"""Threads that read and write files while the caller computes.

Neither is for a pipe: Ctrl-C could not end a thread that waits on one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

BLOCKS_AHEAD = 2


def read_ahead(blocks: Generator[T]) -> Generator[T]:
    """The same blocks. Closing this generator ends the thread, and closes `blocks`."""
    thread = ThreadPoolExecutor(1, "gpusvm-file")
    try:
        coming = [thread.submit(next, blocks, None) for _ in range(BLOCKS_AHEAD)]
        while (block := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, blocks, None))
            yield block
    finally:
        thread.shutdown(cancel_futures=True)
        blocks.close()


@contextlib.contextmanager
def write_behind(write: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """`write`, which returns once the call before has ended, and raises that call's error."""
    last: Future[None] = Future()
    last.set_result(None)

    def submit(*arguments: Any) -> None:
        nonlocal last
        last.result()
        last = thread.submit(write, *arguments)

    with ThreadPoolExecutor(1, "gpusvm-file") as thread:
        yield submit
        last.result()
