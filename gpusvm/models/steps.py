"""A Pipeline as plain data, and the arithmetic of its scalers, which needs no scikit-learn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..backends import is_sparse
from ..backends.protocol import Matrix

# Each scaler's fitted attributes, without their underscores.
SCALERS = {
    "StandardScaler": ("mean", "var", "scale", "n_samples_seen"),
    "MinMaxScaler": ("min", "scale", "data_min", "data_max", "data_range", "n_samples_seen"),
    "MaxAbsScaler": ("scale", "max_abs", "n_samples_seen"),
    "RobustScaler": ("center", "scale"),
}
# The steps that do nothing, by their kind.
SKIPPED = {"passthrough": "passthrough", "None": None}
# What a scaler does, in order: the operation, the attribute with its operands, and the parameter
# that can switch it off.
_ARITHMETIC = {
    "StandardScaler": (("subtract", "mean", "with_mean"), ("divide", "scale", "with_std")),
    "MinMaxScaler": (("multiply", "scale", None), ("add", "min", None)),
    "MaxAbsScaler": (("divide", "scale", None),),
    "RobustScaler": (("subtract", "center", "with_centering"), ("divide", "scale", "with_scaling")),
}
_NEUTRAL = {"subtract": 0, "add": 0, "multiply": 1, "divide": 1}


class Operation(NamedTuple):
    """Its result is rounded to the rows' dtype, as scikit-learn's operations in place are."""

    name: str  # of NumPy's function
    operand: np.ndarray  # a number for each feature; for "clip", the two limits


@dataclass(frozen=True, eq=False)
class Step:
    kind: str  # "Pipeline", "model", or a key of SCALERS or SKIPPED
    name: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    feature_names: list[str] | None = None  # those that this step was fitted on
    output: str | None = None  # a scaler's choice by `set_output`
    # Newer releases of scikit-learn round a StandardScaler's statistics to the rows' dtype first.
    rounds_operands: bool = False
    steps: tuple[Step, ...] = ()  # of a Pipeline

    def leaves(self) -> Iterator[Step]:
        """The steps in the order in which they run, those of inner Pipelines among them."""
        if self.kind != "Pipeline":
            yield self
        for step in self.steps:
            yield from step.leaves()

    def arithmetic(self) -> Iterator[Operation]:
        """A scaler's operations, with its operands as they are stored."""
        for name, attribute, switch in _ARITHMETIC[self.kind]:
            if switch is None or self.parameters[switch]:
                yield Operation(name, self.attributes[attribute])
        if self.parameters.get("clip"):
            limits = self.parameters["feature_range"] if self.kind == "MinMaxScaler" else (-1, 1)
            yield Operation("clip", np.array(limits, np.float64))


class Scaling:
    """What some scalers do to rows of one dtype. On dense rows it has scikit-learn's bits."""

    def __init__(self, scalers: list[Step], dtype: Any) -> None:
        self.operations: list[Operation] = []
        for step in scalers:
            for name, operand in step.arithmetic():
                with np.errstate(over="ignore"):
                    narrow = operand.astype(dtype)
                # Where the rows' dtype holds the operands, it gives the same results sooner.
                if step.rounds_operands or name == "clip" or (narrow == operand).all():
                    operand = narrow
                if not np.isfinite(operand).all():
                    raise ValueError(
                        f"The step {step.name!r} has numbers too large for {operand.dtype} rows."
                    )
                if name == "clip" or (operand != _NEUTRAL[name]).any():
                    self.operations.append(Operation(name, operand))

    @property
    def keeps_zeros(self) -> bool:
        return all(
            operand[0] <= 0 <= operand[1] if name == "clip" else _NEUTRAL[name] == 1
            for name, operand in self.operations
        )

    def __call__(self, X: Matrix) -> Matrix:
        """Scaled host rows, sparse only if X is and they can be. X is not changed."""
        if not self.operations:
            return X
        if is_sparse(X) and self.keeps_zeros:
            X = X.copy()
            X.data = self._applied(X.data, X.indices)
            return X
        return self._applied(X.toarray() if is_sparse(X) else X, slice(None))

    def _applied(self, values: np.ndarray, columns: Any) -> np.ndarray:
        scaled = np.empty(values.shape, values.dtype)
        with np.errstate(all="ignore"):
            for name, operand in self.operations:
                if name != "clip":
                    values = getattr(np, name)(values, operand[columns], out=scaled)
                elif np.isfinite(values).all():
                    values = np.clip(values, *operand, out=scaled)
                else:
                    break  # the model refuses an infinity, unless the limits hide it
        return values
