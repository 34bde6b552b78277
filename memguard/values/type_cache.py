"""Caches facts about a type, since a walk asks for them at every object."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

Fact = TypeVar("Fact")


def per_type(function: Callable[[type], Fact]) -> Callable[[type], Fact]:
    """By id and weakly: a class may be unhashable, or have data of the user's as an attribute."""
    known: dict[int, tuple[Fact, object]] = {}

    @functools.wraps(function)
    def recall(kind: type) -> Fact:
        if (key := id(kind)) not in known:
            known[key] = function(kind), weakref.ref(kind, lambda _: known.pop(key, None))
        return known[key][0]

    return recall
