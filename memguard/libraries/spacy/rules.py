"""Sizes spaCy's pipelines, whose memory comes from Python's allocator and can be measured."""

from __future__ import annotations

from typing import Any

from memguard import sandbox
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.model.calls import PASS, Call, Rules
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.payloads import Payload
from memguard.rehearsal.model.rule_sets import RuleSet, WordStore, WorkerCosts

_LOAD_SECONDS = 10
_LOAD_MEMORY = 300_000_000
_IMPORT_BYTES, _PIPELINE_BYTES = 70e6, 12e6
# A string in the vocabulary, with its share of the lexemes and of the tokenizer's cache.
_STRING_BYTES, _STRING_ERROR = 380, 0.4
# What spaCy comes to keep for a word. Its first words cost up to twice that, as prefixes, suffixes
# and the tokenizer's cache fill up, and its tables grow in leaps that a short trial can't average.
_WORD_BYTES, _WORD_ERROR = 480, 0.1
# It writes all over its tables and the heap's free blocks, so a fork copies their pages.
_FORK_BYTES = ByteRange(12e6, 4e6, 18e6)


def _is_pipeline(value: object) -> bool:
    return any(base.__module__ == "spacy.language" for base in type(value).__mro__)


def _payload(value: object) -> Payload | None:
    return Payload(objects=_PIPELINE_BYTES) if _is_pipeline(value) else None


def _load(call: Call, context: RunContext) -> Any:
    """Load a pipeline with time and memory of its own, as an import has."""
    began, before = Clock.now(), trials.in_use()
    context.clock.postpone(_LOAD_SECONDS)
    sandbox.allow_memory(_LOAD_MEMORY)
    counted = context.meter.settle()
    pipeline = call.run()
    size = ByteRange.within(max(trials.in_use() - before, 0), 1.2)
    context.ledger.add_unseen(size + counted - context.meter.settle())
    sandbox.allow_memory(context.config.memory)
    context.clock.postpone(Clock.now() - began - _LOAD_SECONDS)
    context.add_working_memory(
        ByteRange(), "the pipeline is loaded", "loaded in the rehearsal", size.best
    )
    return pipeline


def _pipe(call: Call, context: RunContext) -> Any:
    """Do `pipe` one text at a time, so that a loop over the documents can be cut short."""
    if not _is_pipeline(call.receiver):
        return PASS
    if call.kwargs.get("n_process", 1) != 1:
        raise CannotRehearse("it hands work to spaCy's own processes")
    if call.kwargs.get("as_tuples") or any(hasattr(p, "model") for _, p in call.receiver.pipeline):
        raise CannotRehearse("spaCy's models work on batches, which a rehearsal doesn't follow")
    return context.call(call.site, map, call.receiver, call.first_argument())


RULES: Rules = [("spacy", "blank load", _load), ("spacy", "pipe", _pipe)]
_VOCABULARY = WordStore(
    matches=_is_pipeline,
    attribute="vocab",
    length=lambda pipeline: len(pipeline.vocab.strings),
    entry_bytes=_STRING_BYTES,
    word_bytes=_WORD_BYTES,
    entry_error=_STRING_ERROR,
    word_error=_WORD_ERROR,
    fork_bytes=_FORK_BYTES,
)
RULE_SET = RuleSet(
    RULES, word_store=_VOCABULARY, in_workers=WorkerCosts("spacy", _IMPORT_BYTES, _payload)
)
