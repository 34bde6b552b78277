"""One run of a cell on scale models, statement by statement."""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.rehearsal.accounts.meter import Trace
from memguard.rehearsal.accounts.reserved import may_have_been_reserving
from memguard.rehearsal.cell import Cell, names_bound, parse_cell, root_name
from memguard.rehearsal.findings import Amount, Findings, Halt
from memguard.rehearsal.functions import REHEARSED_FILE
from memguard.rehearsal.hooks.hook import TRACER, Hook, Site
from memguard.rehearsal.hooks.tracer import Leave, Tracer
from memguard.rehearsal.look import Look
from memguard.rehearsal.samples.models import Modeller
from memguard.rehearsal.stage import Direction, Stage


@dataclass
class Review:
    """How a run went, and what the next one can take over."""

    trace: Trace
    passes: dict[Any, Any]
    sample_peak: int
    out_of_memory: bool
    # Some figure rests on an extension, or a step raised where a larger sample might not.
    unsure: bool
    seconds: float


class Performance:
    """``namespace`` is this run's to change. ``missing`` says why a variable isn't in it."""

    def __init__(
        self, text: str, namespace: dict[str, Any], look: Look, direction: Direction
    ) -> None:
        self._cell: Cell = parse_cell(text)
        self._namespace = namespace
        self._look = look
        # A site for calls that have no place in the text.
        self._sites = [Site("", (0, 0, 0, 0), "call")]
        self.stage = Stage(direction, self._sites, look.words)
        self._tracer = Tracer(self.stage, namespace)
        self._modeller = Modeller(self.stage, look)
        self.missing: dict[str, str] = {}
        self._out_of_memory = self._stumbled = False

    def scale_models(self, variables: dict[str, Any]) -> dict[str, Any]:
        return self._modeller.model_variables(variables)

    def run(self, report: Callable[[Findings, int | None], None]) -> Review:
        """``report`` gets the findings so far, and the statement that is about to run."""
        stage = self.stage
        indexes = {id(statement): i for i, statement in enumerate(self._cell.statements)}
        hook = Hook(self._sites, "", indexes)
        program = [self._compile(statement, hook) for statement in self._cell.tree.body]
        self._namespace[TRACER] = self._tracer
        # NumPy's working buffers have a fixed size, which a small sample wouldn't reach.
        buffer_size = np.setbufsize(128)
        stage.tracing.start()
        try:
            stage.ledger.open()
            for statement, (bound, code) in zip(self._cell.tree.body, program, strict=True):
                stage.log.current = indexes[id(statement)]
                stage.tracing.run(False, report, stage.log.findings, stage.log.current)
                if not self._execute(code, bound):
                    break
        finally:
            stage.tracing.stop()
            np.setbufsize(buffer_size)
        report(stage.log.findings, None)
        meter = stage.meter
        peak = max((sizing.peak.best for sizing in stage.log.findings.sizings.values()), default=0)
        unsure = meter.extended > max(peak * 0.05, 5e6) or stage.extents.guessed or self._stumbled
        return Review(
            meter.trace, stage.direction.passes, meter.sample_peak, self._out_of_memory, unsure,
            stage.clock.spent(),
        )  # fmt: skip

    def _compile(self, statement: ast.stmt, hook: Hook) -> tuple[set[str], Any]:
        bound = names_bound(statement) | _filled_names(statement)
        module = ast.fix_missing_locations(ast.Module(hook.visit(statement), []))
        try:
            return bound, compile(module, REHEARSED_FILE, "exec", dont_inherit=True)
        except SyntaxError:
            return bound, compile(f"{TRACER}.halt('it cannot run alone')", REHEARSED_FILE, "exec")

    def _execute(self, code: Any, bound: set[str]) -> bool:
        """Run one top-level statement. False where nothing after it would run."""
        stage, first = self.stage, self.stage.log.current
        self._tracer.reset()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(code, self._namespace)
            if self._tracer.halted:
                raise self._tracer.halted
        except (Leave, SystemExit):
            stage.close_statement()
            return False
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            halt = self._as_halt(self._tracer.halted or error)
            if halt.reason.endswith("no known end") and stage.log.current > first:
                stage.log.current = first
            stage.log.sizing().unknown = halt.reason
            self._note_refused_allocation(halt.__cause__ or error)
            line = self._cell.statements[stage.log.current].lineno
            for name in bound:
                self._namespace.pop(name, None)
                self.missing[name] = f"it needs `{name}`, which line {{{line}}} leaves unknown"
            return not halt.final
        stage.close_statement()
        stage.log.current = first
        stage.close_statement()
        return True

    def _as_halt(self, error: BaseException) -> Halt:
        if isinstance(halt := getattr(error, "halt", error), Halt):
            return halt
        if isinstance(error, MemoryError):
            return Halt("the rehearsal ran out of memory")
        if not isinstance(error, Exception):
            return Halt(str(getattr(error, "reason", "it can't be rehearsed")))
        if isinstance(error, NameError) and error.name in self.missing:
            return Halt(self.missing[error.name])
        message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        faithful = not self.stage.extents.any_scaled and not self.missing
        if faithful or (isinstance(error, NameError | ImportError | OSError) and not self.missing):
            return Halt(f"it raised {message}", final=True)
        self._stumbled = True
        return Halt(f"on a sample it raised {message}")

    def _note_refused_allocation(self, error: BaseException) -> None:
        if not isinstance(error, MemoryError):
            return
        self._out_of_memory = True
        shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
        if not (shape and dtype):
            return
        self.stage.tracing.forget_refused_array()
        if not may_have_been_reserving(error):
            size = math.prod(shape) * dtype.itemsize
            sizing = self.stage.log.sizing()
            sizing.peak = sizing.peak.at_least(self.stage.growth() + Amount.within(size))
            sizing.floor = True
            sizing.cause = f"asks for a {' x '.join(f'{n:,}' for n in shape)} {dtype} array"


def _filled_names(statement: ast.stmt) -> set[str]:
    """Containers and models that a statement changes through a method."""
    changing = ("append", "extend", "update", "add", "insert", "fit", "partial_fit")
    return {
        name
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in changing
        if (name := root_name(node.func)) and name not in ("np", "numpy")
    }
