"""A call, operator or subscript as the rules see it, and what a rule may say about it."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.rehearsal.model.findings import ByteRange, Evidence
from memguard.rehearsal.model.scaled_numbers import plain
from memguard.rehearsal.model.signatures import Parameters, parameters_of

# A parameter's name, or each name that it has in different functions or versions.
Name = str | tuple[str, ...]
# What a rule returns to leave a call to the next rule, or to plain measurement.
PASS: Any = object()
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_FUNCTIONS = (*_METHODS, type, types.FunctionType, types.MethodDescriptorType)


class CannotTell(Exception):
    """A rule can't size this form of its call, which is then measured with a wide range."""


def _is_compiled_function(kind: type) -> bool:
    return (
        kind.__module__ in ("numpy", "nanobind")
        or "cython_function" in kind.__name__
        or "cache" in kind.__name__
    )


@dataclass(frozen=True)
class Call:
    """A call that the cell is about to make.

    For an operator or subscript, ``name`` is the dunder and the receiver is ``args[0]`` too.
    """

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
        is_method = isinstance(function, _METHODS) or kind.__module__ == "nanobind"
        receiver = getattr(function, "__self__", None) if is_method else None
        if receiver is None or isinstance(receiver, types.ModuleType):
            receiver, module = None, getattr(function, "__module__", None) or kind.__module__
        else:
            module = (receiver if isinstance(receiver, type) else type(receiver)).__module__
        name = getattr(function, "__name__", "__call__")
        return cls(site, function, module, name, receiver, args, kwargs)

    @property
    def library(self) -> str:
        return self.module.partition(".")[0].lstrip("_")

    def argument(self, name: Name, default: Any = None) -> Any:
        """What the call gives for a parameter, by position or by keyword, or else ``default``.

        Raises ``CannotTell`` where the function's signature doesn't say which argument that is.
        """
        place = self._place_of(name)
        return self.args[place] if isinstance(place, int) else self.kwargs.get(place, default)

    def optional_argument(self, name: Name, default: Any = None) -> Any:
        """The same for a parameter that only some of a rule's functions have."""
        try:
            return self.argument(name, default)
        except CannotTell:
            return default

    def first_argument(self) -> Any:
        """What the call gives for the first parameter, whatever its name; or else None."""
        if self.args:
            return self.args[0]
        names = self._parameters().positional if self.kwargs else ()
        return self.kwargs.get(names[0]) if names else None

    def with_argument(self, name: Name, value: Any) -> Call:
        """The same call with another value for one parameter."""
        place = self._place_of(name)
        if isinstance(place, int):
            return replace(self, args=(*self.args[:place], value, *self.args[place + 1 :]))
        return replace(self, kwargs={**self.kwargs, place: value})

    def _parameters(self) -> Parameters:
        return parameters_of(self.function, self.library, self.name, self.receiver)

    def _place_of(self, name: Name) -> int | str:
        """A parameter's position in ``args``, or else the keyword that gives it."""
        names = (name,) if isinstance(name, str) else name
        given = next((each for each in names if each in self.kwargs), None)
        if given or not self.args:
            return given or names[0]
        parameters = self._parameters()
        for each in names:
            if each in parameters.positional[: len(self.args)]:
                return parameters.positional.index(each)
            if each in parameters.positional or each in parameters.keyword_only:
                return each
        if parameters.any_keyword and len(self.args) <= len(parameters.positional):
            return names[0]
        raise CannotTell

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
class SizeOverride:
    """What a sample can't tell about one call. Everything left out is measured."""

    # Runs in place of the call.
    run: Callable[[], Any] | None = None
    # The result's full length along each axis; None for an axis that is to be inferred.
    shape: tuple[float | None, ...] | Callable[[Any], tuple[float | None, ...]] = ()
    error_factor: float = 1
    # Replaces the measured working memory, or is added to it.
    working: ByteRange | None = None
    extra_working: ByteRange = field(default_factory=ByteRange)
    # The share of the working memory that is likely to be written to. The rest is fresh zeros.
    written: float = 1
    # The measured working memory and kept Python objects stand for this many times as much.
    ratio: float | None = None
    # The working memory grows as the result does, whatever went in.
    by_result: bool = False
    # The share of the working memory that is for a whole table, where no other run can tell.
    fixed_share: float = 0
    # The rows of the sample that pandas sizes a hash table for, and the real table's bytes.
    hashing: tuple[int, float] | None = None
    # It works row by row, so its working memory can't grow with the square of the rows.
    by_row: bool = False
    # The result is only reserved, as `np.zeros` is.
    untouched: bool = False
    cause: str = ""
    basis: str = ""
    evidence: Evidence = Evidence.SAMPLE
    # For the rewrites: see ``details``.
    details: list[object] = field(default_factory=list)


# Takes the call and the ``RunContext``. Returns a ``SizeOverride``, ``PASS`` or the call's value.
Rule = Callable[[Call, Any], Any]
# The libraries and the names of the calls that a rule is for, each separated by spaces.
Rules = list[tuple[str, str, Rule]]
