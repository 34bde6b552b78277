"""Keep no autograd graph that `backward` won't use, and run a model on a batch at a time."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from memguard.cells.bindings import DEFINITIONS, binds, in_scope
from memguard.cells.editing import STEP, Edit
from memguard.cells.flow import LOOPS, Fate
from memguard.fixes.maps import room_for, round_down
from memguard.fixes.proposal import Proposal, Ranked, joined, listed
from memguard.fixes.script import Script
from memguard.fixes.variables import appended, value_given
from memguard.libraries.torch.details import ModelRun
from memguard.libraries.torch.gradients import Gradients

_FEWEST_ROWS, _LARGEST_BATCH = 100, 5000
_SHORTCUT = "`TransformerEncoder` may take its fast path, which gives zeros for padding"
_BY_BATCH = (
    "the model sees {:,} rows at a time, so values may differ in rounding, and more if they are "
    "random or depend on other rows"
)


def without_gradients(script: Script) -> Iterator[Proposal]:
    gradients = Gradients(script)
    edits, changes = [], []
    blocks = [script.body]
    # A function that doesn't train is covered where it is called.
    blocks += [
        f.body for f in script.tree.body if isinstance(f, ast.FunctionDef) and gradients.trains(f)
    ]
    for run in (run for block in blocks for run in _inference_in(script, gradients, block)):
        edits.append(_under(script, run, f"with {script.module('torch')}.no_grad():"))
        changes += [_lost(script, gradients, statement) for statement in run]
    yield Proposal("Run the model without gradients", edits, joined(*changes))


def _inference_in(
    script: Script, gradients: Gradients, block: list[ast.stmt]
) -> Iterator[list[ast.stmt]]:
    """The runs of statements that make graphs which nothing differentiates."""
    for only_infers, run in itertools.groupby(block, lambda s: _only_infers(script, gradients, s)):
        if only_infers:
            yield list(run)
            continue
        for statement in (s for s in run if not isinstance(s, DEFINITIONS)):
            for part in ("body", "orelse"):
                yield from _inference_in(script, gradients, getattr(statement, part, []))


def _only_infers(script: Script, gradients: Gradients, statement: ast.stmt) -> bool:
    if isinstance(statement, DEFINITIONS) or not _can_be_indented(script, statement):
        return False
    if not gradients.makes_graphs(statement) or gradients.trains(statement):
        return False
    if any(isinstance(node, ast.Return) for node in in_scope(statement)):
        return False
    # A hook or an attribute can hand a graph to the next `backward` unseen.
    if not isinstance(statement, LOOPS) and _precedes_backward(script, gradients, statement):
        return False
    holders = gradients.holders_in(statement)
    used = {name for name in holders if _fate(script, name, statement) is Fate.USED}
    return not gradients.reach_training(used, statement)


def _precedes_backward(script: Script, gradients: Gradients, statement: ast.stmt) -> bool:
    """Whether the same round of a loop, or else the same function or cell, goes on to train."""
    for node in (statement, *script.flow.ancestors(statement)):
        if node is not statement and isinstance(node, (*LOOPS, *DEFINITIONS)):
            break
        if isinstance(node, ast.stmt):
            block = script.flow.block_of(node)
            later = (s for s in block[block.index(node) + 1 :] if not isinstance(s, LOOPS))
            if any(_differentiates(each) for each in later):
                return True
    return False


def _differentiates(statement: ast.stmt) -> bool:
    return any(getattr(node, "attr", "") in ("backward", "grad") for node in in_scope(statement))


def _fate(script: Script, name: str, statement: ast.stmt) -> Fate:
    fate = script.flow.fate(name, statement)
    if fate is Fate.USED:
        return fate
    # What the statement only adds to may be another name for something that is used.
    if name not in binds(statement):
        return Fate.LEFT
    is_temporary = isinstance(statement, LOOPS) and script.flow.is_loop_variable(name, statement)
    return Fate.GONE if is_temporary else fate


def _lost(script: Script, gradients: Gradients, statement: ast.stmt) -> str:
    """What differs after a statement that has made no graphs."""
    reached = list(gradients.reached_from(statement))
    runs = (seen.detail(ModelRun) for node in reached if (seen := script.seen(node)))
    shortcut = _SHORTCUT * any(run.takes_shortcut for run in runs if run)
    holders = gradients.holders_in(statement)
    left = sorted(name for name in holders if _fate(script, name, statement) is not Fate.GONE)
    own = set(ast.walk(statement))
    elsewhere = any(gradients.graph_at(node) for node in reached if node not in own)
    if left:
        return joined(f"`backward` can't go through {listed(left)}", shortcut)
    return joined("`backward` can't go through what its functions keep" * elsewhere, shortcut)


def _can_be_indented(script: Script, statement: ast.stmt) -> bool:
    """A `with` would reach into a generator's caller, and an indent into a string's text."""
    for node in ast.walk(statement):
        is_text = isinstance(node, ast.Constant | ast.JoinedStr)
        if is_text and "\n" in script.of(node) and script.of(node).endswith(('"""', "'''")):
            return False
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
            return False
    # IPython shows the value of a last expression only where it isn't in a block.
    is_shown = isinstance(statement, ast.Expr) and statement is script.body[-1]
    is_elif = script.of(statement).startswith("elif")
    return script.stands_alone(statement) and not is_shown and not is_elif


