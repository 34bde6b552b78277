"""One-hot encoding: leave out a column of ids, or keep the zeros out of memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from memguard.cells.editing import Edit, argument, keyword, literal
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import EncodedWidths
from memguard.rehearsal.model.findings import CallObservation

# A column with this many values, and far more than the others, is taken for an id.
_FEWEST_IDS = 500
_SMALLEST_ID_SHARE = 0.01


def without_ids(script: Script) -> Iterator[Proposal]:
    for call, observation in script.calls("pandas", "get_dummies"):
        widths = (observation.detail(EncodedWidths) or EncodedWidths({})).widths
        table, data = (
            observation.operands[0] if observation.operands else None,
            argument(call, 0, "data"),
        )
        if table is None or data is None or len(call.args) > 1:
            continue
        least = max(_FEWEST_IDS, table.shape[0] * _SMALLEST_ID_SHARE)
        ids = [
            label for label, width in widths.items() if width >= least and label in table.columns
        ]
        if not ids or len(ids) == len(table.columns) or keyword(call, "prefix"):
            continue
        edits = [script.append(data, f".drop(columns={literal(ids)})")]
        if (chosen := keyword(call, "columns")) is not None:
            edits.append(
                script.replace(chosen, literal([c for c in _chosen(observation) if c not in ids]))
            )
        looks = "it looks like an id" if len(ids) == 1 else "they look like ids"
        changes = (
            f"{listed(ids)} {'is' if len(ids) == 1 else 'are'} left out: with "
            f"{max(widths[label] for label in ids):,} distinct values {looks}, encoded by mistake"
        )
        if chosen is None or _chosen(observation):
            yield Proposal("Leave the id column out", edits, changes)


def _chosen(observation: CallObservation) -> list[Any]:
    chosen = observation.arguments.get("columns")
    return list(chosen) if isinstance(chosen, list | tuple) else []


def sparse(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    for call, observation in script.calls("pandas", "get_dummies"):
        large = observation.result and script.is_notable(observation.result.nbytes)
        if large and not observation.arguments.get("sparse"):
            edits.append(script.with_keyword(call, "sparse", "True"))
    changes = "the new columns have a sparse dtype, which some libraries make dense again or refuse"
    yield Proposal("Encode it sparsely", edits, changes)
