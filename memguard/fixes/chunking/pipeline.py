"""Sorts the statements after a load into those before, inside and after a loop over its chunks."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.fixes.chunking import effects, layout
from memguard.fixes.chunking.groups import grouped_total
from memguard.fixes.chunking.labels import Labels
from memguard.fixes.chunking.rowwise import Rows
from memguard.fixes.chunking.totals import Loop, Total, total_of
from memguard.fixes.chunking.widths import overflowing
from memguard.fixes.chunking.writes import written
from memguard.fixes.expressions import is_steady
from memguard.fixes.flow import COMPREHENSIONS, Fate, binds
from memguard.fixes.loads import Load, renumbers, size_of
from memguard.fixes.proposal import joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.text import Edit
from memguard.fixes.variables import assigned_name, without_deletions, without_names
from memguard.rehearsal.cell import names_bound, root_name
from memguard.rehearsal.findings import Glimpse

# Rows that are gathered are held twice as they are joined.
_MOST_GATHERED = 0.45


@dataclass
class Plan:
    edits: list[Edit]
    changes: str


@dataclass
class _Lines:
    before: list[str] = field(default_factory=list)
    inside: list[str] = field(default_factory=list)
    scratch: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    totals: list[Total] = field(default_factory=list)


class Pipeline:
    def __init__(self, script: Script, load: Load) -> None:
        self._script, self._load = script, load
        self._first = script.flow.statement_of(load.call)
        self._rows = Rows(script, load)
        self._lines = _Lines()
        self._used: set[str] = set()
        self._chunk = self._new_name("chunk")
        self._loop = Loop(self._rows, self._inside, self._new_name)
        # The cell's variables that hold rows: their names in the loop.
        self._renamed: dict[str, str] = {}
        self._labels = Labels(load.call)
        # What the loop reads, and what the statements left after it read or may change.
        self._read_inside: set[str] = set()
        self._used_after: set[str] = set()
        self._changed_after: set[str] = set()
        self._files_touched = False

    def plan(self, chunks: str) -> Plan | None:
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
        return self._finish(chunks, last) if last else None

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
                rows.names -= held
                self._labels.forget(held)
            return True
        if not rows.touches(statement) and not rows.names & names_bound(statement):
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
        reads = script.flow.reads(statement)
        early = name and name not in self._read_inside | self._used_after | set(self._renamed)
        if early and not reads & self._changed_after and self._can_run_early(statement):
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
        self._changed_after |= names_bound(statement) | binds(statement)
        self._changed_after |= effects.changed_by_calls(self._rows, statement)
        self._files_touched |= effects.may_touch_files(self._rows, statement)

    def _may_enter(self, node: ast.AST) -> bool:
        """Code moves up into the loop, past statements that must not have changed what it reads."""
        reads = self._script.flow.reads(node) - self._rows.names
        if reads & self._changed_after or any(effects.is_used_up(self._script, n) for n in reads):
            return False
        if self._labels.are_mixed(node):
            return False
        self._read_inside |= reads
        return True

    def _take_step(self, statement: ast.stmt) -> bool:
        rows, name = self._rows, assigned_name(statement)
        value = getattr(statement, "value", None)
        if name and name not in rows.names and name in self._used_after:
            return False
        if name and value and rows.holds(value) and self._may_enter(value):
            code = layout.unbracketed(self._inside(value))
            first = not self._renamed and statement is self._first
            self._renamed.setdefault(name, self._chunk if first else "")
            self._renamed[name] = self._renamed[name] or self._new_name(f"{name}_part")
            rows.sizes[name] = rows.size_of(value)
            self._labels.note(name, value)
            rows.names.add(name)
            line = "" if code == self._renamed[name] else f"{self._renamed[name]} = {code}"
        elif not name and self._changes_in_place(statement) and self._may_enter(statement):
            line = self._inside(statement)
            if isinstance(statement, ast.Expr):
                self._labels.note(root_name(statement.value) or "", statement.value)
        else:
            return False
        script = self._script
        above = layout.comments_above(script, statement) if statement is not self._first else []
        self._lines.inside += [*above, *[layout.with_comment(script, statement, line)] * bool(line)]
        self._lines.edits.append(layout.removal(script, statement, len(above)))
        return True

    def _changes_in_place(self, statement: ast.stmt) -> bool:
        rows = self._rows
        match statement:
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                rows.wavering |= isinstance(getattr(statement, "op", None), ast.FloorDiv | ast.Mod)
                return self._can_assign(target, value)
            case ast.Delete([ast.Subscript(ast.Name(name), key)]):
                return name in rows.names and rows.is_labels(key)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method)) as call):
                in_place = any(option.arg == "inplace" for option in call.keywords)
                return name in rows.names and in_place and rows.method(call, method)
        return False

    def _can_assign(self, target: ast.expr, value: ast.expr) -> bool:
        rows = self._rows
        size = rows.sizes.get(root_name(target) or "")
        if root_name(target) not in rows.names or size is None or size.kind != "pandas.DataFrame":
            return False
        match target:
            case ast.Subscript(ast.Name() as table, key):
                return rows.is_labels(key) and rows.fills(table, value)
            case ast.Subscript(ast.Attribute(ast.Name(), "loc"), ast.Tuple([_, label]) as key):
                # pandas can't add a column this way to a chunk with no rows.
                located = self._script.constant(label) in size.columns and rows.locates(key)
                rows.wavering = True
                return located and rows.is_value(value)
        return False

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
                self._lines.edits.append(script.in_place_of(statement))
        self._leave_after(statement)
        rows.names -= binds(statement)
        self._labels.forget(binds(statement))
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
        while not self._rows.holds(node):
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

    def _is_small(self, table: Glimpse | None) -> bool:
        whole = self._load.frame
        return bool(table and whole and size_of(table) <= size_of(whole) * _MOST_GATHERED)

    def _gathered(self, table: ast.expr) -> Total | None:
        """A few rows or columns are joined, and then anything may be done with them."""
        if isinstance(table, ast.Name) or not self._is_small(self._script.result(table)):
            return None
        parts = self._new_name("parts")
        step = [f"{parts}.append({self._inside(table)}.copy())"]
        return Total(table, [f"{parts} = []"], step, f"{self._loop.pandas}.concat({parts})", True)

    def _finish(self, chunks: str, last: ast.stmt) -> Plan | None:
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
        code = [
            *lines.before,
            f"for {self._chunk} in {chunks}:",
            *body,
            *after,
            f"del {', '.join(scratch)}",
        ]
        return Plan(
            [script.before(self._first, code), *lines.edits],
            joined(no_longer_made(script, lost), self._doubt(last)),
        )

    def _number_rows(self) -> None:
        seen, chunk = self._new_name("rows_seen"), self._chunk
        self._lines.before.append(f"{seen} = 0")
        self._lines.inside[:0] = [
            f"{chunk}.index = range({seen}, {seen} + len({chunk}))",
            f"{seen} += len({chunk})",
        ]
        self._lines.scratch.append(seen)

    def _doubt(self, last: ast.stmt) -> str:
        import pandas as pd

        rows = self._rows
        if rows.wavering and (risky := overflowing(self._script, self._first, last)):
            step = self._script.quote(risky)
            return f"{step} may overflow in a chunk without nulls, which stays integer"
        if rows.unproved:
            return f"a column that `{rows.unproved}` makes may get another dtype"
        if rows.wavering and any(total.shows_dtypes for total in self._lines.totals):
            return "a computed column with nulls may be written as 1 in some rows and 1.0 in others"
        # pandas 2 ignores the dtypes of an empty chunk when it joins them.
        if rows.filtered_after_wavering and int(pd.__version__.partition(".")[0]) < 3:
            return "a computed column stays integer if only rows that are filtered out had nulls"
        return ""
