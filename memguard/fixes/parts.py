"""The ways of reading files one by one, as the paths and the reader for ``read_many``."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from memguard.cells.bindings import binds, binds_or_changes, in_scope
from memguard.cells.editing import Edit, argument
from memguard.cells.flow import Fate, free_names
from memguard.fixes.loads import load_at, reader_named
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name, without_statement
from memguard.words import names

# Calls that only build a path or an option, so it doesn't matter when or how often they run.
_PURE_CALLS = names("join joinpath str format Path zfill strftime fspath list dict range tuple")
_ESCAPES = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)


@dataclass
class Parts:
    """The code for the paths and the reader of files that a cell reads one by one."""

    paths: str
    # The reader, and then its options.
    reader: list[str]
    # Edits that turn a loop into the reader's definition.
    definition: list[Edit] = field(default_factory=list)


def from_expression(script: Script, node: ast.expr) -> Parts | None:
    """From a comprehension, a ``map`` or a list of reads."""
    match node:
        case ast.Call(function, [inner], []) if script.function(function) in (
            "builtins.list",
            "builtins.tuple",
        ):
            return from_expression(script, inner)
        case ast.Call(function, [reader, paths], []) if script.function(function) == "builtins.map":
            if reads_a_file(script, reader) and not isinstance(paths, ast.Starred):
                return Parts(script.argument(paths), [script.argument(reader)])
        case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses):
            if not any(isinstance(n, (ast.NamedExpr, *_ESCAPES)) for n in ast.walk(node)):
                return from_item(script, item, clauses)
        case ast.List(items) | ast.Tuple(items):
            return from_reads(script, items)
    return None


def from_reads(script: Script, items: Sequence[ast.expr]) -> Parts | None:
    """From reads that differ only in their file."""
    found = [load for item in items if (load := load_at(script, item)) and not load.many]
    if len(found) != len(items) or len(found) < 2:
        return None
    readers = [[load.pandas_reader(script), *load.options(script)] for load in found]
    if any(reader != readers[0] for reader in readers):
        return None
    return Parts(f"[{', '.join(script.argument(load.source) for load in found)}]", readers[0])


def from_item(script: Script, item: ast.expr, clauses: Sequence[ast.comprehension]) -> Parts | None:
    if not reads_a_file(script, item):
        return None
    variables = sorted(binds(*(clause.target for clause in clauses)))

    def each(expression: str) -> str:
        (first, *others) = clauses
        if not others and not first.ifs and script.of(first.target) == expression:
            return script.argument(first.iter)
        return f"[{expression} {' '.join(_clause(script, clause) for clause in clauses)}]"

    if (load := load_at(script, item)) and not load.many and _is_pure(load.source):
        options = [
            n for n in (*load.call.args, *load.call.keywords) if _value(n) is not load.source
        ]
        if all(_is_pure(n) and not free_names(n) & set(variables) for n in options):
            reader = [load.pandas_reader(script), *load.options(script)]
            return Parts(each(script.argument(load.source)), reader)
    used = [name for name in variables if name in free_names(item)]
    match item:
        case ast.Call(ast.Name(function), [ast.Name(name)], []) if used == [name] != [function]:
            return Parts(each(name), [function])
    body = f"({script.of(item)})" if isinstance(item, ast.Tuple) else script.of(item)
    if len(used) == 1:
        return Parts(each(used[0]), [f"lambda {used[0]}: {body}"])
    together = ", ".join(used)
    return (
        Parts(each(f"({together})"), [f"lambda item: (lambda {together}: {body})(*item)"])
        if used and "item" not in free_names(item)
        else None
    )


def _value(node: ast.AST) -> ast.AST:
    return node.value if isinstance(node, ast.keyword) else node


def _clause(script: Script, clause: ast.comprehension) -> str:
    def operand(node: ast.expr) -> str:
        loose = isinstance(node, ast.IfExp | ast.Lambda)
        return script.atom(node) if loose else script.argument(node)

    tests = "".join(f" if {operand(test)}" for test in clause.ifs)
    return f"for {script.of(clause.target)} in {operand(clause.iter)}{tests}"


def _is_pure(node: ast.AST) -> bool:
    calls = [inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    return all(getattr(f, "attr", getattr(f, "id", "")) in _PURE_CALLS for f in calls)


def reads_a_file(script: Script, *nodes: ast.AST) -> bool:
    """Whether code names one of pandas' readers, itself or in a function that the cell shows."""
    reached = set().union(*map(script.flow.reads, nodes))
    sources: list[ast.AST] = [
        n for n in script.parents if isinstance(n, ast.FunctionDef) and n.name in reached
    ]
    sources += [n for n in script.body if assigned_name(n) in reached and _is_partial(script, n)]
    inside = (inner for node in (*nodes, *sources) for inner in ast.walk(node))
    return any(
        script.function(node).startswith(("pandas.read_", "memguard.read_")) for node in inside
    )


def _is_partial(script: Script, statement: ast.AST) -> bool:
    match statement:
        case ast.Assign(_, ast.Lambda()):
            return True
        case ast.Assign(_, ast.Call() as call):
            return bool(reader_named(script, argument(call, 0, "func")))
    return False


