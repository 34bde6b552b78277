"""Finds the instrumented form of the user's own functions, methods and classes."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memguard.cells.functions import REHEARSED_FILE, is_own
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.tracing.instrumenting import instrumented_function

if TYPE_CHECKING:
    from memguard.rehearsal.tracing.tracer import Tracer

_MOST_DEPTH = 60


class Callees:
    """Instruments each of the user's callables once, and limits how deeply they may nest."""

    def __init__(self, tracer: Tracer, context: RunContext) -> None:
        self._tracer = tracer
        self._context = context
        self._instrumented: dict[types.FunctionType, types.FunctionType | None] = {}
        self._cached: dict[Any, Any] = {}
        self._depth = 0

    def instrumented(self, function: Any) -> Callable[..., Any] | None:
        """What to call in place of one of the user's callables; None for a library's."""
        if type(function) is types.MethodType:
            inner = self.instrumented(function.__func__)
            return inner and functools.partial(inner, function.__self__)
        if type(function).__name__ == "_lru_cache_wrapper":
            cached: Callable[..., Any] | None = self.in_place_of(function)
            return None if cached is function else cached
        if isinstance(function, type):
            return self._constructor(function)
        if type(function) is not types.FunctionType:
            method = next((vars(base).get("__call__") for base in type(function).__mro__[:1]), None)
            return (
                self.instrumented(types.MethodType(method, function))
                if method and is_own(method)
                else None
            )
        if not is_own(function):
            # A callback that already goes through the tracer, given to a pool's stand-in.
            return function if function.__code__.co_filename == __file__ else None
        instrumented = (
            function if function.__code__.co_filename == REHEARSED_FILE else self._rebuilt(function)
        )
        return instrumented and functools.partial(self._descend, instrumented)

    def in_place_of(self, function: Any) -> Any:
        """For a cached function, a new cache around its instrumented form; any other as it is."""
        if type(function).__name__ != "_lru_cache_wrapper":
            return function
        if function not in self._cached:
            instrumented, cached = self.instrumented(function.__wrapped__), function
            if instrumented:
                cached = functools.lru_cache(**function.cache_parameters())(instrumented)
                cached.__name__, cached.__wrapped__ = function.__name__, function.__wrapped__
            self._cached[function] = cached
        return self._cached[function]

    def _descend(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth > _MOST_DEPTH:
            raise CannotRehearse("its calls are nested too deeply to follow")
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _rebuilt(self, function: types.FunctionType) -> types.FunctionType | None:
        if function not in self._instrumented:
            self._instrumented[function] = instrumented_function(
                function, self._tracer, self._context.sites
            )
        return self._instrumented[function]

    def _constructor(self, cls: type) -> Callable[..., Any] | None:
        initialise = getattr(cls, "__init__", None)
        if (
            not is_own(initialise)
            or type(cls) is not type
            or any("__new__" in vars(base) for base in cls.__mro__[:-1])
        ):
            return None
        instrumented = self.instrumented(initialise)
        if instrumented is None:
            return None

        def construct(*args: Any, **kwargs: Any) -> Any:
            instance: Any = object.__new__(cls)
            instrumented(instance, *args, **kwargs)
            return instance

        return construct
