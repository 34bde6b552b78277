"""The notebook's memory over time, with a stretch for each cell.

Only the curve is stretched to the width. Labels are placed over it, and so keep their size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memguard.sizes import format_size
from memguard.views.model import CellEntry
from memguard.views.style import GREY, MUTED, TONES, block, div, literal, span, svg_image, tint
from memguard.views.words import format_seconds

MOST_CELLS = 60
_HEIGHT, _LABEL = 104, 18
# The limit is drawn once memory has reached this share of it; below, it would flatten the curve.
_NEAR_LIMIT = 0.25
# The least share of the width between two cells' numbers.
_LABELS_APART = 0.045
_MARKS = {"refused": "✕", "stopped": "■", "failed": "!"}

_Stretch = tuple[CellEntry, float, float]


def render(cells: Sequence[CellEntry], limit: int) -> str:
    cells = cells[-MOST_CELLS:]
    if not cells:
        return div(MUTED, "Cells appear here as they run.")
    top = max(map(_highest, cells))
    near = top >= limit * _NEAR_LIMIT
    ceiling = max(top, limit if near else 1)

    def y(used: float) -> float:
        return _HEIGHT - (_HEIGHT - 2) * used / ceiling

    stretches = list(_stretches(cells))
    curve = " ".join(
        f"{1000 * (start + (end - start) * share):.1f},{y(used):.1f}"
        for cell, start, end in stretches
        for share, used in _points(cell)
    )
    colour, stroke = TONES["calm"], 'fill="none" vector-effect="non-scaling-stroke"'
    shapes = [
        f'<polygon points="0,{_HEIGHT} {curve} 1000,{_HEIGHT}" fill="{tint(colour, 0.18)}"/>',
        f'<polyline points="{curve}" stroke="{tint(colour)}" stroke-width="1.5" {stroke}/>',
    ]
    parts = [svg_image("Memory used by each cell", _HEIGHT, shapes)]
    if near:
        parts.append(block(0, 1, f"top:{y(limit):.0f}px;border-top:1px dashed"))
    for index, (cell, start, end) in enumerate(stretches):
        if cell.outcome not in ("refused", "forecast-only"):
            at = start + (end - start) * max(_points(cell), key=lambda point: point[1])[0]
            dot = "margin:-2px;border:2px solid;border-radius:2px"
            parts.append(block(at, at, f"top:{y(_highest(cell)):.0f}px;{dot}"))
        parts.append(_band(cell, start, end, shaded=index % 2 == 1))
    levels = {"limit": limit} if near else {}
    levels |= {"peak": top, "now": cells[-1].timeline[-1][1]}
    keys = (f"{label} <b>{format_size(size)}</b>" for label, size in levels.items())
    return div(
        "font-size:12px",
        div("", *(span("display:inline-block;margin-right:14px", key) for key in keys)),
        div(f"position:relative;height:{_HEIGHT + _LABEL}px", *parts, *_numbers(stretches)),
    )


def _stretches(cells: Sequence[CellEntry]) -> Iterator[_Stretch]:
    """Each cell with the left and right edges of its stretch, as shares of the width.

    Widths go by the root of the time, so that an hour's cell leaves room for a second's.
    """
    weights = [0.35 + min(cell.seconds, 400) ** 0.5 for cell in cells]
    total, start = sum(weights), 0.0
    for cell, weight in zip(cells, weights, strict=True):
        yield cell, start, (start := start + weight / total)


def _numbers(stretches: Sequence[_Stretch]) -> Iterator[str]:
    """The cells' numbers. One with too little room wraps out of sight, and covers no other."""
    places: dict[float, int] = {}
    for cell, start, end in stretches:
        middle = (start + end) / 2
        if cell.number is not None and middle - max(places, default=-1) >= _LABELS_APART:
            places[middle] = cell.number
    for middle, number in places.items():
        reach = min([middle, 1 - middle, *(abs(middle - at) / 2 for at in places if at != middle)])
        place = f"position:absolute;left:{middle - reach:.2%};width:{2 * reach:.2%};top:{_HEIGHT}px"
        yield div(
            f"{place};height:{_LABEL}px;overflow:hidden;text-align:center",
            span(f"display:inline-block;width:1px;height:{_LABEL}px;vertical-align:top"),
            span("display:inline-block;white-space:nowrap", f"[{number}]"),
        )


def _points(cell: CellEntry) -> list[tuple[float, int]]:
    """Shares of the cell's time, and levels."""
    points = [(at / max(cell.seconds, 1e-9), used) for at, used in cell.timeline]
    return [*((min(share, 1), used) for share, used in points), (1, points[-1][1])]


def _highest(cell: CellEntry) -> int:
    return max(used for _, used in cell.timeline)


def _band(cell: CellEntry, start: float, end: float, *, shaded: bool) -> str:
    what = f"[{cell.number}] {cell.code}: {cell.outcome}, {format_seconds(cell.seconds)}"
    tip = f"{cell.code if cell.number is None else what}, up to {format_size(_highest(cell))}"
    style = (
        f"position:absolute;left:{start:.2%};width:{end - start:.2%};top:0;box-sizing:border-box;"
        f"height:{_HEIGHT}px;padding-top:{_HEIGHT - _LABEL}px;text-align:center;"
        f"color:{tint(TONES['danger'])};background-color:{tint(GREY, 0.13 if shaded else 0.03)}"
    )
    return f'<div title="{literal(tip)}" style="{style}">{_MARKS.get(cell.outcome, "")}</div>'
