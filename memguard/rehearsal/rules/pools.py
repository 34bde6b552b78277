"""Puts stand-ins in place of the pools of multiprocessing, concurrent.futures and joblib."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds, lengths_of
from memguard.rehearsal.model.calls import PASS, Call
from memguard.rehearsal.model.details import StartMethod
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.placeholders import StandIn
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.pools.simulated_pool import SimulatedPool

# A future with its lock, its work item and its place in the queues.
_FUTURE_BYTES = 1900
# What a stand-in is padded with to weigh as much as a future, or as an `AsyncResult`.
_FUTURE_PADDING, _RESULT_PADDING = 1700, 1500


class _Done(StandIn):
    """A future or an `AsyncResult` that is already done."""

    def __init__(self, value: Any, weight: int = 0) -> None:
        self._value = value
        # So that a list of these grows as one of real futures would.
        self._weight = bytes(weight)

    def result(self, timeout: float | None = None) -> Any:
        return self._value

    def done(self) -> bool:
        return True

    def exception(self, timeout: float | None = None) -> None:
        return None

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        callback(self)

    def cancel(self) -> bool:
        return False

    get, wait, ready, successful = result, exception, done, done
    cancelled = running = cancel


class _Waited(NamedTuple):
    """The result of `concurrent.futures.wait`."""

    done: Any
    not_done: set[Any]


class _Closing(StandIn):
    """What all pools have in common: they can be closed, and used in a `with`."""

    def __init__(self, simulated: SimulatedPool) -> None:
        self._simulated = simulated

    def __enter__(self) -> Any:
        return self

    def _end(self, *_: object, **__: object) -> None:
        self._simulated.dismiss()

    __exit__ = join = terminate = shutdown = _end

    def close(self) -> None:
        pass


class _Pool(_Closing):
    """Stands for multiprocessing's `Pool` or `ThreadPool`."""

    def map(
        self, func: Any, iterable: Any, chunksize: int | None = None, *, star: bool = False
    ) -> Any:
        items = self._simulated.listed(iterable)
        total = lengths_of(items, self._simulated.context.scaled_shapes)[1] or 1
        chunk = at_full_size(chunksize) or -(-total // (4 * self._simulated.workers))
        return self._simulated.gather(self._simulated.each(func, items, chunk, star=star))

    def starmap(self, func: Any, iterable: Any, chunksize: int | None = None) -> Any:
        return self.map(func, iterable, chunksize, star=True)

    def imap(self, func: Any, iterable: Any, chunksize: int = 1) -> Any:
        return self._simulated.each(func, iterable, at_full_size(chunksize))

    imap_unordered = imap

    def apply(self, func: Any, args: Any = (), kwds: Any = None) -> Any:
        return self._simulated.run(func, tuple(args), kwds or {}, alone=True)

    def apply_async(
        self, func: Any, args: Any = (), kwds: Any = None, callback: Any = None, **_: Any
    ) -> _Done:
        return self._done(self._simulated.run(func, tuple(args), kwds or {}), callback)

    def map_async(self, *args: Any, callback: Any = None, **kwargs: Any) -> _Done:
        kwargs.pop("error_callback", None)
        return self._done(self.map(*args, **kwargs), callback)

    def starmap_async(self, *args: Any, **kwargs: Any) -> _Done:
        return self.map_async(*args, star=True, **kwargs)

    def _done(self, value: Any, callback: Any) -> _Done:
        if callback:
            self._simulated.call(callback, value)
        return self._simulated.context.tracing.run(True, _Done, value, _RESULT_PADDING)


class _Executor(_Closing):
    """Stands for an executor of concurrent.futures."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> _Done:
        value = self._simulated.run(function, args, kwargs)
        return self._simulated.context.tracing.run(True, _Done, value, _FUTURE_PADDING)

    def map(self, function: Any, *iterables: Any, chunksize: int = 1, **_: Any) -> Any:
        """Every task is submitted before the first result is given."""
        simulated, star = self._simulated, len(iterables) > 1
        items = simulated.listed(simulated.call(zip, *iterables) if star else iterables[0])
        chunk = at_full_size(chunksize) if simulated.start != "thread" else 1
        futures = (lengths_of(items, simulated.context.scaled_shapes)[1] or 0) / chunk
        simulated.hold(
            ByteRange.within(futures * _FUTURE_BYTES, 1.3), f"{futures:,.0f} futures wait at once"
        )
        return simulated.each(function, items, chunk, star=star)


class _Delayed(StandIn):
    """Stands for joblib's `delayed`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._function, args, kwargs


class _Parallel(_Closing):
    """Stands for joblib's `Parallel`."""

    lazily = False

    def __call__(self, tasks: Any) -> Any:
        results = self._simulated.each(None, tasks, 1)
        return results if self.lazily else self._simulated.gather(results)

    def __exit__(self, *_: object, **__: object) -> None:
        """joblib keeps its workers for the next call."""


def perform(call: Call, context: RunContext) -> Any:
    if isinstance(call.receiver, StandIn):
        if isinstance(call.receiver, _Closing):
            call.receiver._simulated.site = call.site
        return call.function(*call.args, **call.kwargs)
    if standing_in := _for_running_pool(call, context):
        return perform(call.on(standing_in), context)
    make = _MAKERS.get(call.name)
    return make(call, context) if make else PASS


def _start_method(chosen: Any) -> StartMethod:
    method = (chosen or multiprocessing).get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    return "fork" if forks else "spawn"


def _for_running_pool(call: Call, context: RunContext) -> _Closing | None:
    """A stand-in for a pool from an earlier cell, whose workers are there already."""
    pool, kind = call.receiver, type(call.receiver).__name__
    if not kind.endswith(("Pool", "PoolExecutor")):
        return None
    workers = getattr(pool, "_processes" if kind.endswith("Pool") else "_max_workers")
    simulated = SimulatedPool(context, call, workers, "thread" if "Thread" in kind else "running")
    return (_Pool if kind.endswith("Pool") else _Executor)(simulated)


def _pool(call: Call, context: RunContext) -> _Pool:
    threads = call.name == "ThreadPool" or call.module.endswith("dummy")
    start = "thread" if threads else _start_method(call.receiver)
    simulated = SimulatedPool(
        context, call, call.argument("processes") or os.cpu_count() or 1, start
    )
    simulated.prepare(call.argument("initializer"), call.argument("initargs", ()))
    simulated.tasks_each = call.optional_argument("maxtasksperchild")
    return _Pool(simulated)


def _executor(call: Call, context: RunContext) -> _Executor:
    cpus, threads = os.cpu_count() or 1, "thread" in call.name.lower()
    start = "thread" if threads else _start_method(call.optional_argument("mp_context"))
    workers = call.argument("max_workers") or (min(32, cpus + 4) if threads else cpus)
    simulated = SimulatedPool(context, call, workers, start)
    simulated.prepare(call.argument("initializer"), call.argument("initargs", ()))
    return _Executor(simulated)


def _with_progress(call: Call, context: RunContext) -> Any:
    """Do tqdm's `process_map` or `thread_map`."""
    options = {"max_workers": call.kwargs.get("max_workers")}
    with _executor(Call.of(call.site, call.function, (), options), context) as executor:
        results = executor.map(*call.args, chunksize=call.kwargs.get("chunksize", 1))
        return executor._simulated.gather(results)


def _parallel(call: Call, context: RunContext) -> _Parallel:
    joblib, options = sys.modules["joblib"], call.kwargs
    hints = {name: options[name] for name in ("prefer", "require") if name in options}
    active, jobs = joblib.parallel.get_active_backend(**hints)
    jobs = call.argument("n_jobs") or jobs or 1
    workers = jobs if jobs > 0 else max(joblib.cpu_count() + 1 + jobs, 1)
    backend = str(call.argument("backend") or type(active).__name__).lower()
    starts: dict[str, StartMethod] = {
        "thread": "thread", "sequential": "thread", "loky": "loky",
        "multiprocessing": _start_method(None),
    }  # fmt: skip
    start = next((start for word, start in starts.items() if word in backend), None)
    if start is None:
        return PASS  # type: ignore[no-any-return]
    simulated = SimulatedPool(context, call, workers, "thread" if workers == 1 else start)
    simulated.maps_arrays = options.get("max_nbytes", 1) is not None
    parallel = _Parallel(simulated)
    parallel.lazily = "generator" in options.get("return_as", "list")
    return parallel


def _as_completed(call: Call, context: RunContext) -> Any:
    futures = call.first_argument()
    return Rounds(futures, *lengths_of(futures, context.scaled_shapes))


def _wait(call: Call, _: RunContext) -> Any:
    return _Waited(call.first_argument(), set()) if "futures" in call.module else PASS


_MAKERS: dict[str, Callable[[Call, RunContext], Any]] = {
    **dict.fromkeys(("Pool", "ThreadPool"), _pool),
    **dict.fromkeys(("ProcessPoolExecutor", "ThreadPoolExecutor"), _executor),
    **dict.fromkeys(("process_map", "thread_map"), _with_progress),
    "Parallel": _parallel,
    "delayed": lambda call, _: _Delayed(call.first_argument()),
    "as_completed": _as_completed,
    "wait": _wait,
}
