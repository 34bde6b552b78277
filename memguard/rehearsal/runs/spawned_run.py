"""The spawned child's side of one run: rebuild the cell's variables, and perform it on them."""

from __future__ import annotations

import builtins
import functools
import gc
import importlib
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from memguard import sandbox
from memguard.cells.functions import is_own_module
from memguard.cells.parsing import parse_cell
from memguard.cells.summary import CellSummary
from memguard.rehearsal.context import RunConfig, RunContext
from memguard.rehearsal.model.findings import CannotRehearse, Findings
from memguard.rehearsal.model.placeholders import DisplayPlaceholder
from memguard.rehearsal.runs import attempts, imports
from memguard.rehearsal.runs.sample_run import SampleRun
from memguard.rehearsal.runs.transfer import Unpacker
from memguard.rehearsal.sampling.cohorts import Cohorts
from memguard.rehearsal.sampling.scale import Scale
from memguard.rehearsal.sampling.variables import Whole
from memguard.rehearsal.variable_samples import adopt
from memguard.sandbox.cutoff import IMPORT_SECONDS
from memguard.sandbox.patching import when_imported
from memguard.values.tables import all_rows, take_rows

_FEWEST_ROWS = 1024
# Listed with pandas' options: whether `tqdm.pandas()` has been called.
PROGRESS_METHODS = "progress methods"


class Name(NamedTuple):
    """A variable, in the cell's namespace or in one of the user's modules."""

    variable: str
    # The user's module that it belongs to; empty for the cell's own namespace.
    module: str = ""


class Unloadable(NamedTuple):
    """Sent in place of a run, which is then tried without that variable."""

    name: Name
    reason: str


@dataclass(frozen=True)
class RunRequest:
    """All that the child needs for one run."""

    text: str
    summary: CellSummary
    config: RunConfig
    scale: Scale
    cohorts: Cohorts
    samples: list[tuple[bytes, Whole]]
    names: list[Name]
    # The values of those names, from one ``Packer``.
    values: bytes
    missing: dict[Name, str]
    module_name: str
    modules_in_kernel: frozenset[str]
    variables_in_kernel: frozenset[str]
    pandas_options: dict[str, Any]


# What the last cell's runs found in whole columns. It stays here, since it may hold any value.
_passes: dict[str, dict[Any, Any]] = {}
_modules_at_start = frozenset(sys.modules)


def run(job: RunRequest, send: Callable[[object], None]) -> None:
    """Sends what the imports take, then each ``RunProgress``, and last a ``RunResult``."""
    namespace: dict[str, Any] = {"__name__": job.module_name, "globals": _no_globals}
    _empty_own_modules(job)
    passes = _passes.pop(job.text, {})
    _passes.clear()
    _passes[job.text] = passes
    vars(builtins).setdefault("display", DisplayPlaceholder())
    when_imported("pandas", functools.partial(_set_options, job.pandas_options))

    def about_to_run(index: int) -> None:
        send(attempts.RunProgress(Findings(), index, 0))

    with sandbox.importing():
        cell = parse_cell(job.text)
        send(imports.import_for(cell, job.summary, job.modules_in_kernel, about_to_run))
        if job.pandas_options:
            importlib.import_module("pandas")  # The rules would, in the middle of a trial.
        config = replace(job.config, passes=passes)
        sample_run = SampleRun(job.text, namespace, job.summary, config, job.scale, job.cohorts)
        sample_run.missing = {name.variable: why for name, why in job.missing.items()}
        sample_run.left_behind = job.variables_in_kernel
        # Loading imports the variables' libraries.
        with sample_run.context.clock.stopped(IMPORT_SECONDS):
            failure = _load_variables(job, namespace, sample_run.context)
    if failure:
        send(failure)
    else:
        # As in a fork, a collection then looks only at what the cell has made.
        gc.freeze()
        send(replace(attempts.perform(sample_run, job.modules_in_kernel, send), passes={}))
    namespace.clear()


def _set_options(options: dict[str, Any], pandas: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, value in options.items():
            if name != PROGRESS_METHODS:
                pandas.set_option(name, value)
            elif value:
                importlib.import_module("tqdm").tqdm.pandas(disable=True)


def _empty_own_modules(job: RunRequest) -> None:
    """Drop the user's modules that an earlier run has changed, and make those that are sent."""
    for name, module in list(sys.modules.items()):
        if is_own_module(module) and name not in _modules_at_start:
            del sys.modules[name]
    for home in {name.module for name in (*job.names, *job.missing)} - {""}:
        module = sys.modules[home] = types.ModuleType(home)
        reasons = {name.variable: why for name, why in job.missing.items() if name.module == home}
        vars(module)["__getattr__"] = functools.partial(_absent, reasons)


def _absent(reasons: dict[str, str], name: str) -> NoReturn:
    raise CannotRehearse(reasons[name]) if name in reasons else AttributeError(name)


def _no_globals() -> NoReturn:
    raise CannotRehearse("it uses `globals()`, and only the variables that it names are at hand")


def _load_variables(
    job: RunRequest, namespace: dict[str, Any], context: RunContext
) -> Unloadable | None:
    @functools.cache
    def sample(number: int) -> Any:
        data, whole = job.samples[number]
        loaded = Unpacker(data, namespace, sample).load()
        # What is unpickled lies in the pickle's buffers, where no release would be seen.
        model = take_rows(loaded, all_rows(loaded))
        adopt(model, whole, functools.partial(_read_rows, number, namespace), context)
        return model

    values = Unpacker(job.values, namespace, sample)
    for name in job.names:
        try:
            _scope_of(name, namespace)[name.variable] = values.load()
        except sandbox.BlockedImport as error:
            return Unloadable(name, error.reason)
        except (Exception, sandbox.Blocked) as error:
            why = f"can't be loaded in the rehearsal's process ({type(error).__name__})"
            return Unloadable(name, f"`{name.variable}` {why}")
    sample.cache_clear()
    return None


def _scope_of(name: Name, namespace: dict[str, Any]) -> dict[str, Any]:
    return vars(sys.modules[name.module]) if name.module else namespace


def _read_rows(
    number: int, namespace: dict[str, Any], rows: slice, labels: Sequence[Any]
) -> Iterator[Any]:
    """Rows of a whole value, from the kernel, in parts that are small enough to be sent."""
    if data := sandbox.ask((number, rows, labels)):
        yield Unpacker(data, namespace, int).load()
        return
    if rows.stop - rows.start < _FEWEST_ROWS:
        raise CannotRehearse("its keys can't be sent to the rehearsal's process")
    middle = (rows.start + rows.stop) // 2
    for half in (slice(rows.start, middle), slice(middle, rows.stop)):
        yield from _read_rows(number, namespace, half, labels)
