"""A cell after some rewrites, with its forecast, and the fix that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memguard import watch
from memguard.fixes.proposal import AS_READ, IN_PLACE, Proposal, Rewrite, joined, listed
from memguard.fixes.script import Script
from memguard.records import Fix, Forecast, Step
from memguard.rehearsal.model.clock import OUT_OF_TIME
from memguard.rehearsal.model.findings import Findings
from memguard.sizes import format_size
from memguard.words import shortened

_CODE_SHOWN = 40
_LEAST_PROGRESS = 0.03
_STATED_ERROR = 1.15
_USUAL_ERROR = 1.04
_ONLY_JUST = "it needs nearly all that is free, so the guard may stop it"


@dataclass
class Candidate:
    """The cell after some rewrites, with its forecast."""

    forecast: Forecast
    findings: Findings
    applied: tuple[tuple[Rewrite, Proposal], ...] = ()
    script: Script | None = None
    proposals: dict[Rewrite, list[Proposal]] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        return not any(proposal.changes for _, proposal in self.applied)

    @property
    def is_rehearsed(self) -> bool:
        return all(proposal.peak is None for _, proposal in self.applied)

    @property
    def titles(self) -> frozenset[str]:
        return frozenset(proposal.title for _, proposal in self.applied)

    @property
    def fits(self) -> bool:
        """Whether its range is within what is free, and its peak where the guard allows it."""
        return self.forecast.high <= self.forecast.budget.free and self.is_under_the_stop

    @property
    def is_under_the_stop(self) -> bool:
        free = self.forecast.budget.free
        return self.forecast.peak <= free - watch.reserve(free)

    @property
    def is_within_free(self) -> bool:
        return self.forecast.peak <= self.forecast.budget.free

    @property
    def may_do(self) -> bool:
        """Whether it is under the free memory by more than a good forecast is off."""
        return self.fits or self.forecast.peak * _USUAL_ERROR <= self.forecast.budget.free

    def improves_on(self, other: Candidate) -> bool:
        """Whether it has fewer steps near the other's peak, and is no higher.

        Lowering one of two equally high steps is progress too.
        """
        lower = other.forecast.peak * (1 - _LEAST_PROGRESS)
        if self.forecast.peak > other.forecast.peak * (1 + _LEAST_PROGRESS):
            return False
        high = [sum((s.peak or 0) > lower for s in a.forecast.steps) for a in (self, other)]
        return high[0] < high[1]

    def script_for(self, namespace: dict[str, Any]) -> Script:
        self.script = self.script or Script(self.forecast, self.findings, namespace)
        return self.script

    def fix(self) -> Fix:
        proposals = [proposal for _, proposal in self.applied]
        first, *later = _titles(proposals)
        later = [title[0].lower() + title[1:] for title in later]
        warnings = [proposal.warning for proposal in proposals]
        if self.is_within_free and not self.fits:
            unsure = f"it may take up to {format_size(self.forecast.high)}, and then be stopped"
            warnings.append(unsure if self.is_under_the_stop else _ONLY_JUST)
        if unsized := [shortened(step.code, _CODE_SHOWN) for step in unsized_steps(self.forecast)]:
            warnings.append(f"the figure leaves out {listed(unsized)}, which can't be sized")
        return Fix(
            title=", and ".join([", ".join([first, *later[:-1]]), *later[-1:]]),
            code=self.forecast.code,
            peak=self.forecast.peak,
            exact=self.exact,
            caveat=joined(*(p.changes for p in proposals), *warnings),
            fits=self.fits,
        )


def unsized_steps(forecast: Forecast) -> list[Step]:
    return [step for step in forecast.steps if step.kept is None]


def ran_late(forecast: Forecast) -> bool:
    return any(OUT_OF_TIME in step.basis for step in unsized_steps(forecast))


def stated(base: Forecast, code: str, peak: int) -> Forecast:
    """The forecast of a rewrite that gives its own peak."""
    low, high = round(peak / _STATED_ERROR), round(peak * _STATED_ERROR)
    return replace(base, peak=peak, low=low, high=high, steps=(), code=code)


def _titles(proposals: Sequence[Proposal]) -> list[str]:
    titles: list[str] = []
    for proposal in proposals:
        titles = [t for t in titles if not (proposal.replaces_read and t in (IN_PLACE, AS_READ))]
        titles.append(proposal.title)
    return titles
