"""Sizes as people write and read them."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from memguard.errors import OptionError

MB = 10**6
GB = 10**9

FORMS = (
    "8GB, 1.5 GiB, 512Mi, 4g, a whole number of bytes, 80% of the detected limit,"
    " or +500MB above what is used now"
)

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS[f"{_letter}b"] = 1000**_power
    _UNITS |= dict.fromkeys([_letter, f"{_letter}i", f"{_letter}ib"], 1024**_power)

_SIZE = re.compile(r"(\+)?\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]{0,3}|%)", re.ASCII)


@dataclass(frozen=True)
class SizeSpec:
    """A parsed SIZE: bytes, bytes above what is used, or a share of the detected limit."""

    kind: Literal["bytes", "above", "share"]
    amount: Fraction

    def resolve(self, *, detected: int, used: int) -> int:
        """The limit in bytes, given the detected limit and what is used now."""
        if self.kind == "share":
            return int(self.amount * detected)
        return int(self.amount) + (used if self.kind == "above" else 0)


def parse_size(size: object) -> SizeSpec:
    """Read a SIZE, or raise an ``OptionError`` that shows the forms."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) > 0:
        return SizeSpec("bytes", Fraction(int(size)))
    match = _SIZE.fullmatch(size.strip().lower()) if isinstance(size, str) else None
    if match:
        above, amount, unit = bool(match[1]), Fraction(match[2]), match[3]
        if unit == "%" and not above and 0 < amount <= 100:
            return SizeSpec("share", amount / 100)
        # "1.5" with no unit is more likely a slip for 1.5GB than a byte and a half.
        whole = _UNITS.get(unit) != 1 or amount.denominator == 1
        if unit in _UNITS and whole and amount * _UNITS[unit] >= 1:
            return SizeSpec("above" if above else "bytes", amount * _UNITS[unit])
    raise OptionError(f"{repr(size)[:60]} is not a size. Write it like {FORMS}.")


def format_size(size: float) -> str:
    """Bytes in decimal units, to three figures at most: ``49 GB``, ``16.3 GB``, ``640 MB``."""
    for unit, factor in (("PB", 10**15), ("TB", 10**12), ("GB", GB), ("MB", MB), ("kB", 1000)):
        if abs(size) >= factor * 0.9995:
            value = size / factor
            digits = 0 if abs(value) >= (99.95 if factor >= GB else 9.95) else 1
            return f"{value:,.{digits}f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
