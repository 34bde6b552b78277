"""What ``%memguard why`` says about a kernel's death."""

from __future__ import annotations

from memguard.sizes import MB, format_size
from memguard.views.model import Card, Gauge, Row
from memguard.views.words import format_seconds, on_date
from memguard.watch.death import Cause, Death, LastCell
from memguard.words import shortened

MOST_LINES = 12
_EXCERPT = 48
_MARKS = 5
_IDLE_WORKERS = 20 * MB

_VERBS: dict[Cause, str] = {
    "memory": "ran out of memory",
    "probably memory": "probably ran out of memory",
    "crash": "crashed",
    "killed": "was killed from outside",
    "told to end": "was told to end",
    "exited": "exited",
    "unknown": "ended for an unknown reason",
}
_PROTECT = (
    "`%memguard on` ends such a cell in an error instead, and `%%memguard --dry-run` above it"
    " forecasts it and looks for fixes."
)


def line(death: Death, *, which: str = "The last kernel", saved: str = "") -> Card:
    """The one line on load. ``saved`` is a sentence on the kernel's variables."""
    where, level = _where(death), _level(death)
    if death.cell:
        code = " ".join(_running_line(death.cell).replace("`", "'").split())
        code = shortened(code, _EXCERPT)
        where += f" (`{code}`)" if death.cell.line else f" (which begins `{code}`)"
    what = f"{which.lower()} {_VERBS[death.cause]} {where}, {level}."
    summary = " ".join(filter(None, [what, saved, "`%memguard why` has more."]))
    return Card("memguard", summary, quiet=True)


def account(death: Death, *, which: str, restarted: bool, remarks: tuple[str, ...] = ()) -> Card:
    """The card that explains a death in full.

    ``which`` names the kernel, and ``restarted`` says that the machine has restarted since.
    """
    cell, for_memory = death.cell, death.cause in ("memory", "probably memory")
    after = f" after {format_seconds(cell.seconds)}" if cell else ""
    gauge = None
    if cell and death.limit:
        peak = max(death.used, *(used for _, used in cell.timeline))
        before = cell.timeline[0][1]
        gauge = Gauge(
            death.limit, before, now=death.used, peak=peak, timeline=cell.timeline, died=True
        )
    notes = (_evidence(death, restarted), _climb(cell), _holders(death), _guarding(death), *remarks)
    return Card(
        f"{which} {_VERBS[death.cause]}",
        f"{_where(death)}{after}, {_level(death)}{_when(death.time)}.",
        "danger" if for_memory else "warning",
        gauge=gauge,
        rows=_rows(cell) if cell else (),
        notes=tuple(filter(None, notes)),
        advice=(_PROTECT,) if for_memory and cell and not cell.guard_limit else (),
    )


def _where(death: Death) -> str:
    if death.cell is None:
        return "between cells"
    return f"in cell [{death.cell.number}]" if death.cell.number else "in a cell"


def _level(death: Death) -> str:
    limit = f" of {format_size(death.limit)}" if death.limit else ""
    return f"with {format_size(death.used)}{limit} used"


def _when(moment: float) -> str:
    return f", {date}" if (date := on_date(moment)) else ""


def _running_line(cell: LastCell) -> str:
    lines = cell.code.split("\n")
    if cell.line and cell.line <= len(lines):
        return lines[cell.line - 1]
    return next((text for text in lines if text.strip() and not text.startswith("%%")), "")


def _rows(cell: LastCell) -> tuple[Row, ...]:
    """The lines around the statement that was running."""
    lines = [pair for pair in enumerate(cell.code.split("\n"), start=1) if pair[1].strip()]
    place = next((n for n, (number, _) in enumerate(lines) if number == cell.line), 0)
    first = max(0, min(place - MOST_LINES // 3, len(lines) - MOST_LINES))
    return tuple(
        Row(number, text, "was running" * (number == cell.line), responsible=number == cell.line)
        for number, text in lines[first : first + MOST_LINES]
    )


def _evidence(death: Death, restarted: bool) -> str:
    ending, cause = death.ending, death.cause
    near = "close to the limit" if death.is_near_limit else "well below the limit"
    if ending is None:
        how = "The machine has restarted since" if restarted else "Nothing saw it end"
        return (
            f"{how}: the record just stops, as it does when a whole container or machine goes"
            f" down. Its last reading was {near}."
        )
    if ending.ended_by_guard:
        return (
            "The cell was in a call that couldn't be stopped, and was about to pass the limit."
            " memguard ended the kernel a moment early, to save its variables."
        )
    if ending.refused:
        return f"It was refused an allocation, and then crashed with {ending.signal}."
    if ending.oom_kills and cause in ("memory", "probably memory"):
        when = "at that moment" if death.cell else "since the last long cell"
        sudden = "" if death.is_near_limit else " The last of the memory went between two readings."
        return f"The system counted a kill for lack of memory {when}.{sudden * bool(death.cell)}"
    if cause == "exited":
        return (
            f"The process ended itself with status {ending.status}: by `os._exit`, in a native"
            f" library, or because its Jupyter server had gone. Memory was {near}."
        )
    if ending.signal is None:
        return f"How it ended could not be read. Memory was {near}."
    got = f"It got {ending.signal} with memory {near}"
    if ending.oom_kills == 0 and ending.signal == "SIGKILL":
        got += ", and the system counted no kill for lack of memory"
    meanings = {
        "probably memory": "Memory monitors end a process there, and some libraries crash.",
        "killed": "That points to a forced restart, a person or a scheduler, not to memory.",
        "told to end": "A restart does that when a cell doesn't answer, and so do schedulers.",
        "crash": "That points to a fault in native code, not to memory.",
    }
    return f"{got}. {meanings[cause]}"


def _climb(cell: LastCell | None) -> str:
    if cell is None or len(cell.timeline) < 2:
        return ""
    points = cell.timeline
    levels = [used for _, used in points]
    if max(levels) - min(levels) < max(10 * MB, levels[0] // 50):
        return f"Memory stayed at about {format_size(levels[-1])}."
    moments = [points[-1][0] * n / (_MARKS - 1) for n in range(1, _MARKS)]
    marks = {min(points[1:], key=lambda point: abs(point[0] - moment)) for moment in moments}
    marks.add(max(points[1:], key=lambda point: point[1]))
    steps = ", ".join(f"{format_size(used)} at {format_seconds(at)}" for at, used in sorted(marks))
    return f"Memory was {format_size(levels[0])} at the start, {steps}."


def _holders(death: Death) -> str:
    if not death.limit:
        return ""
    limit = f"The limit came from {death.source}"
    if death.others > death.limit // 20:
        limit += f", less {format_size(death.others)} that other processes held"
    if death.workers < _IDLE_WORKERS:
        return f"{limit}."
    kernel, workers = format_size(death.kernel), format_size(death.workers)
    return f"{limit}. The kernel itself held {kernel}, and the processes under it {workers}."


def _guarding(death: Death) -> str:
    if death.cell is None or not death.cell.guard_limit:
        return ""
    guarded = f"The cell was guarded, with a limit of {format_size(death.cell.guard_limit)}."
    if not (death.cause == "crash" or (death.ending and death.ending.refused)):
        return guarded
    return (
        f"{guarded} Some libraries crash when the guard refuses them memory:"
        " `%%memguard --watch-only` refuses nothing."
    )
