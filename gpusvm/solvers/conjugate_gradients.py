"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952) on a batch of systems at once.

The caller chooses how the systems lie in an array: as its rows, its columns, or all of it as one.
``dots(A, B)`` returns each system's inner product on the host, and ``broadcast(values)`` turns one
host number for each system into an array that scales that system's entries.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..backends.protocol import Array

Operator = Callable[[Array], Array]
Dots = Callable[[Array, Array], np.ndarray]
Broadcast = Callable[[np.ndarray], Array]


class Iterate(NamedTuple):
    solution: Array
    residual: Array
    energy: np.ndarray  # each system's ``residual' precondition(residual)``


def iterates(
    product: Operator,
    precondition: Operator,
    rhs: Array,
    dots: Dots,
    broadcast: Broadcast,
    *,
    accuracy: np.ndarray | float = 0.0,
    flexible: bool = False,
    wary: bool = False,
) -> Iterator[Iterate]:
    """The state after each step from zero, until every system has stopped.

    A system stops once its residual, in the preconditioner's norm, is `accuracy` times that of
    `rhs`, or when it meets a direction without positive curvature. `flexible` takes Polak and
    Ribière's update, which costs one more inner product and tolerates an inexact preconditioner.
    `wary` also holds the residual against the solution, in the matrix's norm. That suits a nearly
    singular preconditioner, whose norm of `rhs` may come from a few harmless directions.
    """
    solution, residual = 0.0, rhs
    direction = precondition(residual)
    energy = dots(residual, direction)
    first, gained, share = energy, 0.0, np.square(accuracy)
    running = energy > np.abs(share * energy)
    while running.any():
        image = product(direction)
        curvature = dots(direction, image)
        running &= curvature > 0
        length = _quotient(energy, curvature, running)
        step = broadcast(length)
        solution, residual = solution + step * direction, residual - step * image
        scaled = precondition(residual)
        before, energy = energy, dots(residual, scaled)
        yield Iterate(solution, residual, energy)
        gained = gained + length * before
        running &= energy > share * (np.minimum(first, gained) if wary else first)
        overlap = -length * dots(image, scaled) if flexible else energy
        direction = scaled + broadcast(_quotient(overlap, before, running)) * direction


def conjugate_gradients(
    product: Operator,
    precondition: Operator,
    rhs: Array,
    dots: Dots,
    broadcast: Broadcast,
    *,
    accuracy: np.ndarray | float,
    max_steps: int,
    wary: bool = False,
) -> tuple[Array, int]:
    """The last of at most `max_steps` `iterates`, and how many there were."""
    solution, steps = None, 0
    states = iterates(product, precondition, rhs, dots, broadcast, accuracy=accuracy, wary=wary)
    for state in itertools.islice(states, max_steps):
        solution, steps = state.solution, steps + 1
    return (0.0 * rhs if solution is None else solution), steps


def _quotient(top: np.ndarray, bottom: np.ndarray, running: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=running)
