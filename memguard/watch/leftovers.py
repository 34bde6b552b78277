"""What a stopped run leaves bound to names, and releasing the rest."""

from __future__ import annotations

import gc
import itertools
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from memguard.host import native

_CONTAINERS: tuple[Any, ...] = (list, set, deque, dict, bytearray)
_WORTH_LISTING = 10**6
_MOST_LISTED = 8


class Snapshot(NamedTuple):
    ids: dict[str, int]
    lengths: dict[str, int]


def snapshot(variables: Mapping[str, Any]) -> Snapshot:
    """Taken before every guarded cell, so the work for each name is kept in C."""
    variables = dict(variables)
    kinds = list(map(type, variables.values()))
    distinct = dict(zip(map(id, kinds), kinds, strict=True))
    sized = {key: length for key, kind in distinct.items() if (length := _length_of(kind))}
    containers = itertools.compress(variables.items(), map(sized.get, map(id, kinds)))
    return Snapshot(
        dict(zip(variables, map(id, variables.values()), strict=True)),
        {name: sized[id(type(value))](value) for name, value in containers},
    )


def partial_results(variables: Mapping[str, Any], before: Snapshot) -> tuple[tuple[str, int], ...]:
    """The names that were bound or grew since ``before``, with their sizes, largest first."""
    from memguard.holdings import size_of

    variables, found = dict(variables), []
    now = snapshot(variables)
    for name, value in variables.items():
        is_history = not isinstance(name, str) or name.startswith("_") or name in ("In", "Out")
        has_changed = any(
            old.get(name) != new.get(name) for old, new in zip(before, now, strict=True)
        )
        if has_changed and not is_history:
            # The objects may be half built.
            with suppress(Exception):
                found.append((name, size_of(value)))
    found.sort(key=lambda pair: -pair[1])
    return tuple(pair for pair in found[:_MOST_LISTED] if pair[1] >= _WORTH_LISTING)


def release(errors: Iterable[BaseException]) -> None:
    """Free the temporaries that these errors' frames hold."""
    for error in errors:
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    native.release_unused()


def _length_of(kind: type) -> Callable[[Any], int] | None:
    """The built-in container's own, since a subclass's is anyone's code."""
    return next((base.__len__ for base in _CONTAINERS if issubclass(kind, base)), None)
