"""For a map whose function keeps something as it goes: free it after each call, or each shard."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from typing import Any

from memguard.fixes.expressions import is_steady
from memguard.fixes.maps import (
    DATASET_MAPS,
    batching_changes,
    changed_by,
    random_changes,
    room_for,
    top_statement,
)
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.text import STEP, argument

# With these, a row's result or the cache's name depends on where the shards begin.
_BOUND_TO_THE_WHOLE = (
    "with_indices", "with_rank", "cache_file_name", "new_fingerprint", "drop_last_batch",
)  # fmt: skip
_BUILDERS = ("partial", "Features", "Value", "Sequence", "List", "ClassLabel")
_NEGLIGIBLE = 0.03
# A fork inherits the count towards Python's next full collection, which writes to every object.
# Over many forks one is sure to meet it.
_WHY_COLLECT = "# or a worker may collect garbage, which copies the kernel's memory"


def memory_zone(script: Script) -> Iterator[Proposal]:
    """spaCy 3.8 forgets the words that it met inside `memory_zone`."""
    edits = []
    applies = script.calls("pandas", "apply map progress_apply progress_map")
    for call, sighting in (*script.calls(*DATASET_MAPS), *applies):
        facts, function = sighting.facts, argument(call, 0, "function")
        pipeline = str(facts.get("holder")).removesuffix(".vocab")
        statement = top_statement(script, call)
        if facts.get("holder_kind") != "vocabulary" or not facts.get("plain_results"):
            continue
        if not (function and statement and script.is_notable(facts["state"]) and _has_zones()):  # type: ignore[arg-type]
            continue
        if not _is_global(script, pipeline, statement) or not script.flow.runs_once(call):
            continue
        name = script.fresh(f"{getattr(function, 'id', 'function')}_in_zone")
        definition = [
            f"def {name}(*args, **kwargs):",
            f"{STEP}with {pipeline}.memory_zone():",
            f"{STEP * 2}return {script.atom(function)}(*args, **kwargs)",
            "",
        ]
        edits += [script.before(statement, definition), script.replace(function, name)]
    warning = (
        "it is slower, a `Doc` or `Token` must not be kept beyond the function, and the hashes of "
        "new words can't be looked up afterwards"
    )
    yield Proposal("Let spaCy forget each batch's words", edits, warning=warning)


def _has_zones() -> bool:
    language = getattr(sys.modules.get("spacy"), "Language", None)
    # A cell that imports spaCy itself is checked by its own forecast.
    return language is None or hasattr(language, "memory_zone")


def _is_global(script: Script, path: str, statement: ast.stmt) -> bool:
    root = path.partition(".")[0]
    earlier = script.body[: script.body.index(statement)]
    known = root in script.namespace or script.flow.mentions(earlier, root)
    return known and all(part.isidentifier() for part in path.split("."))


def fresh_workers(script: Script) -> Iterator[Proposal]:
    for call, sighting in script.calls(*DATASET_MAPS):
        facts: dict[str, Any] = sighting.facts
        dataset = getattr(call.func, "value", None)
        if facts.get("cause") != "state" or not facts.get("state_by_shards") or len(call.args) > 1:
            continue
        given = {option.arg for option in call.keywords}
        if dataset is None or given & {None, *_BOUND_TO_THE_WHOLE}:
            continue
        if not _is_plain_name(dataset) or not all(
            map(_is_repeatable, (*call.args, *call.keywords))
        ):
            continue
        # A fifth of what is kept now is reached soon. Further shards only take longer.
        room = min(room_for(script, facts["state"]), facts["state"] / 5)
        by_shards = {
            n: size for n, size in facts["state_by_shards"].items() if n < facts["rows"] / 8
        }
        if not by_shards:
            continue
        room = max(room, min(by_shards.values()) + facts["state"] * _NEGLIGIBLE)
        shards = next(n for n, size in by_shards.items() if size <= room)
        number = script.fresh("shard")
        inner = [script.append(dataset, f".shard({shards}, {number}, contiguous=True)")]
        if not facts["workers"]:
            inner.append(script.with_keyword(call, "num_proc", "1" if facts["one_worker"] else "2"))
        indent = script.indent(script.flow.statement_of(call))
        lines = [
            f"{script.module('datasets')}.concatenate_datasets([",
            STEP + script.of(call, inner),
            f"{STEP}for {number} in range({shards})",
            f"{STEP}if {script.module('gc')}.collect() >= 0  {_WHY_COLLECT}",
            "])",
        ]
        edit = script.replace(call, f"\n{indent}".join(lines))
        changes = joined(batching_changes(facts), _forgotten(facts), random_changes(facts))
        yield Proposal("Start fresh workers for each shard", [edit], changes)


def _is_plain_name(node: ast.expr) -> bool:
    """It is worked out again for every shard."""
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant() | ast.Name()):
            return _is_plain_name(owner)
    return isinstance(node, ast.Name)


def _is_repeatable(node: ast.AST) -> bool:
    """So are the arguments, and `partial(f, seed=draw())` would differ each time."""
    if isinstance(node, ast.Call):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if called not in _BUILDERS and not is_steady(ast.Call(node.func, [], [])):
            return False
    return isinstance(node, ast.Lambda) or all(map(_is_repeatable, ast.iter_child_nodes(node)))


def _forgotten(facts: dict[str, Any]) -> str:
    what = changed_by(facts)
    if not what and facts["holder_kind"] in ("vocabulary", "cache"):
        return ""
    what = what or "what the function keeps"
    stays = "" if facts["workers"] else ", and the kernel's own copy is no longer filled"
    return f"{what} starts afresh in each shard, so a result that depends on it changes{stays}"
