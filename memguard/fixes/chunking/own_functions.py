"""Follows a chunk's rows through the user's functions, which the loop then calls as they are."""

from __future__ import annotations

import ast
from collections import Counter
from typing import NamedTuple

from memguard.cells.bindings import binds, root_name
from memguard.fixes.chunking.assignments import changes_row_by_row
from memguard.fixes.chunking.labels import RELABELLING, SELECTING
from memguard.fixes.chunking.state import OwnCall, RowState
from memguard.fixes.expressions import is_steady, ufunc_at
from memguard.fixes.script import UNKNOWN, Script

# What the body of a function for single values may consist of.
_PLAIN_STATEMENTS = (ast.Assign, ast.If, ast.Return, ast.Pass)


class Binding(NamedTuple):
    """A name that a statement assigns, and its value."""

    name: str
    value: ast.expr
    # A function has made floats of the value.
    converted: bool = False


def definition_at(script: Script, node: ast.expr) -> ast.FunctionDef | None:
    """The plain function that a name surely stands for, if its source is in the script."""
    name = getattr(node, "id", "")
    match [statement for statement in script.tree.body if name in binds(statement)]:
        case [ast.FunctionDef(decorator_list=[]) as definition]:
            scope = script.flow.scope_of(node)
            hidden = isinstance(scope, ast.FunctionDef) and name in binds(scope.args, *scope.body)
            in_time = isinstance(scope, ast.FunctionDef) or definition.lineno < node.lineno
            return definition if in_time and not hidden else None
    return None


def own_call(script: Script, call: ast.Call) -> OwnCall | None:
    """``clean(df)`` or ``df.pipe(clean)``, with its arguments by their parameters."""
    function, given = call.func, call.args
    if isinstance(function, ast.Attribute) and function.attr == "pipe" and given:
        given, function = [function.value, *given[1:]], given[0]
    definition = definition_at(script, function)
    if definition is None or definition.args.vararg or definition.args.kwarg:
        return None
    if any(isinstance(value, ast.Starred) for value in given):
        return None
    parameters = definition.args
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    defaults = [
        *zip(reversed(positional), reversed(parameters.defaults), strict=False),
        *zip((p.arg for p in parameters.kwonlyargs), parameters.kw_defaults, strict=True),
    ]
    arguments = {name: value for name, value in defaults if value and is_literal(value)}
    arguments.update(zip(positional, given, strict=False))
    arguments.update((option.arg or "**", option.value) for option in call.keywords)
    wanted = {*positional, *(parameter.arg for parameter in parameters.kwonlyargs)}
    return OwnCall(call, definition, arguments) if arguments.keys() == wanted else None


def is_literal(node: ast.expr) -> bool:
    return not any(isinstance(inner, ast.Name) for inner in ast.walk(node))


