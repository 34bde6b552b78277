"""One run in a child: what the child reports, and what its parent makes of that."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from memguard import sandbox
from memguard.rehearsal.model import clock
from memguard.rehearsal.model.findings import Findings, StatementSize
from memguard.rehearsal.runs import imports

if TYPE_CHECKING:
    from memguard.rehearsal.context import RunConfig
    from memguard.rehearsal.runs.sample_run import RunResult, SampleRun

_CUT_SHORT = {
    "time": clock.OUT_OF_TIME,
    "processor": clock.OUT_OF_TIME,
    "memory": "the rehearsal reached its memory cap",
}
# The share of a run's time that is taken to have gone with the step that was cut short.
_LOST = {"processor": clock.STEP_SHARE, "memory": 0.05, "aborted": 0.25}
# These endings are treated alike: fewer rows may do.
_ALIKE = {"processor": "time", "aborted": "memory"}
_LEAST_PEAK = 100_000


class RunProgress(NamedTuple):
    """What a run has found since its last report, and the processor time that it has used."""

    findings: Findings
    # The index of the next statement; None after the last.
    about_to_run: int | None
    seconds: float


@dataclass(eq=False)
class RunAttempt:
    """One run, as its parent saw it."""

    config: RunConfig
    findings: Findings
    # None where the run was ended from outside.
    result: RunResult | None
    ended_by: str
    # Without the passes over whole columns, which the next run doesn't repeat.
    seconds: float
    # The statements that reached the memory cap.
    capped: frozenset[int]

    @property
    def too_large(self) -> bool:
        return bool(self.capped) or self.ended_by == "time"

    @property
    def sample_peak(self) -> float:
        """The most that the run itself took."""
        return max(self.result.sample_peak if self.result else 0, _LEAST_PEAK)

    def rank(self) -> tuple[int, int]:
        sizings = self.findings.sizings.values()
        return sum(not s.unknown for s in sizings), -sum(bool(s.unknown) for s in sizings)

    def next_config(self) -> RunConfig:
        """For a run that is lined up with this one, which has finished."""
        assert self.result
        config, result = self.config, self.result
        return replace(config, other=result.trace, other_factor=config.factor, passes=result.passes)


def perform(
    sample_run: SampleRun, in_kernel: Collection[str], send: Callable[[object], None]
) -> RunResult:
    """In the child: run the cell within its memory, and send the progress before each statement."""
    context = sample_run.context

    def report(findings: Findings, about_to_run: int | None) -> None:
        send(RunProgress(findings, about_to_run, context.clock.spent()))

    sandbox.allow_memory(context.config.memory)
    with imports.kept_apart(context, in_kernel):
        return sample_run.run(report)


def attempt_from(ending: sandbox.ChildEnding, config: RunConfig) -> RunAttempt:
    """In the parent: how far the run got, from its ``RunProgress`` and ``RunResult`` messages."""
    from memguard.rehearsal.runs.sample_run import RunResult

    last = RunProgress(Findings(), 0, 0)
    for message in ending.messages:
        if isinstance(message, RunResult):
            return RunAttempt(config, last.findings, message, "", message.seconds, message.capped)
        if isinstance(message, RunProgress):
            last.findings.sizings.update(message.findings.sizings)
            message.findings.sizings, last = last.findings.sizings, message
    last.findings.sizings.setdefault(last.about_to_run or 0, StatementSize()).unknown = reason(
        ending
    )
    lost = _LOST.get(ending.how, 0) * config.seconds
    waited = ending.how == "time" or (ending.how == "processor" and config.is_check)
    spent = config.seconds if waited else last.seconds + lost
    how = _ALIKE.get(ending.how, ending.how)
    capped = frozenset([last.about_to_run or 0] if how == "memory" else [])
    return RunAttempt(config, last.findings, None, how, spent, capped)


def reason(ending: sandbox.ChildEnding) -> str:
    """Why a step is unknown, where the child ended in it."""
    crash = f"the rehearsal crashed ({ending.detail or 'no reason given'})"
    return _CUT_SHORT.get(ending.how, crash)
