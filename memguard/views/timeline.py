"""The notebook's memory over time, with a stretch for each cell. For a widget: it is inline SVG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memguard.sizes import format_size
from memguard.views.model import CellEntry
from memguard.views.style import GREY, MUTED, TONES, div, literal, tint
from memguard.views.words import format_seconds

MOST_CELLS = 60
_WIDTH, _TOP, _BOTTOM, _HEIGHT = 850, 20, 124, 142
# The limit is drawn once memory has reached this share of it; below, it would flatten the curve.
_NEAR_LIMIT = 0.25
_LABEL_WIDTH = 26
_MARKS = {"refused": "✕", "stopped": "■", "failed": "!"}


def render(cells: Sequence[CellEntry], limit: int) -> str:
    cells = cells[-MOST_CELLS:]
    if not cells:
        return div(MUTED, "Cells appear here as they run.")
    top = max(map(_highest, cells))
    near = top >= limit * _NEAR_LIMIT
    ceiling = max(top, limit if near else 1)

    def y(used: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * used / ceiling

    stretches = list(_stretches(cells))
    curve = " ".join(
        f"{start + (end - start) * share:.1f},{y(used):.1f}"
        for cell, start, end in stretches
        for share, used in _points(cell)
    )
    colour = TONES["calm"]
    shapes = [
        f'<polygon points="0,{_BOTTOM} {curve} {_WIDTH},{_BOTTOM}" fill="{tint(colour, 0.18)}"/>',
        f'<polyline points="{curve}" fill="none" stroke="{tint(colour)}" stroke-width="1.5"/>',
    ]
    if near:
        shapes += [
            f'<path d="M0 {y(limit):.1f}H{_WIDTH}" stroke="currentColor" stroke-dasharray="4 4"/>',
            _text(2, y(limit) - 5, f"limit {format_size(limit)}", "start"),
        ]
    highest, labelled = max(cells, key=_highest), -float(_LABEL_WIDTH)
    for index, (cell, start, end) in enumerate(stretches):
        at = start + (end - start) * max(_points(cell), key=lambda point: point[1])[0]
        middle, level = (start + end) / 2, y(_highest(cell))
        shapes.append(_band(cell, start, end, shaded=index % 2 == 1))
        if mark := _MARKS.get(cell.outcome):
            shapes.append(_text(middle, _BOTTOM - 5, mark, paint=tint(TONES["danger"])))
        if cell.outcome not in ("refused", "forecast-only"):
            shapes.append(f'<circle cx="{at:.1f}" cy="{level:.1f}" r="2.5" fill="currentColor"/>')
        if cell is highest:
            place = min(max(at, 130 if near and level < _TOP + 14 else 45), _WIDTH - 45)
            shapes.append(_text(place, level - 6, f"peak {format_size(top)}"))
        if middle - labelled >= _LABEL_WIDTH:
            shapes.append(_text(labelled := middle, _HEIGHT - 4, f"[{cell.number}]"))
    return (
        f'<svg role="img" aria-label="Memory used by each cell" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
        f' style="display:block;width:100%;overflow:visible;font-size:12px">{"".join(shapes)}</svg>'
    )


def _stretches(cells: Sequence[CellEntry]) -> Iterator[tuple[CellEntry, float, float]]:
    """Widths go by the root of the time, so that an hour's cell leaves room for a second's."""
    weights = [0.35 + min(cell.seconds, 400) ** 0.5 for cell in cells]
    scale, start = _WIDTH / sum(weights), 0.0
    for cell, weight in zip(cells, weights, strict=True):
        yield cell, start, (start := start + weight * scale)


def _points(cell: CellEntry) -> list[tuple[float, int]]:
    """Shares of the cell's time, and levels."""
    points = [(at / max(cell.seconds, 1e-9), used) for at, used in cell.timeline]
    return [*((min(share, 1), used) for share, used in points), (1, points[-1][1])]


def _highest(cell: CellEntry) -> int:
    return max(used for _, used in cell.timeline)


def _band(cell: CellEntry, start: float, end: float, *, shaded: bool) -> str:
    tip = (
        f"[{cell.number}] {cell.code}: {cell.outcome}, {format_seconds(cell.seconds)},"
        f" up to {format_size(_highest(cell))}"
    )
    return (
        f'<rect x="{start:.1f}" y="{_TOP}" width="{end - start:.1f}" height="{_BOTTOM - _TOP}"'
        f' fill="{tint(GREY, 0.13 if shaded else 0.03)}"><title>{literal(tip)}</title></rect>'
    )


def _text(
    x: float, y: float, text: str, anchor: str = "middle", paint: str = "currentColor"
) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{paint}">{text}</text>'
