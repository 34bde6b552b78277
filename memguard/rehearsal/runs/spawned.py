"""The kernel's side of a rehearsal in a spawned child, which gets samples and the user's functions.

The kernel only reads its variables here. None of the cell's code runs in it.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from memguard.cells.parsing import Cell
from memguard.cells.summary import CellSummary
from memguard.host import native, pages
from memguard.rehearsal.context import RunConfig
from memguard.rehearsal.model import clock
from memguard.rehearsal.model.findings import CheckLimits, Findings
from memguard.rehearsal.runs import attempts, imports, spawned_run
from memguard.rehearsal.runs.sample_sizes import run_on_sample_sizes
from memguard.rehearsal.runs.spawned_run import Name, RunRequest, Unloadable
from memguard.rehearsal.runs.transfer import Packer
from memguard.rehearsal.sampling.cohorts import Cohorts
from memguard.rehearsal.sampling.scale import Scale
from memguard.rehearsal.sampling.variables import Sampler, Whole, rows_of
from memguard.sandbox import SpawnedChild
from memguard.sources.load import MAPPED_BLOCK
from memguard.values.table_types import Unsendable

# Of the rehearsal's memory, for what is pickled. On its way to the child it is held three times.
_SENT_SHARE = 1 / 6
_MODULE_FACTS = ("__all__", "__file__", "__package__", "__path__", "__version__")


def rehearse_in_spawned(
    child: SpawnedChild,
    cell: Cell,
    namespace: dict[str, Any],
    summary: CellSummary,
    *,
    seconds: float,
    memory: int,
    limits: CheckLimits | None,
) -> Findings:
    """``memory`` is for the samples."""
    maps_blocks = summary.reads and native.maps_blocks_of(MAPPED_BLOCK)
    first = RunConfig(1, seconds, memory, pages.resident_spare(), maps_blocks)
    return run_on_sample_sizes(_Runs(child, cell, namespace, summary).attempt, first, limits)


class _Runs:
    """Sends a cell's runs to the child, each with samples of its own size."""

    def __init__(
        self,
        child: SpawnedChild,
        cell: Cell,
        namespace: dict[str, Any],
        summary: CellSummary,
    ) -> None:
        self._child, self._cell, self._namespace, self._summary = child, cell, namespace, summary
        self._most = 0
        self._passes: dict[Any, Any] = {}
        # Why the child couldn't load a variable that was sent to it.
        self._unloadable: dict[Name, str] = {}

    def attempt(self, config: RunConfig) -> attempts.RunAttempt:
        scale, self._most = config.new_scale(), int(config.memory * _SENT_SHARE)
        cohorts = Cohorts(self._summary, config.seconds)
        numbers: dict[int, int | str] = {}
        wholes, samples = self._samples(scale, cohorts, numbers)
        while True:
            room = self._most - sum(len(data) for data, _ in samples)
            job = RunRequest(
                self._cell.text,
                replace(self._summary, scopes=[]),
                config,
                scale,
                cohorts,
                samples,
                *self._variables(numbers, room),
                self._namespace.get("__name__", "__main__"),
                frozenset(sys.modules),
                frozenset(name for name in self._namespace if type(name) is str),
                _pandas_options(),
            )
            ending = self._child.run(
                functools.partial(spawned_run.run, job),
                seconds=config.seconds * clock.PATIENCE,
                memory=config.memory,
                answer=functools.partial(self._rows, wholes),
            )
            last = ending.messages[-1] if ending.messages else None
            if not isinstance(last, Unloadable):
                break
            self._unloadable[last.name] = last.reason
        result = attempts.attempt_from(ending, config)
        imported = next((message for message in ending.messages if type(message) is dict), {})
        imports.add_imports(result.findings, imported)
        if result.too_large:
            # What it took may not have gone back to the system.
            self._child.close()
        return result

    def _samples(
        self, scale: Scale, cohorts: Cohorts, numbers: dict[int, int | str]
    ) -> tuple[list[Any], list[tuple[bytes, Whole]]]:
        """The values that have a sample, and each one's, pickled. It fills in ``numbers``."""
        wholes: list[Any] = []
        samples, room = [], self._most
        sampler = Sampler(self._summary, scale, cohorts, self._passes, room)
        for value, sample, whole in sampler.samples(self._namespace):
            try:
                data = Packer(self._namespace, {}, room).add(sample).data()
            except Unsendable as error:
                numbers[id(value)] = str(error)
                continue
            numbers[id(value)] = len(wholes)
            wholes.append(value)
            samples.append((data, whole))
            room -= len(data)
        return wholes, samples

    def _variables(
        self, numbers: dict[int, int | str], room: int
    ) -> tuple[list[Name], bytes, dict[Name, str]]:
        """The names that are sent, their values, and why each of the others isn't."""
        missing = dict(self._unloadable)
        while True:
            packer, sent = Packer(self._namespace, numbers, room), []
            try:
                for name, value in self._wanted(packer):
                    if name not in missing:
                        packer.add(value)
                        sent.append(name)
                return sent, packer.data(), missing
            except Unsendable as error:
                missing[name] = (
                    f"`{name.variable}` can't be sent to the rehearsal's process: it holds {error}"
                )

    def _wanted(self, packer: Packer) -> Iterator[tuple[Name, Any]]:
        """The variables that the cell names, and those that the functions sent so far do."""
        namespace, seen = self._namespace, set[str]()
        while fresh := sorted(
            ((self._summary.variables | packer.wanted) & namespace.keys()) - seen
        ):
            seen.update(fresh)
            yield from ((Name(name), namespace[name]) for name in fresh if self._is_users(name))
        # The user's modules are sent too, since earlier cells may have changed them.
        with contextlib.suppress(Unsendable):
            for imported in sorted(self._summary.imports):
                packer.note_module(sys.modules.get(imported))
        done = set[str]()
        while waiting := sorted(packer.modules.keys() - done):
            done.update(waiting)
            for module in waiting:
                for name, value in list(vars(packer.modules[module]).items()):
                    if name in _MODULE_FACTS or not name.startswith("__"):
                        yield Name(name, module), value

    def _is_users(self, name: str) -> bool:
        """IPython puts its own `open` among the variables, and importing that would be slow."""
        value = self._namespace[name]
        wrapped = vars(value).get("__wrapped__") if type(value) is types.FunctionType else None
        return wrapped is None or wrapped is not getattr(builtins, name, None)

    def _rows(self, wholes: list[Any], asked: tuple[int, slice, Sequence[Any]]) -> bytes | None:
        """Some rows of a whole value for a pass over its columns; None if they can't be sent."""
        number, rows, labels = asked
        try:
            part = rows_of(wholes[number], rows, labels)
            return Packer(self._namespace, {}, self._most).add(part).data()
        except Unsendable:
            return None


def _pandas_options() -> dict[str, Any]:
    """Those that change what pandas allocates. pandas 3 warns when it is asked for two of them."""
    if "pandas" not in sys.modules:
        return {}
    pandas = sys.modules["pandas"]
    old = ("mode.copy_on_write",) if pandas.__version__.startswith("2.") else ()
    options = {name: pandas.get_option(name) for name in ("mode.string_storage", *old)}
    options[spawned_run.PROGRESS_METHODS] = hasattr(pandas.DataFrame, "progress_apply")
    return options | {"future.infer_string": pandas.Index(["text"]).dtype != object}
