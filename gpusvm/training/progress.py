"""A progress bar for terminals and notebooks."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..backends.diagnostics import compile_listeners

_SILENT = contextlib.nullcontext()


class ProgressBar:
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def show(self, steps: int = 1, **figures: float | str) -> None:
        """Move on by `steps`, and display the figures by name."""
        text = (
            f"{name.replace('_', ' ')} {format(value, '.2e' if isinstance(value, float) else '')}"
            for name, value in figures.items()
        )
        self._bar.set_postfix_str(", ".join(text), refresh=False)
        self._bar.update(steps)

    def compiling(self) -> None:
        """Explain the pause, until the next step."""
        self._bar.set_postfix_str("compiling CUDA kernels")

    def write(self, text: Any) -> None:
        """Print lines above the bar, such as a solver's plan."""
        self._bar.write(str(text), file=self._bar.fp)

    def stage(self, name: str, figure: float) -> None:
        self.show(1, **{name: figure})

    def smo(self, gap: float, support_vectors: int) -> None:
        """The callback that `SmoSettings.progress` takes."""
        self.show(gap=float(gap), support_vectors=int(support_vectors))


def progress_bar(
    verbose: int, title: str, total: int | None = None
) -> AbstractContextManager[ProgressBar | None]:
    """A context that gives a bar, or None unless `verbose`."""
    return _open_bar(title, total) if verbose else _SILENT


def counting_rows(title: str, parts: Iterator[Any], n_rows: int) -> Iterator[Any]:
    """Pass on the parts of a result, and show how many rows they have had.

    A single part gets a bar only if it has to wait for the compiler.
    """
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(_open_bar(title, n_rows, "row")))
        stack.enter_context(_on_compiling(lambda: bar().compiling()))
        for part in parts:
            if part.shape[0] < n_rows or bar.cache_info().currsize:
                bar().show(part.shape[0])
            yield part


@contextlib.contextmanager
def _on_compiling(listener: Callable[[], None]) -> Iterator[None]:
    compile_listeners.append(listener)
    try:
        yield
    finally:
        compile_listeners.remove(listener)


@contextlib.contextmanager
def _open_bar(title: str, total: int | None, unit: str = "step") -> Iterator[ProgressBar]:
    from tqdm import TqdmWarning

    with warnings.catch_warnings():
        # A notebook without widgets gets the text bar, which is no cause for a warning.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    shown = tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "row", miniters=0)
    with shown, _on_compiling((bar := ProgressBar(shown)).compiling):
        yield bar
