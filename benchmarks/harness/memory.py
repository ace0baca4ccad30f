"""The most host memory that a call adds to this process. It needs Linux, with glibc."""

import ctypes
import platform
import re
from pathlib import Path

MEASURABLE = platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"


class Peak:
    """Watches from the moment it is made. Programs that the call starts are not counted."""

    def __init__(self) -> None:
        # Otherwise the call could reuse, unseen, pages that an earlier job has freed.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._before = _bytes("VmRSS")

    def extra_megabytes(self) -> int:
        return round(max(_bytes("VmHWM") - self._before, 0) / 1e6)


def _bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
