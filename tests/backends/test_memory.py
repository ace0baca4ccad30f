"""The host's free memory is the least that the machine, control groups and limits leave."""

import subprocess
import sys

import pytest

from gpusvm.backends import cpu_backend, require_memory
from gpusvm.backends.cpu import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

UNLIMITED_V1 = 9223372036854771712


def version_2(limit, used, **stat):
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def version_1(limit, used, **stat):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def free_in(folder, membership, mount, groups):
    """What is left under each limit, in a made-up /proc/self and /sys/fs/cgroup."""
    root, kind = mount
    (folder / "cgroup").write_text(f"3:cpu,cpuacct:/elsewhere\n{membership}\n")
    (folder / "mountinfo").write_text(
        "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        f"30 22 0:26 / {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"31 22 0:27 {root} {folder}/fs rw,nosuid shared:9 - {kind}\n"
    )
    for name, files in groups.items():
        (group := folder / "fs" / name).mkdir(parents=True, exist_ok=True)
        for file, value in files.items():
            lines = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else [value]
            (group / file).write_text("".join(f"{line}\n" for line in lines))
    return list(memory.free_in_cgroups(folder))


V2, V1 = "cgroup2 cgroup2 rw,memory_recursiveprot", "cgroup cgroup rw,memory"
LAYOUTS = {
    "a container": ("0::/", ("/", V2), {".": version_2(1000, 300)}, [700]),
    "no limit": ("0::/a", ("/", V2), {"a": version_2("max", 300)}, []),
    "a tighter ancestor": (
        "0::/pod/job:1/step",
        ("/", V2),
        {
            "pod": version_2(1000, 900),
            "pod/job:1": version_2("max", 200),
            "pod/job:1/step": version_2(800, 100),
        },
        [700, 100],
    ),
    "cached files count as free, and shared memory does not": (
        "0::/",
        ("/", V2),
        {".": version_2(1000, 990, file=800, shmem=300, active_file=100, inactive_file=400)},
        [510],
    ),
    "version 1, mounted at the container's group": (
        "4:memory:/docker/abc",
        ("/docker/abc", V1),
        {".": version_1(1000, 600, inactive_file=7, total_inactive_file=200)},
        [600],
    ),
    "version 1, with a hidden ancestor": (
        "4:memory:/slurm/job",
        ("/slurm/job", V1),
        {".": version_1(UNLIMITED_V1, 100, hierarchical_memory_limit=500)},
        [400],
    ),
    "version 1 without a limit": ("4:memory:/", ("/", V1), {".": version_1(UNLIMITED_V1, 9)}, []),
    "a name from outside the mount": ("0::/host/x", ("/other", V2), {".": version_2(50, 5)}, [45]),
    "no statistics": ("4:memory:/", ("/", V1), {".": {"memory.limit_in_bytes": 70}}, [70]),
    "no memory controller": ("0::/a", ("/", V2), {}, []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_control_groups(tmp_path, layout):
    *machine, expected = LAYOUTS[layout]
    assert free_in(tmp_path, *machine) == expected


def test_a_system_without_proc_has_no_control_groups(tmp_path):
    assert not list(memory.free_in_cgroups(tmp_path / "absent"))


def test_work_beyond_a_control_groups_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_in_cgroups", lambda process: [10**12, 10**8])
    with pytest.raises(MemoryError, match=r"only 100\.0 MB of host memory"):
        require_memory(cpu_backend(), 2e8, "This", "Stop.")
    monkeypatch.setattr(memory, "free_in_cgroups", lambda process: [-5])
    assert cpu_backend().free_memory() == 0


UNDER_A_LIMIT = """
import resource, sys, numpy, psutil
from gpusvm.backends import cpu_backend

backend, room = cpu_backend(), 100 << 20
used = getattr(psutil.Process().memory_info(), sys.argv[2])
resource.setrlimit(getattr(resource, sys.argv[1]), (used + room,) * 2)
assert 0.9 * room < backend.free_memory() <= room
held = numpy.empty(room // 2, "u1")
assert 0.4 * room < backend.free_memory() <= room / 2
numpy.empty(int(0.9 * backend.free_memory()), "u1")
"""


@pytest.mark.parametrize("limit", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_is_free_under_a_process_limit_can_be_allocated(limit):
    child = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, *limit], capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
