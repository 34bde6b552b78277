"""A call, operator or subscript as the rules see it, and what a rule may say about it."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.rehearsal.findings import Amount, Evidence
from memguard.rehearsal.numbers import plain

# What a rule returns to leave a call to the next rule, or to plain measurement.
PASS: Any = object()
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_FUNCTIONS = (*_METHODS, type, types.FunctionType, types.MethodDescriptorType)


def _is_compiled_function(kind: type) -> bool:
    return (
        kind.__module__ == "numpy" or "cython_function" in kind.__name__ or "cache" in kind.__name__
    )


@dataclass(frozen=True)
class Call:
    """For an operator or subscript, ``name`` is the dunder and the receiver is ``args[0]`` too."""

    site: int
    function: Callable[..., Any]
    # The module that defines the function, or the receiver's type.
    module: str
    name: str
    receiver: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, site: int, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if function is open or (
            type(function) is types.FunctionType and function.__code__.co_name == "_modified_open"
        ):
            # The containment and IPython each put a function of their own in its place.
            return cls(site, function, "io", "open", None, args, kwargs)
        kind = type(function)
        # Only a real function is asked for its name: an object may answer to any attribute.
        if not isinstance(function, _FUNCTIONS) and not _is_compiled_function(kind):
            return cls(site, function, kind.__module__, "__call__", function, args, kwargs)
        receiver = getattr(function, "__self__", None) if isinstance(function, _METHODS) else None
        if receiver is None or isinstance(receiver, types.ModuleType):
            receiver, module = None, getattr(function, "__module__", None) or kind.__module__
        else:
            module = (receiver if isinstance(receiver, type) else type(receiver)).__module__
        name = getattr(function, "__name__", "__call__")
        return cls(site, function, module, name, receiver, args, kwargs)

    @property
    def library(self) -> str:
        return self.module.partition(".")[0].lstrip("_")

    def argument(self, position: int | None, keyword: str, default: Any = None) -> Any:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default)

    def with_argument(self, position: int | None, keyword: str, value: Any) -> Call:
        if position is not None and position < len(self.args):
            return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))
        return replace(self, kwargs={**self.kwargs, keyword: value})

    def on(self, receiver: Any) -> Call:
        """The same method call on another receiver."""
        return replace(self, function=getattr(receiver, self.name), receiver=receiver)

    def operands(self) -> Iterator[Any]:
        if self.receiver is not None and not (self.args and self.args[0] is self.receiver):
            yield self.receiver
        yield from self.args
        yield from self.kwargs.values()

    def run(self) -> Any:
        keywords = {name: plain(value) for name, value in self.kwargs.items()}
        return self.function(*map(plain, self.args), **keywords)


@dataclass
class Ruling:
    """What a sample can't tell about one call. Everything left out is measured."""

    # Runs in place of the call.
    run: Callable[[], Any] | None = None
    # The result's full length along each axis; None for an axis that is to be inferred.
    shape: tuple[float | None, ...] | Callable[[Any], tuple[float | None, ...]] = ()
    doubt: float = 1
    # Replaces the measured working memory, or is added to it.
    working: Amount | None = None
    extra_working: Amount = field(default_factory=Amount)
    # The share of the working memory that is likely to be written to. The rest is fresh zeros.
    written: float = 1
    # The measured working memory and loose growth stand for this many times as much.
    ratio: float | None = None
    # The working memory grows as the result does, whatever went in.
    by_result: bool = False
    # The share of the working memory that is for a whole table, where no other run can tell.
    fixed_share: float = 0
    # The rows of the sample that pandas sizes a hash table for, and the real table's bytes.
    hashing: tuple[int, float] | None = None
    # The result is only reserved, as `np.zeros` is.
    untouched: bool = False
    cause: str = ""
    basis: str = ""
    evidence: Evidence = Evidence.SAMPLE
    facts: dict[str, object] = field(default_factory=dict)


Rule = Callable[[Call, Any], Any]
# The libraries and the names of the calls that a rule is for, each separated by spaces.
Rules = list[tuple[str, str, Rule]]
