"""multiprocessing, concurrent.futures and joblib: stand-ins that run the tasks one by one."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

from memguard.rehearsal.calls import PASS, Call
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.numbers import at_full_size
from memguard.rehearsal.parallel.crew import Crew, Start
from memguard.rehearsal.repeats.rounds import Rounds, lengths_of
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import StandIn

# A future with its lock, its work item and its place in the queues.
_FUTURE_BYTES = 1900


class _Done(StandIn):
    """A future or an `AsyncResult`."""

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

    get, wait, ready, successful = result, exception, done, done


class _Closing(StandIn):
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def __enter__(self) -> Any:
        return self

    def _end(self, *_: object, **__: object) -> None:
        self._crew.dismiss()

    __exit__ = join = terminate = shutdown = _end

    def close(self) -> None:
        pass


class _Pool(_Closing):
    def map(
        self, func: Any, iterable: Any, chunksize: int | None = None, *, star: bool = False
    ) -> Any:
        items = self._crew.listed(iterable)
        total = lengths_of(items, self._crew.stage.extents)[1] or 1
        chunk = at_full_size(chunksize) or -(-total // (4 * self._crew.workers))
        return self._crew.gather(self._crew.each(func, items, chunk, star=star))

    def starmap(self, func: Any, iterable: Any, chunksize: int | None = None) -> Any:
        return self.map(func, iterable, chunksize, star=True)

    def imap(self, func: Any, iterable: Any, chunksize: int = 1) -> Any:
        return self._crew.each(func, iterable, at_full_size(chunksize))

    imap_unordered = imap

    def apply(self, func: Any, args: Any = (), kwds: Any = None) -> Any:
        return self._crew.run(func, tuple(args), kwds or {}, alone=True)

    def apply_async(
        self, func: Any, args: Any = (), kwds: Any = None, callback: Any = None, **_: Any
    ) -> _Done:
        return self._done(self._crew.run(func, tuple(args), kwds or {}), callback)

    def map_async(self, *args: Any, callback: Any = None, **kwargs: Any) -> _Done:
        kwargs.pop("error_callback", None)
        return self._done(self.map(*args, **kwargs), callback)

    def starmap_async(self, *args: Any, **kwargs: Any) -> _Done:
        return self.map_async(*args, star=True, **kwargs)

    def _done(self, value: Any, callback: Any) -> _Done:
        if callback:
            self._crew.call(callback, value)
        return self._crew.stage.tracing.run(True, _Done, value, _FUTURE_BYTES - 400)


class _Executor(_Closing):
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> _Done:
        value = self._crew.run(function, args, kwargs)
        return self._crew.stage.tracing.run(True, _Done, value, _FUTURE_BYTES - 200)

    def map(self, function: Any, *iterables: Any, chunksize: int = 1, **_: Any) -> Any:
        """Every task is submitted before the first result is given."""
        crew, star = self._crew, len(iterables) > 1
        items = crew.listed(crew.call(zip, *iterables) if star else iterables[0])
        chunk = at_full_size(chunksize) if crew.start != "thread" else 1
        futures = (lengths_of(items, crew.stage.extents)[1] or 0) / chunk
        crew.hold(
            Amount.within(futures * _FUTURE_BYTES, 1.3), f"{futures:,.0f} futures wait at once"
        )
        return crew.each(function, items, chunk, star=star)


class _Delayed(StandIn):
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._function, args, kwargs


class _Parallel(_Closing):
    lazily = False

    def __call__(self, tasks: Any) -> Any:
        results = self._crew.each(None, tasks, 1)
        return results if self.lazily else self._crew.gather(results)

    def __exit__(self, *_: object, **__: object) -> None:
        """joblib keeps its workers for the next call."""


def perform(call: Call, stage: Stage) -> Any:
    if isinstance(call.receiver, StandIn):
        if isinstance(call.receiver, _Closing):
            call.receiver._crew.site = call.site
        return call.function(*call.args, **call.kwargs)
    if standing_in := _for_running_pool(call, stage):
        return perform(call.on(standing_in), stage)
    make = _MAKERS.get(call.name)
    return make(call, stage) if make else PASS


def _start_method(context: Any) -> Start:
    method = (context or multiprocessing).get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    return "fork" if forks else "spawn"


def _for_running_pool(call: Call, stage: Stage) -> _Closing | None:
    """A pool from an earlier cell, whose workers are there already."""
    pool, kind = call.receiver, type(call.receiver).__name__
    if not kind.endswith(("Pool", "PoolExecutor")):
        return None
    workers = getattr(pool, "_processes" if kind.endswith("Pool") else "_max_workers")
    crew = Crew(stage, call, workers, "thread" if "Thread" in kind else "running")
    return (_Pool if kind.endswith("Pool") else _Executor)(crew)


def _pool(call: Call, stage: Stage) -> _Pool:
    threads = call.name == "ThreadPool" or call.module.endswith("dummy")
    start = "thread" if threads else _start_method(call.receiver)
    crew = Crew(stage, call, call.argument(0, "processes") or os.cpu_count() or 1, start)
    crew.prepare(call.argument(1, "initializer"), call.argument(2, "initargs", ()))
    crew.tasks_each = call.argument(3, "maxtasksperchild")
    return _Pool(crew)


def _executor(call: Call, stage: Stage) -> _Executor:
    cpus, threads = os.cpu_count() or 1, "thread" in call.name.lower()
    start = "thread" if threads else _start_method(call.argument(1, "mp_context"))
    workers = call.argument(0, "max_workers") or (min(32, cpus + 4) if threads else cpus)
    crew = Crew(stage, call, workers, start)
    crew.prepare(call.argument(2, "initializer"), call.argument(3, "initargs", ()))
    return _Executor(crew)


def _with_progress(call: Call, stage: Stage) -> Any:
    """tqdm's `process_map` and `thread_map`."""
    options = {"max_workers": call.kwargs.get("max_workers")}
    with _executor(Call.of(call.site, call.function, (), options), stage) as executor:
        results = executor.map(*call.args, chunksize=call.kwargs.get("chunksize", 1))
        return executor._crew.gather(results)


