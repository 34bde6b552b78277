"""Turn a concat of reads into ``read_many``, which never holds the parts beside the whole."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.cells.bindings import binds, in_scope
from memguard.cells.editing import Edit, argument
from memguard.cells.flow import Fate, free_names
from memguard.fixes.loads import load_at
from memguard.fixes.parts import Parts, from_expression, from_loop, from_reads
from memguard.fixes.proposal import AS_READ, Proposal, no_longer_made
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.variables import (
    appended,
    assigned_name,
    count_mentions,
    has_value,
    is_empty_list,
    last_mention,
    value_given,
    without_deletions,
    without_names,
    without_statement,
)

# Options of `concat` with the values that leave it doing what `read_many` does.
_NEUTRAL = {
    "axis": (0, "index", "rows"),
    "join": ("outer",),
    "sort": (False,),
    "copy": (True, False, None),
    "verify_integrity": (False,),
}


@dataclass
class _Concat:
    """A `pd.concat` of frames that the cell has read."""

    # The call, with a `reset_index(drop=True)` that follows it.
    whole: ast.expr
    frames: ast.expr
    ignore_index: bool
    statement: ast.stmt


@dataclass
class _Change:
    """The edits that replace one such concat."""

    edits: list[Edit]
    # Variables that the cell would have left behind.
    lost: list[str] = field(default_factory=list)


def propose(script: Script) -> Iterator[Proposal]:
    changes = []
    for node in script.nodes():
        if concat := _concat_at(script, node):
            # After a failure that the cell handles, it would have the parts that were read.
            whole = script.flow.is_handled(node)
            forms = (_inline,) if whole else (_inline, _of_variables, _of_list, _growing)
            reset = _reset_after(script, concat)
            concat.ignore_index |= reset is not None
            if change := next(filter(None, (form(script, concat) for form in forms)), None):
                change.edits += [without_statement(script, reset)] if reset else []
                changes.append(change)
    yield Proposal(
        AS_READ,
        list(dict.fromkeys(edit for change in changes for edit in change.edits)),
        no_longer_made(script, (name for change in changes for name in change.lost)),
    )


def _concat_at(script: Script, node: ast.AST) -> _Concat | None:
    if not isinstance(node, ast.Call) or script.function(node.func) != "pandas.concat":
        return None
    frames = argument(node, 0, "objs")
    if frames is None or len(node.args) > 1:
        return None
    options = {k.arg: script.constant(k.value) for k in node.keywords if k.arg != "objs"}
    ignore_index = options.pop("ignore_index", False)
    if ignore_index is UNKNOWN or any(
        v not in _NEUTRAL.get(k or "", ()) for k, v in options.items()
    ):
        return None
    statement = script.flow.statement_of(node)
    match script.parents.get(script.parents[node]):
        case ast.Call(
            ast.Attribute(owner, "reset_index"), [], [ast.keyword("drop", drop)]
        ) as reset:
            if owner is node and script.constant(drop) is True:
                return _Concat(reset, frames, True, statement)
    return _Concat(node, frames, bool(ignore_index), statement)


def _reset_after(script: Script, concat: _Concat) -> ast.stmt | None:
    """A ``df = df.reset_index(drop=True)`` that comes next, which on pandas 2 copies it all."""
    last, name = concat.statement, assigned_name(concat.statement)
    if not name or value_given(last, name) is not concat.whole:
        return None
    parent = script.parents[last]
    if isinstance(parent, ast.For) and name in free_names(concat.frames):
        last = parent
    following = script.flow.neighbours(last)[1][:1]
    resets = following and ast.unparse(following[0]) == f"{name} = {name}.reset_index(drop=True)"
    return following[0] if resets else None


def _call(script: Script, parts: Parts, concat: _Concat) -> str:
    options = ["ignore_index=True"] * concat.ignore_index
    arguments = [parts.paths, parts.reader[0], *options, *parts.reader[1:]]
    return f"{script.module('memguard')}.read_many({', '.join(arguments)})"


def _inline(script: Script, concat: _Concat) -> _Change | None:
    parts = from_expression(script, concat.frames)
    return _Change([script.replace(concat.whole, _call(script, parts, concat))]) if parts else None


def _of_variables(script: Script, concat: _Concat) -> _Change | None:
    """``a = read(...)``, ``b = read(...)`` and then ``concat([a, b])``."""
    if not isinstance(concat.frames, ast.List | ast.Tuple):
        return None
    names = [getattr(item, "id", "") for item in concat.frames.elts]
    reads = script.flow.neighbours(concat.statement)[0][-len(names) :]
    if [assigned_name(read) for read in reads] != names or len(set(names)) < len(names):
        return None
    values = [value for r, n in zip(reads, names, strict=True) if (value := value_given(r, n))]
    parts = from_reads(script, values)
    if parts is None or any(free_names(value) & set(names) for value in values):
        return None
    change = _in_place_of(script, concat, reads[-1], parts, names)
    if change:
        change.edits += [without_statement(script, read) for read in reads[:-1]]
    return change


def _of_list(script: Script, concat: _Concat) -> _Change | None:
    """The parts are gathered in a list first."""
    if not isinstance(concat.frames, ast.Name):
        return None
    name = concat.frames.id
    source = last_mention(script, name, concat.statement)
    if not isinstance(source, ast.For):
        value = value_given(source, name) if source and assigned_name(source) else None
        parts = from_expression(script, value) if value else None
        return _in_place_of(script, concat, source, parts, [name]) if source and parts else None
    start = last_mention(script, name, source)
    adds = [
        (s, i) for s in in_scope(source) if isinstance(s, ast.stmt) and (i := appended(s, name))
    ]
    if not start or not is_empty_list(script, value_given(start, name)):
        return None
    if len(adds) != 1 or count_mentions(script, source, name) != 1:
        return None
    parts = from_loop(script, source, *adds[0])
    change = _in_place_of(script, concat, source, parts, [name]) if parts else None
    if change:
        change.edits.append(without_names(script, start, [name]))
    return change


def _in_place_of(
    script: Script, concat: _Concat, source: ast.stmt, parts: Parts, names: list[str]
) -> _Change | None:
    """Read at the statement ``source``, which made the variables ``names``."""
    statement, flow = concat.statement, script.flow
    if not flow.runs_once(concat.whole) or any(
        count_mentions(script, statement, n) != 1 + (n in binds(statement)) for n in names
    ):
        return None
    fates = {n: Fate.GONE if n in binds(statement) else flow.fate(n, statement) for n in names}
    if Fate.USED in fates.values() or not script.stands_alone(source):
        return None
    call, block = _call(script, parts, concat), flow.block_of(source)
    if block[block.index(source) + 1 :][:1] == [statement]:
        edits = [script.replace(concat.whole, call), *_replacing(script, source, parts, [])]
    else:
        # What lies between may close or delete what is read, so the read stays where it was.
        target, later = assigned_name(statement), flow.neighbours(source)[1]
        if not target or flow.mentions(later[: later.index(statement)], target):
            return None
        if target not in names and flow.may_read(statement, target):
            return None
        # The target keeps its old value until the cell would have replaced it.
        waits = target not in names and has_value(script, target, source)
        holder = script.fresh(f"new_{target}") if waits else target
        edits = _replacing(script, source, parts, [f"{holder} = {call}"])
        alone = value_given(statement, target) is concat.whole and not waits
        edits += [
            without_statement(script, statement) if alone else script.replace(concat.whole, holder)
        ]
        edits += [script.after(statement, [f"del {holder}"])] * waits
    gone = {*names, *_temporaries(script, source)} - binds(statement)
    edits += without_deletions(script, gone, statement)
    return _Change(edits, [name for name, fate in fates.items() if fate is Fate.LEFT])


def _temporaries(script: Script, source: ast.stmt) -> set[str]:
    return {name for name in binds(source) if script.flow.fate(name, source) is not Fate.USED}


def _replacing(script: Script, source: ast.stmt, parts: Parts, lines: list[str]) -> list[Edit]:
    if parts.definition:
        return [*parts.definition, script.after(source, ["", *lines] if lines else [])]
    return [script.in_place_of(source, lines)]


def _growing(script: Script, concat: _Concat) -> _Change | None:
    """``total = concat([total, part])`` in a loop."""
    name = assigned_name(concat.statement)
    loop = next(
        (n for n in script.flow.ancestors(concat.statement) if isinstance(n, ast.For)), None
    )
    match concat.frames:
        case ast.List([ast.Name(first), item]) | ast.Tuple([ast.Name(first), item]) if (
            first == name
        ):
            adding, mentions = _adding(script, concat, first, item)
        case _:
            return None
    if not loop or not adding or count_mentions(script, loop, first) != mentions:
        return None
    if script.flow.scope_of(loop) is not script.flow.scope_of(adding):
        return None
    start = last_mention(script, first, loop)
    parts = from_loop(script, loop, adding, item) if script.stands_alone(loop) else None
    if (
        not start
        or not parts
        or not _starts_with(script, value_given(start, first), parts, mentions)
    ):
        return None
    if (
        load_at(script, value_given(start, first))
        and script.flow.neighbours(loop)[0][-1] is not start
    ):
        return None
    edits = _replacing(script, loop, parts, [f"{name} = {_call(script, parts, concat)}"])
    edits += without_deletions(script, _temporaries(script, loop) - {first}, loop)
    return _Change([*edits, without_names(script, start, [first])])


def _adding(
    script: Script, concat: _Concat, name: str, item: ast.expr
) -> tuple[ast.stmt | None, int]:
    """The statement that adds a part, and how often it names the total."""
    statement = concat.statement
    value, parent = value_given(statement, name), script.parents[statement]
    first = {f"{name} is None": True, f"{name} is not None": False}
    if isinstance(value, ast.IfExp) and (empty := first.get(ast.unparse(value.test))) is not None:
        alone, grown = (value.body, value.orelse) if empty else (value.orelse, value.body)
        return (
            statement if grown is concat.whole and ast.dump(alone) == ast.dump(item) else None
        ), 3
    if value is not concat.whole:
        return None, 0
    if isinstance(parent, ast.If) and (empty := first.get(ast.unparse(parent.test))) is not None:
        opening, growing = (parent.body, parent.orelse) if empty else (parent.orelse, parent.body)
        given = value_given(opening[0], name) if len(opening) == 1 else None
        same = given is not None and ast.dump(given) == ast.dump(item)
        return (parent if same and growing == [statement] else None), 4
    return statement, 2


def _starts_with(script: Script, value: ast.expr | None, parts: Parts, mentions: int) -> bool:
    """Whether the total starts empty, or as one more part, which is then added to ``parts``."""
    match value:
        case ast.Constant(None):
            return True
        case ast.Call(function, [] | [ast.List([]) | ast.Dict([])], []):
            return mentions == 2 and script.function(function) == "pandas.DataFrame"
    load = load_at(script, value)
    if not load or load.many or parts.reader != [load.pandas_reader(script), *load.options(script)]:
        return False
    parts.paths = f"[{script.argument(load.source)}, *{parts.paths}]"
    return True
