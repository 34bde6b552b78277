"""Lazy polars and Dask DataFrame. The real engine never runs a query that the cell builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.rehearsal.anatomy import all_rows, is_polars, is_table
from memguard.rehearsal.calls import PASS, Call
from memguard.rehearsal.findings import Evidence, Halt
from memguard.rehearsal.rules import lazy_dask, lazy_polars, lean_loads, polars_frames
from memguard.rehearsal.rules.lazy_plans import Deferred, Node, Player, leaves, with_arguments
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count

_ENGINES = {"polars": lazy_polars, "dask": lazy_dask}
_BASIS = "its steps tried eagerly on a sample; the engine's buffers are estimated"

Perform = Callable[[Call, Stage], Any]


def perform(call: Call, stage: Stage, eagerly: Perform) -> Any:
    """Record a step of a lazy query, or size the query if this call computes it."""
    if (call.library, call.name) == ("memguard", "on_dask"):
        return lazy_dask.block(call, stage)
    engine = _engine_of(call)
    if engine is None:
        return PASS
    if call.name == "__setitem__" and type(call.receiver) is Deferred:
        frame, label, value = call.args
        assigning = replace(call, args=(), kwargs={label: value}, receiver=None)
        frame._node = Node("assign", with_arguments(assigning, _node_of), frame._node)
        return None
    node = _recorded(call)
    if not engine.computes(node):
        return Deferred(engine, node)
    return _computed(call, stage, Player(engine, stage, eagerly), engine, node)


def _engine_of(call: Call) -> Any:
    for operand in (*call.operands(), *(leaves(call) if call.name == "concat" else ())):
        if type(operand) is Deferred:
            return operand._engine
    if call.name == "len":
        return lazy_dask if any(map(lazy_dask.is_collection, call.args)) else None
    engine: Any = _ENGINES.get(call.library)
    return engine if engine and engine.starts(call) else None


def _node_of(value: Any) -> Any:
    if type(value) is Deferred:
        return value._node
    if lazy_dask.is_collection(value):
        return Node("earlier", Call(0, print, "dask", "earlier", None, (lambda: value,), {}))
    return value


def _recorded(call: Call) -> Node:
    steps = with_arguments(call, _node_of)
    if call.name == "__call__" and type(call.receiver) is Deferred:
        member = call.receiver._node
        return Node(member.name, replace(steps, receiver=None), member.owner)
    if call.receiver is None or call.name.startswith("__"):
        return Node(call.name, steps)
    owner = steps.receiver if type(steps.receiver) is Node else Node("", value=steps.receiver)
    return Node(call.name, replace(steps, receiver=None), owner)


def _computed(call: Call, stage: Stage, player: Player, engine: Any, node: Node) -> Any:
    before = stage.meter.settle()
    with stage.off_the_record():
        try:
            played = player.play(node)
        except MemoryError:
            raise
        except Exception as error:
            failed = Halt(f"its {engine.NAME} query can't be tried eagerly on a sample")
            raise getattr(error, "halt", failed) from None
        steps = list(player.steps.values())
        given = [one for step in steps if step.node.call for one in leaves(step.node.call)]
        player.prune(played, engine.labels_in(given))
        working = engine.working(steps, stage)
        size, extent, result = played.size, stage.extents.of(played.value), played.value
        if is_polars(result):
            result = result[all_rows(result)]
        elif is_table(result):
            result = lean_loads.copy_of(call, stage, result, played.rows)
        rows = played.rows
        player.steps.clear()
        del played, steps, given
    if is_polars(result) and extent:
        # Nothing of the eager steps lingers in polars' allocator, but the query's buffers do.
        stage.ledger.add_unseen(before - stage.meter.settle() + working.times(engine.LINGERS))
        working = working.times(1 - engine.LINGERS)
        stage.extents.remember(result, extent)
        polars_frames.note_loaded(result, size, stage)
    elif engine is lazy_polars:
        stage.ledger.add_unseen(before - stage.meter.settle())
    stage.use_briefly(working, "", _BASIS)
    sizing = stage.log.sizing()
    sizing.basis, sizing.evidence = _BASIS, Evidence.SAMPLE
    sizing.cause = f"{engine.NAME} works through the query" + (
        f", and gathers {count(rows)} rows" if is_table(result) else ""
    )
    return result
