"""spaCy's pipelines. Their memory comes from Python's allocator, so it is measured as any other."""

from __future__ import annotations

from typing import Any

from memguard.rehearsal import containment
from memguard.rehearsal.calls import PASS, Call, Rules
from memguard.rehearsal.clock import Clock
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.repeats import trials
from memguard.rehearsal.repeats.holders import is_pipeline
from memguard.rehearsal.stage import Stage

_LOAD_SECONDS = 10
_LOAD_MEMORY = 300_000_000


def _load(call: Call, stage: Stage) -> Any:
    """Like an import, it has time of its own."""
    if not stage.direction.forked:
        return PASS
    began, before = Clock.now(), trials.in_use()
    stage.clock.postpone(_LOAD_SECONDS)
    containment.allow_memory(_LOAD_MEMORY)
    counted = stage.meter.settle()
    pipeline = call.run()
    size = Amount.within(max(trials.in_use() - before, 0), 1.2)
    stage.ledger.add_unseen(size + counted - stage.meter.settle())
    containment.allow_memory(stage.direction.memory)
    stage.clock.postpone(Clock.now() - began - _LOAD_SECONDS)
    stage.use_briefly(Amount(), "the pipeline is loaded", "loaded in the rehearsal", size.best)
    return pipeline


def _pipe(call: Call, stage: Stage) -> Any:
    """One text at a time, so that a loop over the documents can be cut short."""
    if not is_pipeline(call.receiver):
        return PASS
    if call.kwargs.get("n_process", 1) != 1:
        raise Halt("it hands work to spaCy's own processes")
    if call.kwargs.get("as_tuples") or any(hasattr(p, "model") for _, p in call.receiver.pipeline):
        raise Halt("spaCy's models work on batches, which a rehearsal doesn't follow")
    return stage.call(call.site, map, call.receiver, call.argument(0, "texts"))


RULES: Rules = [("spacy", "blank load", _load), ("spacy", "pipe", _pipe)]
