"""Sizes a lazy query by its eager steps. The library never runs one that the cell builds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call
from memguard.rehearsal.model.findings import CannotRehearse, Evidence
from memguard.rehearsal.model.rule_sets import rule_sets
from memguard.rehearsal.rules.lazy_plans import (
    Deferred,
    EagerRunner,
    Engine,
    QueryStep,
    leaves,
    with_arguments,
)
from memguard.values.tables import is_table
from memguard.words import count

_BASIS = "its steps tried eagerly on a sample; the engine's buffers are estimated"

Perform = Callable[[Call, RunContext], Any]


def perform(call: Call, context: RunContext, eagerly: Perform) -> Any:
    """Record a step of a lazy query, or size the query if this call computes it."""
    engine = _engine_of(call)
    if engine is None:
        return PASS

    def node_of(value: Any) -> Any:
        return value._node if type(value) is Deferred else engine.node_of(value) or value

    if call.name == "__setitem__" and type(call.receiver) is Deferred:
        frame, label, value = call.args
        assigning = replace(call, args=(), kwargs={label: value}, receiver=None)
        frame._node = QueryStep("assign", with_arguments(assigning, node_of), frame._node)
        return None
    node = _recorded(call, with_arguments(call, node_of))
    if not engine.computes(node):
        return Deferred(engine, node)
    return _computed(call, context, EagerRunner(engine, context, eagerly), engine, node)


def _engine_of(call: Call) -> Engine | None:
    for operand in (*call.operands(), *(leaves(call) if call.name == "concat" else ())):
        if type(operand) is Deferred:
            return operand._engine
    engines: Iterator[Engine] = filter(None, (rules.lazy_engine for rules in rule_sets()))
    return next((engine for engine in engines if engine.engages(call)), None)


def _recorded(call: Call, steps: Call) -> QueryStep:
    """``steps`` is the call with a node in place of each query among its arguments."""
    if call.name == "__call__" and type(call.receiver) is Deferred:
        member = call.receiver._node
        return QueryStep(member.name, replace(steps, receiver=None), member.owner)
    if call.receiver is None or call.name.startswith("__"):
        return QueryStep(call.name, steps)
    owner = (
        steps.receiver if type(steps.receiver) is QueryStep else QueryStep("", value=steps.receiver)
    )
    return QueryStep(call.name, replace(steps, receiver=None), owner)


def _computed(
    call: Call, context: RunContext, runner: EagerRunner, engine: Engine, node: QueryStep
) -> Any:
    before = context.meter.settle()
    with context.uncounted():
        try:
            last = runner.run(node)
        except MemoryError:
            raise
        except Exception as error:
            failed = CannotRehearse(f"its {engine.NAME} query can't be tried eagerly on a sample")
            raise getattr(error, "halt", failed) from None
        steps = list(runner.steps.values())
        given = [one for step in steps if step.node.call for one in leaves(step.node.call)]
        runner.prune(last, engine.labels_in(given))
        working = engine.working(steps, context)
        size, rows, scaled_shape = last.size, last.rows, context.scaled_shapes.of(last.value)
        result = engine.copy_of(last, call, context) if is_table(last.value) else last.value
        runner.steps.clear()
        del last, steps, given
    left = context.meter.settle() - before
    if scaled_shape and is_table(result) and not context.scaled_shapes.knows(result):
        context.scaled_shapes.remember(result, scaled_shape)
    working = engine.settle(result, size, left, working, context)
    context.add_working_memory(working, "", _BASIS)
    step = context.log.sizing()
    step.basis, step.evidence = _BASIS, Evidence.SAMPLE
    step.cause = f"{engine.NAME} works through the query" + (
        f", and gathers {count(rows)} rows" if is_table(result) else ""
    )
    return result
