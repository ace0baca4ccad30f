"""A pytest plugin that runs every test on a CUDA stream that does not wait for the default one."""

import cupy
import pytest


@pytest.fixture(autouse=True)
def side_stream():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield
        stream.synchronize()
