"""Finds what a function can reach, and which of those objects could grow as it is called."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import math
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memguard.cells.functions import global_names, is_own, own_functions_of
from memguard.rehearsal.model.details import HolderKind
from memguard.rehearsal.model.rule_sets import WordStore, rule_sets
from memguard.rehearsal.model.sites import TRACER
from memguard.values.objects import object_bytes

_MOST_REACHED = 400
_SMALL_CONTAINER = 8
_NEWEST = 32
# What an entry takes beside its objects, in an `lru_cache` and in a list.
_CACHE_LINK, _LIST_SLOT = 40, 9


@dataclass(frozen=True, eq=False)
class Holder:
    """An object that may grow as a function is called, under the name that reaches it."""

    name: str
    kind: HolderKind
    value: Any
    # Set where the kind is "words".
    store: WordStore | None = None

    def length(self) -> int:
        if self.store:
            return self.store.length(self.value)
        return int(self.value.cache_info().currsize) if self.kind == "cache" else len(self.value)

    @property
    def label(self) -> str:
        return f"{self.name}.{self.store.attribute}" if self.store else self.name

    @property
    def most(self) -> float:
        cache = self.kind == "cache"
        bound = self.value.cache_info().maxsize if cache else getattr(self.value, "maxlen", None)
        return math.inf if bound is None else bound

    def table_bytes(self) -> int:
        """The bytes of its hash table, which grows in leaps."""
        return sys.getsizeof(self.value) if self.kind == "keys" else 0

    def entry_bytes(self) -> float:
        """What an entry takes, judged by the newest."""
        if self.store:
            return self.store.entry_bytes
        if self.kind == "cache":
            held = [part for part in gc.get_referents(self.value) if not callable(part)]
            entries = max((part for part in held if type(part) is dict), key=len)
            # A bounded cache shows its results apart from their keys.
            parts = [*itertools.islice(reversed(entries.items()), _NEWEST), *held[: 2 * _NEWEST]]
            parts = [part for part in parts if type(part) is not dict or part is not entries]
            return _CACHE_LINK + object_bytes(parts) / max(min(self.length(), _NEWEST), 1)
        if self.kind == "items":
            newest = list(itertools.islice(reversed(self.value), _NEWEST))
            return _LIST_SLOT + object_bytes(newest) / max(len(newest), 1)
        keys = self.some_keys()
        values = [self.value[key] for key in keys] if isinstance(self.value, dict) else []
        # Small numbers are shared.
        own = [value for value in values if type(value) is not int or value > 256]
        return object_bytes([*keys, *own]) / max(len(keys), 1)

    def some_keys(self) -> list[Any]:
        if self.kind != "keys":
            return []
        newest = reversed(self.value) if isinstance(self.value, dict) else self.value
        return list(itertools.islice(newest, _NEWEST))


def word_store_of(value: object) -> WordStore | None:
    """How the value keeps the words that it meets, if an adapter knows that it does."""
    stores = (rules.word_store for rules in rule_sets())
    return next((store for store in stores if store and store.matches(value)), None)


def holders_among(values: dict[str, Any]) -> list[Holder]:
    return [
        Holder(name, kind, value, word_store_of(value))
        for name, value in values.items()
        if (kind := _kind(value))
    ]


def _kind(value: object) -> HolderKind | None:
    if issubclass(type(value), dict | set):
        return "keys"
    if issubclass(type(value), list | collections.deque):
        return "items"
    if type(value).__name__ == "_lru_cache_wrapper":
        return "cache"
    return "words" if word_store_of(value) else None


def reached_from(roots: dict[str, Any]) -> dict[str, Any]:
    """Values by the shortest name that leads to them, through the user's functions and objects."""
    waiting = collections.deque(roots.items())
    found: dict[int, tuple[str, Any]] = {}
    while waiting and len(found) < _MOST_REACHED:
        name, value = waiting.popleft()
        if id(value) not in found and name != TRACER:
            found[id(value)] = name, value
            waiting.extend(_parts(name, value))
    reached: dict[str, Any] = {}
    for name, value in found.values():
        reached[f"{name} ({len(reached)})" if name in reached else name] = value
    return reached


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = isinstance(function, types.FunctionType | types.MethodType | types.BuiltinFunctionType)
    if named or _kind(function) == "cache":
        return str(function.__name__)
    scopes = [method.__globals__ for method in own_functions_of(function)]
    for scope in (*scopes[:1], vars(sys.modules["__main__"])):
        for name, value in scope.items():
            if value is function and not name.startswith("_"):
                return name
    return type(function).__name__


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is functools.partial:
        yield name, value.func
        yield from ((f"{name}.args[{place}]", given) for place, given in enumerate(value.args))
        yield from value.keywords.items()
    elif kind is types.MethodType:
        yield name_of(value.__self__), value.__self__
    elif kind is types.FunctionType:
        yield from _function_parts(value)
    elif _kind(value) == "cache":
        yield f"{name}.__wrapped__", value.__wrapped__
    elif kind is dict and len(value) <= _SMALL_CONTAINER:
        yield from ((f"{name}[{key!r}]", part) for key, part in value.items() if type(key) is str)
    elif (methods := list(own_functions_of(value))) or kind is types.SimpleNamespace:
        held = {**vars(kind), **getattr(value, "__dict__", {})}
        yield from ((f"{name}.{key}", part) for key, part in held.items() if key[:2] != "__")
        yield from ((method.__name__, method) for method in methods)


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if wrapped := getattr(function, "__wrapped__", None):
        yield function.__name__, wrapped
    if not is_own(function):
        return
    code, scope = function.__code__, function.__globals__
    yield from ((name, scope[name]) for name in sorted(global_names(code)) if name in scope)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from ((f"{function.__name__}.{key}", part) for key, part in vars(function).items())