def _parallel(call: Call, stage: Stage) -> _Parallel:
    joblib, options = sys.modules["joblib"], call.kwargs
    hints = {name: options[name] for name in ("prefer", "require") if name in options}
    active, jobs = joblib.parallel.get_active_backend(**hints)
    jobs = call.argument(0, "n_jobs") or jobs or 1
    workers = jobs if jobs > 0 else max(joblib.cpu_count() + 1 + jobs, 1)
    backend = str(call.argument(1, "backend") or type(active).__name__).lower()
    starts: dict[str, Start] = {
        "thread": "thread", "sequential": "thread", "loky": "loky",
        "multiprocessing": _start_method(None),
    }  # fmt: skip
    start = next((start for word, start in starts.items() if word in backend), None)
    if start is None:
        return PASS  # type: ignore[no-any-return]
    crew = Crew(stage, call, workers, "thread" if workers == 1 else start)
    crew.maps_arrays = options.get("max_nbytes", 1) is not None
    parallel = _Parallel(crew)
    parallel.lazily = "generator" in options.get("return_as", "list")
    return parallel


def _as_completed(call: Call, stage: Stage) -> Any:
    futures = call.argument(0, "fs")
    return Rounds(futures, *lengths_of(futures, stage.extents))


_MAKERS: dict[str, Callable[[Call, Stage], Any]] = {
    **dict.fromkeys(("Pool", "ThreadPool"), _pool),
    **dict.fromkeys(("ProcessPoolExecutor", "ThreadPoolExecutor"), _executor),
    **dict.fromkeys(("process_map", "thread_map"), _with_progress),
    "Parallel": _parallel,
    "delayed": lambda call, _: _Delayed(call.argument(0, "function")),
    "as_completed": _as_completed,
    "wait": lambda call, _: (call.argument(0, "fs"), set()) if "futures" in call.module else PASS,
}
