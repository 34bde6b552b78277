"""For a map that holds too many rows at once: smaller batches, or its output in a file."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.fixes.maps import DATASET_MAPS, batching_changes, room_for
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.text import keyword

_PART_ROWS = 2_000
_MOST_PARTS = 500


def smaller_batches(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    for call, sighting in script.calls(*DATASET_MAPS):
        facts: dict[str, Any] = sighting.facts
        if facts.get("cause") != "batch" or len(call.args) > 1:
            continue
        share = min(room_for(script, facts["batch"]) / facts["batch"], 1 / 4)
        rows = _round(facts["at_once"] * max(share, 1 / 100))
        if rows < facts["at_once"]:
            edits.append(script.with_keyword(call, facts["batch_option"], str(rows)))
            changes.append(batching_changes(facts))
    yield Proposal("Use smaller batches", edits, joined(*changes))


def _round(rows: float) -> int:
    steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    return max((step for step in steps if step <= rows), default=1)


def output_to_disk(script: Script) -> Iterator[Proposal]:
    edits = []
    for call, sighting in script.calls(*DATASET_MAPS):
        facts: dict[str, Any] = sighting.facts
        if (
            facts.get("cause") not in ("output", "copies")
            or facts["on_disk"]
            or facts.get("splits")
        ):
            continue
        if len(call.args) > 1 or not script.flow.runs_once(call):
            continue
        if keyword(call, "keep_in_memory"):
            edits.append(script.with_keyword(call, "keep_in_memory", "False"))
        if not facts["from_disk"]:
            # A new folder each time, so that an earlier result is never taken for this one.
            folder = f'{script.module("tempfile")}.mkdtemp(prefix="mapped-", dir=".")'
            edits.append(script.with_keyword(call, "cache_file_name", f'{folder} + "/rows.arrow"'))
    warning = "the result is a file on disk, which stays until you delete it"
    yield Proposal("Write the output to disk as it is made", edits, warning=warning)


def apply_in_parts(script: Script) -> Iterator[Proposal]:
    """`apply` holds a Series for every row until it has them all."""
    edits, same = [], True
    for call, sighting in script.calls("pandas", "apply progress_apply"):
        facts: dict[str, Any] = sighting.facts
        table = getattr(call.func, "value", None)
        rows = facts.get("series_rows", 0)
        if table is None or rows < 4 * _PART_ROWS or not _is_cheap(table):
            continue
        size, start = max(_PART_ROWS, _round(rows / _MOST_PARTS)), script.fresh("start")
        part = script.of(call, [script.append(table, f".iloc[{start} : {start} + {size}]")])
        starts = f"range(0, len({script.of(table)}), {size})"
        concat = f"{script.module('pandas')}.concat([{part} for {start} in {starts}])"
        edits.append(script.replace(call, concat))
        same &= bool(facts.get("same_numbers"))
    changes = "each part infers its own dtypes and columns, so these or their order may differ"
    yield Proposal("Apply it to a part at a time", edits, "" if same else changes)


def _is_cheap(table: ast.expr) -> bool:
    """It is worked out again for every part."""
    return all(
        isinstance(
            node, ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.List | ast.Load
        )
        for node in ast.walk(table)
    )
