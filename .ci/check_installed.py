"""Checks that the installed gpusvm is whole, given the path of the checkout it was built from."""

import sys
from pathlib import Path

import gpusvm
from gpusvm.backends.cuda import modules

checkout, package = Path(sys.argv[1]).resolve(), Path(gpusvm.__file__).parent
assert checkout not in package.parents, f"{package} is the checkout, not an installed copy"
assert (package / "py.typed").exists()

for name in gpusvm.__all__:
    getattr(gpusvm, name)

sources = sorted(path.name for path in (checkout / "kernels" / "cuda").glob("*.cu"))
assert sources
for name in sources:
    assert "__global__" in modules.source_text(name), name

gpusvm.show_versions()
print(f"{len(gpusvm.__all__)} public names and {len(sources)} CUDA sources are in place.")
