"""The places in a cell's code that report to the tracer."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.rehearsal.model.findings import Span

# The variable through which instrumented code reaches the tracer.
TRACER = "_memguard_tracer"


@dataclass(frozen=True)
class Site:
    """One instrumented expression. It is the same in every run of a cell."""

    # The function that holds it, where that was defined outside the cell.
    home: str
    span: Span
    kind: str
    # Which operands are unnamed results, whose memory NumPy may reuse.
    temporaries: tuple[bool, ...] = ()
    # For a loop: it can end early; its rounds feed a comprehension or a generator's consumer.
    breaks: bool = False
    produces: bool = False
    # For a loop: it sets columns or entries that are named by its variable.
    stores: bool = False
    # For a loop: now and then it empties what it collects.
    drains: bool = False
    # For a loop of the cell: the statements in it that add to a container.
    collects: tuple[int, ...] = ()
