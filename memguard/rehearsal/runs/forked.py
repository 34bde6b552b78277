"""A rehearsal in a contained child, which forks again for each run from the same state."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memguard.host import native, pages, proc
from memguard.rehearsal import clock, containment
from memguard.rehearsal.cell import Cell
from memguard.rehearsal.containment.cutoff import IMPORT_SECONDS
from memguard.rehearsal.findings import Amount, Findings, Sizing
from memguard.rehearsal.look import Look
from memguard.sources.load import MAPPED_BLOCK

if TYPE_CHECKING:
    from memguard.rehearsal.runs.director import Attempt
    from memguard.rehearsal.stage import Direction, Stage

# On top of the runs' own memory: the libraries that the cell imports.
_IMPORT_MEMORY = 300_000_000
_CUT_SHORT = {
    "time": clock.OUT_OF_TIME,
    "memory": "the rehearsal reached its memory cap",
}
# Imported before the runs, where a word in the cell suggests that each run would import them.
_PRELOADS = {
    "parquet": ("pyarrow.parquet", "pyarrow.dataset", "memguard.sources.parquet"),
    "read_csv": ("memguard.sources.csv_pandas",),
    "memguard": ("memguard.lean.estimates",),
}


def rehearse_in_child(
    cell: Cell,
    namespace: dict[str, Any],
    look: Look,
    *,
    seconds: float,
    memory: int,
    room: int,
    sealed: bool,
) -> Findings:
    """``memory`` is for the samples, and ``room`` the most that the child may take in all."""

    spare = pages.resident_spare()
    maps_blocks = look.reads and native.maps_blocks_of(MAPPED_BLOCK)

    def supervise(send: Callable[[object], None]) -> None:
        with containment.importing():
            imported = _import_for(cell, look, send)
        from memguard.rehearsal.runs.director import direct
        from memguard.rehearsal.stage import Direction

        def attempt(direction: Direction) -> Attempt:
            result = _attempt(cell, namespace, look, direction, memory)
            _add_imports(result.findings, imported)
            if result.review:
                send(result.findings)
            return result

        send(direct(attempt, Direction(1, seconds, memory, spare, maps_blocks)))

    ending = containment.run_contained(
        supervise,
        seconds=seconds * clock.PATIENCE + 0.5,
        memory=min(room, memory + _IMPORT_MEMORY),
        sealed=sealed,
    )
    last = ending.messages[-1] if ending.messages else 0
    if isinstance(last, Findings):
        return last
    assert isinstance(last, int)
    return Findings({last: Sizing(unknown=_reason(ending))})


def _reason(ending: containment.Ending) -> str:
    crash = f"the rehearsal crashed ({ending.detail or 'no reason given'})"
    return _CUT_SHORT.get(_how(ending), crash)


def _import_for(cell: Cell, look: Look, send: Callable[[object], None]) -> dict[int, int]:
    """Make the cell's top-level imports once, and return what each takes."""
    imported = {}
    for index, statement in enumerate(cell.statements):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            send(index)
            before, modules = _anonymous(), len(sys.modules)
            with contextlib.suppress(Exception):
                exec(compile(ast.Module([statement], []), "<import>", "exec"), {})
            if len(sys.modules) > modules:
                imported[index] = max(0, _anonymous() - before)
    send(0)
    importlib.import_module("memguard.rehearsal.runs.director")
    for word, modules_needed in _PRELOADS.items():
        for module in modules_needed if any(word in used.lower() for used in look.words) else ():
            before = _anonymous()
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
            if not module.startswith("memguard.sources"):
                # The real cell will import it too.
                imported[-1] = imported.get(-1, 0) + max(0, _anonymous() - before)
    return imported


def _add_imports(findings: Findings, imported: dict[int, int]) -> None:
    for index, sizing in findings.sizings.items():
        size = sum(size for place, size in imported.items() if place <= index)
        sizing.peak += Amount.within(size, 1.2)
        sizing.kept += size
        if index in imported:
            sizing.basis = "imported in the rehearsal"


def _attempt(
    cell: Cell, namespace: dict[str, Any], look: Look, direction: Direction, memory: int
) -> Attempt:
    from memguard.rehearsal.runs.director import Attempt
    from memguard.rehearsal.runs.performance import Performance, Review

    def perform(send: Callable[[object], None]) -> None:
        performance = Performance(cell.text, namespace, look, direction)
        models = performance.scale_models(namespace)
        # Freeing the real values would only copy their pages.
        originals = {name: namespace[name] for name in models}
        for scope in (namespace, *look.scopes):
            scope.update({n: m for n, m in models.items() if scope.get(n) is originals[n]})
        del models
        containment.allow_memory(memory)
        _import_untraced(performance.stage)

        def report(findings: Findings, about_to_run: int | None) -> None:
            if about_to_run is not None:
                # The sightings are bulky, and wait until the end.
                findings = Findings(findings.sizings, {}, findings.notes)
            send((findings, about_to_run, performance.stage.clock.spent()))

        send(performance.run(report))

    ending = containment.run_nested(
        perform, seconds=direction.seconds * clock.PATIENCE, memory=memory
    )
    findings, about_to_run, spent = Findings(), 0, 0.0
    for message in ending.messages:
        if isinstance(message, Review):
            return Attempt(findings, message, "", message.seconds)
        findings, about_to_run, spent = message  # type: ignore[misc]
    findings.sizings.setdefault(about_to_run or 0, Sizing()).unknown = _reason(ending)
    lost = {"time": clock.STEP_SHARE, "memory": 0.05}.get(_how(ending), 0) * direction.seconds
    return Attempt(
        findings, None, _how(ending), direction.seconds if ending.how == "time" else spent + lost
    )


def _import_untraced(stage: Stage) -> None:
    """An import that a library makes on first use would hide the sample's peak behind its own."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load

    def outermost(*args: Any) -> Any:
        machinery._find_and_load = load
        before, started, modules = _anonymous(), stage.clock.now(), len(sys.modules)
        stage.clock.postpone(IMPORT_SECONDS)
        containment.allow_memory(_IMPORT_MEMORY)
        try:
            with containment.importing():
                return stage.tracing.run_unseen(load, *args)
        finally:
            machinery._find_and_load = outermost
            stage.meter.modules_unseen += len(sys.modules) - modules
            stage.clock.postpone(stage.clock.now() - started - IMPORT_SECONDS)
            containment.allow_memory(stage.direction.memory)
            if stage.tracing.on:
                stage.ledger.add_unseen(Amount.within(max(0, _anonymous() - before), 1.3))

    machinery._find_and_load = outermost


def _anonymous() -> int:
    status = proc.status(os.getpid())
    return status.anon if status else 0


def _how(ending: containment.Ending) -> str:
    return "time" if f"signal {signal.SIGPROF:d} " in ending.detail else ending.how
