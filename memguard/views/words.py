"""Figures as every view words them."""

from __future__ import annotations

import time
from contextlib import suppress

from memguard.sizes import MB, format_size

MOST_NAMES = 5


def listed(items: list[str], most: int = MOST_NAMES) -> str:
    """``a, b and c``, with a count in place of those beyond ``most``."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def format_growth(size: int) -> str:
    """A growth in words. Below a megabyte it is only noise, and gets no figure."""
    return format_size(size) if size >= MB else "under 1 MB"


def format_seconds(seconds: float) -> str:
    if seconds < 0.995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def on_date(moment: float) -> str:
    """As in "on 03 May 2026 at 14:05"; empty for a time that this system can't show."""
    with suppress(OverflowError, OSError, ValueError):
        return time.strftime("on %d %b %Y at %H:%M", time.localtime(moment))
    return ""
