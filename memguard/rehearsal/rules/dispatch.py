"""Hands each call to the rules that know it, and measures a call that none does."""

from __future__ import annotations

from typing import Any

from memguard.rehearsal import call_policy
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, Rule, SizeOverride
from memguard.rehearsal.model.placeholders import StandIn, Unopened
from memguard.rehearsal.model.rule_sets import RuleSet, rule_sets
from memguard.rehearsal.rules import (
    batch_feeds,
    constructors,
    effects,
    files,
    ids,
    iteration,
    lazy,
    lengths,
    loads,
    oversized,
    own_readers,
    positions,
    spills,
    stacking,
    stored_arrays,
    text,
    unequal_samples,
    writes,
    xml_trees,
)
from memguard.rehearsal.rules.native_calls import is_native

# These come before the adapters' rules.
_GENERAL = (
    stored_arrays,
    lengths,
    ids,
    iteration,
    loads,
    files,
    constructors,
    writes,
    positions,
    text,
    stacking,
    xml_trees,
    spills,
)
_POOL_LIBRARIES = ("multiprocessing", "multiprocess", "concurrent", "joblib", "tqdm")
# How far off a call's size may be where its rule couldn't tell.
_WITHOUT_RULE = 3

_by_name: dict[str, list[tuple[frozenset[str], Rule]]] = {}
_indexed: tuple[RuleSet, ...] | None = None


def perform(call: Call, context: RunContext) -> Any:
    """The value of a call in the rehearsal."""
    for first in (effects.skip, _lazy, batch_feeds.perform):
        if (outcome := first(call, context)) is not PASS:
            return outcome
    native = is_native(call, context.scaled_shapes)
    objects = spills.most_in_objects(call, context, is_native=native)
    with context.in_call(native=native, most_in_objects=objects) as results:
        results.append(_make_evenly(call, context))
    return results.pop()


def _make_evenly(call: Call, context: RunContext) -> Any:
    try:
        return _make(call, context)
    except (ValueError, IndexError):
        if (evened := unequal_samples.evened(call, context)) is None:
            raise
    return _make(evened, context)


def perform_in_callback(call: Call, context: RunContext, cleared: set[int]) -> Any:
    """Make a call for a function that a library is calling back. The library's call is measured.

    ``cleared`` gains the call's site if it can be made directly from now on.
    """
    if (outcome := effects.skip(call, context)) is not PASS:
        return outcome
    if any(rules.allows_in_callback and rules.allows_in_callback(call) for rules in rule_sets()):
        return call.run()
    call_policy.vet(call)
    if context.adjust_callbacks:
        call = context.adjust_callbacks(call)
    elif call.name not in ("query", "eval"):
        cleared.add(call.site)
    return call.run()


def _make(call: Call, context: RunContext) -> Any:
    for load in (loads.load, own_readers.load):
        if (outcome := load(call, context)) is not PASS:
            return outcome
    for operand in call.operands():
        if isinstance(operand, Unopened):
            operand.refuse()
    for own in (_pools, *filter(None, (rules.perform for rules in rule_sets()))):
        if (outcome := own(call, context)) is not PASS:
            return outcome
    call_policy.vet(call)
    writes.note_written(call.kwargs.get("out"), context)
    call = constructors.with_short_ranges(call, context)
    for libraries, rule in _rules_named(call.name):
        applies = call.library in libraries or "*" in libraries
        if applies and (outcome := _apply(rule, call, context)) is not PASS:
            return outcome
    outcome = oversized.perform(call, context)
    return context.measure(call) if outcome is PASS else outcome


def _apply(rule: Rule, call: Call, context: RunContext) -> Any:
    calls_begun = context.meter.calls_begun
    try:
        outcome = rule(call, context)
    except MemoryError:
        raise
    except Exception as error:
        if context.meter.calls_begun != calls_begun:
            raise
        # Where the call is wrong in itself, this raises what the cell would.
        value = context.measure(
            call,
            SizeOverride(error_factor=_WITHOUT_RULE if context.scaled_shapes.any_scaled else 1),
        )
        if not isinstance(error, CannotTell):
            context.log.failure(f"The rule for `{call.library}.{call.name}`", error)
        return value
    return context.measure(call, outcome) if isinstance(outcome, SizeOverride) else outcome


def _rules_named(name: str) -> list[tuple[frozenset[str], Rule]]:
    global _indexed
    if (loaded := rule_sets()) is not _indexed:
        _by_name.clear()
        for rules in (*(module.RULES for module in _GENERAL), *(each.by_name for each in loaded)):
            for libraries, names, rule in rules:
                for each in names.split():
                    _by_name.setdefault(each, []).append((frozenset(libraries.split()), rule))
        _indexed = loaded
    return _by_name.get(name, [])


def _lazy(call: Call, context: RunContext) -> Any:
    return lazy.perform(call, context, perform)


def _pools(call: Call, context: RunContext) -> Any:
    if call.library not in _POOL_LIBRARIES and not isinstance(call.receiver, StandIn):
        return PASS
    from memguard.rehearsal.rules import pools

    return pools.perform(call, context)
