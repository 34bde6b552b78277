"""Flatten nested JSON one file at a time, so that only one file's dicts are ever held."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import binds, in_scope
from memguard.cells.editing import STEP, Edit, keyword
from memguard.cells.flow import LOOPS, Fate, free_names
from memguard.fixes.expressions import is_column, is_steady
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.variables import (
    appended,
    assigned_name,
    count_mentions,
    is_empty_list,
    last_mention,
    value_given,
    without_deletions,
    without_names,
    without_statement,
)

_FLATTEN = "pandas.json_normalize"
_TYPES = "types are found for each file, so a field that is null throughout one may become `object`"
_MISSING = "a file that lacks one of the fields that the cell names raises a `KeyError`"
# Edits, and what they change.
_Change = tuple[list[Edit], str]


def propose(script: Script) -> Iterator[Proposal]:
    changes: list[_Change | None] = []
    for node in script.nodes():
        if isinstance(node, ast.Call) and _flattens_records(script, node):
            changes.append(_of_comprehension(script, node) or _of_list(script, node))
        elif isinstance(node, ast.Assign):
            changes.append(_of_frames(script, node))
    made = [change for change in changes if change]
    edits = [edit for some, _ in made for edit in some]
    yield Proposal("Flatten each file as it is read", edits, joined(_TYPES, *(c for _, c in made)))


def _flattens_records(script: Script, call: ast.Call) -> bool:
    if script.function(call.func) != _FLATTEN or not call.args:
        return False
    return all(map(is_steady, (*call.args[1:], *call.keywords)))


def _joining(script: Script, parts: str) -> str:
    return f"{script.module('pandas')}.concat({parts}, ignore_index=True)"


def _of_comprehension(script: Script, call: ast.Call) -> _Change | None:
    """``json_normalize([record for path in paths for record in ...])``, or that list by name."""
    records, statement = call.args[0], script.flow.statement_of(call)
    edits: list[Edit] = []
    lost = ""
    if isinstance(records, ast.Name):
        name, source = records.id, last_mention(script, records.id, statement)
        just_before = source and script.flow.neighbours(statement)[0][-1] is source
        if not (source and just_before and assigned_name(source) and _is_last_use(script, records)):
            return None
        records = value_given(source, name) or records
        edits, lost = _without(script, [name], statement)
        edits.append(without_statement(script, source))
    match records:
        case ast.ListComp(_, [outer, inner, *_]) if not free_names(call) & binds(outer.target):
            start, middle = (
                script.text.rindex("for", 0, script.start(c.target)) for c in (outer, inner)
            )
        case _:
            return None
    of_one = script.text[script.start(records) : start] + script.text[middle : script.end(records)]
    one = script.of(call, [script.replace(call.args[0], of_one)])
    parts = f"[{one} {script.text[start:middle].strip()}]"
    return [*edits, script.replace(call, _joining(script, parts))], lost


def _is_last_use(script: Script, use: ast.Name) -> bool:
    statement = script.flow.statement_of(use)
    rebound = use.id in binds(statement)
    if count_mentions(script, statement, use.id) != 1 + rebound or not script.flow.runs_once(use):
        return False
    return rebound or script.flow.fate(use.id, statement) is not Fate.USED


def _without(script: Script, names: list[str], last: ast.stmt) -> _Change:
    """Do away with variables that were last used in a statement."""
    gone = [name for name in names if name not in binds(last)]
    lost = (name for name in gone if script.flow.fate(name, last) is Fate.LEFT)
    return without_deletions(script, gone, last), no_longer_made(script, lost)


def _of_list(script: Script, call: ast.Call) -> _Change | None:
    """A loop adds each file's records to a list."""
    records, statement = call.args[0], script.flow.statement_of(call)
    if not isinstance(records, ast.Name) or not _is_last_use(script, records):
        return None
    name, loop = records.id, last_mention(script, records.id, statement)
    if not isinstance(loop, ast.For) or loop.orelse or loop.body[0].lineno == loop.lineno:
        return None
    start, earlier = last_mention(script, name, loop), script.flow.neighbours(statement)[0]
    if not start or not is_empty_list(script, value_given(start, name)):
        return None
    # The options are now worked out in the loop, and every round has to reach its end.
    if (free_names(call) - {name}) & binds(*earlier[earlier.index(loop) :]):
        return None
    if any(_leaves(script, node, loop) for node in in_scope(loop)):
        return None
    adds = [
        s for s in in_scope(loop) if isinstance(s, ast.stmt) and _adds_many(script, s, name, loop)
    ]
    if len(adds) != count_mentions(script, loop, name) or not script.stands_alone(statement):
        return None
    parts = script.fresh("parts")
    edits, lost = _without(script, [name], statement)
    edits += [without_names(script, start, [name]), script.before(loop, [f"{parts} = []"])]
    added = _extension(adds[0], name) if len(adds) == 1 and adds[0] in loop.body else None
    flat = script.of(call)
    if isinstance(added, ast.Call | ast.ListComp):
        one = script.of(call, [script.replace(records, script.of(added))])
        edits.append(script.replace(adds[0], f"{parts}.append({one})"))
        temporary = [parts]
    else:
        edits.append(script.before(loop.body[0], [f"{name} = []"]))
        edits.append(script.after(loop.body[-1], [f"{parts}.append({flat})"]))
        temporary = [parts, *[name] * (name not in binds(statement))]
    edits.append(script.replace(call, _joining(script, parts)))
    return [*edits, *_tidying(script, statement, temporary)], lost


def _tidying(script: Script, statement: ast.stmt, names: list[str]) -> list[Edit]:
    is_assignment = isinstance(statement, ast.Assign)
    return [script.after(statement, [f"del {', '.join(names)}"])] * is_assignment


