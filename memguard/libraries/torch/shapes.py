"""Finds what an operator would return, by running it on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memguard.libraries.torch import compat
from memguard.libraries.torch.storages import Layout
from memguard.rehearsal.measuring.ledger import Ledger
from memguard.rehearsal.model.findings import ByteRange


class Output(NamedTuple):
    layout: Layout
    # Its place among the operator's tensors, if it is one of them that is written to.
    operand: int | None


def mapped(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """The value, with the function applied to all of that kind in it or in its sequences."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(mapped(function, kind, item) for item in value)
    return value


def all_in(value: Any, kind: type = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, kind, value)
    return found


class Shapes:
    """Remembers the answers, since a loop asks the same in every round."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[Any, Any] = {}

    def outputs(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result with an ``Output`` for each tensor; NotImplemented if unknown."""
        given = (args, tuple(kwargs.values()))
        if compat.describe(function).is_pointwise:
            # An optimizer's step sizes change in every round.
            given = mapped(type, float, given)
        key = function, tuple(kwargs), mapped(_described, torch.Tensor | int | float, given)
        if key not in self._known:
            loose = self._ledger.loose()
            try:
                self._known[key] = _on_meta(function, args, kwargs)
            except Exception:
                self._known[key] = NotImplemented
            # What the meta device imports and caches is not the cell's.
            self._ledger.add_unseen(ByteRange.within(loose - self._ledger.loose()))
        return self._known[key]


def _described(value: Any) -> Any:
    """Numbers go with their types, since 1 equals 1.0 but gives another dtype."""
    return Layout.of(value) if isinstance(value, torch.Tensor) else (value, type(value))


def _on_meta(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator, places = compat.describe(function), dict[int, int]()

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, torch.Tensor):
            value = Layout.of(value).on_meta()
            places[id(value)] = len(places)
        return value

    def output(tensor: torch.Tensor) -> Output:
        if tensor.layout is not torch.strided:
            raise NotImplementedError
        return Output(Layout.of(tensor), places.get(id(tensor)) if operator.writes else None)

    args, kwargs = tuple(map(moved, args)), {name: moved(each) for name, each in kwargs.items()}
    if operator.takes_device:
        kwargs["device"] = torch.device("meta")
    with compat.without_compiler():
        return mapped(output, torch.Tensor, function(*args, **kwargs))
