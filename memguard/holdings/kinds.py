"""Facts about a type are worked out once, since a walk asks for them at every object."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

Fact = TypeVar("Fact")


def per_type(function: Callable[[type], Fact]) -> Callable[[type], Fact]:
    return functools.lru_cache(maxsize=2048)(function)
