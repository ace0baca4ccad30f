"""``gpusvm versions``."""

from __future__ import annotations

from ..versions import show_versions
from .options import Options, Parser


def add_options(parser: Parser) -> None:
    """There are none."""


def run(options: Options) -> None:
    show_versions()