def _under(script: Script, run: list[ast.stmt], head: str) -> Edit:
    start, end = script.in_place_of(run[0]).start, script.in_place_of(run[-1]).end
    lines = script.text[start:end].splitlines(keepends=True)
    step = "\t" if any(line.startswith("\t") for line in lines) else STEP
    body = "".join(step + line if line.strip() else line for line in lines)
    return Edit(start, end, f"{script.indent(run[0])}{head}\n{body}")


def plain_totals(script: Script) -> Iterator[Proposal]:
    gradients = Gradients(script)
    edits = []
    floats: list[str] = []
    detached: list[str] = []
    for statement in script.nodes():
        holder, value = _gathered(statement)
        if not isinstance(statement, ast.stmt) or value is None:
            continue
        if not any(isinstance(outer, LOOPS) for outer in script.flow.ancestors(statement)):
            continue
        tensor, dimensions = _tensor_in(script, gradients, value, statement)
        if tensor is None or gradients.reach_training({holder}, statement):
            continue
        edits.append(script.append(tensor, ".detach()" if dimensions else ".item()"))
        (detached if dimensions else floats).append(holder)
    changes = joined(
        f"{listed(dict.fromkeys(floats))} will hold floats instead of tensors" * bool(floats),
        f"`backward` can't go through {listed(dict.fromkeys(detached))}" * bool(detached),
    )
    yield Proposal("Keep the values without their graphs", edits, changes)


def _gathered(statement: ast.AST) -> tuple[str, ast.expr | None]:
    """The variable and the value in ``total += value`` and ``values.append(value)``."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
            return name, appended(statement, name)
        case ast.AugAssign(ast.Name(name), ast.Add(), value):
            return name, appended(statement, name) or value
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(same), ast.Add(), value)):
            return name, value if name == same else None
    return "", None


def _tensor_in(
    script: Script, gradients: Gradients, value: ast.expr, statement: ast.stmt
) -> tuple[ast.expr | None, int]:
    """The tensor with a graph that a value is or is a multiple of, and its dimensions."""
    match value:
        case ast.BinOp(ast.Name() as left, ast.Mult() | ast.Div(), right):
            if not gradients.may_have_graph(right):
                return _tensor_in(script, gradients, left, statement)
        case ast.Name(name):
            earlier = reversed(script.flow.neighbours(statement)[0])
            source = next((each for each in earlier if name in binds(each)), None)
            made = value_given(source, name) if source else None
            tensor, dimensions = (
                _tensor_in(script, gradients, made, source) if source and made else (None, 0)
            )
            return tensor and value, dimensions
        # The output of one of transformers' models.
        case ast.Attribute(_, "loss"):
            if gradients.may_have_graph(value):
                return value, 0
    graph = gradients.graph_at(value)
    return (value, graph.dimensions) if graph and graph.dimensions is not None else (None, 0)


def in_batches(script: Script) -> Iterator[Proposal]:
    edits, changes = [], []
    gradients = Gradients(script)
    for call in script.nodes():
        seen = script.seen(call)
        run = seen.detail(ModelRun) if seen else None
        # With a graph, each batch's would be kept until the end.
        if not isinstance(call, ast.Call) or not run or gradients.graph_at(call):
            continue
        share = min(room_for(script, script.forecast.peak) / script.forecast.peak, 1 / 10)
        rows = round_down(min(run.separate_rows * share, _LARGEST_BATCH))
        if (
            run.separate_rows < _FEWEST_ROWS
            or len(call.args) != 1
            or not _is_cells_own(script, call)
        ):
            continue
        batch, model = script.fresh("batch"), script.of(call.func)
        batches = f"{model}({batch}) for {batch} in {script.atom(call.args[0])}.split({rows})"
        edits.append(script.replace(call, f"{script.module('torch')}.cat([{batches}])"))
        changes.append(_BY_BATCH.format(rows))
    yield Proposal("Run the model on batches", edits, joined(*changes))


def _is_cells_own(script: Script, call: ast.Call) -> bool:
    """Whether it is a call of a whole model by its name, and not of a layer inside one."""
    if any(isinstance(node, ast.Call) for node in ast.walk(call.func)):
        return False
    nested = any(
        isinstance(node, ast.Call) and _runs_model(script, node) for node in ast.walk(call.args[0])
    )
    in_class = any(isinstance(outer, ast.ClassDef) for outer in script.flow.ancestors(call))
    return not (nested or in_class or isinstance(call.args[0], ast.Starred))


def _runs_model(script: Script, call: ast.Call) -> bool:
    seen = script.seen(call)
    return bool(seen and seen.detail(ModelRun))


SAME_RESULT = (Ranked(55, without_gradients),)
OTHER_RESULT = (Ranked(25, plain_totals), Ranked(59, in_batches))