def from_loop(script: Script, loop: ast.For, adding: ast.stmt, item: ast.expr) -> Parts | None:
    """From a loop in which the statement ``adding`` hands over ``item``."""
    own = [node for statement in loop.body for node in in_scope(statement)]
    if loop.orelse or any(isinstance(node, _ESCAPES) for node in own):
        return None
    if adding.lineno == loop.lineno and len(loop.body) > 1:
        return None
    if not reads_a_file(script, *loop.body):
        return None
    if any(script.flow.fate(name, loop) is Fate.USED for name in binds(loop.target)):
        return None
    outliving = sorted(
        n for n in binds(*loop.body) - binds(loop.target, adding) if _outlives(script, loop, n)
    )
    if not outliving and (parts := _from_plain_loop(script, loop, adding, item)):
        return parts
    if outliving and not isinstance(script.flow.scope_of(loop), ast.Module):
        return None
    return _as_function(script, loop, adding, item, outliving)


def _outlives(script: Script, loop: ast.For, name: str) -> bool:
    """Whether a name that the body assigns is more than one round's temporary."""
    fate = script.flow.fate(name, loop)
    if fate is Fate.USED or script.flow.first_use(loop.body, name) is Fate.USED:
        return True
    if any(name in script.flow.reads(node) - free_names(node) for node in loop.body):
        return True
    if script.flow.deletions(name, loop):
        return False
    return fate is Fate.LEFT and not script.flow.is_loop_variable(name, loop)


def _from_plain_loop(
    script: Script, loop: ast.For, adding: ast.stmt, item: ast.expr
) -> Parts | None:
    """A loop that only reads and adds is a comprehension."""
    clauses, body = [ast.comprehension(loop.target, loop.iter, [], 0)], loop.body
    while len(body) == 1 and body[0] is not adding:
        match body[0]:
            case ast.If(test, body, []):
                clauses[-1].ifs.append(test)
            case ast.For(target, source, body, []):
                clauses.append(ast.comprehension(target, source, [], 0))
            case _:
                return None
    body = [statement for statement in body if not _only_frees(script, statement)]
    match body, item:
        case [ast.Assign([ast.Name(name)], value), last], ast.Name(added) if last is adding:
            return from_item(script, value, clauses) if name == added else None
    return from_item(script, item, clauses) if body == [adding] else None


def _as_function(
    script: Script, loop: ast.For, adding: ast.stmt, item: ast.expr, outliving: list[str]
) -> Parts | None:
    """The body becomes a function that returns the part, or None to skip it as `concat` does."""
    ending = _returning(script, loop, adding, item)
    jumps = [n for n in in_scope(loop) if isinstance(n, ast.Break | ast.Continue)]
    jumps = [jump for jump in jumps if _loop_around(script, jump) is loop]
    if ending is None or any(isinstance(jump, ast.Break) for jump in jumps):
        return None
    name, target = script.fresh("read_part"), script.of(loop.target)
    parameter = target if isinstance(loop.target, ast.Name) else script.fresh("item")
    opening = [f"global {', '.join(outliving)}"] * bool(outliving)
    opening += [f"{target} = {parameter}"] * (parameter != target)
    colon = script.text.index(":", script.end(loop.iter))
    edits = [Edit(script.start(loop), colon, f"def {name}({parameter})"), *ending]
    edits += [script.before(loop.body[0], opening)]
    edits += [script.replace(jump, "return None") for jump in jumps]
    return Parts(script.argument(loop.iter), [name], edits)


def _loop_around(script: Script, node: ast.AST) -> ast.AST:
    return next(n for n in script.flow.ancestors(node) if isinstance(n, ast.For | ast.While))


def _returning(
    script: Script, loop: ast.For, adding: ast.stmt, item: ast.expr
) -> list[Edit] | None:
    if _loop_around(script, adding) is not loop or not script.stands_alone(adding):
        return None
    for node in script.flow.ancestors(adding):
        if node is loop:
            break
        if isinstance(node, ast.stmt) and script.flow.block_of(node)[-1] is not node:
            return None
        if isinstance(node, ast.Try) and node.orelse:
            return None
    block = script.flow.block_of(adding)
    later = block[block.index(adding) + 1 :]
    result = [f"return {script.of(item)}"]
    if all(_only_frees(script, statement) for statement in later):
        start, end = script.in_place_of(adding).start, script.in_place_of(block[-1]).end
        return [Edit(start, end, script.before(adding, result).text)]
    plain = all(isinstance(statement, ast.Expr | ast.AugAssign) for statement in later)
    changed = any(getattr(n, "arg", "") == "inplace" for s in later for n in ast.walk(s))
    if (
        isinstance(item, ast.Name)
        and plain
        and not changed
        and not any(item.id in binds_or_changes(s) for s in later)
    ):
        return [without_statement(script, adding), script.after(block[-1], result)]
    return None


def _only_frees(script: Script, statement: ast.stmt) -> bool:
    match statement:
        case ast.Delete(targets):
            return all(isinstance(target, ast.Name) for target in targets)
        case ast.Expr(ast.Call(function)):
            return script.function(function) == "gc.collect"
    return False
