"""Checks that the installed gpusvm is whole, given the path of the checkout it was built from."""

import sys
from pathlib import Path

from gpusvm_native import processor

import gpusvm

checkout, package = Path(sys.argv[1]).resolve(), Path(gpusvm.__file__).parent
assert checkout not in package.parents, f"{package} is the checkout, not an installed copy"
for path in (checkout / "gpusvm").rglob("*"):
    if "__pycache__" not in path.parts:
        assert (package.parent / path.relative_to(checkout)).exists(), f"the wheel lacks {path}"

for name in gpusvm.__all__:
    getattr(gpusvm, name)

# The CUDA backend compiles these at first use, and looks for them beside the compiled modules.
kernels, installed = checkout / "kernels", Path(processor.__file__).parent
sources = [*kernels.glob("cuda/*"), *kernels.glob("common/*")]
assert sources
for path in sources:
    assert (installed / path.relative_to(kernels)).read_bytes() == path.read_bytes(), path

gpusvm.show_versions()
print(f"{len(gpusvm.__all__)} public names and {len(sources)} CUDA sources are in place.")
