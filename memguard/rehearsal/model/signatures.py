"""Finds the names and the order of a function's parameters."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

# The first parameters of functions and methods that have no signature, or only `*args`, in some
# version of their library.
_FUNCTIONS = {
    ("io", "open"): "file mode buffering",
    ("numpy", "arange"): "start stop step",
    ("numpy", "array"): "object dtype",
    ("numpy", "asarray"): "a dtype",
    ("numpy", "concatenate"): "arrays axis",
    ("numpy", "empty"): "shape",
    ("numpy", "ndarray"): "shape",
    ("numpy", "ranf"): "size",
    ("numpy", "repeat"): "a repeats axis",
    ("numpy", "sample"): "size",
    ("numpy", "zeros"): "shape",
    ("tqdm", "tqdm"): "iterable",
    ("tqdm", "tqdm_asyncio"): "iterable",
    ("tqdm", "tqdm_notebook"): "iterable",
}
_METHODS = {
    ("numpy", "astype"): "dtype",
    ("numpy", "repeat"): "repeats axis",
    ("numpy", "take"): "indices axis",
    ("pandas", "rolling"): "window min_periods",
}


@dataclass(frozen=True)
class Parameters:
    """A function's parameters, without its receiver. The default is for an unknown function."""

    positional: tuple[str, ...] = ()
    keyword_only: tuple[str, ...] = ()
    any_keyword: bool = True


_known: dict[Any, Parameters] = {}


def parameters_of(function: Any, library: str, name: str, receiver: Any) -> Parameters:
    if declared := (_FUNCTIONS if receiver is None else _METHODS).get((library, name)):
        return Parameters(tuple(declared.split()))
    key = function
    if receiver is not None:
        # A bound method as the key would keep its receiver alive.
        owner = receiver if isinstance(receiver, type) else type(receiver)
        key = function.__func__ if inspect.ismethod(function) else (owner, name)
    if key not in _known:
        _known[key] = _from_signature(function)
    return _known[key]


def _from_signature(function: Any) -> Parameters:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return Parameters()
    return Parameters(
        tuple(p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        tuple(p.name for p in listed if p.kind is p.KEYWORD_ONLY),
        any(p.kind is p.VAR_KEYWORD for p in listed),
    )
