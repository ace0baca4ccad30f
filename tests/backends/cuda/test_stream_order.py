"""The streaming pipeline's events, on queues that run in any order that the events allow.

On a GPU, a missing wait would nearly always go unnoticed.
"""

import collections
import random
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import require_cuda
from numpy.testing import assert_array_equal


class Queued(np.ndarray):
    def set(self, values, stream):
        stream.add(lambda: np.copyto(self, values))

    def get(self, stream, out, blocking):
        stream.add(lambda: np.copyto(out, self))


def lazy_cupy(seed):
    """What the pipeline uses of CuPy. Each stream is idle, slow or eager until it is waited for."""
    chance, streams = random.Random(seed), []

    def advance(urgency):
        for stream in chance.sample(streams, len(streams)):
            queue = stream.queue
            while queue and queue[0][0].done and chance.random() < max(stream.pace, urgency):
                queue.popleft()[1]()

    class Event:
        def __init__(self, **options):
            self.mark = SimpleNamespace(done=True)

        def record(self, stream):
            self.mark = mark = SimpleNamespace(done=False)
            stream.add(lambda: setattr(mark, "done", True))
            advance(0.0)

        def synchronize(self):
            while not self.mark.done:
                advance(0.2)

    class Stream:
        def __init__(self, **options):
            self.queue, self.pace = collections.deque(), chance.choice([0.0, 0.1, 0.9])
            streams.append(self)

        def add(self, action):
            self.queue.append((Event().mark, action))

        def wait_event(self, event):
            self.queue.append((event.mark, lambda: None))

        def record(self):
            event = Event()
            event.record(self)
            return event

        def synchronize(self):
            self.record().synchronize()

    work = Stream()

    def empty(shape, dtype):
        # As from a pool, whose last user has work queued on the block.
        values = np.zeros(shape, dtype).view(Queued)
        work.add(lambda: values.fill(np.nan))
        return values

    return SimpleNamespace(
        empty=empty,
        zeros=lambda shape, dtype: np.zeros(shape, dtype).view(Queued),
        ascontiguousarray=lambda values: values,
        cuda=SimpleNamespace(Event=Event, Stream=Stream, get_current_stream=lambda: work),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("n_rows", [6, 20, 21, 53])
def test_no_order_of_the_two_streams_changes_a_result(monkeypatch, n_rows):
    require_cuda()
    from gpusvm.backends.cuda import streaming

    monkeypatch.setattr(streaming, "find_faults", lambda *_: None)
    monkeypatch.setattr(streaming, "_LEAST_READ_BYTES", 1)  # so that threads share a chunk
    X = np.random.default_rng(0).random((n_rows, 3))

    def row_sums(rows):
        sums = streaming.cupy.empty(len(rows), rows.dtype)
        streaming.cupy.cuda.get_current_stream().add(lambda: np.copyto(sums, rows.sum(axis=1)))
        return sums

    for seed in range(40):
        monkeypatch.setattr(streaming, "cupy", lazy_cupy(seed))
        parts = streaming.stream_rows(None, lambda a, b: X[a:b], n_rows, 5, row_sums, X.dtype, 0)
        assert_array_equal(np.concatenate([part.copy() for part in parts]), X.sum(axis=1))
