"""Rewrites a map that holds too much: smaller batches, output in a file, or fresh workers."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import STEP, keyword
from memguard.fixes.expressions import is_steady
from memguard.fixes.maps import (
    batched_maps,
    batching_changes,
    changed_by,
    may_change_variables,
    random_changes,
    room_for,
    round_down,
)
from memguard.fixes.proposal import Proposal, Ranked, joined
from memguard.fixes.script import Script
from memguard.libraries.datasets import direct
from memguard.rehearsal.model.details import BatchedMap

# With these, a row's result or the cache's name depends on where the shards begin.
_BOUND_TO_THE_WHOLE = (
    "with_indices", "with_rank", "cache_file_name", "new_fingerprint", "drop_last_batch",
)  # fmt: skip
_BUILDERS = ("partial", "Features", "Value", "Sequence", "List", "ClassLabel")
_NEGLIGIBLE = 0.03
# A fork inherits the count towards Python's next full collection, which writes to every object.
# Over many forks one is sure to meet it.
_WHY_COLLECT = "# or a worker may collect garbage, which copies the kernel's memory"


def smaller_batches(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for call, mapped in batched_maps(script):
        if mapped.cause != "batch" or len(call.args) > 1:
            continue
        share = min(room_for(script, mapped.batch_bytes) / mapped.batch_bytes, 1 / 4)
        rows = round_down(mapped.at_once * max(share, 1 / 100))
        if rows < mapped.at_once:
            edits.append(script.with_keyword(call, mapped.batch_option, str(rows)))
            if mapped.batch_option == "batch_size" or not mapped.behaviour.ignores_batches:
                changes.append(batching_changes(script, call, mapped))
    yield Proposal("Use smaller batches", edits, joined(*changes))


def output_to_disk(script: Script) -> Iterator[Proposal]:
    edits = []
    for call, mapped in batched_maps(script):
        if mapped.cause not in ("output", "copies") or mapped.on_disk or mapped.over_splits:
            continue
        if len(call.args) > 1 or not script.flow.runs_once(call):
            continue
        if keyword(call, "keep_in_memory"):
            edits.append(script.with_keyword(call, "keep_in_memory", "False"))
        # A new folder each time, so that an earlier result is never taken for this one.
        folder = f'{script.module("tempfile")}.mkdtemp(prefix="mapped-", dir=".")'
        edits.append(script.with_keyword(call, "cache_file_name", f'{folder} + "/rows.arrow"'))
    warning = "the result is a file on disk, which stays until you delete it"
    yield Proposal("Write the output to disk as it is made", edits, warning=warning)


def fresh_workers(script: Script) -> Iterator[Proposal]:
    for call, mapped in batched_maps(script):
        dataset = getattr(call.func, "value", None)
        if mapped.cause != "state" or not mapped.state_by_shards or len(call.args) > 1:
            continue
        given = {option.arg for option in call.keywords}
        if dataset is None or given & {None, *_BOUND_TO_THE_WHOLE}:
            continue
        if not _is_plain_name(dataset) or not all(
            map(_is_repeatable, (*call.args, *call.keywords))
        ):
            continue
        # A fifth of what is kept now is reached soon. Further shards only take longer.
        room = min(room_for(script, mapped.state.size), mapped.state.size / 5)
        by_shards = {n: size for n, size in mapped.state_by_shards.items() if n < mapped.rows / 8}
        if not by_shards:
            continue
        room = max(room, min(by_shards.values()) + mapped.state.size * _NEGLIGIBLE)
        shards = next(n for n, size in by_shards.items() if size <= room)
        number = script.fresh("shard")
        inner = [script.append(dataset, f".shard({shards}, {number}, contiguous=True)")]
        if not mapped.workers:
            inner.append(
                script.with_keyword(call, "num_proc", "1" if mapped.starts_one_worker else "2")
            )
        indent = script.indent(script.flow.statement_of(call))
        lines = [
            f"{script.module('datasets')}.concatenate_datasets([",
            STEP + script.of(call, inner),
            f"{STEP}for {number} in range({shards})",
            f"{STEP}if {script.module('gc')}.collect() >= 0  {_WHY_COLLECT}",
            "])",
        ]
        edit = script.replace(call, f"\n{indent}".join(lines))
        forgotten = _forgotten(mapped, may_change_variables(script, call))
        changes = joined(batching_changes(script, call, mapped), forgotten, random_changes(mapped))
        yield Proposal("Start fresh workers for each shard", [edit], changes)


def _is_plain_name(node: ast.expr) -> bool:
    """Whether an expression is only a name, and so can be worked out again for every shard."""
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant() | ast.Name()):
            return _is_plain_name(owner)
    return isinstance(node, ast.Name)


def _is_repeatable(node: ast.AST) -> bool:
    """Whether an argument is the same for every shard. `partial(f, seed=draw())` isn't."""
    if isinstance(node, ast.Call):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if called not in _BUILDERS and not is_steady(ast.Call(node.func, [], [])):
            return False
    return isinstance(node, ast.Lambda) or all(map(_is_repeatable, ast.iter_child_nodes(node)))


def _forgotten(mapped: BatchedMap, may_change: bool) -> str:
    what = changed_by(mapped)
    if not what and not may_change and mapped.state.kind in ("words", "cache"):
        return ""
    what = what or "what the function keeps"
    stays = "" if mapped.workers else ", and the kernel's own copy is no longer filled"
    return f"{what} starts afresh in each shard, so a result that depends on it changes{stays}"


SAME_RESULT = (
    Ranked(46, direct.propose),
    Ranked(80, fresh_workers),
    Ranked(90, smaller_batches),
    Ranked(100, output_to_disk),
)
