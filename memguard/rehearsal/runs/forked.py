"""A rehearsal in a contained fork, which forks again for each run from the same state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from memguard import sandbox
from memguard.cells.parsing import Cell
from memguard.cells.summary import CellSummary
from memguard.host import native, pages
from memguard.rehearsal.model import clock
from memguard.rehearsal.model.findings import Findings, StatementSize
from memguard.rehearsal.runs import attempts, imports
from memguard.sources.load import MAPPED_BLOCK

if TYPE_CHECKING:
    from memguard.rehearsal.context import RunConfig, RunContext
    from memguard.rehearsal.model.findings import CheckLimits

_IDLE_SECONDS = 0.4


def rehearse_in_fork(
    cell: Cell,
    namespace: dict[str, Any],
    summary: CellSummary,
    *,
    seconds: float,
    memory: int,
    room: int,
    limits: CheckLimits | None,
) -> Findings | None:
    """None if a library waits for its threads, which a fork doesn't have.

    ``memory`` is for the samples, and ``room`` the most that the child may take in all.
    """

    spare = pages.resident_spare()
    maps_blocks = summary.reads and native.maps_blocks_of(MAPPED_BLOCK)

    def supervise(send: Callable[[object], None]) -> None:
        with sandbox.importing():
            imported = imports.import_for(cell, summary, (), send)
        # So that each run starts with its highest resident memory at what it really uses.
        native.release_unused()
        from memguard.rehearsal.context import RunConfig
        from memguard.rehearsal.runs.sample_sizes import run_on_sample_sizes

        def attempt(config: RunConfig) -> attempts.RunAttempt:
            ending = sandbox.run_nested(
                functools.partial(_run, cell, namespace, summary, config),
                seconds=config.seconds * clock.PATIENCE,
                memory=config.memory,
                idle_seconds=_IDLE_SECONDS,
            )
            if ending.how == "stalled":
                send(None)
                raise SystemExit
            result = attempts.attempt_from(ending, config)
            imports.add_imports(result.findings, imported)
            if result.result and not config.is_check:
                send(result.findings)
            return result

        send(
            run_on_sample_sizes(attempt, RunConfig(1, seconds, memory, spare, maps_blocks), limits)
        )

    ending = sandbox.run_contained(supervise, seconds=seconds * clock.PATIENCE + 0.5, memory=room)
    last = ending.messages[-1] if ending.messages else 0
    if last is None or isinstance(last, Findings):
        return last
    assert isinstance(last, int)
    return Findings({last: StatementSize(unknown=attempts.reason(ending))})


def _run(
    cell: Cell,
    namespace: dict[str, Any],
    summary: CellSummary,
    config: RunConfig,
    send: Callable[[object], None],
) -> None:
    from memguard.rehearsal.runs.sample_run import SampleRun
    from memguard.rehearsal.sampling.cohorts import Cohorts

    cohorts = Cohorts(summary, config.seconds)
    sample_run = SampleRun(cell.text, namespace, summary, config, config.new_scale(), cohorts)
    with sample_run.context.clock.stopped(config.seconds):
        _put_samples_in_place(namespace, summary, sample_run.context)
    send(attempts.perform(sample_run, (), send))


def _put_samples_in_place(
    namespace: dict[str, Any], summary: CellSummary, context: RunContext
) -> None:
    from memguard.rehearsal.sampling.variables import Sampler, rows_of
    from memguard.rehearsal.variable_samples import adopt, with_samples

    def read(value: Any, rows: slice, labels: Sequence[Any]) -> list[Any]:
        return [rows_of(value, rows, labels)]

    samples = {}
    sampler = Sampler(summary, context.scale, context.cohorts, context.config.passes)
    for value, sample, whole in sampler.samples(namespace):
        adopt(sample, whole, functools.partial(read, value), context)
        samples[id(value)] = sample
    for name in summary.variables:
        value = namespace[name]
        if (sample := with_samples(value, samples)) is not value:
            # Freeing the real value would only copy its pages.
            context.pinned.append(value)
            for scope in (namespace, *summary.scopes):
                if scope.get(name) is value:
                    scope[name] = sample
