"""The requirements that pyproject.toml cannot state. scikit-build-core asks for them."""

import os
from pathlib import Path
from typing import Any


def dynamic_metadata(settings: Any, project: Any) -> dict[str, Any]:
    # In a file of their own, pip can install the tests' packages without compiling gpusvm again.
    tests = Path("tests/requirements.txt").read_text(encoding="utf-8").splitlines()
    portable = os.environ.get("GPUSVM_PORTABLE", "0") != "0"
    return {
        "dependencies": ["nanobind-backend>=1.0"] if portable else [],
        "optional-dependencies": {"test": tests},
    }
