"""Tries rewrites, alone and together, and keeps the best few."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memguard import watch
from memguard.fixes.proposal import AS_READ, IN_PLACE, Proposal, Rewrite, joined, listed
from memguard.fixes.script import Script
from memguard.records import Fix, Forecast, Step
from memguard.rehearsal.clock import OUT_OF_TIME
from memguard.rehearsal.findings import Findings

# Takes a cell, and how many times the usual time its rehearsal may have.
Forecaster = Callable[[str, float], tuple[Forecast, Findings]]

MOST_FIXES = 3
_MOST_COMBINED = 3
# Each try is a rehearsal. Once a fix fits, the search for alternatives is kept short.
_MOST_TRIES = 10
_MOST_SECONDS = 60
_TRIES_ONCE_ONE_FITS = 5
_SECONDS_ONCE_ONE_FITS = 4
_PROOF_SECONDS = 20
_PROOF_SECONDS_ONCE_ONE_FITS = 1
_PATIENCE = 4
# Narrower types save about half.
_FAR_TOO_LARGE = 2.5
_CODE_SHOWN = 40
_LEAST_SAVING = 0.1
_LEAST_PROGRESS = 0.03
_STATED_DOUBT = 1.15
_USUAL_ERROR = 1.04
_ONLY_JUST = "it needs nearly all that is free, so the guard may stop it"


@dataclass
class Attempt:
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
        """Whether it stays under the line at which the guard stops a cell."""
        free = self.forecast.budget.free
        return self.forecast.high <= free and self.forecast.peak <= free - watch.reserve(free)

    @property
    def is_within_free(self) -> bool:
        return self.forecast.peak <= self.forecast.budget.free

    @property
    def may_do(self) -> bool:
        """Whether it is under the free memory by more than a good forecast is off."""
        return self.fits or self.forecast.peak * _USUAL_ERROR <= self.forecast.budget.free

    def improves_on(self, other: Attempt) -> bool:
        """Lowering one of two equally high steps is progress too."""
        lower = other.forecast.peak * (1 - _LEAST_PROGRESS)
        if self.forecast.peak > other.forecast.peak * (1 + _LEAST_PROGRESS):
            return False
        high = [sum((s.peak or 0) > lower for s in a.forecast.steps) for a in (self, other)]
        return high[0] < high[1]

    def fix(self) -> Fix:
        proposals = [proposal for _, proposal in self.applied]
        first, *later = _titles(proposals)
        later = [title[0].lower() + title[1:] for title in later]
        warnings = [proposal.warning for proposal in proposals]
        warnings += [_ONLY_JUST] * (self.is_within_free and not self.fits)
        if unsized := [step.code[:_CODE_SHOWN] for step in _unsized(self.forecast)]:
            warnings.append(f"the figure leaves out {listed(unsized)}, which can't be sized")
        return Fix(
            title=", and ".join([", ".join([first, *later[:-1]]), *later[-1:]]),
            code=self.forecast._code,
            peak=self.forecast.peak,
            exact=self.exact,
            caveat=joined(*(p.changes for p in proposals), *warnings),
            _fits=self.fits,
        )


def _unsized(forecast: Forecast) -> list[Step]:
    return [step for step in forecast.steps if step.kept is None]


def _ran_late(forecast: Forecast) -> bool:
    return any(OUT_OF_TIME in step.basis for step in _unsized(forecast))


def _stated(base: Forecast, code: str, peak: int) -> Forecast:
    low, high = round(peak / _STATED_DOUBT), round(peak * _STATED_DOUBT)
    return replace(base, peak=peak, low=low, high=high, steps=(), _code=code)


def _titles(proposals: Sequence[Proposal]) -> list[str]:
    titles: list[str] = []
    for proposal in proposals:
        titles = [t for t in titles if not (proposal.replaces_read and t in (IN_PLACE, AS_READ))]
        titles.append(proposal.title)
    return titles


class Search:
    def __init__(
        self, original: Attempt, namespace: dict[str, Any], forecaster: Forecaster
    ) -> None:
        self._original = original
        self._namespace = namespace
        self._forecaster = forecaster
        self._keeping: Sequence[Rewrite] = ()
        self._on_disk: Sequence[Rewrite] = ()
        self._started = time.monotonic()
        self._tried: dict[frozenset[str], Attempt | None] = {}

    def run(
        self,
        keeping: Sequence[Rewrite],
        changing: Sequence[Rewrite],
        on_disk: Sequence[Rewrite] = (),
    ) -> tuple[Fix, ...]:
        """``keeping`` are rewrites that can be exact. Each list is in order of preference.

        The last of ``changing`` is a last resort, tried only if nothing else fits. Those of
        them that work ``on_disk`` get the first turn where the cell is far too large.
        """
        self._keeping, self._on_disk = keeping, on_disk
        for attempt in self._attempts([self._original], keeping, exact=True):
            self._extend(attempt, keeping, exact=True)
        for rewrite in self._in_turn(keeping, changing, on_disk):
            if rewrite is changing[-1] and self._fitting():
                break
            # Some rewrites only find their place once a load has been made lean.
            bases = [self._original, *(a for a in self._made() if a.exact and a.is_rehearsed)]
            for attempt in self._attempts(bases, [rewrite], exact=False):
                attempt = self._extend(attempt, keeping, exact=True)
                self._extend(attempt, changing[:-1], exact=False)
        return self._best([*keeping, *changing])

    def _in_turn(
        self, keeping: Sequence[Rewrite], changing: Sequence[Rewrite], on_disk: Sequence[Rewrite]
    ) -> Iterator[Rewrite]:
        yield from keeping
        least = min(attempt.forecast.peak for attempt in (self._original, *self._made()))
        far = least > self._original.forecast.budget.free * _FAR_TOO_LARGE
        yield from sorted(changing, key=lambda rewrite: not (far and rewrite in on_disk))

    def _made(self) -> list[Attempt]:
        return [attempt for attempt in self._tried.values() if attempt]

    def _fitting(self) -> int:
        return sum(attempt.fits for attempt in self._worthwhile())

    def _is_over(self, rewrite: Rewrite, *, combining: bool) -> bool:
        """Until something fits, combinations must not use up a later rewrite's first try."""
        fitting = self._fitting()
        # The largest cells are the slowest to rehearse, and the ones that need the disk.
        if rewrite in self._on_disk and not (fitting or combining):
            return False
        tries = _TRIES_ONCE_ONE_FITS if fitting else _MOST_TRIES
        seconds = _SECONDS_ONCE_ONE_FITS if fitting else _MOST_SECONDS
        late = time.monotonic() - self._started > seconds
        spent = len(self._tried) >= tries and (combining or fitting > 0)
        return fitting >= MOST_FIXES or spent or late

    def _attempts(
        self, bases: Sequence[Attempt], rewrites: Sequence[Rewrite], *, exact: bool
    ) -> Iterator[Attempt]:
        """Each rewrite that helps, made on the first of the bases where it applies."""
        combining = bases[0] is not self._original
        for rewrite in rewrites:
            for base in bases:
                if self._is_over(rewrite, combining=combining):
                    return
                offered = [p for p in self._proposals(base, rewrite) if exact != bool(p.changes)]
                for proposal in offered:
                    if self._is_over(rewrite, combining=combining):
                        return
                    attempt = self._try(base, rewrite, proposal)
                    if attempt and attempt.improves_on(base):
                        yield attempt
                if offered:
                    break

    def _extend(self, attempt: Attempt, rewrites: Sequence[Rewrite], *, exact: bool) -> Attempt:
        """Add rewrites until the cell fits."""
        while not attempt.fits and attempt.is_rehearsed and len(attempt.applied) < _MOST_COMBINED:
            # Changes to the result aren't piled up once something fits.
            if not exact and self._fitting():
                break
            unused = [r for r in rewrites if all(r is not used for used, _ in attempt.applied)]
            better = next(self._attempts([attempt], unused, exact=exact), None)
            if better is None:
                break
            attempt = better
        return attempt

    def _proposals(self, base: Attempt, rewrite: Rewrite) -> list[Proposal]:
        if rewrite not in base.proposals:
            base.script = base.script or Script(base.forecast, base.findings, self._namespace)
            needed = not self._fitting() and not self._original.fits
            base.script.seconds = _PROOF_SECONDS if needed else _PROOF_SECONDS_ONCE_ONE_FITS
            base.script.is_served = self._original.fits or any(
                attempt.fits and all(used in self._keeping for used, _ in attempt.applied)
                for attempt in self._made()
            )
            try:
                base.proposals[rewrite] = [p for p in rewrite(base.script) if p.edits]
            except Exception:
                # One rewrite's failure on an odd cell must not cost the forecast, or the others.
                base.proposals[rewrite] = []
        return base.proposals[rewrite]

    def _try(self, base: Attempt, rewrite: Rewrite, proposal: Proposal) -> Attempt | None:
        key = base.titles | {proposal.title}
        if key in self._tried or base.script is None:
            return None
        try:
            text = base.script.rewritten(proposal.edits)
        except (SyntaxError, ValueError):
            return None
        if any(attempt.forecast._code == text for attempt in self._made()):
            return None
        if proposal.peak is None:
            forecast, findings = self._forecast(text)
        else:
            forecast, findings = _stated(base.forecast, text, proposal.peak), Findings()
        applied = (*base.applied, (rewrite, proposal))
        # Only steps that were unsized before may be so now.
        before = {step.code for step in self._original.forecast.steps if step.peak is None}
        edited = [p.stays_unsized for _, p in applied if p.stays_unsized]
        sized = all(
            step.peak is None and (step.code in before or any(e in step.code for e in edited))
            for step in _unsized(forecast)
        )
        self._tried[key] = Attempt(forecast, findings, applied) if sized else None
        return self._tried[key]

    def _forecast(self, text: str) -> tuple[Forecast, Findings]:
        """A rewrite that is slower to rehearse than the cell must not be lost for that alone."""
        forecast, findings = self._forecaster(text, 1)
        if _ran_late(forecast) and not _ran_late(self._original.forecast) and not self._fitting():
            return self._forecaster(text, _PATIENCE)
        return forecast, findings

    def _worthwhile(self) -> list[Attempt]:
        most = self._original.forecast.peak * (1 - _LEAST_SAVING)
        return [attempt for attempt in self._made() if attempt.forecast.peak <= most]

    def _best(self, preferred: Sequence[Rewrite]) -> tuple[Fix, ...]:
        def rank(attempt: Attempt) -> tuple[int, ...]:
            if not attempt.may_do:
                return (1, attempt.forecast.peak)
            taste = max(preferred.index(rewrite) for rewrite, _ in attempt.applied)
            return (0, not attempt.exact, not attempt.fits, taste, len(attempt.applied))

        chosen: list[Attempt] = []
        for attempt in sorted(self._worthwhile(), key=rank):
            if attempt.applied[-1][0] is preferred[-1] and not attempt.fits:
                continue
            # A further rewrite that made a fix worse.
            if any(
                o.titles < attempt.titles and o.forecast.peak < attempt.forecast.peak
                for o in chosen
            ):
                continue
            # A step on the way to a better fix is no alternative to it.
            if not any(attempt.titles < o.titles and o.exact >= attempt.exact for o in chosen):
                chosen.append(attempt)
        return tuple(attempt.fix() for attempt in chosen[:MOST_FIXES])
