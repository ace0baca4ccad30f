"""Declarative constraints on constructor parameters. A value must meet one of its list."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..backends.dispatch import DEVICE_PATTERN


class InvalidParameterError(ValueError, TypeError):
    """A parameter has the wrong type or value. As scikit-learn's, it is both kinds of error."""


@dataclass(frozen=True)
class Constraint:
    accepts: Callable[[Any], Any]
    description: str


def _interval(
    plain: tuple[type, ...], abstract: type, noun: str, low: Any, high: Any, closed: str
) -> Constraint:
    with_low = low is not None and closed in ("left", "both")
    with_high = high is not None and closed in ("right", "both")
    low, high = -math.inf if low is None else low, math.inf if high is None else high

    def accepts(value: Any) -> bool:
        if type(value) not in plain and not isinstance(value, abstract):
            return False
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            return False
        return low < value < high or (with_low and value == low) or (with_high and value == high)

    ends = f"{'[' if with_low else '('}{low}, {high}{']' if with_high else ')'}"
    return Constraint(accepts, f"{noun} in the range {ends}")


def Number(low: float | None = None, high: float | None = None, closed: str = "left") -> Constraint:
    """A real number; finite, unless an infinite end is given and `closed`."""
    return _interval((float, int), Real, "a float", low, high, closed)


def Integer(low: int | None = None, high: int | None = None, closed: str = "both") -> Constraint:
    return _interval((int,), Integral, "an int", low, high, closed)


def Options(*options: str) -> Constraint:
    listed = ", ".join(map(repr, options))
    return Constraint(
        lambda value: isinstance(value, str) and value in options, f"a str among {{{listed}}}"
    )


def Instance(kind: type) -> Constraint:
    return Constraint(lambda value: isinstance(value, kind), f"an instance of {kind.__name__!r}")


BOOLEAN = Constraint(lambda value: isinstance(value, (bool, np.bool_)), "an instance of 'bool'")
CALLABLE = Constraint(callable, "a callable")
NONE = Constraint(lambda value: value is None, "None")

POSITIVE = [Number(0.0, closed="neither")]
NON_NEGATIVE = [Number(0.0)]
GAMMA = [Options("scale", "auto", "median"), Number(0.0)]
VERBOSE = [BOOLEAN, Integer(0)]
RANDOM_STATE = [NONE, Integer(0, 2**32 - 1), Instance(np.random.RandomState)]
CLASS_WEIGHT = [NONE, Options("balanced"), Instance(dict)]
DEVICE = [
    Constraint(
        lambda value: isinstance(value, str) and DEVICE_PATTERN.fullmatch(value),
        "'auto', 'cpu', 'cuda' or 'cuda:N'",
    )
]

Constraints = Mapping[str, Sequence[Constraint]]


def check_parameters(owner: str, values: Mapping[str, Any], constraints: Constraints) -> None:
    """Raise InvalidParameterError for the first of `values` that meets none of its constraints."""
    for name, allowed in constraints.items():
        if name not in values:
            continue
        value = values[name]
        for constraint in allowed:
            if constraint.accepts(value):
                break
        else:
            *others, last = (constraint.description for constraint in allowed)
            wanted = f"{', '.join(others)} or {last}" if others else last
            raise InvalidParameterError(
                f"The {name!r} parameter of {owner} must be {wanted}. Got {value!r} instead."
            )
