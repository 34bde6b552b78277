"""Orders and weighs the files that a loop goes over, whose first few may be unlike the rest."""

from __future__ import annotations

import math
import os
from typing import Any

from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.sampling.scale import GOLDEN_RATIO
from memguard.words import names

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
# What these give of a file doesn't depend on its size.
_CUT_TO_SIZE = names("resize thumbnail crop head load_img")
_MOST_SIZES = 500
_MANY = 32
_MOST_NAMES = 100_000


class SizeCuts:
    """Counts a run's calls that cut data to a stated size, so a loop can tell if it made any."""

    count = 0

    def note(self, call: Call) -> None:
        self.count += call.name in _CUT_TO_SIZE or call.kwargs.get("nrows") is not None


def as_paths(iterable: Any) -> list[Any] | None:
    """A list of files, in an order whose every beginning is spread over all of a long one."""
    if type(iterable) not in (list, tuple) or len(iterable) < 4:
        return None
    if not all(isinstance(end, str | os.PathLike) for end in (iterable[0], iterable[-1])):
        return None
    if not (os.path.isfile(iterable[0]) and os.path.isfile(iterable[-1])):
        return None
    if len(iterable) <= _MANY:
        return list(iterable)
    order = sorted(range(len(iterable)), key=lambda place: place * GOLDEN_RATIO % 1)
    return [iterable[place] for place in order]


def paths_named_by(iterable: Any, used: list[str]) -> list[str] | None:
    """The files behind bare names, going by the path that the first round made of the first."""
    if type(iterable) not in (list, tuple, range) or not 4 <= len(iterable) <= _MOST_NAMES:
        return None
    if not isinstance(iterable[0], str | int | os.PathLike):
        return None
    for path in used:
        before, name, after = path.rpartition(str(iterable[0])) if str(iterable[0]) else ("",) * 3
        if name and os.path.isfile(path) and os.path.isfile(f"{before}{iterable[-1]}{after}"):
            return [f"{before}{item}{after}" for item in iterable]
    return None


def size_ratio(seen: list[Any], rest: list[Any]) -> float:
    """How many times larger the files that are left are than those that were read, on average."""
    if not rest:
        return 1
    if str(seen[0]).lower().endswith(_IMAGES):
        from memguard.sources.images import pixel_ratio

        return pixel_ratio(seen, rest) or 1
    try:
        read, left = (
            sum(map(os.path.getsize, paths)) / len(paths)
            for paths in (seen[:_MOST_SIZES], rest[:: math.ceil(len(rest) / _MOST_SIZES)])
        )
    except (OSError, TypeError):
        return 1
    return left / read if read else 1
