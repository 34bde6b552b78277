"""The forecast and the fixes of a cell that works on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memguard.clusters.ray_findings import Outlook, outlook_of
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.rewrites import ray_data
from memguard.fixes.text import Text
from memguard.records import Fix, Forecast
from memguard.rehearsal.cell import MAX_CHARACTERS, Cell, parse_cell
from memguard.rehearsal.findings import Findings

Summariser = Callable[[Cell, Findings], Forecast]

# Each is made on top of those before it, until the cluster has room.
_REWRITES = (ray_data.streamed, ray_data.held_back, ray_data.sized_workers)
_WORTHWHILE = 0.8


@dataclass(frozen=True)
class _Version:
    forecast: Forecast
    outlook: Outlook
    applied: tuple[Proposal, ...] = ()

    @property
    def fits(self) -> bool:
        return not self.outlook.is_strained and self.forecast.peak <= self.forecast.budget.free

    @property
    def load(self) -> float:
        return max(need.store + need.heap for need in self.outlook.needs)

    @property
    def unsized(self) -> int:
        return sum(bool(need.unknown) for need in self.outlook.needs)


def forecast_on_cluster(
    forecast: Forecast,
    findings: Findings,
    namespace: dict[str, Any],
    seconds: float | None,
    summarise: Summariser,
) -> Forecast | None:
    """``forecast`` with the cell's work on the cluster added; None if it does none."""

    def sized(code: str, rehearsed: Findings) -> _Version | None:
        cell = parse_cell(code)
        outlook = outlook_of(cell, namespace, rehearsed, seconds, forecast.budget.free)
        return _Version(summarise(cell, outlook.findings), outlook) if outlook else None

    if len(forecast._code) > MAX_CHARACTERS:
        return None
    try:
        original = sized(forecast._code, findings)
    except (SyntaxError, RecursionError, ValueError):
        return None
    if original is None:
        return None
    revised = original.forecast
    if not original.outlook.is_strained:
        # A cell that is too large in the kernel itself has the ordinary fixes.
        return None if forecast.high > forecast.budget.free else revised
    # The rewrites leave the cell's other lines alone, so those keep their figure.
    versions = _versions(original, lambda code: sized(code, Findings()))
    best = [v for v in list(versions)[-1:] if v.fits or v.load < original.load * _WORTHWHILE]
    fixes = tuple(_fix(version, forecast.peak) for version in best)
    verdict = "exceeds" if revised.verdict == "exceeds" else "tight"
    return replace(revised, verdict=verdict, fixes=fixes)  # type: ignore[arg-type]


def _versions(version: _Version, sized: Callable[[str], _Version | None]) -> Iterator[_Version]:
    for rewrite in _REWRITES:
        if version.fits:
            return
        try:
            text = Text(version.forecast._code.removesuffix("\n") + "\n")
            proposal = rewrite(text, version.outlook)
            after = sized(text.edited(proposal.edits)) if proposal.edits else None
        except (SyntaxError, ValueError):
            continue
        if after and after.unsized <= version.unsized:
            version = replace(after, applied=(*version.applied, proposal))
            yield version


def _fix(version: _Version, rest: int) -> Fix:
    changes = [proposal.changes for proposal in version.applied]
    strains = [need.strain for need in version.outlook.needs if need.strain]
    return Fix(
        title=_title(version.applied),
        code=version.forecast._code,
        peak=version.forecast.peak + rest,
        exact=not any(changes),
        caveat=joined(*changes, *(_as_clause(strain) for strain in strains)),
        _fits=version.fits,
    )


def _title(proposals: Sequence[Proposal]) -> str:
    first, *later = (proposal.title for proposal in proposals)
    return ", and ".join([first, *map(_as_clause, later)])


def _as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:].rstrip(".")
