"""The gauge: used, the forecast's range and the limit on one bar, and a trace over time."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.sizes import MB, format_size
from memguard.views.clusters import meters_html
from memguard.views.model import Gauge, Tone
from memguard.views.style import (
    FORECAST,
    GREY,
    MUTED,
    TONES,
    block,
    div,
    hatching,
    literal,
    span,
    svg_image,
    tint,
)
from memguard.views.words import format_seconds

TRACE_POINTS = 160
TRACE_HEIGHT = 44
# So that a few stray pages don't look like a climb.
TRACE_LEAST_SPAN = 10 * MB
# A live bar turns amber at this share of the limit.
NEAR_LIMIT = 0.85
# How many times the limit a bar may span. A forecast beyond that is marked at the bar's end.
REACH_BEFORE_A_RUN, REACH_IN_A_RUN = 5, 1.25
MOST_WORKERS = 12
# A process that holds less is a helper, such as multiprocessing's resource tracker.
SMALLEST_WORKER = 10 * MB
_RESERVE = hatching(GREY, 135)

Colour = tuple[int, int, int]


def render(gauge: Gauge, tone: Tone) -> str:
    if gauge.running:
        tone = (
            "warning" if gauge.is_warning or (gauge.now or 0) > NEAR_LIMIT * gauge.limit else "calm"
        )
    colour = TONES[tone]
    return div(
        "margin-top:8px",
        *(_bar(gauge, colour), _legend(gauge, colour), _trace(gauge, colour)),
        *(_projection(gauge), _workers(gauge, colour), meters_html(gauge.meters)),
    )


def thin(timeline: Sequence[tuple[float, int]], most: int) -> list[tuple[float, int]]:
    """About ``most`` points, with both ends and every spike and trough."""
    if len(timeline) <= most:
        return list(timeline)
    size = -(-2 * len(timeline) // most)
    points = {timeline[0], timeline[-1]}
    for start in range(0, len(timeline), size):
        stretch = timeline[start : start + size]
        points |= {pick(stretch, key=lambda point: point[1]) for pick in (min, max)}
    return sorted(points)


def _bar(gauge: Gauge, colour: Colour) -> str:
    low, likely, high = gauge.forecast or (0, 0, 0)
    reach = gauge.limit * (REACH_BEFORE_A_RUN if gauge.now is None else REACH_IN_A_RUN)
    full = max(gauge.limit, min(high, reach), gauge.peak or 0, gauge.before, 1)
    limit, before = gauge.limit / full, gauge.before / full

    def fill(start: float, end: float, paint: str) -> str:
        return block(start, end, f"top:5px;height:14px;background-color:{paint}")

    parts = [fill(0, limit, tint(GREY, 0.18)), fill(limit, 1, tint(TONES["danger"], 0.14))]
    if gauge.reserve:
        parts.append(block(limit - gauge.reserve / full, limit, f"top:5px;height:14px;{_RESERVE}"))
    if gauge.now is None or gauge.peak is None:
        parts += [
            fill(0, before, tint(GREY, 0.75)),
            fill(before, likely / full, tint(colour, 0.55)),
        ]
    else:
        now = gauge.now / full
        parts += [
            fill(0, min(before, now), tint(GREY, 0.75)),
            fill(before, now, tint(colour)),
            fill(now, gauge.peak / full, tint(colour, 0.4)),
        ]
    if gauge.forecast:
        outline = f"top:1px;height:22px;min-width:4px;margin-left:-2px;{_range_style()}"
        parts.append(block(low / full, high / full, outline))
    parts.append(block(limit, limit, "top:0;height:24px;margin-left:-2px;border-left:2px solid"))
    return div("position:relative;height:24px", *parts)


def _range_style() -> str:
    return f"box-sizing:border-box;border:2px solid {tint(FORECAST)};border-radius:3px"


def _legend(gauge: Gauge, colour: Colour) -> str:
    """The bar's figures. Those of the cell are growths, as in the card's text."""

    def key(swatch: str, label: str) -> str:
        box = f"display:inline-block;width:10px;height:10px;margin-right:5px;{swatch}"
        return span("display:inline-block;margin-right:14px", span(box), label) + " "

    def solid(paint: str) -> str:
        return f"background-color:{paint};border-radius:2px"

    def growth(level: int) -> str:
        size = level - gauge.before
        return ("+" if size >= 0 else "-") + format_size(abs(size))

    ran = gauge.now is not None and gauge.peak is not None
    keys = [
        key(solid(tint(GREY, 0.75)), f"{'before' if ran else 'used'} {format_size(gauge.before)}")
    ]
    if gauge.now is not None and gauge.peak is not None:
        label = "now" if gauge.running else "at the end" if gauge.died else "kept"
        keys.append(key(solid(tint(colour)), f"{label} <b>{growth(gauge.now)}</b>"))
        keys.append(key(solid(tint(colour, 0.4)), f"peak <b>{growth(gauge.peak)}</b>"))
    elif gauge.forecast and not gauge.at_least:
        keys.append(key(solid(tint(colour, 0.55)), f"needs <b>{growth(gauge.forecast[1])}</b>"))
    if gauge.forecast:
        low, _, high = map(growth, gauge.forecast)
        extent = f"at least {low}" if gauge.at_least else " to ".join(dict.fromkeys([low, high]))
        keys.append(key(_range_style(), f"forecast {extent}"))
    if gauge.on_disk:
        hollow = f"box-sizing:border-box;border:1px dashed {tint(colour)};border-radius:2px"
        keys.append(key(hollow, f"on disk <b>{format_size(gauge.on_disk)}</b>"))
    if gauge.reserve:
        keys.append(key(_RESERVE, f"reserve {format_size(gauge.reserve)}"))
    keys.append(key("width:0;border-left:2px solid", f"limit {format_size(gauge.limit)}"))
    return div("font-size:12px;margin-top:3px", *keys)


def _projection(gauge: Gauge) -> str:
    if not gauge.is_warning:
        return div(f"font-size:12px;{MUTED}", literal(gauge.projection)) if gauge.projection else ""
    paint = f"background-color:{tint(TONES['warning'], 0.2)}"
    style = f"margin-top:2px;padding:3px 8px;border-radius:4px;{paint}"
    return div(style, "<b>Warning.</b> ", literal(gauge.projection))


def _workers(gauge: Gauge, colour: Colour) -> str:
    """Bars for the largest workers, in the order in which they started, to keep their places."""
    workers = [(pid, size) for pid, size in gauge.workers if size >= SMALLEST_WORKER]
    if not workers:
        return ""
    shown, rest = workers[:MOST_WORKERS], workers[MOST_WORKERS:]
    largest = max(size for _, size in shown)

    def tile(pid: int, size: int) -> str:
        bar = block(0, size / largest, f"height:4px;background-color:{tint(colour)}")
        return div(
            "display:inline-block;width:165px;margin:2px 14px 0 0;white-space:nowrap",
            span(MUTED, f"worker {pid}: "),
            format_size(size),
            div(f"position:relative;height:4px;background-color:{tint(GREY, 0.18)}", bar),
        )

    more = f"and {len(rest)} more, {format_size(sum(size for _, size in rest))} in all"
    tiles = [tile(*worker) for worker in sorted(shown)]
    return div("margin-top:4px;font-size:12px", *tiles, span(MUTED, more) if rest else "")


def _trace(gauge: Gauge, colour: Colour) -> str:
    if len(gauge.timeline) < 2 and not gauge.running:
        return ""
    points = thin(gauge.timeline, TRACE_POINTS) or [(0.0, gauge.before)]
    seconds = max(points[-1][0], 1e-3)
    floor = min(gauge.before, *(used for _, used in points))
    top = max(gauge.peak or 0, *(used for _, used in points), floor + TRACE_LEAST_SPAN)
    # The limit and the forecast are drawn only where they don't flatten the curve.
    guides = [(gauge.limit, GREY), *([(gauge.forecast[1], FORECAST)] if gauge.forecast else [])]
    guides = [guide for guide in guides if floor < guide[0] <= floor + 3 * (top - floor)]
    ceiling = max([top, *(level for level, _ in guides)])

    def y(used: int) -> str:
        return f"{TRACE_HEIGHT - 1 - (TRACE_HEIGHT - 3) * (used - floor) / (ceiling - floor):.1f}"

    curve = " ".join(f"{1000 * at / seconds:.0f},{y(used)}" for at, used in points)
    stroke = 'fill="none" vector-effect="non-scaling-stroke"'
    area = f"0,{TRACE_HEIGHT} {curve} 1000,{TRACE_HEIGHT}"
    shapes = [
        f'<polygon points="{area}" fill="{tint(colour, 0.16)}"/>',
        *(
            f'<path d="M0 {y(level)}H1000" stroke="{tint(paint)}" stroke-dasharray="4 4" {stroke}/>'
            for level, paint in guides
        ),
        f'<polyline points="{curve}" stroke="{tint(colour)}" stroke-width="1.5" {stroke}/>',
    ]
    image = svg_image("Memory used over time", TRACE_HEIGHT, shapes, "margin:8px 0 0 0")
    return image + div(f"font-size:11px;text-align:right;{MUTED}", format_seconds(seconds))
