"""Fill one buffer, where a list of arrays would be held beside the stack made from it.

A `bytearray` grows in place, so this needs no count of the items beforehand.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from memguard.fixes.aliasing import is_new
from memguard.fixes.flow import Fate, binds, in_scope
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.text import STEP, Edit, keyword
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
    script: Script
    call: ast.Call
    statement: ast.stmt
    # The variable for the shape of one row. The rehearsal's own may be only an estimate.
    row: str
    dtype: str
    buffer: str
    item: str
    # The expressions that give the items.
    sources: list[ast.expr] = field(default_factory=list)

    def adding(self, value: str) -> list[str]:
        """Lines that add an item. One of another shape or a wider type is an error."""
        numpy, function = self.script.module("numpy"), self.script.function(self.call.func)
        array = f"{numpy}.{'atleast_2d' if function == 'numpy.vstack' else 'asarray'}({value})"
        casting = "" if keyword(self.call, "dtype") else ', casting="safe"'
        rows = "[1:]" * (function in ("numpy.vstack", "numpy.concatenate"))
        return [
            f'{self.item} = {array}.astype("{self.dtype}"{casting})',
            f"{self.row} = {self.row} if {self.buffer} else {self.item}.shape{rows}",
            f"assert {self.item}.shape{rows} == {self.row}",
            f"{self.buffer} += {self.item}.tobytes()",
        ]

    def finishing(self) -> list[Edit]:
        script, shape = self.script, f"-1, *{self.row}"
        array = (
            f'{script.module("numpy")}.frombuffer({self.buffer}, "{self.dtype}").reshape({shape})'
        )
        tidy = [f"del {self.buffer}, {self.item}, {self.row}"] * isinstance(
            self.statement, ast.Assign
        )
        return [script.replace(self.call, array), script.after(self.statement, tidy)]


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    lost: list[str] = []
    all_new = True
    for call, sighting in script.calls("numpy", "array asarray stack vstack concatenate"):
        result, statement = sighting.result, script.flow.statement_of(call)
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
        if (sighting.times > 1 and not keyword(call, "dtype")) or _follows_a_call(script, call):
            continue
        listed = getattr(call.args[0], "id", "")
        buffer = script.fresh(f"{listed or 'stacked'}_bytes")
        row = script.fresh(f"{listed or 'item'}_shape")
        item = script.fresh(f"{listed}_item".lstrip("_"))
        stack = _Stack(script, call, statement, row, result.dtypes[0], buffer, item)
        if not listed:
            edits += _from_comprehension(stack, call.args[0], statement)
        elif found := _from_list(stack, listed):
            edits += found
            left = script.flow.fate(listed, statement) is Fate.LEFT
            lost += [listed] * (left and listed not in binds(statement))
        all_new &= all(is_new(script, source) for source in stack.sources)
    changes = joined(no_longer_made(script, lost), _MAY_BE_REUSED * (not all_new))
    warning = "an item of another shape or a wider type than the first few raises an error"
    yield Proposal("Fill one array as it goes", edits, changes, warning)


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
    lines = [f"{stack.buffer} = bytearray()", f"for {stack.item} in ({script.of(items)[1:-1]}):"]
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
    handled = (isinstance(n, ast.Try) for add, _ in adds for n in script.flow.ancestors(add))
    if any(handled) or not all(script.stands_alone(add) for add, _ in adds):
        return []
    stack.sources += [item for _, item in adds]
    edits = [script.in_place_of(add, stack.adding(script.argument(item))) for add, item in adds]
    edits += [without_names(script, start, [name])]
    edits += [script.before(source, [f"{stack.buffer} = bytearray()"])]
    return [*edits, *stack.finishing(), *deletions]
