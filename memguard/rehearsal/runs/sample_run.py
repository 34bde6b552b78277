"""One run of a cell on samples, statement by statement."""

from __future__ import annotations

import ast
import functools
import math
import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.cells.bindings import binds_or_changes, root_name
from memguard.cells.functions import REHEARSED_FILE
from memguard.cells.parsing import Cell, parse_cell
from memguard.cells.summary import CellSummary
from memguard.rehearsal.context import RunConfig, RunContext
from memguard.rehearsal.measuring.meter import Trace
from memguard.rehearsal.measuring.reserved import may_have_been_reserving
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Findings
from memguard.rehearsal.model.rule_sets import rule_sets
from memguard.rehearsal.model.sites import TRACER, Site
from memguard.rehearsal.sampling.cohorts import Cohorts
from memguard.rehearsal.sampling.scale import Scale
from memguard.rehearsal.tracing.instrumenting import Instrumenter
from memguard.rehearsal.tracing.tracer import Leave, Tracer
from memguard.sandbox import BlockedImport

_OURS = ("memguard.rehearsal", "memguard.libraries", "memguard.values")
_NO_MEMORY = re.compile(r"(?i)out of memory error|bad.alloc|(can.?(no)?t|failed to) allocate")
_BUGS = (AttributeError, TypeError, LookupError, ArithmeticError, NameError, AssertionError)


@dataclass
class RunResult:
    """How a run went, and what the next one can take over."""

    trace: Trace
    passes: dict[Any, Any]
    sample_peak: int
    # The statements that ran out of memory.
    capped: frozenset[int]
    # Some figure rests on an extension, or a step raised where a larger sample might not.
    unsure: bool
    seconds: float
    has_samples: bool
    cut_a_loop: bool
    guessed_a_shape: bool
    # Small samples are known to mislead here: memory is untraced, it draws, or a step raised.
    needs_more_rows: bool
    should_draw: bool