def bindings_in(script: Script, statement: ast.stmt) -> list[Binding]:
    """What ``a = x``, ``a, b = x, y`` or ``a, b = map(np.radians, [x, y])`` assigns."""
    converted = False
    match statement:
        case ast.Assign([ast.Name(name)], value):
            return [Binding(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pass
        case ast.Assign(
            [ast.Tuple(targets)], ast.Call(caller, [function, ast.List(values) | ast.Tuple(values)])
        ) if script.function(caller) == "builtins.map" and _gives_floats(script, function):
            converted = True
        case _:
            return []
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    if not len(names) == len(targets) == len(values):
        return []
    # They are followed one by one, so no value may use a name that is assigned before it.
    if any(script.flow.reads(value) & {*names[:place]} for place, value in enumerate(values)):
        return []
    return [Binding(name, value, converted) for name, value in zip(names, values, strict=True)]


def _gives_floats(script: Script, function: ast.expr) -> bool:
    ufunc = ufunc_at(script, function)
    return bool(ufunc) and all(loop[-1] in "efdgFDGO" for loop in ufunc.types)


def maps_values(rows: RowState, function: ast.expr) -> bool:
    """Whether what `apply` is given works out its result from its argument, and does no more."""
    if isinstance(function, ast.Lambda):
        return is_steady(function.body) and not rows.touches(function)
    definition = definition_at(rows.script, function)
    if definition is None or rows.touches(function):
        return False
    for node in (inner for statement in definition.body for inner in ast.walk(statement)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not (is_text or isinstance(node, _PLAIN_STATEMENTS)):
            return False
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            return False
    return all(map(is_steady, definition.body))


def follow(rows: RowState, call: OwnCall) -> bool:
    """Whether every step of a function that is given some of a chunk's rows is row-wise."""
    script, definition = rows.script, call.definition
    moving = {name: value for name, value in call.arguments.items() if rows.touches(value)}
    fixed = {name: value for name, value in call.arguments.items() if name not in moving}
    # The loop has other names for the cell's variables.
    if rows.touches(definition) or not moving:
        return False
    if any(outer.definition is definition for outer in rows.calls):
        return False
    if not all(map(rows.holds, moving.values())) or not all(map(rows.is_fixed, fixed.values())):
        return False
    call.likeness = [_likeness(rows, call.arguments[name]) for name in sorted(call.arguments)]
    if not _was_observed(rows, call):
        return False
    known = {name: script.constant(value) for name, value in fixed.items()}
    with rows.inside(call, moving), script.assuming(call.constants):
        body = _Body(rows, call, set(moving))
        for name, value in known.items():
            body.note_constant(name, value)
        if not all(map(body.takes, call.steps)):
            return False
        if call.result and not (rows.holds(call.result) and rows.lines_up(call.result)):
            return False
        inner = [rows.followed[node] for node in ast.walk(definition) if node in rows.followed]
        call.changes_argument |= any(other.changes_argument for other in inner)
        call.changes_rows |= any(other.changes_rows for other in inner)
        call.size = rows.size_of(call.result) if call.result else None
    # A new dict, so that a statement that is turned down can be taken back.
    rows.followed = {**rows.followed, call.node: call}
    if call.changes_rows:
        rows.lose_track(moving.values())
    return True


def is_called_to_change(rows: RowState, statement: ast.stmt) -> bool:
    """Whether a statement is a call such as ``add_features(df)``, of a row-wise function."""
    value = statement.value if isinstance(statement, ast.Expr) else None
    call = own_call(rows.script, value) if isinstance(value, ast.Call) else None
    # The cell shows its last value.
    if call is None or (call.result and statement is rows.script.body[-1]):
        return False
    return follow(rows, call) and call.changes_argument


def _likeness(rows: RowState, argument: ast.expr) -> object:
    if table := rows.size_of(argument):
        return table.kind, table.shape, table.columns, table.dtypes
    value = rows.script.constant(argument)
    if isinstance(value, float):
        return float
    return ast.unparse(argument) if value is UNKNOWN else value


def _was_observed(rows: RowState, call: OwnCall) -> bool:
    """The rehearsal notes a function's steps on its first call, so this one must be like that."""
    script, name = rows.script, call.definition.name
    if calls_made(script, call.definition) <= 1:
        return True
    others = [other for other in rows.followed.values() if other.definition is call.definition]
    if others:
        return others[0].likeness == call.likeness
    if not isinstance(script.flow.scope_of(rows.load.call), ast.Module):
        return False
    outermost = rows.calls[0].node if rows.calls else call.node
    mentions = (node for node in script.nodes() if isinstance(node, ast.Name))
    return not any(
        script.start(node) < script.start(outermost)
        and isinstance(script.flow.scope_of(node), ast.Module)
        and script.flow.may_read(node, name)
        for node in mentions
    )


def calls_made(script: Script, definition: ast.FunctionDef) -> int:
    """How often the rehearsal saw a function run on something large."""
    # `map` is seen once for each of its items.
    calls = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
    maps = {call for call in calls if script.function(call.func) == "builtins.map"}
    steps = (node for node in ast.walk(definition) if node not in maps)
    return max((seen.times for step in steps if (seen := script.seen(step))), default=0)


class _Body:
    """Takes a function's statements one by one."""

    def __init__(self, rows: RowState, call: OwnCall, borrowed: set[str]) -> None:
        self._rows, self._call = rows, call
        # The variables that may be the caller's own frames.
        self._borrowed = borrowed
        parts = (call.definition.args, *call.definition.body)
        self._bound = Counter(name for part in parts for name in binds(part))

    def note_constant(self, name: str, value: object) -> None:
        if self._bound[name] == 1 and value is not UNKNOWN:
            self._call.constants[name] = value

    def takes(self, statement: ast.stmt) -> bool:
        rows = self._rows
        if bindings := bindings_in(rows.script, statement):
            return all(map(self._binds, bindings))
        if is_called_to_change(rows, statement):
            return True
        if not changes_row_by_row(rows, statement) or not rows.lines_up(statement):
            return False
        changed = next(root_name(part) or "" for part in ast.iter_child_nodes(statement))
        self._call.changes_argument |= changed in self._borrowed
        if isinstance(statement, ast.Expr):
            rows.note_origin(changed, statement.value)
            methods = {getattr(node, "attr", "") for node in ast.walk(statement)}
            moves_rows = not methods.isdisjoint(RELABELLING | SELECTING)
            self._call.changes_rows |= changed in self._borrowed and moves_rows
        return True

    def _binds(self, binding: Binding) -> bool:
        rows, (name, value, converted) = self._rows, binding
        if not rows.touches(value):
            self.note_constant(name, UNKNOWN if converted else rows.script.constant(value))
            rows.bind_fixed(name, value)
            return is_steady(value)
        if not rows.holds(value) or not rows.lines_up(value):
            return False
        rows.bind(name, value)
        is_new = not isinstance(value, ast.Name) and value not in rows.followed
        self._borrowed = self._borrowed - {name} if is_new else self._borrowed | {name}
        return True
