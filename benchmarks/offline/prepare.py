"""Gather into .offline/ the wheels and data that a GPU machine with no network will need."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from . import CARRIED, ROOT

# The GPU machine brings these itself.
THERE_ALREADY = ("numpy", "scipy", "scikit-learn")
# Tools come with their dependencies, and the rest without: of pythran, say, only xsimd is used.
# Every wheel suits any Python version on this kind of processor.
TOOLS = ["scikit-build-core", "nanobind", "pytest", "pytest-benchmark", "pytest-xdist"]
ALONE = ["pythran", "array-api-strict"]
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
    download += [f"--dest={CARRIED / 'wheels'}"]
    subprocess.run([*download, *TOOLS], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [line for line in project["dependencies"] if not line.startswith(THERE_ALREADY)]
    subprocess.run([*download, "--no-deps", *ALONE, *needed], check=True)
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
