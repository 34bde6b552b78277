"""The fix "Run it on disk": the cell as it is, in a ``with memguard.spill():`` block."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import warnings
from dataclasses import replace
from typing import Any

from memguard import spilling, watch
from memguard.adapters import SMALLEST_SPILLED
from memguard.cells.editing import STEP, Edit, literal
from memguard.cells.parsing import ipython_call, parse_python
from memguard.fixes.candidates import Candidate, unsized_steps
from memguard.fixes.proposal import joined
from memguard.fixes.script import Script
from memguard.records import NO_KNOWN_END, Fix, Forecast
from memguard.rehearsal.model.findings import ByteRange
from memguard.sizes import format_size
from memguard.spilling.forecasts import StoppedRun

TITLE = "Run it on disk"
_SPEED = "it is slower, and far slower if it jumps about in data that doesn't fit"
_UNSIZED = "what can't be sized is taken to be arrays"
_MAY_STOP = "Python's objects stay in RAM, and it is stopped if they are too many"
_FILLS_THE_DISK = "a loop that never ends fills the disk too, and is stopped then"
# The most of a cell's memory that may be of other kinds.
_MOSTLY = 0.5
# How far too low the figures for RAM and for the disk may be, as factors.
_RAM_ERROR, _DISK_ERROR = 1.25, 1.2
# A last line that adds less than this share of the free memory can stay outside the block.
_LIGHT_SHARE = 0.02
_TEXTS = (ast.Constant, ast.JoinedStr)
_OPENING = re.compile(r"^with (\w+)\.spill\(\):$", re.MULTILINE)
_PLAIN = (ast.Name, ast.Constant, ast.Tuple)
_PRINT = "builtins.print"


def fix_for(base: Candidate, namespace: dict[str, Any], stopped: StoppedRun | None) -> Fix | None:
    """The fix for a cell whose memory is mostly large arrays, if this system can spill."""
    forecast, free = base.forecast, base.forecast.budget.free
    unsized = bool(unsized_steps(forecast))
    is_spilled = any(sizing.spills for sizing in base.findings.sizings.values())
    if is_spilled or not (stopped or (_has_arrays(base) and (unsized or not base.fits))):
        return None
    taken = max(forecast.peak, stopped.taken if stopped else 0)
    at_least = unsized or taken > forecast.high
    others = _in_ram(base, stopped, at_least=at_least)
    peak = round(spilling.allowance(free) + others.best)
    if others.low > taken * _MOSTLY or peak >= free or (room := spilling.disk_room()) is None:
        return None
    script = base.script_for(namespace)
    if not (edits := _edits(script)) or not _compiles(code := script.rewritten(edits)):
        return None
    on_disk = max(taken - peak, 0)
    is_sure = spilling.allowance(free) + others.high * _RAM_ERROR <= free - watch.reserve(free)
    is_endless = _keeps_growing(forecast)
    return Fix(
        title=f"{base.fix().title}, and {TITLE.lower()}" if base.applied else TITLE,
        code=code,
        peak=peak,
        exact=True,
        caveat=joined(
            *(proposal.warning for _, proposal in base.applied),
            _space(on_disk, room, at_least=at_least),
            _SPEED,
            _UNSIZED * (unsized and not stopped),
            _MAY_STOP * (not is_sure),
            _FILLS_THE_DISK * is_endless,
        ),
        fits=is_sure and not is_endless and on_disk * _DISK_ERROR <= room,
    )


def _keeps_growing(forecast: Forecast) -> bool:
    """Whether a loop with no known end has passed what is free within the rehearsal."""
    has_no_end = any(step.basis.endswith(NO_KNOWN_END) for step in unsized_steps(forecast))
    return has_no_end and forecast.peak > forecast.budget.free


def _in_ram(base: Candidate, stopped: StoppedRun | None, *, at_least: bool) -> ByteRange:
    """What can't be spilled, by the rehearsal and by a stopped run."""
    parts = [sizing.in_ram for sizing in base.findings.sizings.values()]
    if stopped:
        # Where the rehearsal can't tell, the rest of the cell may add as much again.
        parts.append(ByteRange.within(stopped.in_ram * 2 if at_least else stopped.objects))
    return functools.reduce(ByteRange.at_least, parts, ByteRange())


