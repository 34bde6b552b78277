"""Tries rewrites, alone and together, and keeps the best few."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memguard import failures
from memguard.fixes import on_disk as disk
from memguard.fixes.candidates import Candidate, ran_late, stated, unsized_steps
from memguard.fixes.proposal import Proposal, Ranked, Rewrite
from memguard.records import Fix, Forecast
from memguard.rehearsal.model.findings import Findings
from memguard.spilling.forecasts import StoppedRun

# Takes a cell, and how many times the usual time its rehearsal may have.
Forecaster = Callable[[str, float], tuple[Forecast, Findings]]
OnFound = Callable[[tuple[Fix, ...]], None]

MOST_FIXES = 3
_MOST_COMBINED = 3
# Each try is a rehearsal. Once a fix fits, the search for alternatives is kept short.
_MOST_TRIES = 10
_MOST_SECONDS = 60
_TRIES_ONCE_ONE_FITS = 5
_SECONDS_ONCE_ONE_FITS = 4
# Once the cell fits on disk, no try begins after this many rehearsals' time: of a rewrite that
# would come before that fix, and of any other.
_WAITS_FOR_BETTER, _WAITS_FOR_OTHERS = 4, 1.25
_PROOF_SECONDS = 20
_PROOF_SECONDS_ONCE_ONE_FITS = 1
_PATIENCE = 4
# Narrower types save about half.
_FAR_TOO_LARGE = 2.5
_LEAST_SAVING = 0.1


class Search:
    """Looks for fixes for one cell, within a limit of tries and of time."""

    def __init__(
        self,
        original: Candidate,
        namespace: dict[str, Any],
        forecaster: Forecaster,
        seconds: float,
        began: float | None = None,
        stopped: StoppedRun | None = None,
        on_found: OnFound | None = None,
    ) -> None:
        """``seconds`` is the time for one rehearsal, and the cell's own forecast ``began`` then.

        ``stopped`` is what a real run has shown. ``on_found`` gets the best fixes so far.
        """
        self._on_found = on_found
        self._preferred: Sequence[Rewrite] = ()
        self._original = original
        self._namespace = namespace
        self._forecaster = forecaster
        self._seconds, self._began = seconds, began or time.monotonic()
        self._stopped = stopped
        self._keeping: Sequence[Rewrite] = ()
        self._on_disk: Sequence[Rewrite] = ()
        self._mistakes: Sequence[Rewrite] = ()
        self._started = time.monotonic()
        self._tried: dict[frozenset[str], Candidate | None] = {}
        self._spilling = self._spilled(original)

    def run(self, keeping: Sequence[Ranked], changing: Sequence[Ranked]) -> tuple[Fix, ...]:
        """Try the rewrites, and return the best fixes.

        ``keeping`` are rewrites that can be exact. Each list is in order of preference.

        The last of ``changing`` is a last resort, tried only if nothing else fits. Those of
        them that work on disk get the first turn where the cell is far too large.
        """
        self._on_disk = [each.rewrite for each in changing if each.on_disk]
        self._mistakes = [each.rewrite for each in changing if each.mends_a_mistake]
        self._keeping, others = ([each.rewrite for each in some] for some in (keeping, changing))
        self._preferred = [*self._keeping, *others]
        self._report_progress()
        self._try_all(self._keeping, others)
        return self._best(self._preferred)

    def without_rewrites(self) -> tuple[Fix, ...]:
        """The one fix that needs no rehearsal, if it applies."""
        return (self._spilling,) if self._spilling else ()

    def _report_progress(self) -> None:
        if self._on_found:
            self._on_found(self._best(self._preferred))

    def _try_all(self, keeping: Sequence[Rewrite], changing: Sequence[Rewrite]) -> None:
        for attempt in self._attempts([self._original], keeping, exact=True):
            attempt = self._extend(attempt, keeping, exact=True)
            if attempt.is_rehearsed and not (self._fitting() or self._spilling_fits()):
                spilled = self._spilled(attempt)
                self._spilling = spilled if spilled and spilled.fits else self._spilling
        for rewrite in self._in_turn(keeping, changing, self._on_disk):
            if rewrite is changing[-1] and (self._fitting() or self._spilling_fits()):
                break
            # Some rewrites only find their place once a load has been made lean.
            bases = [self._original, *(a for a in self._made() if a.exact and a.is_rehearsed)]
            for attempt in self._attempts(bases, [rewrite], exact=False):
                attempt = self._extend(attempt, keeping, exact=True)
                self._extend(attempt, changing[:-1], exact=False)

    def _spilled(self, base: Candidate) -> Fix | None:
        try:
            return disk.fix_for(base, self._namespace, self._stopped)
        except Exception as error:
            failures.report(failures.describe(f'The fix "{disk.TITLE}"', error))
            return None

    def _spilling_fits(self) -> bool:
        return self._spilling is not None and self._spilling.fits

    def _in_turn(
        self, keeping: Sequence[Rewrite], changing: Sequence[Rewrite], on_disk: Sequence[Rewrite]
    ) -> Iterator[Rewrite]:
        yield from keeping
        least = min(attempt.forecast.peak for attempt in (self._original, *self._made()))
        far = least > self._original.forecast.budget.free * _FAR_TOO_LARGE
        yield from sorted(changing, key=lambda rewrite: not (far and rewrite in on_disk))

    def _made(self) -> list[Candidate]:
        return [attempt for attempt in self._tried.values() if attempt]

    def _fitting(self) -> int:
        return sum(attempt.fits for attempt in self._worthwhile())

    def _is_over(self, rewrite: Rewrite, *, combining: bool) -> bool:
        """Whether the tries or the time have run out for this rewrite.

        Until something fits, combinations must not use up a later rewrite's first try.
        """
        fitting = self._fitting()
        if self._spilling_fits() and self._is_not_worth_the_wait(rewrite, combining=combining):
            return True
        # The largest cells are the slowest to rehearse, and the ones that need the disk.
        if rewrite in self._on_disk and not (fitting or combining):
            return False
        tries = _TRIES_ONCE_ONE_FITS if fitting else _MOST_TRIES
        seconds = _SECONDS_ONCE_ONE_FITS if fitting else _MOST_SECONDS
        late = time.monotonic() - self._started > seconds
        spent = len(self._tried) >= tries and (combining or fitting > 0)
        return fitting >= MOST_FIXES or spent or late

    def _is_not_worth_the_wait(self, rewrite: Rewrite, *, combining: bool) -> bool:
        """Whether the user has waited long enough for it, given that the cell can run on disk."""
        is_better = rewrite in (*self._keeping, *self._mistakes, *self._on_disk)
        waits = _WAITS_FOR_BETTER if is_better and not combining else _WAITS_FOR_OTHERS
        return time.monotonic() - self._began > self._seconds * waits

    def _attempts(
        self, bases: Sequence[Candidate], rewrites: Sequence[Rewrite], *, exact: bool
    ) -> Iterator[Candidate]:
        """Each rewrite that helps, made on the first of the bases where it applies."""
        combining = bases[0] is not self._original
        for rewrite in rewrites:
            for base in bases:
                if self._is_over(rewrite, combining=combining):
                    return
                offered = [p for p in self._proposals(base, rewrite) if exact != bool(p.changes)]
                for proposal in offered:
                    if proposal.slower_than_disk and self._spilling_fits():
                        continue
                    if self._is_over(rewrite, combining=combining):
                        return
                    attempt = self._try(base, rewrite, proposal)
                    if attempt and attempt.improves_on(base):
                        yield attempt
                if offered:
                    break

    def _extend(self, attempt: Candidate, rewrites: Sequence[Rewrite], *, exact: bool) -> Candidate:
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

    def _proposals(self, base: Candidate, rewrite: Rewrite) -> list[Proposal]:
        if rewrite not in base.proposals:
            script = base.script_for(self._namespace)
            needed = not (self._fitting() or self._original.fits or self._spilling_fits())
            script.seconds = _PROOF_SECONDS if needed else _PROOF_SECONDS_ONCE_ONE_FITS
            script.is_served = self._original.fits or any(
                attempt.fits and all(used in self._keeping for used, _ in attempt.applied)
                for attempt in self._made()
            )
            try:
                base.proposals[rewrite] = [p for p in rewrite(script) if p.edits]
            except Exception as error:
                # One rewrite's failure on an odd cell must not cost the forecast, or the others.
                base.proposals[rewrite] = []
                failures.report(failures.describe(f"The rewrite `{rewrite.__module__}`", error))
        return base.proposals[rewrite]

    def _try(self, base: Candidate, rewrite: Rewrite, proposal: Proposal) -> Candidate | None:
        key = base.titles | {proposal.title}
        if key in self._tried or base.script is None:
            return None
        try:
            text = base.script.rewritten(proposal.edits)
        except (SyntaxError, ValueError) as error:
            failures.report(failures.describe(f'The fix "{proposal.title}"', error))
            return None
        if any(attempt.forecast.code == text for attempt in self._made()):
            return None
        if proposal.peak is None:
            forecast, findings = self._forecast(text)
        else:
            forecast, findings = stated(base.forecast, text, proposal.peak), Findings()
        applied = (*base.applied, (rewrite, proposal))
        # Only steps that were unsized before may be so now.
        before = {step.code for step in self._original.forecast.steps if step.peak is None}
        edited = [p.stays_unsized for _, p in applied if p.stays_unsized]
        sized = all(
            step.peak is None and (step.code in before or any(e in step.code for e in edited))
            for step in unsized_steps(forecast)
        )
        self._tried[key] = Candidate(forecast, findings, applied) if sized else None
        self._report_progress()
        return self._tried[key]

    def _forecast(self, text: str) -> tuple[Forecast, Findings]:
        """Forecast a rewritten cell, and again with more time if only its rehearsal ran late.

        A rewrite that is slower to rehearse than the cell must not be lost for that alone.
        """
        forecast, findings = self._forecaster(text, 1)
        if ran_late(forecast) and not ran_late(self._original.forecast) and not self._fitting():
            return self._forecaster(text, _PATIENCE)
        return forecast, findings

    def _worthwhile(self) -> list[Candidate]:
        most = self._original.forecast.peak * (1 - _LEAST_SAVING)
        return [attempt for attempt in self._made() if attempt.forecast.peak <= most]

    def _best(self, preferred: Sequence[Rewrite]) -> tuple[Fix, ...]:
        def rank(attempt: Candidate) -> tuple[int, ...]:
            if not attempt.may_do:
                return (1, attempt.forecast.peak)
            taste = max(preferred.index(rewrite) for rewrite, _ in attempt.applied)
            return (0, not attempt.exact, not attempt.fits, taste, len(attempt.applied))

        def beats_the_disk(attempt: Candidate) -> bool:
            if any(proposal.slower_than_disk for _, proposal in attempt.applied):
                return False
            if not self._spilling_fits():
                return attempt.may_do
            mends = any(rewrite in self._mistakes for rewrite, _ in attempt.applied)
            return attempt.fits and (attempt.exact or mends)

        chosen: list[Candidate] = []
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
        samples = [each for each in chosen if each.applied[-1][0] is preferred[-1]][:1]
        others = [each for each in chosen if each.applied[-1][0] is not preferred[-1]]
        fixes = [each.fix() for each in others]
        if self._spilling:
            first = [each.fix() for each in others if beats_the_disk(each)]
            first = first[: MOST_FIXES - self._spilling.fits]
            fixes = [*first, self._spilling, *(fix for fix in fixes if fix not in first)]
        return (*fixes[: MOST_FIXES - len(samples)], *(each.fix() for each in samples))
