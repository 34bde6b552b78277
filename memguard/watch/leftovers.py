"""What a stopped run leaves bound to names, and releasing the rest."""

from __future__ import annotations

import gc
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

from memguard.host import native

# Only these exactly, since the length of a subclass is anyone's code.
_CONTAINERS = frozenset(
    map(id, (list, set, deque, bytearray, dict, Counter, OrderedDict, defaultdict))
)
_WORTH_LISTING = 10**6
_MOST_LISTED = 8


class Snapshot:
    """What each name is bound to. It is taken before every guarded cell, so its loops are C's."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        variables = dict(variables)
        values = list(variables.values())
        self._names, self._ids = list(variables), list(map(id, values))
        self._sized = list(map(_CONTAINERS.__contains__, map(id, map(type, values))))
        self._lengths = list(map(len, compress(values, self._sized)))

    def states(self) -> dict[str, tuple[int, int]]:
        lengths, rows = iter(self._lengths), zip(self._names, self._ids, self._sized, strict=True)
        return {name: (key, next(lengths) if sized else 0) for name, key, sized in rows}


def partial_results(variables: Mapping[str, Any], before: Snapshot) -> tuple[tuple[str, int], ...]:
    """The names that were bound or grew since ``before``, with their sizes, largest first."""
    from memguard.holdings import size_of

    earlier, found = before.states(), []
    for name, state in Snapshot(variables).states().items():
        is_history = not isinstance(name, str) or name.startswith("_") or name in ("In", "Out")
        if not is_history and earlier.get(name) != state:
            # The objects may be half built.
            with suppress(Exception):
                found.append((name, size_of(variables[name])))
    found.sort(key=lambda pair: -pair[1])
    return tuple(pair for pair in found[:_MOST_LISTED] if pair[1] >= _WORTH_LISTING)


def release(errors: Iterable[BaseException]) -> None:
    """Free the temporaries that these errors' frames hold."""
    for error in errors:
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    native.release_unused()
