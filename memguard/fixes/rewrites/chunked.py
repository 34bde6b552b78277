"""Run a load, row-wise steps and then reductions, filters or writes as a loop over chunks."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.fixes.chunking.pipeline import ChunkPipeline
from memguard.fixes.loads import in_chunks, loads, size_of
from memguard.fixes.proposal import Proposal
from memguard.fixes.script import Script


def propose(script: Script) -> Iterator[Proposal]:
    for load in sorted(loads(script), key=lambda load: -size_of(load.frame) if load.frame else 0):
        chunks = in_chunks(script, load)
        for arrays in (False, True):
            if chunks and (plan := ChunkPipeline(script, load, arrays=arrays).plan(chunks)):
                yield Proposal(
                    "Work through it in chunks", plan.edits, plan.changes, replaces_read=True
                )
                return
