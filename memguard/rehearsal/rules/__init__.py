"""Rules, for what a sample can't tell. Each module lists the calls that it knows.

A rule takes a call and the stage. It returns ``PASS``, a ``Ruling`` under which the call is to be
measured, or the call's value.
"""

from __future__ import annotations

import sys
from typing import Any

from memguard.rehearsal import vetting
from memguard.rehearsal.calls import PASS, Call, Rule, Ruling
from memguard.rehearsal.native_calls import is_native
from memguard.rehearsal.rules import (
    applied,
    batch_feeds,
    boosting,
    constructors,
    distinct,
    effects,
    files,
    groups,
    ids,
    iteration,
    joins,
    language,
    lazy,
    lean_loads,
    learning,
    lengths,
    loads,
    matrices,
    natives,
    pairwise_models,
    pipelines,
    polars_frames,
    positions,
    reshaping,
    stacking,
    text,
    times,
    validation,
    vocabulary,
    wrappers,
    writes,
)
from memguard.rehearsal.rules.iteration import iterate
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import StandIn, Unopened

__all__ = ["aside", "iterate", "perform"]

_MODULES = (
    lengths, ids, iteration, loads, files, constructors, writes, positions, text, stacking, times,
    joins, groups, reshaping, distinct, vocabulary, pipelines, validation, pairwise_models,
    wrappers, learning, matrices, natives, applied, language,
)  # fmt: skip
_POOL_LIBRARIES = ("multiprocessing", "multiprocess", "concurrent", "joblib", "tqdm")
_BY_NAME: dict[str, list[tuple[frozenset[str], Rule]]] = {}
for _module in _MODULES:
    for _libraries, _names, _rule in _module.RULES:
        for _name in _names.split():
            _BY_NAME.setdefault(_name, []).append((frozenset(_libraries.split()), _rule))


def perform(call: Call, stage: Stage) -> Any:
    """The value of a call in the rehearsal."""
    for first in (effects.skip, _lazy, batch_feeds.perform):
        if (outcome := first(call, stage)) is not PASS:
            return outcome
    with stage.in_call(native=is_native(call, stage.extents)):
        return _make(call, stage)


def _make(call: Call, stage: Stage) -> Any:
    for load in (loads.load, lean_loads.load):
        if (outcome := load(call, stage)) is not PASS:
            return outcome
    for operand in call.operands():
        if isinstance(operand, Unopened):
            operand.refuse()
    for own in (boosting.perform, _pools, _datasets):
        if (outcome := own(call, stage)) is not PASS:
            return outcome
    _vet(call, stage)
    writes.note_written(call.kwargs.get("out"), stage)
    call = constructors.with_short_ranges(call, stage)
    if (outcome := polars_frames.perform(call, stage)) is not PASS:
        return outcome
    for libraries, rule in _BY_NAME.get(call.name, ()):
        if call.library not in libraries and "*" not in libraries:
            continue
        calls_begun = stage.meter.calls_begun
        try:
            outcome = rule(call, stage)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
            if stage.meter.calls_begun != calls_begun:
                raise
            # The arguments aren't of a form that the rule knows.
            return stage.measure(call, Ruling(doubt=3 if stage.extents.any_scaled else 1))
        if isinstance(outcome, Ruling):
            return stage.measure(call, outcome)
        if outcome is not PASS:
            return outcome
    return stage.measure(call)


def _lazy(call: Call, stage: Stage) -> Any:
    return lazy.perform(call, stage, perform)


def _pools(call: Call, stage: Stage) -> Any:
    if call.library not in _POOL_LIBRARIES and not isinstance(call.receiver, StandIn):
        return PASS
    from memguard.rehearsal.rules import pools

    return pools.perform(call, stage)


def _datasets(call: Call, stage: Stage) -> Any:
    if "datasets" not in sys.modules or not stage.direction.forked:
        return PASS
    from memguard.rehearsal.rules import dataset_rows

    return dataset_rows.perform(call, stage)


def aside(call: Call, stage: Stage, cleared: set[int]) -> Any:
    """A call made by a function that a library is calling back. The library's call is measured."""
    if (outcome := effects.skip(call, stage)) is not PASS:
        return outcome
    if boosting.is_lookup(call):
        return call.run()
    _vet(call, stage)
    stage.clock.check()
    if stage.thinning > 1:
        call = groups.with_thinned_window(call, stage.thinning)
    elif stage.direction.forked and call.name not in ("query", "eval"):
        cleared.add(call.site)
    return call.run()


def _vet(call: Call, stage: Stage) -> None:
    vetting.vet(call, in_trial=stage.meter.in_trial)
    if not stage.direction.forked and not files.opens_for_reading(call):
        vetting.require_pure(call)
