"""Follows tables from their reads through a cell, and computes each where it has become small."""

from __future__ import annotations

import ast
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection

from memguard.cells.bindings import binds
from memguard.cells.editing import Edit
from memguard.cells.flow import COMPREHENSIONS, Fate
from memguard.cells.parsing import ipython_call
from memguard.fixes.chunking.writes import path_of, spares
from memguard.fixes.loads import size_of
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name, count_mentions
from memguard.rehearsal.model.findings import TableSummary
from memguard.words import names

_FILE_LIBRARIES = names("os posix nt shutil")
_MOVING_FILES = names("remove unlink rename renames replace truncate chdir move rmtree system")
_SHELL_MOVES = re.compile(r"\b(rm|mv|cd|del|move|gzip)\b")


class NeedsItAll(Exception):
    """The cell does something with a whole table that the engine wouldn't do alike."""


class Deferral(ABC):
    """Works out which of a cell's values can stay lazy, and where each must be computed.

    ``reads`` of ``files`` become lazy. A table up to ``small`` bytes may be computed.
    """

    COMPUTE: str

    def __init__(
        self, script: Script, reads: Collection[ast.expr], files: list[str], small: float
    ) -> None:
        self.script, self.reads, self.files, self.small = script, reads, files, small
        # The variables that are lazy at this point of the cell, with their sizes.
        self.names: dict[str, TableSummary | None] = {}
        self.edits: list[Edit] = []
        # The statements that use the engine, and the expressions that it computes.
        self.statements: list[ast.stmt] = []
        self.computed: list[ast.expr] = []
        # What else the caveat has to say.
        self.notes: list[str] = []

    @abstractmethod
    def lazily(self, node: ast.expr) -> list[Edit] | None:
        """The edits that make an expression a lazy table; None if it can't be one."""

    @abstractmethod
    def reduced(self, table: ast.expr) -> list[Edit] | None:
        """The edits that compute the reduction or write of which ``table`` is the start."""

    def changes_in_place(self, statement: ast.stmt) -> list[Edit] | None:
        return None

    def bind(self, name: str, value: ast.expr) -> None:
        self.names[name] = self.table(value)

    def is_the_result(self, name: str, statement: ast.stmt) -> bool:
        """Whether a variable is to be computed however large it is."""
        return False

    def follow(self) -> bool:
        """Whether the whole cell can do with lazy tables."""
        try:
            for statement in self.script.body:
                self._take(statement)
                if self.names and any(map(self._may_lose_a_file, ast.walk(statement))):
                    return False
        except NeedsItAll:
            return False
        return bool(self.computed)

    def _may_lose_a_file(self, node: ast.AST) -> bool:
        """A lazy table is read again whenever it is used, so its files have to stay as they are."""
        if not isinstance(node, ast.Call):
            return False
        library, _, name = self.script.function(node.func).partition(".")
        if library in _FILE_LIBRARIES:
            return name in _MOVING_FILES
        if ipython_call(node):
            return bool(_SHELL_MOVES.search(ast.unparse(node)))
        method = getattr(node.func, "attr", "")
        writes = method.startswith(("to_", "write_")) and node.args
        target = path_of(self.script, node.args[0]) if writes else ""
        return method == "unlink" or bool(target and not spares(self.files, target))

    def note_write(self, path: ast.expr) -> None:
        """An engine writes as it reads, so a late error comes after the old file has gone."""
        if os.path.exists(os.path.expanduser(path_of(self.script, path))):
            self.notes.append(f"the old {self.script.quote(path)} is lost if the cell fails")

    def table(self, node: ast.expr) -> TableSummary | None:
        return self.names.get(node.id) if isinstance(node, ast.Name) else self.script.result(node)

    def touches(self, node: ast.AST) -> bool:
        held = any(self.script.flow.may_read(node, name) for name in self.names)
        return held or any(inner in self.reads for inner in ast.walk(node))

    def _take(self, statement: ast.stmt) -> None:
        name, value = assigned_name(statement), getattr(statement, "value", None)
        if self.touches(statement):
            self.statements.append(statement)
            hidden = any(count_mentions(self.script, statement, n) >= 100 for n in self.names)
            if not hidden and (edits := self.changes_in_place(statement)) is not None:
                self.edits += edits
                return
            if hidden or not value or not isinstance(statement, ast.Assign | ast.Expr):
                raise NeedsItAll
            if any(map(self.touches, getattr(statement, "targets", ()))):
                raise NeedsItAll
            if name and self._stays_lazy(name, statement, value):
                return
            self._compute_in(value)
        elif binds(statement) & set(self.names) and not isinstance(
            statement, ast.Assign | ast.Delete
        ):
            raise NeedsItAll
        for gone in binds(statement):
            self.names.pop(gone, None)

    def _stays_lazy(self, name: str, statement: ast.stmt, value: ast.expr) -> bool:
        edits = self.lazily(value)
        if edits is None or isinstance(value, ast.Name):
            return False
        if value not in self.reads and (
            self._is_small(value) or self.is_the_result(name, statement)
        ):
            self.edits += [*edits, self.followed_by(value, self.COMPUTE)]
            self.computed.append(value)
            self.names.pop(name, None)
        else:
            self.edits += edits
            self.bind(name, value)
        return True

    def _is_small(self, node: ast.expr) -> bool:
        table = self.table(node)
        return table is not None and size_of(table) <= self.small

    def _compute_in(self, node: ast.AST) -> None:
        if not self.touches(node):
            return
        if isinstance(node, ast.expr) and (edits := self.lazily(node)) is not None:
            ending = self.reduced(node)
            if ending is None and not self._is_small(node):
                raise NeedsItAll
            self.edits += edits + (
                [self.followed_by(node, self.COMPUTE)] if ending is None else ending
            )
            self.computed.append(node)
            return
        children = [child for child in ast.iter_child_nodes(node) if self.touches(child)]
        if not children or isinstance(node, (*COMPREHENSIONS, ast.Lambda, ast.NamedExpr)):
            raise NeedsItAll
        for child in children:
            self._compute_in(child)

    def followed_by(self, node: ast.expr, suffix: str) -> Edit:
        """Unlike ``Script.append``, it leaves room for other edits inside the expression."""
        if isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp):
            self.edits.append(Edit(self.script.start(node), self.script.start(node), "("))
            suffix = f"){suffix}"
        return Edit(self.script.end(node), self.script.end(node), suffix)

    def method_on(self, owner: ast.AST) -> tuple[ast.Call, str] | None:
        """The call of a method of ``owner``, and its name."""
        member = self.script.parents[owner]
        call = self.script.parents.get(member)
        if isinstance(member, ast.Attribute) and isinstance(call, ast.Call) and call.func is member:
            return call, member.attr
        return None

    def is_used_after(self, name: str, statement: ast.stmt) -> bool:
        return self.script.flow.fate(name, statement) is Fate.USED
