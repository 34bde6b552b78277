"""View overlapping windows where they lie, instead of copying each row once for every window."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.cells.bindings import binds, binds_or_changes, root_name
from memguard.cells.editing import Edit, argument
from memguard.cells.flow import Fate, free_names
from memguard.fixes.array_writes import is_changed_later, is_written_to
from memguard.fixes.expressions import is_numeric, is_steady
from memguard.fixes.linear import Linear
from memguard.fixes.proposal import Proposal, joined, listed, no_longer_made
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

_STACKING = ("numpy.array", "numpy.asarray", "numpy.stack")
_SLICEABLE = ("numpy.ndarray", "pandas.DataFrame", "pandas.Series")
_ONE = Linear(1, {})


@dataclass
class _Windows:
    """A list of slices, one for each number of a range."""

    item: ast.expr
    loop: ast.For | ast.comprehension
    # The variables that the loop works out from its counter, such as `end = i + n`.
    known: dict[str, ast.expr] = field(default_factory=dict)
    # The statements that only make the list.
    making: list[ast.stmt] = field(default_factory=list)
    # The test on which the loop ends, before the round's window is taken.
    until: ast.Compare | None = None


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    sources, lost = [], []
    # One statement may start several lists, and one loop may fill them.
    starts: dict[ast.stmt, list[str]] = {}
    unneeded: list[ast.stmt] = []
    lists: dict[ast.stmt, list[str]] = {}
    for call in script.nodes():
        if not isinstance(call, ast.Call) or script.function(call.func) not in _STACKING:
            continue
        if len(call.args) != 1 or any(option.arg != "dtype" for option in call.keywords):
            continue
        name, statement = getattr(call.args[0], "id", ""), script.flow.statement_of(call)
        windows = _of_list(script, name, call) if name else _of_comprehension(call.args[0])
        # A stack that the rehearsal made whole has no observation.
        if not windows or ((stack := script.result(call)) and not script.is_notable(stack.nbytes)):
            continue
        if not (view := _view(script, windows, call)):
            continue
        edits.append(script.replace(call, view))
        sources.append(root_name(windows.item))
        if name:
            start, *adding = windows.making
            starts.setdefault(start, []).append(name)
            unneeded += adding
            if name not in binds(statement):
                lists.setdefault(statement, []).append(name)
                lost += [name] * (script.flow.fate(name, statement) is Fate.LEFT)
    edits += [without_names(script, start, names) for start, names in starts.items()]
    for statement, names in lists.items():
        edits += without_deletions(script, names, statement)
    edits += _without(script, unneeded)
    viewed = (
        f"the windows are a read-only view that may change with {listed(dict.fromkeys(sources))}, "
        "and fewer rows than one window raise an error"
    )
    yield Proposal("View the windows in place", edits, joined(viewed, no_longer_made(script, lost)))


def _without(script: Script, statements: list[ast.stmt]) -> Iterator[Edit]:
    """Remove statements from their loops, and a loop that then collects nothing."""
    for loop in dict.fromkeys(script.parents[statement] for statement in statements):
        assert isinstance(loop, ast.For)
        kept = [statement for statement in loop.body if statement not in statements]
        if any(isinstance(statement, ast.Expr) for statement in kept):
            yield from (without_statement(script, s) for s in loop.body if s not in kept)
        else:
            yield without_statement(script, loop)


def _of_comprehension(node: ast.expr | None) -> _Windows | None:
    match node:
        case ast.ListComp(item, [ast.comprehension(ifs=[]) as clause]):
            return _Windows(item, clause)
    return None


def _of_list(script: Script, name: str, call: ast.Call) -> _Windows | None:
    """The windows in a variable that only this call reads."""
    flow, statement = script.flow, script.flow.statement_of(call)
    source, rebound = last_mention(script, name, statement), name in binds(statement)
    if source is None or count_mentions(script, statement, name) != 1 + rebound:
        return None
    if not flow.runs_once(call) or (not rebound and flow.fate(name, statement) is Fate.USED):
        return None
    if isinstance(source, ast.For):
        windows = _of_loop(script, name, source)
    elif windows := _of_comprehension(value_given(source, name)):
        windows.making = [source]
    if windows is None:
        return None
    # The view is made where the list was stacked, so what it reads must be the same there.
    own = binds(windows.loop.target) | windows.known.keys()
    parts = (windows.item, windows.loop.iter, windows.until, *windows.known.values())
    read = set().union(*map(free_names, filter(None, parts))) - own
    earlier = flow.neighbours(statement)[0]
    between = earlier[earlier.index(source) :]
    return None if any(binds_or_changes(each) & read for each in between) else windows


def _of_loop(script: Script, name: str, loop: ast.For) -> _Windows | None:
    start = last_mention(script, name, loop)
    if not start or not is_empty_list(script, value_given(start, name)) or loop.orelse:
        return None
    # Anything but assignments and appends could skip a round, or change the rows.
    known: dict[str, ast.expr] = {}
    found = until = None
    for statement in loop.body:
        match statement:
            case ast.Assign([_]) if not found and not binds(statement) & known.keys():
                given = {each: value_given(statement, each) for each in binds(statement)}
                if not given or not all(given.values()):
                    return None
                known.update({each: value for each, value in given.items() if value})
            case ast.If(ast.Compare() as test, [ast.Break()], []) if not (found or until):
                until = test
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), "append"))):
                if owner == name and (item := appended(statement, name)):
                    found = _Windows(item, loop, known, [start, statement], until)
            case _:
                return None
    if not found or count_mentions(script, loop, name) != 1 or binds(loop.target) & known.keys():
        return None
    if any(script.flow.fate(each, loop) is Fate.USED for each in binds(loop)):
        return None
    if isinstance(found.item, ast.Name) and (held := found.item.id) in known:
        found.item = known[held]
        if count_mentions(script, loop, held) == 2:
            found.making += [s for s in loop.body if assigned_name(s) == held]
    return found


def _sliced(item: ast.expr) -> ast.Subscript | None:
    """The subscript that takes an item's rows."""
    match item:
        case ast.Attribute(inner, "values") | ast.Call(ast.Attribute(inner, "to_numpy"), [], []):
            return _sliced(inner)
    return item if isinstance(item, ast.Subscript) else None


