"""Finds the hooked form of the user's own functions, methods and classes when they are called."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from memguard.rehearsal.calls import Call
from memguard.rehearsal.findings import Halt
from memguard.rehearsal.functions import REHEARSED_FILE, is_own
from memguard.rehearsal.hooks.hook import hooked_function
from memguard.rehearsal.stage import Stage

if TYPE_CHECKING:
    from memguard.rehearsal.hooks.tracer import Tracer

_MOST_DEPTH = 60


class Callees:
    def __init__(self, tracer: Tracer, stage: Stage, namespace: dict[str, Any]) -> None:
        self._tracer = tracer
        self._stage = stage
        self._namespace = namespace
        self._hooked: dict[types.FunctionType, types.FunctionType | None] = {}
        self._cached: dict[Any, Any] = {}
        self._depth = 0

    def hooked(self, function: Any) -> Callable[..., Any] | None:
        """What to call in place of one of the user's callables; None for a library's."""
        if type(function) is types.MethodType:
            inner = self.hooked(function.__func__)
            return inner and functools.partial(inner, function.__self__)
        if type(function).__name__ == "_lru_cache_wrapper":
            cached: Callable[..., Any] | None = self.in_place_of(function)
            return None if cached is function else cached
        if isinstance(function, type):
            return self._constructor(function)
        if type(function) is not types.FunctionType:
            method = next((vars(base).get("__call__") for base in type(function).__mro__[:1]), None)
            return (
                self.hooked(types.MethodType(method, function))
                if method and is_own(method)
                else None
            )
        if not is_own(function):
            # A callback that already goes through the tracer, given to a pool's stand-in.
            return function if function.__code__.co_filename == __file__ else None
        hooked = (
            function if function.__code__.co_filename == REHEARSED_FILE else self._rebuilt(function)
        )
        return hooked and functools.partial(self._descend, hooked)

    def in_place_of(self, function: Any) -> Any:
        """A cached function gets a new cache around its hooked form. Any other stays as it is."""
        if type(function).__name__ != "_lru_cache_wrapper":
            return function
        if function not in self._cached:
            hooked, cached = self.hooked(function.__wrapped__), function
            if hooked:
                cached = functools.lru_cache(**function.cache_parameters())(hooked)
                cached.__name__, cached.__wrapped__ = function.__name__, function.__wrapped__
            self._cached[function] = cached
        return self._cached[function]

    def _descend(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth > _MOST_DEPTH:
            raise Halt("its calls are nested too deeply to follow")
        self._stage.clock.check()
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _rebuilt(self, function: types.FunctionType) -> types.FunctionType | None:
        if function not in self._hooked:
            scope = function.__globals__
            if not self._stage.direction.forked:
                # The real globals, closure and defaults must stay out of the function's reach.
                defaults = (
                    *(function.__defaults__ or ()),
                    *(function.__kwdefaults__ or {}).values(),
                )
                shares = function.__closure__ or any(
                    type(value).__hash__ is None for value in defaults
                )
                at_home = scope.get("__name__") == self._namespace.get("__name__")
                if shares or not at_home:
                    return None
                scope = self._namespace
            self._hooked[function] = hooked_function(
                function, scope, self._tracer, self._stage.sites
            )
        return self._hooked[function]

    def _constructor(self, cls: type) -> Callable[..., Any] | None:
        initialise = getattr(cls, "__init__", None)
        if (
            not is_own(initialise)
            or type(cls) is not type
            or any("__new__" in vars(base) for base in cls.__mro__[:-1])
        ):
            return None
        hooked = self.hooked(initialise)
        if hooked is None or (not self._stage.direction.forked and _has_hidden_code(cls)):
            return None

        def construct(*args: Any, **kwargs: Any) -> Any:
            instance: Any = object.__new__(cls)
            hooked(instance, *args, **kwargs)
            return instance

        return construct

    def with_safe_callbacks(self, call: Call) -> Call:
        """Without containment, a function that a library calls back must be vetted too."""
        if self._stage.direction.forked or call.name in ("isinstance", "issubclass", "partial"):
            return call
        args = tuple(self._safe(call.site, value) for value in call.args)
        kwargs = {name: self._safe(call.site, value) for name, value in call.kwargs.items()}
        return replace(call, args=args, kwargs=kwargs)

    def _safe(self, site: int, value: Any) -> Any:
        if type(value) in (list, tuple, dict) and len(value) <= 100:
            items = list(value.values() if type(value) is dict else value)
            safe = [self._safe(site, item) for item in items]
            if all(new is old for new, old in zip(safe, items, strict=True)):
                return value
            return dict(zip(value, safe, strict=True)) if type(value) is dict else type(value)(safe)
        module = str(getattr(value, "__module__", "")).partition(".")[0]
        if not callable(value) or (isinstance(value, type) and module in ("builtins", "numpy")):
            return value

        @functools.wraps(value, assigned=("__name__",), updated=())
        def through_tracer(*args: Any, **kwargs: Any) -> Any:
            return self._tracer.call(site, value, *args, **kwargs)

        return through_tracer


def _has_hidden_code(cls: type) -> bool:
    """Whether using an instance would run code that no hook sees."""
    members = [item for base in cls.__mro__[:-1] for item in vars(base).items()]
    return any(
        isinstance(member, property)
        or (name.startswith("__") and name not in ("__init__", "__call__") and is_own(member))
        for name, member in members
    )
