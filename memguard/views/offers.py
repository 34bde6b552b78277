"""Fixes as diffs against the user's cell."""

from __future__ import annotations

import difflib
import zlib

from memguard.cells.editing import STEP
from memguard.records import Fix, Forecast
from memguard.sizes import format_size
from memguard.views.model import Offer

_FEW_LINES = 2


def offers_of(forecast: Forecast, magic: str | None) -> tuple[Offer, ...]:
    return tuple(
        offer_of(fix, forecast.code, number, cell_for(fix, magic), forecast.budget.free)
        for number, fix in enumerate(forecast.fixes, start=1)
    )


def cell_for(fix: Fix, magic: str | None) -> str:
    """The text of a new cell that holds the fix."""
    return f"{magic}\n{fix.code}".rstrip() if magic else fix.code.rstrip()


def card_id(forecast: Forecast, magic: str | None) -> str:
    """What `%memguard fix` knows a card by.

    It comes from the fixes themselves, so that no later kernel can give it to other code.
    """
    cells = [cell_for(fix, magic) for fix in forecast.fixes]
    return f"{zlib.crc32(ascii(cells).encode()):08x}"[:6]


def offer_of(
    fix: Fix, original: str, number: int | None = None, cell: str = "", free: int = 0
) -> Offer:
    return Offer(
        number=number,
        title=fix.title,
        peak=format_size(fix.peak),
        fit="fits" if fix.fits else "may fit" if fix.peak < free else "doesn't fit",
        exact=fix.exact,
        # An exact fix can have a caveat too, about something other than the result.
        result="; ".join(filter(None, ["same result" if fix.exact else "", fix.caveat])),
        diff=diff(original, fix.code),
        cell=cell,
    )


def _is_only_indented(old: list[str], new: list[str]) -> bool:
    """Whether many lines have been put in a block, and none has changed or been added below."""
    indented = [line for line in old if line and STEP + line in new and line not in new]
    is_whole = all(line in new or STEP + line in new for line in old)
    return is_whole and len(indented) > _FEW_LINES and len(new) <= len(old) + 2


def diff(before: str, after: str) -> tuple[tuple[str, str], ...]:
    """The changed lines. Between two changes, one unchanged line is shown and more are a gap."""
    old, new = before.rstrip().splitlines(), after.rstrip().splitlines()
    if not old:
        return tuple((" ", line) for line in new)
    if _is_only_indented(old, new):
        added = [line for line in new if line not in old and line.removeprefix(STEP) not in old]
        first = next(line for line in new if line not in old and line not in added)
        above = [("+", line) for line in added if new.index(line) < new.index(first)]
        return (*above, (" ", first), ("…", ""))
    lines: list[tuple[str, str]] = []
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for index, (kind, old_start, old_end, new_start, new_end) in enumerate(blocks):
        if kind != "equal":
            lines += [("-", line) for line in old[old_start:old_end]]
            lines += [("+", line) for line in new[new_start:new_end]]
        elif 0 < index < len(blocks) - 1:
            lines.append((" ", old[old_start]) if old_end - old_start == 1 else ("…", ""))
    return tuple(lines)
