"""Finds the names that a statement reads, and what becomes of a variable afterwards."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memguard.cells.bindings import DEFINITIONS, binds, bound_anywhere, in_scope
from memguard.cells.functions import global_names, own_functions_of
from memguard.cells.parsing import called_name, ipython_call

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
# Code that uses one of these may reach any variable.
_REFLECTION = frozenset({"eval", "exec", "globals", "locals", "vars"})
_QUERIES = frozenset({"query", "eval", "sql", "evaluate", "sqldf"})


class Fate(enum.Enum):
    """What becomes of a variable's value after some statement."""

    USED = enum.auto()
    # It is replaced or deleted before anything reads it, or goes with its function.
    GONE = enum.auto()
    # Nothing in the cell reads it, but the next cell could.
    LEFT = enum.auto()


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def free_names(node: ast.AST) -> set[str]:
    """Names that a node reads from outside itself, in magics and query strings too."""
    match node:
        case ast.Name(name, ast.Load()):
            return {name}
        case ast.AugAssign(ast.Name(name), _, value):
            return {name} | free_names(value)
    found: set[str] = set().union(*map(free_names, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        own = set().union(*(names_in(part.target) for part in node.generators))
        return (found - own) | free_names(node.generators[0].iter)
    if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
        body = node.body if isinstance(node.body, list) else [node.body]
        shared = {n for part in ast.walk(node) if isinstance(part, ast.Global) for n in part.names}
        return (found - bound_anywhere(node.args) - binds(*body)) | shared | free_names(node.args)
    if isinstance(node, ast.Call) and (called_name(node) in _QUERIES or ipython_call(node)):
        texts = [c.value for c in ast.walk(node) if isinstance(c, ast.Constant)]
        found.update(re.findall(r"[^\W\d]\w*", " ".join(map(str, texts))))
    return found


def straight(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a block that run once each, in order: `with` is seen through."""
    for statement in block:
        if isinstance(statement, ast.With):
            yield from straight(statement.body)
        else:
            yield statement


class Flow:
    """Tells which statements of a cell read or replace a variable, and in what order."""

    def __init__(self, parents: Mapping[ast.AST, ast.AST], namespace: dict[str, Any]) -> None:
        self._parents = parents
        self._namespace = namespace
        self._reach: dict[str, set[str]] = {}
        self._reads: dict[ast.AST, set[str]] = {}
        for node in parents:
            match node:
                case ast.Assign([ast.Name(name)], ast.Lambda() | ast.GeneratorExp() as code):
                    self._reach.setdefault(name, set()).update(free_names(code))
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    self._reach.setdefault(name, set()).update(free_names(node))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def scope_of(self, node: ast.AST) -> Any:
        return next(n for n in self.ancestors(node) if isinstance(n, (*DEFINITIONS, ast.Module)))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def neighbours(self, statement: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements that run straight before and after one."""
        outer = statement
        while isinstance(parent := self._parents[outer], ast.With):
            outer = parent
        line = list(straight(self.block_of(outer)))
        if statement not in line:
            return [], []
        return line[: line.index(statement)], line[line.index(statement) + 1 :]

    def runs_once(self, node: ast.AST) -> bool:
        """Whether an expression is worked out exactly once each time that its statement runs."""
        unsure = (*COMPREHENSIONS, ast.Lambda, ast.IfExp, ast.BoolOp)
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, ast.stmt):
                return isinstance(ancestor, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return)
            if isinstance(ancestor, unsure):
                break
        return False

    def is_handled(self, node: ast.AST) -> bool:
        """Whether the cell may go on after an error in a node, with its work half done."""
        heads = (i for n in self.ancestors(node) if isinstance(n, ast.With) for i in n.items)
        suppressed = any("suppress" in ast.unparse(head) for head in heads)
        return suppressed or any(getattr(n, "handlers", None) for n in self.ancestors(node))

    def reads(self, node: ast.AST) -> set[str]:
        """The names that a node may read, through the user's functions too."""
        if node not in self._reads:
            found: set[str] = set()
            waiting = free_names(node)
            while waiting:
                found.add(name := waiting.pop())
                waiting |= self._reached_by(name) - found
            self._reads[node] = found
        return self._reads[node]

    def _reached_by(self, name: str) -> set[str]:
        if name not in self._reach:
            functions = own_functions_of(self._namespace.get(name))
            self._reach[name] = set().union(*(global_names(f.__code__) for f in functions))
        return self._reach[name]

    def may_read(self, node: ast.AST, name: str) -> bool:
        return name in self.reads(node) or bool(free_names(node) & _REFLECTION)

    def mentions(self, nodes: Iterable[ast.AST], name: str) -> bool:
        return any(self.may_read(node, name) or name in binds(node) for node in nodes)

    def first_use(self, block: Sequence[ast.stmt], name: str) -> Fate:
        """What a block does with the value that a name has on entry."""
        jumps = False
        for statement in block:
            if self._needs(statement, name):
                return Fate.USED
            if not jumps and self._replaces(statement, name):
                return Fate.GONE
            jumps |= not isinstance(statement, LOOPS) and any(
                isinstance(node, ast.Break | ast.Continue) for node in in_scope(statement)
            )
        return Fate.LEFT

    def _needs(self, statement: ast.stmt, name: str) -> bool:
        match statement:
            case ast.For(target, head, body, orelse):
                heads, blocks = [head], [orelse] if name in binds(target) else [body, orelse]
            case ast.If(head, body, orelse):
                heads, blocks = [head], [body, orelse]
            case ast.With(items, body):
                heads, blocks = [item.context_expr for item in items], [body]
            case ast.Try(body, handlers, orelse, final):
                caught = [part.body for part in handlers if part.name != name]
                heads, blocks = [], [body + orelse, final, *caught]
            case _:
                return self.may_read(statement, name)
        return any(self.may_read(head, name) for head in heads) or any(
            self.first_use(block, name) is Fate.USED for block in blocks
        )

    def _replaces(self, statement: ast.stmt, name: str) -> bool:
        match statement:
            case ast.With(_, body):
                return self.first_use(body, name) is Fate.GONE
            case ast.If(_, body, orelse):
                return self.first_use(body, name) is self.first_use(orelse, name) is Fate.GONE
            case ast.Assign(targets) | ast.Delete(targets):
                return name in binds(*targets)
        return False

    def fate(self, name: str, after: ast.stmt) -> Fate:
        """What becomes of the value that a name has just after a statement."""
        block, parent = self.block_of(after), self._parents[after]
        if isinstance(parent, ast.ExceptHandler | ast.match_case):
            parent = self._parents[parent]
        if isinstance(parent, ast.Try):
            others = [*parent.handlers, *parent.orelse, *parent.finalbody]
            if any(self.may_read(part, name) for part in others):
                return Fate.USED
        fate = self.first_use(block[block.index(after) + 1 :], name)
        if fate is not Fate.LEFT or isinstance(parent, ast.Module | ast.ClassDef):
            return fate
        if isinstance(parent, DEFINITIONS):
            declared = (n for n in ast.walk(parent) if isinstance(n, ast.Global | ast.Nonlocal))
            return Fate.USED if any(name in node.names for node in declared) else Fate.GONE
        if isinstance(parent, ast.While) and self.may_read(parent.test, name):
            return Fate.USED
        if isinstance(parent, LOOPS) and self._needs_again(parent, name):
            return Fate.USED
        assert isinstance(parent, ast.stmt)
        fate = self.fate(name, parent)
        in_loop = isinstance(parent, LOOPS) and self.is_loop_variable(name, parent)
        return Fate.GONE if fate is Fate.LEFT and in_loop else fate

    def _needs_again(self, loop: ast.For | ast.AsyncFor | ast.While, name: str) -> bool:
        fresh = not isinstance(loop, ast.While) and name in binds(loop.target)
        blocks = [loop.orelse] if fresh else [loop.orelse, loop.body]
        return any(self.first_use(block, name) is Fate.USED for block in blocks)

    def is_loop_variable(self, name: str, loop: ast.stmt) -> bool:
        """Whether, in the loop's scope, only loops assign a name."""
        statements = straight(self.scope_of(loop).body)
        return not any(name in binds(s) for s in statements if not self._holds_loop(s, loop))

    def _holds_loop(self, statement: ast.stmt, loop: ast.stmt) -> bool:
        return isinstance(statement, LOOPS) or statement in self.ancestors(loop)

    def deletions(self, name: str, after: ast.stmt) -> list[ast.Delete]:
        """The `del` statements that a value would meet first, and fail on if it were never made."""
        found = []
        for statement in self.neighbours(after)[1]:
            if isinstance(statement, ast.Assign) and name in binds(*statement.targets):
                return []
            found = [n for n in in_scope(statement) if isinstance(n, ast.Delete)]
            if found := [node for node in found if name in binds(node)]:
                break
        return found
