"""``guard()``: guarding a block or a function, in scripts, tests and parts of a cell."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

from memguard import settings
from memguard.errors import OptionError
from memguard.run import source
from memguard.run.lifecycle import Run
from memguard.run.options import Options
from memguard.sizes import parse_size
from memguard.watch.frames import local_variables

Function = TypeVar("Function", bound=Callable[..., Any])

# Frames that enter a context manager on behalf of their caller.
_DELEGATING_MODULES = ("contextlib", __name__)
_CALL = compile("function(*args, **kwargs)", __file__, "eval")


def guard(
    limit: str | int | None = None,
    *,
    force: bool = False,
    watch_only: bool = False,
    rehearse: float | None = None,
) -> Guard:
    """Guard a ``with`` block, or each call of a decorated function, against running out of memory.

    Where its source can be found the block is forecast first, and refused if it can't fit, unless
    ``force`` is set. A block that nears ``limit`` is stopped. Both raise ``MemoryLimitError``.
    With ``watch_only`` it is only measured. ``rehearse`` is the time allowed for the forecast.

        with memguard.guard("8GB") as run:
            frame = pd.read_parquet("train.parquet")
        print(run.report)
    """
    if callable(limit):
        raise OptionError("guard takes its options first: write @guard(), with the parentheses.")
    if limit is not None:
        parse_size(limit)
    if rehearse is not None:
        settings.parse_seconds(rehearse, "rehearse")
    return Guard(Options(limit, force=force, watch_only=watch_only, rehearse=rehearse))


class Guard:
    """Guards a ``with`` block or a function. It may be reused, nested and shared by threads."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entered: list[tuple[FrameType, Run]] = []

    def __enter__(self) -> Run:
        frame = _caller()
        run = Run(self._options)
        return self._enter(run, frame, directly=frame is sys._getframe(1))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        frame = _caller()
        entry = next((e for e in reversed(self._entered) if e[0] is frame), self._entered[-1])
        self._entered.remove(entry)
        _finish(entry[1], error)

    async def __aenter__(self) -> Run:
        frame = _caller()
        return self._enter(Run(self._options), frame, directly=frame is sys._getframe(1))

    async def __aexit__(self, *exception: Any) -> None:
        self.__exit__(*exception)

    def _enter(self, run: Run, frame: FrameType, *, directly: bool) -> Run:
        block = source.with_block(frame) if directly else None
        if block:
            now = functools.partial(_namespace, frame)
            run.prepare(block.code, now(), block.first_line, afterwards=now)
        # A block that yields, as in a pytest fixture, guards whatever runs until it is resumed.
        yields = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        in_block = directly and not yields and "__enter__" not in frame.f_code.co_names
        run.start(
            (lambda other: other is frame) if in_block else None, lambda: local_variables(frame)
        )
        self._entered.append((frame, run))
        run.before_code(block.compiled() if block and in_block else None, _namespace(frame))
        return run

    def __call__(self, function: Function) -> Function:
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise OptionError(
                "@guard() can't decorate a generator, whose body runs after the call has returned."
                " Put `with guard():` around the loop that consumes it."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._calling(function, args, kwargs, sys._getframe()):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self._calling(function, args, kwargs, sys._getframe()):
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    @contextmanager
    def _calling(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Iterator[None]:
        run = Run(self._options)
        # Under another decorator the body may get other arguments, or not run at all.
        plain = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
        block = source.function_body(function.__code__, function.__globals__) if plain else None
        if block:
            with suppress(TypeError):  # The call itself will report the wrong arguments.
                run.prepare(block.code, _call_namespace(function, args, kwargs), block.first_line)
        code = getattr(inspect.unwrap(function), "__code__", None)
        run.start(lambda frame: frame.f_code is code or frame is caller, dict)
        run.before_code(_CALL, {"function": function, "args": args, "kwargs": kwargs})
        try:
            yield
        except BaseException as error:
            _finish(run, error)
            raise
        _finish(run, None)


def _finish(run: Run, error: BaseException | None) -> None:
    replacement = run.finish(error)
    if replacement is not None:
        raise replacement from None


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__") in _DELEGATING_MODULES and frame.f_back:
        frame = frame.f_back
    return frame


def _namespace(frame: FrameType) -> dict[str, Any]:
    variables = local_variables(frame)
    return frame.f_globals if variables is frame.f_globals else {**frame.f_globals, **variables}


def _call_namespace(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    namespace = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            namespace[name] = cell.cell_contents
    return namespace | bound.arguments
