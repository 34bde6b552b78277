"""Sorts the statements after a load into those before, inside and after a loop over its chunks."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.cells.bindings import binds, binds_or_changes, root_name
from memguard.cells.editing import Edit
from memguard.cells.flow import COMPREHENSIONS, Fate
from memguard.fixes.chunking import effects, layout, own_functions
from memguard.fixes.chunking.assignments import changes_row_by_row
from memguard.fixes.chunking.definitions import functions_for_loop
from memguard.fixes.chunking.doubts import doubt
from memguard.fixes.chunking.groups import grouped_total
from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.chunking.totals import ChunkLoop, Total, total_of
from memguard.fixes.chunking.writes import written
from memguard.fixes.expressions import is_steady
from memguard.fixes.loads import ReadCall, renumbers, size_of
from memguard.fixes.proposal import joined, listed, no_longer_made
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.variables import assigned_name, has_value, without_deletions, without_names
from memguard.rehearsal.model.findings import TableSummary

# Rows that are gathered are held twice as they are joined.
_MOST_GATHERED = 0.45


@dataclass
class ChunkPlan:
    """The edits that make a cell work in chunks, and what they change in its result."""

    edits: list[Edit]
    changes: str


@dataclass
class _Lines:
    """The new code, as it is gathered: above the loop, inside it, and what it totals."""

    before: list[str] = field(default_factory=list)
    inside: list[str] = field(default_factory=list)
    scratch: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    totals: list[Total] = field(default_factory=list)


class ChunkPipeline:
    """Turns one read, and the row-wise steps and totals after it, into a loop over chunks.

    With ``arrays``, a variable that holds a NumPy array is made for each chunk too, and so is lost.
    """

    def __init__(self, script: Script, load: ReadCall, *, arrays: bool) -> None:
        self._script, self._load, self._arrays = script, load, arrays
        self._first = script.flow.statement_of(load.call)
        self._rows = ChunkRows(script, load)
        self._lines = _Lines()
        self._used: set[str] = set()
        self._chunk = self._new_name("chunk")
        self._loop = ChunkLoop(self._rows, self._inside, self._new_name)
        # The cell's variables that hold rows: their names in the loop.
        self._renamed: dict[str, str] = {}
        # Functions that the cell defines after the load, which the loop may need.
        self._definitions: list[ast.FunctionDef] = []
        # What the loop reads, and what the statements left after it read or may change.
        self._read_inside: set[str] = set()
        self._used_after: set[str] = set()
        self._changed_after: set[str] = set()
        self._files_touched = False
        # Variables whose old value is replaced ahead of a statement that may fail.
        self._set_early: set[str] = set()
        self._gathered_early: set[str] = set()

    def plan(self, chunks: str) -> ChunkPlan | None:
        """``chunks`` is the call that gives them."""
        script, first = self._script, self._first
        if not script.flow.runs_once(self._load.call):
            return None
        block = script.flow.block_of(first)
        last = None
        for statement in block[block.index(first) :]:
            if last and not any(
                script.flow.fate(n, last) is not Fate.GONE for n in self._rows.names
            ):
                break
            if not script.stands_alone(statement) or not self._take(statement):
                break
            last = statement
        # After a failure that the cell handles, other statements would have been done.
        if last is None or (last is not first and script.flow.is_handled(first)):
            return None
        return self._finish(chunks, last)

    def _new_name(self, name: str) -> str:
        candidates = (self._script.fresh(name if n == 1 else f"{name}_{n}") for n in range(1, 1000))
        self._used.add(found := next(c for c in candidates if c not in self._used))
        return found

    def _inside(self, node: ast.AST) -> str:
        script = self._script
        load = set(ast.walk(self._load.call))
        edits = [script.replace(self._load.call, self._chunk)] * (
            self._load.call in set(ast.walk(node))
        )
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and inner.id in self._renamed and inner not in load:
                edits.append(script.replace(inner, self._renamed[inner.id]))
            edits += self._rows.pins.get(inner, ())
        text = script.of(node, edits)
        loose = isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp)
        # A chain of calls over several lines has its brackets outside the node.
        return f"({text})" if loose or (isinstance(node, ast.expr) and "\n" in text) else text

    def _take(self, statement: ast.stmt) -> bool:
        """Give a statement its place, or leave everything as it was."""
        rows = self._rows
        state = copy.copy(rows.__dict__) | {"names": set(rows.names)}
        if isinstance(statement, ast.Delete) and all(
            isinstance(t, ast.Name) for t in statement.targets
        ):
            if held := rows.names & binds(statement):
                self._lines.edits.append(without_names(self._script, statement, held))
                rows.forget(held)
            return True
        if not rows.touches(statement) and not rows.names & binds_or_changes(statement):
            return self._take_unrelated(statement)
        plain = isinstance(
            statement,
            ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return | ast.Delete,
        )
        own = (n for n in ast.walk(statement) if isinstance(n, (*COMPREHENSIONS, ast.Lambda)))
        shadowed = any(binds(*ast.iter_child_nodes(n)) & set(self._renamed) for n in own)
        if plain and not shadowed and (self._take_step(statement) or self._take_totals(statement)):
            return True
        rows.__dict__.update(state)
        return False

    def _take_unrelated(self, statement: ast.stmt) -> bool:
        script, name = self._script, assigned_name(statement)
        if isinstance(statement, ast.FunctionDef) and self._can_define_early(statement):
            self._definitions.append(statement)
            return True
        reads = script.flow.reads(statement)
        early = name and name not in self._read_inside | self._used_after | set(self._renamed)
        if name and early and not reads & self._changed_after and self._can_run_early(statement):
            if self._replaces_a_value(statement, name):
                later = script.flow.neighbours(statement)[1]
                if script.flow.first_use(later, name) is not Fate.USED:
                    self._leave_after(statement)
                    return True
                self._set_early.add(name)
            self._lines.before.append(layout.with_comment(script, statement, script.of(statement)))
            self._lines.edits.append(layout.removal(script, statement))
            return True
        if any(
            isinstance(n, ast.Return | ast.Break | ast.Continue | ast.Raise)
            for n in ast.walk(statement)
        ):
            return False
        self._leave_after(statement)
        return True

    def _can_define_early(self, function: ast.FunctionDef) -> bool:
        defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
        plain = not function.decorator_list and all(map(own_functions.is_literal, defaults))
        unused = function.name not in self._read_inside | self._used_after
        return plain and unused and function in self._script.body

    def _replaces_a_value(self, statement: ast.stmt, name: str) -> bool:
        """Whether an assignment gives a name another value than it had before the load."""
        script = self._script
        new, old = script.constant(getattr(statement, "value", None)), script.namespace.get(name)
        is_same = new is not UNKNOWN and type(old) is type(new) and repr(old) == repr(new)
        alone = sum(name in binds(s) for s in script.body) == 1
        return has_value(script, name, self._first) and not (is_same and alone)

    def _can_run_early(self, statement: ast.stmt) -> bool:
        """A setting or a small lookup table that a later step uses."""
        value = getattr(statement, "value", statement)
        reads_file = isinstance(value, ast.Call) and self._script.function(value.func).startswith(
            "pandas.read_"
        )
        writes = any(total.shows_dtypes for total in self._lines.totals)
        return is_steady(value) or (reads_file and not writes and not self._used_after)

    def _leave_after(self, statement: ast.stmt) -> None:
        reads = self._script.flow.reads(statement)
        self._used_after |= reads | binds(statement)
        self._changed_after |= binds_or_changes(statement)
        self._changed_after |= effects.changed_by_calls(self._rows, statement)
        self._files_touched |= effects.may_touch_files(self._rows, statement)

    def _may_enter(self, node: ast.AST) -> bool:
        """Code moves up into the loop, past statements that must not have changed what it reads."""
        reads = self._script.flow.reads(node) - self._rows.names
        if reads & self._changed_after or any(effects.is_used_up(self._script, n) for n in reads):
            return False
        if not self._rows.lines_up(node):
            return False
        self._read_inside |= reads
        return True

    def _take_step(self, statement: ast.stmt) -> bool:
        rows, name = self._rows, assigned_name(statement)
        value = getattr(statement, "value", None)
        if name and name not in rows.names and name in self._used_after:
            return False
        if name and value and self._is_made_in_loop(value):
            code = layout.unbracketed(self._inside(value))
            if self._used_after and name not in self._renamed:
                self._gathered_early |= {name} if self._replaces_a_value(statement, name) else set()
            first = not self._renamed and statement is self._first
            self._renamed.setdefault(name, self._chunk if first else "")
            self._renamed[name] = self._renamed[name] or self._new_name(f"{name}_part")
            rows.bind(name, value)
            line = "" if code == self._renamed[name] else f"{self._renamed[name]} = {code}"
        elif own_functions.is_called_to_change(rows, statement) and self._may_enter(statement):
            line = self._inside(statement)
        elif not name and changes_row_by_row(rows, statement) and self._may_enter(statement):
            line = self._inside(statement)
            if isinstance(statement, ast.Expr):
                rows.note_origin(root_name(statement.value) or "", statement.value)
        else:
            return False
        script = self._script
        above = layout.comments_above(script, statement) if statement is not self._first else []
        self._lines.inside += [*above, *[layout.with_comment(script, statement, line)] * bool(line)]
        self._lines.edits.append(layout.removal(script, statement, len(above)))
        return True

    def _is_made_in_loop(self, value: ast.expr) -> bool:
        held = self._rows.holds(value) and (self._arrays or not self._rows.is_array(value))
        return held and self._may_enter(value)

    def _take_totals(self, statement: ast.stmt) -> bool:
        rows, script = self._rows, self._script
        value = getattr(statement, "value", None)
        targets = [n for n in ast.iter_child_nodes(statement) if n is not value]
        if value is None or any(rows.touches(target) for target in targets):
            return False
        if any(
            option.arg == "inplace" for option in ast.walk(value) if isinstance(option, ast.keyword)
        ):
            return False
        totals = list(self._totals_in(value))
        if not all(total and self._may_enter(total.node) for total in totals):
            return False
        # A total may work out its table more than once.
        if rows.changes_an_argument(value):
            return False
        found = [total for total in totals if total]
        files = [total.file for total in (*self._lines.totals, *found) if total.file]
        if len(set(files)) < len(files) or (self._files_touched and any(t.file for t in found)):
            return False
        shows_index = any(total.shows_index for total in found)
        if (shows_index and rows.renumbered) or not all(
            script.flow.runs_once(t.node) for t in found
        ):
            return False
        self._lines.totals += found
        for total in found:
            self._lines.before += total.start
            self._lines.inside += total.step
            self._lines.scratch += total.scratch
            if total.result:
                code = layout.unbracketed(total.result) if total.node is value else total.result
                self._lines.edits.append(script.replace(total.node, code))
            else:
                self._lines.edits.append(script.in_place_of(statement, total.finish))
        self._leave_after(statement)
        rows.forget(binds(statement))
        return True

    def _totals_in(self, node: ast.expr) -> Iterator[Total | None]:
        """A total for each use of the rows in an expression, and None for one that has none."""
        rows = self._rows
        if not rows.touches(node):
            return
        table = self._table_under(node)
        if table is not None:
            total = total_of(self._loop, table) or grouped_total(self._loop, table)
            total = total or written(self._loop, table) or self._gathered(table)
            yield total
            if total:
                yield from self._totals_beside(node, total.node)
            return
        children = [
            c.value if isinstance(c, ast.keyword) else c for c in ast.iter_child_nodes(node)
        ]
        touching = [c for c in children if isinstance(c, ast.expr) and rows.touches(c)]
        if not touching or isinstance(node, (*COMPREHENSIONS, ast.Lambda)):
            yield None
        for child in touching:
            yield from self._totals_in(child)

    def _table_under(self, node: ast.expr) -> ast.expr | None:
        """The longest start of a chain of calls, attributes and subscripts that is row-wise."""
        state = dict(self._rows.__dict__)
        while not self._rows.holds(node) or self._rows.is_array(node):
            self._rows.__dict__.update(state)
            if not isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
                return None
            node = node.func if isinstance(node, ast.Call) else node.value
        return node

    def _totals_beside(self, node: ast.expr, done: ast.expr) -> Iterator[Total | None]:
        """Those in the arguments of the rest of a chain."""
        while (
            node is not done
            and done in set(ast.walk(node))
            and isinstance(node, ast.Call | ast.Attribute | ast.Subscript)
        ):
            if isinstance(node, ast.Call):
                for given in (*node.args, *(option.value for option in node.keywords)):
                    yield from self._totals_in(given)
            elif isinstance(node, ast.Subscript):
                yield from self._totals_in(node.slice)
            node = node.func if isinstance(node, ast.Call) else node.value

    def _is_small(self, table: TableSummary | None) -> bool:
        whole = self._load.frame
        if not table or not whole or not table.kind.startswith("pandas"):
            return False
        # A JSON value may be a document of any size, which a copy of its column keeps alive.
        if self._load.reader == "read_json" and "object" in table.dtypes:
            return table.shape[0] <= whole.shape[0] * _MOST_GATHERED
        return size_of(table) <= size_of(whole) * _MOST_GATHERED

    def _gathered(self, table: ast.expr) -> Total | None:
        """A few rows or columns are joined, and then anything may be done with them."""
        if isinstance(table, ast.Name) or not self._is_small(self._rows.size_of(table)):
            return None
        parts = self._new_name("parts")
        step = [f"{parts}.append({self._inside(table)}.copy())"]
        return Total(table, [f"{parts} = []"], step, f"{self._loop.pandas}.concat({parts})", True)

    def _finish(self, chunks: str, last: ast.stmt) -> ChunkPlan | None:
        script, rows, lines = self._script, self._rows, self._lines
        after, lost, gathered = [], [], []
        fates = {name: script.flow.fate(name, last) for name in sorted(rows.names)}
        gone = [name for name, fate in fates.items() if fate is Fate.GONE]
        lines.edits += without_deletions(script, gone, last)
        for name, fate in fates.items():
            if fate is Fate.GONE:
                continue
            if self._is_small(rows.sizes[name]) and not rows.renumbered:
                gathered.append(name)
            elif fate is Fate.LEFT:
                lost.append(name)
            else:
                return None
        # A variable is gathered right after the loop, so nothing later may have come first.
        if not (gathered or lines.totals) or self._changed_after.intersection(gathered):
            return None
        for name in gathered:
            parts = self._new_name(f"{name}_parts")
            lines.before.append(f"{parts} = []")
            lines.inside.append(f"{parts}.append({self._renamed[name]}.copy())")
            lines.scratch.append(parts)
            after.append(f"{name} = {self._loop.pandas}.concat({parts})")
        if renumbers(script, self._load) and (gathered or any(t.shows_index for t in lines.totals)):
            self._number_rows()
        scratch = dict.fromkeys([self._chunk, *self._renamed.values(), *lines.scratch])
        body = [layout.indented(line) for line in lines.inside]
        moved = [function for function in self._definitions if function.name in self._read_inside]
        if (functions := functions_for_loop(rows, moved)) is None:
            return None
        self._set_early |= {f.name for f in moved if has_value(script, f.name, self._first)}
        code = [
            *functions.lines,
            *lines.before,
            f"for {self._chunk} in {chunks}:",
            *body,
            *after,
            f"del {', '.join(scratch)}",
        ]
        early = sorted(self._set_early | self._gathered_early.intersection(gathered))
        replaced = f"the old value of {listed(early)} is replaced even if the cell fails before it"
        return ChunkPlan(
            [script.before(self._first, code), *lines.edits, *functions.edits],
            joined(
                no_longer_made(script, lost),
                replaced * bool(early),
                functions.changes,
                doubt(rows, self._first, last, lines.totals),
            ),
        )

    def _number_rows(self) -> None:
        seen, chunk = self._new_name("rows_seen"), self._chunk
        self._lines.before.append(f"{seen} = 0")
        self._lines.inside[:0] = [
            f"{chunk}.index = range({seen}, {seen} + len({chunk}))",
            f"{seen} += len({chunk})",
        ]
        self._lines.scratch.append(seen)
