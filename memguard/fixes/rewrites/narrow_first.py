"""Narrow the types of a frame that is already in memory, before the cell copies it."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.fixes.proposal import NARROWER, Proposal, joined
from memguard.fixes.retyping import frames_to_retype, with_types
from memguard.fixes.script import Script
from memguard.fixes.tables import left_behind
from memguard.fixes.wide_columns import narrowable, wide_columns

_LEAST_SHARE_OF_COLUMNS = 1 / 4


def propose(script: Script) -> Iterator[Proposal]:
    for name, frame in frames_to_retype(script):
        from memguard.readers.narrowing import narrow_dtypes_of

        changes = narrowable(frame.columns.tolist(), frame.dtypes)
        wide = wide_columns(script, name, changes)
        free = changes.keys() - wide.uses.keys()
        least = max(frame.shape[1] * _LEAST_SHARE_OF_COLUMNS, 1)
        dtypes = narrow_dtypes_of(frame, free, script.seconds) if len(free) >= least else {}
        if len(dtypes) < least:
            continue
        caveat = joined(
            f"`{name}` gets 32-bit columns that hold the values it has now: {NARROWER}",
            wide.caveat(script, changes),
            left_behind(script, name),
        )
        yield Proposal(f"Narrow `{name}` first", [with_types(script, name, dtypes)], caveat)
        return
