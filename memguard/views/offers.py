"""Fixes as diffs against the user's cell."""

from __future__ import annotations

import difflib

from memguard.records import Fix
from memguard.sizes import format_size
from memguard.views.model import Offer


def offer_of(fix: Fix, original: str, number: int | None = None, cell: str = "") -> Offer:
    return Offer(
        number=number,
        title=fix.title,
        peak=format_size(fix.peak),
        fits=fix._fits,
        exact=fix.exact,
        # An exact fix can have a caveat too, about something other than the result.
        result="; ".join(filter(None, ["same result" if fix.exact else "", fix.caveat])),
        diff=diff(original, fix.code),
        cell=cell,
    )


def diff(before: str, after: str) -> tuple[tuple[str, str], ...]:
    """The changed lines. Between two changes, one unchanged line is shown and more are a gap."""
    old, new = before.rstrip().splitlines(), after.rstrip().splitlines()
    if not old:
        return tuple((" ", line) for line in new)
    lines: list[tuple[str, str]] = []
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for index, (kind, old_start, old_end, new_start, new_end) in enumerate(blocks):
        if kind != "equal":
            lines += [("-", line) for line in old[old_start:old_end]]
            lines += [("+", line) for line in new[new_start:new_end]]
        elif 0 < index < len(blocks) - 1:
            lines.append((" ", old[old_start]) if old_end - old_start == 1 else ("…", ""))
    return tuple(lines)