def _space(needed: int, room: int, *, at_least: bool) -> str:
    if not needed:
        return f"the disk has {format_size(room)} free"
    amount = f"{'at least' if at_least else 'about'} {format_size(needed)}"
    only = "only " * (needed * _DISK_ERROR > room)
    return f"it needs {amount} of disk, where {only}{format_size(room)} is free"


def with_limit(fix: Fix, limit: str | int) -> Fix:
    """The fix with the limit written into it, if it spills: it does that only when RAM is short."""
    if not spills(fix):
        return fix
    guard = f".guard({literal(limit)}, rehearse=0), "
    code = _OPENING.sub(lambda m: f"with {m[1]}{guard}{m[1]}.spill():", fix.code, count=1)
    return replace(fix, code=code)


def spills(fix: Fix) -> bool:
    return fix.title.lower().endswith(TITLE.lower())


def _has_arrays(base: Candidate) -> bool:
    """Whether a cell that could be sized only in part may be working with large arrays."""
    return base.forecast.peak > SMALLEST_SPILLED or bool(base.findings.observations)


def _compiles(code: str) -> bool:
    """IPython compiles a cell's statements one by one, which allows more than a block does."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for statement in parse_python(code).body:
                compile(ast.Module([statement], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        return False
    return True


def _edits(script: Script) -> list[Edit]:
    """Indent all but the first imports. The last line's value is still shown."""
    body = list(itertools.dropwhile(lambda each: _is_import(script, each), script.body))
    if not body:
        return []
    last, after = body[-1], []
    if _is_shown(script, last):
        if len(body) > 1 and script.stands_alone(last) and _is_light(script):
            body.pop()
        else:
            name, end = script.fresh("result"), len(script.text)
            after = [Edit(script.start(last), script.start(last), f"{name} = ")]
            after.append(Edit(end, end, f"{name}\n"))
    first = min(node.lineno for node in [body[0], *getattr(body[0], "decorator_list", ())])
    in_texts = {
        line
        for node in script.parents
        if isinstance(node, _TEXTS) and _is_one_text(script, node)
        for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    lines = range(first, (body[-1].end_lineno or 0) + 1)
    starts = [script.line_start(n) for n in lines if script.lines[n - 1] and n not in in_texts]
    opening = Edit(starts[0], starts[0], f"with {script.module('memguard')}.spill():\n")
    return [opening, *(Edit(start, start, STEP) for start in starts), *after]


def _is_one_text(script: Script, node: ast.expr) -> bool:
    """Whether spaces at the start of a literal's later lines could change it."""
    text = script.of(node) if node.lineno != node.end_lineno else ""
    return any(mark in text for mark in ('"""', "'''", "\\\n"))


def _is_import(script: Script, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) and script.stands_alone(statement)


def _is_shown(script: Script, statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr) or ipython_call(statement.value):
        return False
    is_hidden = script.text[script.end(statement) :].lstrip(" \t").startswith(";")
    return not is_hidden and script.function(getattr(statement.value, "func", statement)) != _PRINT


def _is_light(script: Script) -> bool:
    """Whether the last line takes next to nothing."""
    steps, free = script.forecast.steps, script.forecast.budget.free
    if len(steps) > 1 and steps[-1].peak is not None and steps[-2].kept is not None:
        return steps[-1].peak - steps[-2].kept < free * _LIGHT_SHARE
    parts = (node for node in ast.walk(script.body[-1]) if isinstance(node, ast.expr))
    return all(isinstance(n, _PLAIN) or getattr(n, "attr", "") == "shape" for n in parts)
