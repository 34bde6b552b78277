"""The forecast and the fixes of a cell that works on a Ray cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memguard.cells.editing import CellText
from memguard.cells.parsing import MAX_CHARACTERS, Cell, parse_cell
from memguard.fixes.proposal import Proposal, joined
from memguard.libraries.ray import cluster_rewrites
from memguard.libraries.ray.findings import ClusterForecast, outlook_of
from memguard.records import Fix, Forecast
from memguard.rehearsal.model.findings import Findings

Summariser = Callable[[Cell, Findings], Forecast]

# Each is made on top of those before it, until the cluster has room.
_REWRITES = (
    cluster_rewrites.with_training_function,
    cluster_rewrites.streamed,
    cluster_rewrites.held_back,
    cluster_rewrites.sized_workers,
)
_WORTHWHILE = 0.8


@dataclass(frozen=True)
class _CellVersion:
    """The cell after some rewrites, with its forecasts for the kernel and for the cluster."""

    forecast: Forecast
    cluster: ClusterForecast
    applied: tuple[Proposal, ...] = ()

    @property
    def fits(self) -> bool:
        runs = not self.cluster.is_strained and not self.cluster.is_rejected
        return runs and self.forecast.peak <= self.forecast.budget.free

    @property
    def load(self) -> float:
        return max((need.store + need.heap for need in self.cluster.needs), default=0)

    @property
    def unsized(self) -> int:
        return sum(bool(need.unknown) for need in self.cluster.needs)


def revise(
    forecast: Forecast,
    findings: Findings,
    namespace: dict[str, Any],
    seconds: float | None,
    summarise: Summariser,
) -> Forecast | None:
    """``forecast`` with the cell's work on the cluster added; None if it does none."""

    def sized(code: str, rehearsed: Findings) -> _CellVersion | None:
        cell = parse_cell(code)
        cluster = outlook_of(cell, namespace, rehearsed, seconds, forecast.budget.free)
        return _CellVersion(summarise(cell, cluster.findings), cluster) if cluster else None

    if len(forecast.code) > MAX_CHARACTERS:
        return None
    try:
        original = sized(forecast.code, findings)
    except (SyntaxError, RecursionError, ValueError):
        return None
    if original is None:
        return None
    revised = original.forecast
    if not original.cluster.is_strained and not original.cluster.is_rejected:
        # A cell that is too large in the kernel itself has the ordinary fixes.
        return None if forecast.high > forecast.budget.free else revised
    # The rewrites leave the cell's other lines alone, so those keep their figure.
    versions = _versions(original, lambda code: sized(code, Findings()))
    enough = math.inf if original.cluster.is_rejected else original.load * _WORTHWHILE
    best = [version for version in list(versions)[-1:] if version.fits or version.load < enough]
    fixes = tuple(_fix(version, forecast.peak) for version in best)
    if original.cluster.is_strained and revised.verdict != "exceeds":
        strain = next(need.strain for need in original.cluster.needs if need.strain)
        revised = replace(revised, verdict="tight", constraint=strain)
    return replace(revised, fixes=fixes)


def _versions(
    version: _CellVersion, sized: Callable[[str], _CellVersion | None]
) -> Iterator[_CellVersion]:
    for rewrite in _REWRITES:
        if version.fits:
            return
        try:
            text = CellText(version.forecast.code.removesuffix("\n") + "\n")
            proposal = rewrite(text, version.cluster)
            after = sized(text.edited(proposal.edits)) if proposal.edits else None
        except (SyntaxError, ValueError):
            continue
        if after and after.unsized <= version.unsized:
            version = replace(after, applied=(*version.applied, proposal))
            yield version


def _fix(version: _CellVersion, rest: int) -> Fix:
    changes = [proposal.changes for proposal in version.applied]
    strains = [need.strain for need in version.cluster.needs if need.strain]
    strains += ["Its figure leaves out work on the cluster"] * bool(version.unsized)
    return Fix(
        title=_title(version.applied),
        code=version.forecast.code,
        peak=version.forecast.peak + rest,
        exact=not any(changes),
        caveat=joined(*changes, *(_as_clause(strain) for strain in strains)),
        fits=version.fits,
    )


def _title(proposals: Sequence[Proposal]) -> str:
    first, *later = (proposal.title for proposal in proposals)
    return ", and ".join([first, *map(_as_clause, later)])


def _as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:].rstrip(".")
