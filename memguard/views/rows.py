"""Which lines of a cell a card shows, and what it says about each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memguard.records import Step, Stop
from memguard.sizes import MB, format_size
from memguard.views.model import Row
from memguard.views.words import format_growth

MOST_ROWS = 6
MOST_UNKNOWN_ROWS = 3
# A line that moves memory by less than this share of the cell's peak isn't worth a row.
NOTABLE_SHARE = 0.02


def row_of(step: Step, highest: int, *, responsible: bool = False) -> Row:
    code = first_line(step.code)
    if step.peak is None:
        return Row(step.line, code, "unknown", step.cause, step.basis)
    kept = step.kept or 0
    if not is_sized(step):
        figures = f"at least {format_size(step.peak)}"
    elif step.peak < MB and kept > -MB:
        figures = f"peak {format_growth(step.peak)}"
    else:
        change = f"keeps {format_growth(kept)}" if kept > -MB else f"frees {format_growth(-kept)}"
        figures = f"peak {format_growth(step.peak)}, {change}"
    peak_share, kept_share = (max(size, 0) / max(highest, 1) for size in (step.peak, kept))
    return Row(
        step.line, code, figures, step.cause, step.basis, peak_share, kept_share, responsible
    )


def is_sized(step: Step) -> bool:
    """Whether a step has both figures. With a peak but nothing kept, the peak is only a floor."""
    return step.peak is not None and step.kept is not None


def first_line(code: str) -> str:
    lines = code.strip().splitlines() or [""]
    return lines[0] + " …" * (len(lines) > 1)


def responsible_step(steps: Sequence[Step]) -> Step | None:
    """The step at which the cell peaks. One that only adds a trifle is not to blame."""
    highest = max((step.peak or 0 for step in steps), default=0)
    steps = _without_loop_heads(steps)
    enough = max(highest * (1 - NOTABLE_SHARE), 1)
    return next((step for step in steps if (step.peak or 0) >= enough), None)


def choose(steps: Sequence[Step]) -> tuple[tuple[Row, ...], tuple[Row, ...]]:
    """The rows that matter most, in the cell's order, and all rows if more than those matter."""
    highest = max((step.peak or 0 for step in steps), default=0)
    top = responsible_step(steps)
    all_rows = [row_of(step, highest, responsible=step is top) for step in steps]
    steps = _without_loop_heads(steps)
    moves = _moves(steps)
    floor = max(highest * NOTABLE_SHARE, MB)
    unknown = [i for i, step in enumerate(steps) if not is_sized(step)]
    notable = [i for i, move in moves.items() if move >= floor or steps[i].cause or steps[i] is top]
    notable.sort(key=lambda i: (steps[i] is not top, -moves[i]))
    shown = sorted(list(dict.fromkeys(unknown[:MOST_UNKNOWN_ROWS] + notable))[:MOST_ROWS])
    left_out = len(shown) < len({*unknown, *notable})
    rows = [row_of(steps[i], highest, responsible=steps[i] is top) for i in shown]
    return _each_basis_once(rows), _each_basis_once(all_rows) if left_out else ()


def stop_row(stop: Stop, steps: Sequence[Step]) -> Row:
    """The line on which a run was stopped, with what the forecast knew of it."""
    figures = f"asked for {format_size(stop.requested)}" if stop.requested else "stopped here"
    step = next((step for step in steps if step.line == stop.line), None)
    cause = step.cause if step else ""
    basis = f"not forecast: {step.basis}" if step and not is_sized(step) else ""
    return Row(stop.line, first_line(stop.code), figures, cause, basis, responsible=True)


def _without_loop_heads(steps: Sequence[Step]) -> list[Step]:
    """Leave out the head of a loop whose figures are only those of its body, come round again."""
    kept: list[Step] = []
    highest_below = 0
    for step in reversed(steps):
        is_head = step.code.rstrip().endswith(":") and is_sized(step) and not step.cause
        if not (is_head and (step.peak or 0) * (1 - NOTABLE_SHARE) <= highest_below):
            kept.append(step)
        highest_below = max(highest_below, step.peak or 0)
    return kept[::-1]


def _moves(steps: Sequence[Step]) -> dict[int, int]:
    """How far each known step takes memory, up or down, from where the one before left it."""
    moves, level = {}, 0
    for index, step in enumerate(steps):
        if step.peak is not None:
            kept = level if step.kept is None else step.kept
            # A peak is never below 0, even where the lines before have freed memory.
            rise = step.peak - level if step.peak > 0 else 0
            moves[index] = max(rise, abs(kept - level))
            level = kept
    return moves


def _each_basis_once(rows: Sequence[Row]) -> tuple[Row, ...]:
    """Leave out a basis that only repeats the row above. An unknown row always says why."""
    above = ["", *(row.basis for row in rows)]
    return tuple(
        replace(row, basis="") if row.basis == basis and row.peak_share is not None else row
        for row, basis in zip(rows, above, strict=False)
    )
