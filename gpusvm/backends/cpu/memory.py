"""How much more memory this process may take, under the machine's limit and its own."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The files with a control group's limit and usage, and the prefix in memory.stat of the figures
# that include its descendants, by the type of file system: version 2, then version 1.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_NO_LIMIT = 1 << 62  # version 1 reports nearly 2**63 where version 2 says "max"


def free_memory() -> int:
    """Bytes that can be allocated without swapping, failing or being killed."""
    import psutil

    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - size)
        free += free_in_cgroups(Path("/proc/self"))
    return max(int(min(free)), 0)


def free_in_cgroups(process: Path) -> Iterator[int]:
    """The bytes left under each limit on the control group of a process, given its /proc folder."""
    for folder, version in _cgroups(process):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        limit = _read(folder / limit_file)
        if not limit.isdigit():
            continue
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Version 1 also tells the limit of ancestors that a container cannot see.
        most = min(int(limit), int(stat.get("hierarchical_memory_limit", limit)))
        if most < _NO_LIMIT:
            # Usage includes cached files, which the kernel drops before it refuses memory.
            cached = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            yield most - max(int(_read(folder / usage_file) or 0) - cached, 0)


@functools.cache
def _cgroups(process: Path) -> list[tuple[Path, str]]:
    """The folders of the process's memory control group and its ancestors, with their version."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    mounts = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2|cgroup(?= .*\bmemory\b)) "
    for root, mount, version in re.findall(mounts, _read(process / "mountinfo"), re.MULTILINE):
        if group := groups.get(version):
            # A container's mount starts at its own group, whose full name it may still be told.
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            found += [(mount / each, version) for each in (inner, *inner.parents)]
    return found


def _read(path: Path) -> str:
    """A file's text; empty if this system has no such file, or hides it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