class SampleRun:
    """Runs a cell once, on samples.

    ``namespace`` is this run's to change. ``missing`` says why a variable isn't in it.
    """

    def __init__(
        self,
        text: str,
        namespace: dict[str, Any],
        summary: CellSummary,
        config: RunConfig,
        scale: Scale,
        cohorts: Cohorts,
    ) -> None:
        self._cell: Cell = parse_cell(text)
        self._namespace = namespace
        self._variables = summary.variables
        # A site for calls that have no place in the text.
        self._sites = [Site("", (0, 0, 0, 0), "call")]
        self.context = RunContext(config, scale, cohorts, self._sites)
        self._tracer = Tracer(self.context)
        self.missing: dict[str, str] = {}
        # The kernel's variables, where this process was sent only some of the kernel's state.
        self.left_behind: frozenset[str] | None = None
        self._capped: set[int] = set()
        self._stumbled = False

    def run(self, report: Callable[[Findings, int | None], None]) -> RunResult:
        """Run the cell. ``report`` gets the new findings, and the statement that is to run next."""
        context = self.context
        indexes = {id(statement): i for i, statement in enumerate(self._cell.statements)}
        instrumenter = Instrumenter(self._sites, "", indexes)
        program = [self._compile(statement, instrumenter) for statement in self._cell.tree.body]
        self._namespace[TRACER] = self._tracer
        # NumPy's working buffers have a fixed size, which a small sample wouldn't reach.
        buffer_size = np.setbufsize(128)
        for begin in filter(None, (rules.begin for rules in rule_sets())):
            begin([self._namespace.get(name) for name in self._variables], context)
        context.tracing.start()
        try:
            context.ledger.open()
            for statement, code in zip(self._cell.tree.body, program, strict=True):
                context.log.current = indexes[id(statement)]
                context.tracing.run(False, lambda: report(context.log.news(), context.log.current))
                if not self._execute(code):
                    break
        finally:
            context.tracing.stop()
            context.cleanup.close()
            np.setbufsize(buffer_size)
        report(context.log.findings, None)
        meter = context.meter
        peak = max(
            (sizing.peak.best for sizing in context.log.findings.sizings.values()), default=0
        )
        notable = max(peak * 0.05, 5e6)
        needs_more_rows = (
            meter.extended_untraced > notable or self._stumbled or context.config.draws
        )
        unsure = meter.extended > notable or context.scaled_shapes.guessed or context.should_draw
        return RunResult(
            meter.trace,
            context.config.passes,
            meter.sample_peak,
            frozenset(self._capped),
            unsure or needs_more_rows,
            context.clock.spent(),
            context.scaled_shapes.any_scaled,
            context.cut_a_loop,
            context.scaled_shapes.guessed,
            needs_more_rows,
            context.should_draw,
        )

    def _compile(self, statement: ast.stmt, instrumenter: Instrumenter) -> Any:
        is_shown = statement is self._cell.tree.body[-1] and isinstance(statement, ast.Expr)
        body = instrumenter.visit(statement)
        if is_shown and isinstance(last := body[-1], ast.Expr):
            show = ast.Attribute(ast.Name(TRACER, ast.Load()), "show", ast.Load())
            last.value = ast.Call(show, [last.value], [])
        module = ast.fix_missing_locations(ast.Module(body, []))
        try:
            return compile(module, REHEARSED_FILE, "exec", dont_inherit=True)
        except SyntaxError:
            return compile(f"{TRACER}.halt('it cannot run alone')", REHEARSED_FILE, "exec")

    def _execute(self, code: Any) -> bool:
        """Run one top-level statement. False where nothing after it would run."""
        context, first = self.context, self.context.log.current
        self._tracer.reset()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(code, self._namespace)
            if self._tracer.halted:
                raise self._tracer.halted
        except (Leave, SystemExit):
            context.close_statement()
            return False
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            halt = self._as_halt(self._tracer.halted or error)
            if halt.reason.endswith("no known end") and context.log.current > first:
                context.log.current = first
            context.log.sizing().unknown = halt.reason
            if halt.reason.startswith(("it raised", "on a sample it raised")) and _is_ours(error):
                context.log.failure("The rehearsal", error)
            self._note_refused_allocation(halt.__cause__ or error)
            line = self._cell.statements[context.log.current].lineno
            statement = self._as_written.statements[first]
            for name in binds_or_changes(statement) | _filled_names(statement):
                self._namespace.pop(name, None)
                self.missing[name] = f"it needs `{name}`, which line {{{line}}} leaves unknown"
            return not halt.final
        context.close_statement()
        if context.log.current != first:
            context.log.current = first
            context.close_statement()
        return True

    @functools.cached_property
    def _as_written(self) -> Cell:
        """The cell anew, since instrumenting changes its tree."""
        return parse_cell(self._cell.text)

    def _as_halt(self, error: BaseException) -> CannotRehearse:
        if isinstance(halt := getattr(error, "halt", error), CannotRehearse):
            return halt
        if _is_out_of_memory(error):
            return CannotRehearse("the rehearsal ran out of memory")
        if isinstance(error, BlockedImport) or not isinstance(error, Exception):
            return CannotRehearse(str(getattr(error, "reason", "it can't be rehearsed")))
        if isinstance(error, NameError) and error.name in self.missing:
            return CannotRehearse(self.missing[error.name])
        message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        if self.left_behind is not None and not isinstance(error, OSError):
            if isinstance(error, NameError) and error.name in self.left_behind - {*self._namespace}:
                return CannotRehearse(f"it needs `{error.name}`, which its code doesn't name")
            # An earlier cell may have changed a library, so the real cell may not raise this.
            if isinstance(error, AttributeError | ImportError):
                return CannotRehearse(f"in the rehearsal's own process it raised {message}")
        faithful = not (
            self.context.scaled_shapes.any_scaled or self.context.made_up_values or self.missing
        )
        if faithful or (isinstance(error, NameError | ImportError | OSError) and not self.missing):
            return CannotRehearse(f"it raised {message}", final=True)
        self._stumbled = True
        return CannotRehearse(f"on a sample it raised {message}")

    def _note_refused_allocation(self, error: BaseException) -> None:
        if not _is_out_of_memory(error):
            return
        self._capped.add(self.context.log.current)
        shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
        if not (shape and dtype):
            return
        self.context.tracing.forget_refused_array()
        if not may_have_been_reserving(error):
            size = math.prod(shape) * dtype.itemsize
            sizing = self.context.log.sizing()
            sizing.peak = sizing.peak.at_least(self.context.growth() + ByteRange.within(size))
            sizing.floor = True
            sizing.cause = f"asks for a {' x '.join(f'{n:,}' for n in shape)} {dtype} array"


def _is_out_of_memory(error: BaseException) -> bool:
    """Many native libraries report a failed allocation with an error of their own."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)[:500]))


def _is_ours(error: BaseException) -> bool:
    """Whether memguard's own code raised it, and not a function that it called for the cell."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__"))
    calling = module in (Call.__module__, Tracer.__module__)
    return module.startswith(_OURS) and not calling and isinstance(error, _BUGS)


def _filled_names(statement: ast.stmt) -> set[str]:
    """Containers and models that a statement changes through a method."""
    changing = ("append", "extend", "update", "add", "insert", "fit", "partial_fit")
    return {
        name
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in changing
        if (name := root_name(node.func)) and name not in ("np", "numpy")
    }
