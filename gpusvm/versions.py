"""A description of the installation, for bug reports and benchmarks."""

from __future__ import annotations

import platform
from importlib import metadata

from .backends.diagnostics import describe_cpu, describe_cuda

_PACKAGES = ("gpusvm", "numpy", "scipy", "scikit-learn", "array-api-compat")


def show_versions() -> None:
    """Print what gpusvm runs on here.

    That is the versions of its dependencies, the instruction set and threads of the CPU backend,
    and CuPy, the driver and the GPUs; or, if CUDA cannot be used, why not and what to install.

    Examples
    --------
    >>> import gpusvm
    >>> gpusvm.show_versions()  # doctest: +SKIP
    """
    print(describe_versions())


def describe_versions() -> str:
    """The text that `show_versions` prints."""
    facts = {name: _version(name) for name in _PACKAGES}
    facts |= {"Python": platform.python_version(), "system": platform.platform()}
    facts |= describe_cpu() | describe_cuda()
    width = max(map(len, facts))
    return "\n".join(f"{name:>{width}}: {value}" for name, value in facts.items())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"