def _leaves(script: Script, node: ast.AST, loop: ast.For) -> bool:
    if not isinstance(node, ast.Break | ast.Continue):
        return False
    return next(n for n in script.flow.ancestors(node) if isinstance(n, LOOPS)) is loop


def _extension(statement: ast.stmt, name: str) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), "extend"), [items], [])):
            return items if owner == name else None
        case ast.AugAssign(ast.Name(owner), ast.Add(), items):
            return items if owner == name and not appended(statement, name) else None
    return None


def _adds_many(script: Script, statement: ast.stmt, name: str, loop: ast.For) -> bool:
    """A frame for each single record would take more than the records do."""
    if appended(statement, name):
        return next(n for n in script.flow.ancestors(statement) if isinstance(n, LOOPS)) is not loop
    return _extension(statement, name) is not None


def _of_frames(script: Script, first: ast.Assign) -> _Change | None:
    """The files are read as frames and joined, and then their columns of dicts are flattened."""
    raw, files = assigned_name(first), _read_files(script, first.value)
    if not raw or not files or script.flow.is_handled(first):
        return None
    steps: list[ast.stmt] = [first]
    for statement in script.flow.neighbours(first)[1]:
        name, tables = assigned_name(statement), binds(*steps)
        if not name or not _is_row_wise(script, value_given(statement, name), tables):
            break
        steps.append(statement)
    last = steps[-1]
    calls = (n for step in steps for n in ast.walk(step) if isinstance(n, ast.Call))
    if not any(script.function(call.func) == _FLATTEN for call in calls):
        return None
    if not all(s in script.flow.block_of(first) and script.stands_alone(s) for s in steps):
        return None
    others = sorted(binds(*steps) - binds(last))
    if any(script.flow.fate(name, last) is Fate.USED for name in others):
        return None
    read, clause = files
    parts, result = script.fresh("parts"), assigned_name(last) or ""
    loop_names = binds(clause.target)
    # The comprehension's variable becomes the cell's.
    if any(
        n in script.namespace
        or count_mentions(script, script.tree, n) != count_mentions(script, first, n)
        for n in loop_names
    ):
        renamed = {name: script.fresh(name) for name in loop_names}
    else:
        renamed = {}

    def text(node: ast.AST) -> str:
        names = (n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in renamed)
        return script.of(node, [script.replace(name, renamed[name.id]) for name in names])

    body = [f"{raw} = {text(read)}", *map(script.of, steps[1:-1])]
    body.append(f"{parts}.append({script.of(value_given(last, result) or last)})")
    lines = [f"{parts} = []", f"for {text(clause.target)} in {script.of(clause.iter)}:"]
    lines += [STEP + line.replace("\n", f"\n{STEP}") for line in body]
    lines += [f"del {', '.join(others)}"] * bool(others)
    lines += [f"{result} = {_joining(script, parts)}", f"del {parts}"]
    edits, lost = _without(script, others, last)
    edits += [*(script.in_place_of(step) for step in steps[:-1]), script.in_place_of(last, lines)]
    return edits, joined(_MISSING, lost)


def _read_files(script: Script, node: ast.expr) -> tuple[ast.Call, ast.comprehension] | None:
    """The read and the loop in ``concat([read_json(f, lines=True) for f in files], ...)``."""
    match node:
        case ast.Call(
            function,
            [
                ast.ListComp(ast.Call() as read, [clause])
                | ast.GeneratorExp(ast.Call() as read, [clause])
            ],
            [ast.keyword("ignore_index", ast.Constant(True))],
        ) if script.function(function) == "pandas.concat" and not clause.ifs:
            # The rows of JSON lines are numbered from 0, as those of `json_normalize` are.
            by_lines = script.constant(keyword(read, "lines")) is True
            return (
                (read, clause)
                if by_lines and script.function(read.func) == "pandas.read_json"
                else None
            )
    return None


def _is_row_wise(script: Script, node: ast.expr | None, tables: set[str]) -> bool:
    """Whether an expression only picks, flattens, renames and sets side by side some columns."""

    def is_fixed(*nodes: ast.AST) -> bool:
        return all(is_steady(each) and not free_names(each) & tables for each in nodes)

    match node:
        case ast.Name(name):
            return name in tables
        case ast.Subscript(table, key):
            labels = script.constant(key)
            named = (
                all(isinstance(each, str) for each in labels)
                if isinstance(labels, list)
                else isinstance(labels, str)
            )
            return named and _is_row_wise(script, table, tables)
        case ast.Attribute(table, label):
            return is_column(script, node, label) and _is_row_wise(script, table, tables)
        case ast.Call(function, [table], options) if script.function(function) == _FLATTEN:
            plain = all(option.arg in ("sep", "max_level") for option in options)
            return plain and is_fixed(*options) and _is_row_wise(script, table, tables)
        case ast.Call(
            function, [ast.List(sides)], [ast.keyword("axis", ast.Constant(1 | "columns"))]
        ):
            is_concat = script.function(function) == "pandas.concat"
            return is_concat and all(_is_row_wise(script, side, tables) for side in sides)
        case ast.Call(ast.Attribute(table, "join"), [other], []):
            return _is_row_wise(script, table, tables) and _is_row_wise(script, other, tables)
        case ast.Call(ast.Attribute(table, method), given, options):
            of_columns = keyword(node, "columns") or script.constant(keyword(node, "axis")) in (
                1,
                "columns",
            )
            known = method in ("tolist", "to_list", "add_prefix", "add_suffix") or (
                method in ("drop", "rename") and bool(of_columns) and not keyword(node, "index")
            )
            return known and is_fixed(*given, *options) and _is_row_wise(script, table, tables)
    return False
