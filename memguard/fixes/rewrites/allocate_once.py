"""Fill one buffer, where a list of arrays would be held beside the stack made from it.

A `bytearray` grows in place, so this needs no count of the items beforehand.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.cells.bindings import binds, in_scope
from memguard.cells.editing import STEP, Edit, keyword
from memguard.cells.flow import Fate
from memguard.fixes.aliasing import is_new
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.variables import (
    appended,
    count_mentions,
    is_empty_list,
    last_mention,
    value_given,
    without_deletions,
    without_names,
)

_MAY_BE_REUSED = (
    "each item is copied as it comes, so one that is changed later, such as a reused buffer, keeps "
    "its earlier values"
)


@dataclass
class _Stack:
    """A call that stacks a list of arrays, and the names that its rewrite uses."""

    script: Script
    call: ast.Call
    statement: ast.stmt
    # The variable for the shape of one row. The rehearsal's own may be only an estimate.
    row: str
    dtype: str
    # The variable for the buffer's dtype, which a later item may widen.
    kind: str
    buffer: str
    item: str
    # The expressions that give the items.
    sources: list[ast.expr] = field(default_factory=list)

    def adding(self, value: str) -> list[str]:
        """Lines that add an item. One of another shape is an error, as it is for NumPy."""
        numpy, function = self.script.module("numpy"), self.script.function(self.call.func)
        item, buffer, kind = self.item, self.buffer, self.kind
        array = f"{numpy}.{'atleast_2d' if function == 'numpy.vstack' else 'asarray'}({value})"
        if not keyword(self.call, "dtype"):
            wider = f"{numpy}.promote_types({kind}, {item}.dtype)"
            typed = [
                f"{item} = {array}",
                f"if {wider} != {kind}:  # widen the earlier items",
                f"{STEP}{buffer} = bytearray({numpy}.frombuffer({buffer}, {kind}).astype({wider}))",
                f"{STEP}{kind} = {wider}",
                f"{item} = {item}.astype({kind})",
            ]
        elif function in ("numpy.array", "numpy.asarray"):
            typed = [f"{item} = {numpy}.asarray({value}, {kind})"]
        else:
            typed = [f'{item} = {array}.astype({kind}, casting="same_kind")']
        rows = "[1:]" * (function in ("numpy.vstack", "numpy.concatenate"))
        return [
            *typed,
            f"{self.row} = {self.row} if {buffer} else {item}.shape{rows}",
            f"assert {item}.shape{rows} == {self.row}",
            f"{buffer} += {item}.tobytes()",
        ]

    def starting(self) -> str:
        return f'{self.buffer}, {self.kind} = bytearray(), "{self.dtype}"'

    def finishing(self) -> list[Edit]:
        script, shape = self.script, f"-1, *{self.row}"
        array = f"{script.module('numpy')}.frombuffer({self.buffer}, {self.kind}).reshape({shape})"
        tidy = [f"del {self.buffer}, {self.kind}, {self.item}, {self.row}"] * isinstance(
            self.statement, ast.Assign
        )
        return [script.replace(self.call, array), script.after(self.statement, tidy)]


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    lost: list[str] = []
    all_new = True
    for call, observation in script.calls("numpy", "array asarray stack vstack concatenate"):
        result, statement = observation.result, script.flow.statement_of(call)
        options = {o.arg: script.constant(o.value) for o in call.keywords if o.arg != "dtype"}
        if not result or len(call.args) != 1 or options not in ({}, {"axis": 0}):
            continue
        if result.kind != "numpy.ndarray":  # A buffer has no room for a mask.
            continue
        numeric = result.dtypes[0].startswith(("int", "uint", "float", "bool"))
        if len(result.shape) < 2 or not numeric or not script.is_notable(result.nbytes):
            continue
        if not script.flow.runs_once(call) or not script.stands_alone(statement):
            continue
        # The dtype is that of one call, and the loop would run ahead of the statement's others.
        if (observation.times > 1 and not keyword(call, "dtype")) or _follows_a_call(script, call):
            continue
        listed = getattr(call.args[0], "id", "")
        buffer = script.fresh(f"{listed or 'stacked'}_bytes")
        row = script.fresh(f"{listed or 'item'}_shape")
        item = script.fresh(f"{listed}_item".lstrip("_"))
        kind = script.fresh(f"{listed or 'item'}_dtype")
        stack = _Stack(script, call, statement, row, result.dtypes[0], kind, buffer, item)
        if not listed:
            edits += _from_comprehension(stack, call.args[0], statement)
        elif found := _from_list(stack, listed):
            edits += found
            left = script.flow.fate(listed, statement) is Fate.LEFT
            lost += [listed] * (left and listed not in binds(statement))
        all_new &= all(is_new(script, source) for source in stack.sources)
    changes = joined(no_longer_made(script, lost), _MAY_BE_REUSED * (not all_new))
    yield Proposal("Fill one array as it goes", edits, changes)


def _follows_a_call(script: Script, call: ast.Call) -> bool:
    """Whether a comprehension would be moved ahead of a call in its own statement."""
    calls = (n for n in ast.walk(script.flow.statement_of(call)) if isinstance(n, ast.Call))
    earlier = any(script.end(other) <= script.start(call) for other in calls)
    return earlier and isinstance(call.args[0], ast.ListComp)


def _from_comprehension(stack: _Stack, items: ast.expr | None, place: ast.stmt) -> list[Edit]:
    script = stack.script
    if not isinstance(items, ast.ListComp) or not script.stands_alone(place):
        return []
    stack.sources.append(items.elt)
    # As a generator, its variables stay its own.
    lines = [stack.starting(), f"for {stack.item} in ({script.of(items)[1:-1]}):"]
    lines += [STEP + line for line in stack.adding(stack.item)]
    edit = (
        script.before(place, lines)
        if place is stack.statement
        else script.in_place_of(place, lines)
    )
    return [edit, *stack.finishing()]


def _from_list(stack: _Stack, name: str) -> list[Edit]:
    script, statement = stack.script, stack.statement
    source, rebound = last_mention(script, name, statement), name in binds(statement)
    if source is None or count_mentions(script, statement, name) != 1 + rebound:
        return []
    if not rebound and script.flow.fate(name, statement) is Fate.USED:
        return []
    deletions = [] if rebound else without_deletions(script, [name], statement)
    if not isinstance(source, ast.For | ast.While):
        single = isinstance(source, ast.Assign) and binds(source) == {name}
        edits = _from_comprehension(stack, value_given(source, name), source) if single else []
        return edits and edits + deletions
    start = last_mention(script, name, source)
    statements = (node for node in in_scope(source) if isinstance(node, ast.stmt))
    adds = [(add, item) for add in statements if (item := appended(add, name))]
    if not start or not is_empty_list(script, value_given(start, name)):
        return []
    if len(adds) != count_mentions(script, source, name) or not script.stands_alone(source):
        return []
    # The list would see a change that is made to an item after it was added.
    held = [(add, item.id) for add, item in adds if isinstance(item, ast.Name)]
    if any(script.flow.fate(item, add) is Fate.USED for add, item in held):
        return []
    # A handler would swallow the check of an item's shape, and the item with it.
    handled = (script.flow.is_handled(add) for add, _ in adds)
    if any(handled) or not all(script.stands_alone(add) for add, _ in adds):
        return []
    stack.sources += [item for _, item in adds]
    edits = [script.in_place_of(add, stack.adding(script.argument(item))) for add, item in adds]
    edits += [without_names(script, start, [name])]
    edits += [script.before(source, [stack.starting()])]
    return [*edits, *stack.finishing(), *deletions]
