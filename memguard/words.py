"""Small helpers for lists of names and for the wording of causes."""

from __future__ import annotations

import re


def names(text: str) -> frozenset[str]:
    """The words of ``text`` as a set."""
    return frozenset(text.split())


def count(number: float) -> str:
    return f"{round(number):,}"


def rough_count(number: float) -> str:
    """9.9 million, or 60,000."""
    for unit, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if number >= unit:
            return f"{number / unit:,.1f} {word}"
    return count(number)


def quoted(labels: object) -> str:
    """`store`, `week` for a label or a list of them."""
    listed = labels if isinstance(labels, list | tuple) else [labels]
    shown = ("an unnamed key" if label is None else f"`{label}`" for label in listed[:4])
    return ", ".join(shown) + (", ..." if len(listed) > 4 else "")


def shortened(code: str, width: int) -> str:
    """``code`` in at most ``width`` characters, cut between two words if it has several."""
    if len(code) <= width:
        return code
    whole_words = re.sub(r"\w+$|\W$", "", code[:width]).rstrip()
    return f"{whole_words or code[: width - 1]}…"
