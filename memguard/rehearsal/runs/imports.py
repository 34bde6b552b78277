"""The cell's imports: made with time and memory of their own, and added to the forecast."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from memguard import adapters, sandbox
from memguard.cells.parsing import Cell
from memguard.cells.summary import CellSummary
from memguard.host.forks import held_by
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Findings
from memguard.sandbox.cutoff import IMPORT_SECONDS

if TYPE_CHECKING:
    from memguard.rehearsal.context import RunContext

# On top of the runs' own memory: the libraries that the cell imports.
IMPORT_MEMORY = 300_000_000
# Imported before the runs, where a word in the cell suggests that each run would import them.
_PRELOADS = {
    "parquet": ("pyarrow.parquet", "pyarrow.dataset", "memguard.sources.parquet"),
    "read_csv": ("memguard.sources.csv_pandas",),
    "memguard": ("memguard.readers.estimates",),
}

# What each import took when this child made it. A spawned child rehearses several cells.
_sizes: dict[str, int] = {}


def import_for(
    cell: Cell,
    summary: CellSummary,
    in_kernel: Collection[str],
    about_to_run: Callable[[int], None],
) -> dict[int, int]:
    """Make the cell's top-level imports, and return what each statement takes.

    ``in_kernel`` names the modules that the kernel has already, which cost the cell nothing.
    """

    def size_of(statement: str) -> int:
        growth = _ImportGrowth(in_kernel)
        with contextlib.suppress(Exception, CannotRehearse):
            exec(statement, {})
        _sizes[statement] = max(_sizes.get(statement, 0), growth.size())
        return _sizes[statement]

    imported: dict[int, int] = {}
    made = set()
    for index, statement in enumerate(cell.statements):
        if isinstance(statement, ast.Import | ast.ImportFrom) and ast.dump(statement) not in made:
            made.add(ast.dump(statement))
            about_to_run(index)
            if size := size_of(ast.unparse(statement)):
                imported[index] = size
    about_to_run(0)
    import_rehearsal()
    for word, modules in _PRELOADS.items():
        for module in modules if any(word in used.lower() for used in summary.words) else ():
            size = size_of(f"import {module}")
            if not module.startswith("memguard.sources"):
                # The real cell will import it too.
                imported[-1] = imported.get(-1, 0) + size
    return imported


def import_rehearsal() -> None:
    """Import the rehearsal's own code, with the adapters of the libraries that are loaded."""
    importlib.import_module("memguard.rehearsal.runs.sample_run")
    importlib.import_module("memguard.rehearsal.runs.sample_sizes")
    importlib.import_module("memguard.rehearsal.variable_samples")
    importlib.import_module("memguard.rehearsal.sampling.variables")
    for package in sys.modules.keys() & {"numpy", "pandas", "pyarrow"}:
        adapters.of_package(package, "values")
    adapters.loaded("rules")


def add_imports(findings: Findings, imported: dict[int, int]) -> None:
    for index, sizing in findings.sizings.items():
        size = sum(size for place, size in imported.items() if place <= index)
        sizing.peak += ByteRange.within(size, 1.2)
        sizing.kept += size
        if index in imported:
            sizing.basis = "imported in the rehearsal"


@contextlib.contextmanager
def kept_apart(context: RunContext, in_kernel: Collection[str]) -> Iterator[None]:
    """Keep an import that a library makes on first use from hiding the sample's peak."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._find_and_load

    def outermost(*args: Any) -> Any:
        if args[0] in sys.modules:
            return load(*args)
        machinery._find_and_load = load
        modules, growth = len(sys.modules), context.tracing.run_unseen(_ImportGrowth, in_kernel)
        try:
            with (
                context.clock.stopped(IMPORT_SECONDS),
                sandbox.importing(),
                sandbox.memory_apart(IMPORT_MEMORY, then=context.config.memory),
                context.ledger.untraced.left_out(),
            ):
                return context.tracing.run_unseen(load, *args)
        finally:
            machinery._find_and_load = outermost
            context.meter.modules_unseen += len(sys.modules) - modules
            if context.tracing.on:
                context.ledger.add_unseen(
                    ByteRange.within(context.tracing.run_unseen(growth.size), 1.3)
                )

    machinery._find_and_load = outermost
    try:
        yield
    finally:
        machinery._find_and_load = load


class _ImportGrowth:
    """What the modules that are imported from now on would add to the kernel."""

    def __init__(self, in_kernel: Collection[str]) -> None:
        self._in_kernel = in_kernel
        self._modules, self._held = len(sys.modules), held_by(os.getpid())

    def size(self) -> int:
        grown = max(0, held_by(os.getpid()) - self._held)
        new = list(sys.modules)[self._modules :] if len(sys.modules) > self._modules else []
        return round(grown * sum(name not in self._in_kernel for name in new) / max(len(new), 1))