def _view(script: Script, windows: _Windows, call: ast.Call) -> str:
    """The code for the same windows as a view; empty if they aren't evenly spaced and as long."""
    taking, counter = _sliced(windows.item), getattr(windows.loop.target, "id", "")
    seen, numbers = script.seen(taking), _range_of(script, windows.loop.iter)
    if not (taking and counter and numbers and seen and seen.result):
        return ""
    if seen.result.kind not in _SLICEABLE or getattr(taking.value, "attr", "") == "loc":
        return ""
    if not all(map(is_numeric, seen.result.dtypes)):
        return ""
    rows, *others = taking.slice.elts if isinstance(taking.slice, ast.Tuple) else [taking.slice]
    if not isinstance(rows, ast.Slice) or not rows.lower or not rows.upper or rows.step:
        return ""
    # Two lists of positions would move the rows to another axis.
    if len(others) > 1 and not all(isinstance(key, ast.Slice | ast.Constant) for key in others):
        return ""
    lower, upper = (_past_counter(script, b, counter, windows) for b in (rows.lower, rows.upper))
    varying = {counter, *windows.known}
    if not lower or not upper or not all(_is_fixed(n, varying) for n in (taking.value, *others)):
        return ""
    if is_changed_later(script, root_name(taking), call) or is_written_to(script, call):
        return ""
    start, end, step = numbers
    if (stop := _last_round(script, windows, counter, end)) is None:
        return ""
    span = _span(script, taking.value, start + lower, stop + upper - _ONE)
    if span == ":" and not others and seen.result.kind == "numpy.ndarray":
        source = script.of(windows.item, [script.replace(taking, script.of(taking.value))])
    else:
        source = script.of(windows.item, [script.replace(rows, span)])
    numpy = script.module("numpy")
    if dtype := argument(call, 1, "dtype"):
        source = f"{numpy}.asarray({source}, {script.of(dtype)})"
    dimensions = 1 + len(seen.result.shape)
    axis = ", axis=0" * (dimensions > 2)
    function = script.member("numpy.lib.stride_tricks", "sliding_window_view")
    view = f"{function}({source}, {upper - lower}{axis})"
    view += f"[::{step}]" * bool(step)
    if dimensions > 3:
        return f"{numpy}.moveaxis({view}, -1, 1)"
    return view + ".swapaxes(1, 2)" * (dimensions == 3)


def _range_of(script: Script, node: ast.expr) -> tuple[Linear, Linear, str] | None:
    """A range's start and stop, and the text of its step if it has one."""
    if not isinstance(node, ast.Call) or script.function(node.func) != "builtins.range":
        return None
    if not is_steady(node) or any(isinstance(given, ast.Starred) for given in node.args):
        return None
    bounds = [Linear(0, {}), *(Linear.of(script, given) for given in node.args[:2])]
    step = script.constant(node.args[2]) if len(node.args) > 2 else 1
    if isinstance(step, int) and step < 1:
        return None
    return bounds[-2], bounds[-1], "" if step == 1 else script.of(node.args[2])


def _last_round(script: Script, windows: _Windows, counter: str, stop: Linear) -> Linear | None:
    """The counter at which the loop ends, given its range's ``stop``; None if that is unclear."""
    match windows.until:
        case None:
            return stop
        case ast.Compare(left, [ast.Gt() | ast.GtE() as operator], [right]):
            past = _past_counter(script, left, counter, windows)
            if past and _is_fixed(right, {counter, *windows.known}):
                last = Linear.of(script, right) - past
                end = last + _ONE if isinstance(operator, ast.Gt) else last
                # The terms are lengths and counts, of at least 1.
                early = stop - end
                is_first = all(n > 0 for n in early.terms.values())
                return end if is_first and early.number + len(early.terms) >= 0 else None
    return None


def _past_counter(script: Script, node: ast.expr, counter: str, windows: _Windows) -> Linear | None:
    """How far a slice's bound is past the loop's counter, if that is the same in each round."""
    bound = Linear.of(script, node)
    for name, value in reversed(windows.known.items()):
        if bound.terms.get(name) == 1:
            bound += Linear.of(script, value) - Linear(0, {name: 1})
    bound -= Linear(0, {counter: 1})
    terms = (ast.parse(term) for term in bound.terms)
    return bound if all(_is_fixed(term, {counter, *windows.known}) for term in terms) else None


def _is_fixed(node: ast.AST, varying: set[str]) -> bool:
    return is_steady(node) and not free_names(node) & varying


def _span(script: Script, table: ast.expr, first: Linear, end: Linear) -> str:
    """A slice of all the rows that the windows cover."""
    name = script.of(table).removesuffix(".iloc")
    begin = str(first) * (first != Linear(0, {}))
    for length in (f"len({name})", f"{name}.shape[0]"):
        short = end - Linear(0, {length: 1})
        if not short.terms:
            return f"{begin}:{str(short) * (short.number < 0)}"
    return f"{begin} : {end}".strip() if end.terms else f"{begin}:{end}"
