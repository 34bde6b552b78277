"""A cluster's memory, and the stages of a Ray Data pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from memguard.host.cluster_usage import ClusterUsage
from memguard.records import SPILLS_AT, Stage, Stages
from memguard.sizes import format_size
from memguard.views.model import Card, Row, Tone
from memguard.views.style import GREY, MUTED, TONES, block, div, span, tint

_NEARLY_FULL = 0.85


def meters_html(meters: Sequence[ClusterUsage]) -> str:
    """A thin bar for each; nothing if there are none."""
    return "".join(map(_meter, meters))


def _meter(meter: ClusterUsage) -> str:
    share = min(1.0, meter.used / meter.total) if meter.total else 0.0
    colour = TONES["warning" if share > _NEARLY_FULL else "calm"]
    bar = div(
        "position:relative;height:6px",
        block(0, 1, f"top:0;height:6px;background-color:{tint(GREY, 0.18)}"),
        block(0, share, f"top:0;height:6px;background-color:{tint(colour)}"),
    )
    return div("margin-top:6px;font-size:12px", bar, span(MUTED, escape(str(meter))))


def stages_card(record: Stage | Stages) -> Card:
    if isinstance(record, Stage):
        return Card("", "", rows=(_row(record, record.store or 0),))
    heap, store = record.heap, record.store
    unsized = any(None in (stage.heap, stage.output, stage.store) for stage in record)
    amount = "at least" if unsized else "about"
    in_store = (
        f"with a slow consumer this holds {amount} {format_size(store)} of the object store's"
        f" {format_size(record.object_store)}"
    )
    if record.object_store * SPILLS_AT < store <= record.object_store:
        in_store += f", of which Ray fills {SPILLS_AT:.0%} before it spills"
    in_heap = (
        f"its tasks take {amount} {format_size(heap)} of the cluster's {format_size(record.memory)}"
    )
    summary = (
        f"{in_heap}, and {in_store}." if heap > record.memory else f"{in_store}, and {in_heap}."
    )
    if not heap and not store and unsized:
        summary = "no stage could be sized."
    verdicts: list[tuple[bool, str, Tone]] = [
        (heap > record.memory, "Won't fit", "danger"),
        (store > record.object_store, "Will spill", "warning"),
        (unsized, "Unknown", "calm"),
        (store > record.object_store * SPILLS_AT, "May spill", "warning"),
        (True, "Fits", "good"),
    ]
    title, tone = next((title, tone) for holds, title, tone in verdicts if holds)
    rows = tuple(_row(stage, max(store, record.object_store)) for stage in record)
    return Card(title, summary, tone, rows=rows, notes=record.notes)


def _row(stage: Stage, full: int) -> Row:
    def size(amount: int | None) -> str:
        return "unknown" if amount is None else format_size(amount)

    at_once = f" ({stage.tasks} at once)" if stage.tasks > 1 else ""
    total = "" if stage.total is None else f", {format_size(stage.total)} in all"
    sizes = f"a task's heap {size(stage.heap)}{at_once}; a block {size(stage.output)}{total}"
    share = None if stage.store is None else stage.store / max(full, 1)
    return Row(
        None, stage.name, f"store {size(stage.store)}", sizes, stage.basis, share, share or 0.0
    )
