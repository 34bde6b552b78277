"""What this adapter's rules tell its rewrites."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InGraph:
    """A call's result keeps an autograd graph alive."""

    # None where the result isn't one tensor, but holds some.
    dimensions: int | None


@dataclass(frozen=True)
class ModelRun:
    """A module is called."""

    # The rows of its one tensor, if it gives a tensor with as many and no layer is known to mix
    # them; or else 0.
    separate_rows: int
    # Without gradients, one of its layers takes a faster path that gives other values.
    takes_shortcut: bool
