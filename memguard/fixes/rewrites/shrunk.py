"""Shrink a frame that is already in memory, before the cell copies it."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.fixes.flow import straight
from memguard.fixes.overflow import effects_of
from memguard.fixes.proposal import NARROWER, Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of, inputs, is_frame, left_behind
from memguard.fixes.text import literal


def propose(script: Script) -> Iterator[Proposal]:
    for name, frame in inputs(script):
        if not is_frame(frame) or not script.is_notable(bytes_of(frame)):
            continue
        dtypes = [(column, str(dtype)) for column, dtype in frame.dtypes.items()]
        integers = [column for column, dtype in dtypes if dtype == "int64"]
        had_narrow = any(dtype in ("int32", "float32") for _, dtype in dtypes)
        effects = effects_of(script, integers, had_narrow)
        wide = sum(dtype in ("int64", "float64") for _, dtype in dtypes) - len(effects.wide)
        if wide < len(dtypes) / 4:
            continue
        kept = f".astype({literal(dict.fromkeys(effects.wide, 'int64'))})" * bool(effects.wide)
        line = f"{name} = {script.module('memguard')}.shrink({name}){kept}"
        first = next(
            s
            for s in script.body
            if script.flow.mentions(straight([s]), name) or script.flow.may_read(s, name)
        )
        changes = joined(
            f"`{name}` gets 32-bit columns where they hold it: {NARROWER}",
            effects.caveat,
            left_behind(script, name),
        )
        yield Proposal(
            f"Shrink `{name}` first", [script.before(first, [line]), *effects.edits], changes
        )
        return
