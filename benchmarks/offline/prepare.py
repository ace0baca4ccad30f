"""Gather into .offline/ the wheels and data that a GPU machine with no network will need."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import CARRIED

# All pure Python, so they suit any machine. The second list leaves out its dependencies: NumPy
# is the machine's own, and of pythran only the xsimd headers are used.
WITH_DEPENDENCIES = [
    "scikit-build-core",
    "nanobind",
    "pytest",
    "pytest-benchmark",
    "pytest-xdist",
    "threadpoolctl",
    "tqdm",
]
ALONE = ["pythran", "array-api-compat", "array-api-strict"]
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.offline.prepare", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of LIBSVM-format files")
    parser.add_argument("--limit", type=float, default=56, help="most MiB to gather")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"--data={options.data} is not a folder")

    shutil.rmtree(CARRIED, ignore_errors=True)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--platform=any", f"--dest={CARRIED / 'wheels'}"]
    subprocess.run([*download, *WITH_DEPENDENCIES], check=True)
    subprocess.run([*download, "--no-deps", *ALONE], check=True)
    for name, source in (("data", options.data), ("fashion-mnist", FASHION)):
        if source and source.is_dir():
            for path in filter(Path.is_file, source.rglob("*")):
                target = CARRIED / name / path.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        else:
            print(f"Found no {name} folder: the cases that need it will be skipped.")

    size = sum(path.stat().st_size for path in CARRIED.rglob("*")) / 2**20
    print(f"{CARRIED} holds {size:.1f} MiB.")
    if size > options.limit:
        sys.exit(f"That is over --limit={options.limit:g}: use a --data folder with fewer files.")


if __name__ == "__main__":
    main()
