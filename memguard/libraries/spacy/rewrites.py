"""Rewrites a map whose spaCy pipeline keeps every word that it meets."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator

from memguard.cells.editing import STEP, argument
from memguard.fixes.maps import (
    batched_maps,
    may_change_variables,
    top_statement,
)
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import KeptState


def memory_zone(script: Script) -> Iterator[Proposal]:
    """Call the function inside `memory_zone`, where spaCy 3.8 forgets the words that it met."""
    edits, changes = [], ""
    applies = script.calls("pandas", "apply map progress_apply progress_map")
    states = [(call, mapped.state) for call, mapped in batched_maps(script)]
    states += [(call, state) for call, seen in applies if (state := seen.detail(KeptState))]
    for call, state in states:
        function, statement = argument(call, 0, "function"), top_statement(script, call)
        pipeline = state.holder.removesuffix(".vocab")
        if state.kind != "words" or pipeline == state.holder or not state.plain_results:
            continue
        if not (function and statement and script.is_notable(state.size) and _has_zones()):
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
        if may_change_variables(script, call):
            changes = "a `Doc` or `Token` that the function keeps can't be used afterwards"
    warning = "it is slower, and looking up the hash of a new word afterwards raises an error"
    yield Proposal("Let spaCy forget each batch's words", edits, changes, warning)


def _has_zones() -> bool:
    language = getattr(sys.modules.get("spacy"), "Language", None)
    # A cell that imports spaCy itself is checked by its own forecast.
    return language is None or hasattr(language, "memory_zone")


def _is_global(script: Script, path: str, statement: ast.stmt) -> bool:
    root = path.partition(".")[0]
    earlier = script.body[: script.body.index(statement)]
    known = root in script.namespace or script.flow.mentions(earlier, root)
    return known and all(part.isidentifier() for part in path.split("."))


SAME_RESULT = (Ranked(70, memory_zone),)
