"""Close each figure that a loop makes, since pyplot keeps them all."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import binds, in_scope
from memguard.cells.editing import Edit
from memguard.cells.flow import LOOPS, Fate
from memguard.cells.parsing import called_name
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.script import Script
from memguard.rehearsal.rules.figures import backend
from memguard.words import names

_OPENING = names("matplotlib.figure matplotlib.subplots matplotlib.subplot_mosaic")
# These don't draw on a figure that was open before.
_APART = _OPENING | names("matplotlib.close matplotlib.get_cmap matplotlib.imread")
_OF_PANDAS = names("plot hist boxplot")
_ONLY_FILES = names("agg cairo pdf pgf ps svg")
_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)
_RELEASE = "show()  # the inline backend holds on to a closed figure until this"
_COLLECT = "{}.collect()  # a closed figure is freed only by the garbage collector"


def close_figures(script: Script) -> Iterator[Proposal]:
    edits, hides = [], False
    for opening, block in _left_open(script):
        called, calls = _called_in(block), [_RELEASE] * ("inline" in backend())
        if "close" in called:
            edits.append(_after(script, block, calls))
        elif "savefig" in called:
            edits.append(_after(script, block, [f"close({_name_of(opening)})", *calls]))
            hides = backend() not in _ONLY_FILES
    changes = "the figures are saved, but no longer shown" * hides
    yield Proposal("Free each figure once it is saved", edits, changes)


def show_figures(script: Script) -> Iterator[Proposal]:
    """The inline backend would show them at the cell's end, and closes those that it shows."""
    blocks = [block for _, block in _left_open(script)] if "inline" in backend() else []
    edits = [_after(script, b, ["show()"]) for b in blocks if "close" not in _called_in(b)]
    warning = "each figure appears as it is made, among the cell's other output"
    yield Proposal("Show each figure as it is made", edits, warning=warning)


def _after(script: Script, block: list[ast.stmt], calls: list[str]) -> Edit:
    lines = [f"{script.module('matplotlib.pyplot')}.{call}" for call in calls]
    lines += [_COLLECT.format(script.module("gc"))] * ("collect" not in _called_in(block))
    return script.after(block[-1], lines)


def _left_open(script: Script) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Each statement that opens a figure again and again, and the statements that draw on it."""
    for statement in script.nodes():
        if not isinstance(statement, ast.stmt) or not _opens(script, statement):
            continue
        block = script.flow.block_of(statement)
        block = block[block.index(statement) :]
        # The figure is finished where the next one begins.
        ends = [place for place, each in enumerate(block) if place and _opens(script, each)]
        block, rest = (block[: ends[0]], block[ends[0] :]) if ends else (block, [])
        if len(block) < 2 or isinstance(block[-1], _JUMPS) or not script.stands_alone(block[-1]):
            continue
        is_inline, loops = "inline" in backend(), _loops_around(script, statement)
        if not loops or ("show" if is_inline else "close") in _called_in([*block, *rest]):
            continue
        # `show` would finish the cell's other figures too.
        if is_inline and any(_has_other_figure(script, block, loop) for loop in loops):
            continue
        if any(script.flow.fate(name, block[-1]) is Fate.USED for name in binds(statement)):
            continue
        if not any(_draws_again(script, block, loop) for loop in loops):
            yield statement, block


def _opens(script: Script, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call() as call) | ast.Assign(_, ast.Call() as call):
            # A figure with a number may be one that is drawn on again.
            numbered = any(option.arg == "num" for option in call.keywords)
            numbered |= bool(call.args) and called_name(call) == "figure"
            return script.function(call.func) in _OPENING and not numbered
    return False


def _name_of(opening: ast.stmt) -> str:
    """The figure's variable. Without one, `close` takes the current figure."""
    match opening:
        case ast.Assign([ast.Tuple([ast.Name(name), _])]) if name != "_":
            return name
        case ast.Assign([ast.Name(name)], ast.Call() as call) if called_name(call) == "figure":
            return name
    return ""


def _called_in(statements: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {called_name(node) for node in nodes if isinstance(node, ast.Call)}


def _loops_around(script: Script, node: ast.AST) -> list[ast.AST]:
    """The innermost loop that holds a statement, or those that call its function."""
    for outer in script.flow.ancestors(node):
        if isinstance(outer, LOOPS):
            return [outer]
        if isinstance(outer, ast.FunctionDef):
            loops = (each for each in script.nodes() if isinstance(each, LOOPS))
            return [loop for loop in loops if outer.name in script.flow.reads(loop)]
    return []


def _has_other_figure(script: Script, block: list[ast.stmt], loop: ast.AST) -> bool:
    """Whether a figure from before the loop is still being drawn on."""
    for made in script.nodes():
        match made:
            case ast.Assign(_, ast.Call() as call) if script.start(made) < script.start(loop):
                theirs = binds(made) - binds(*block) if _is_pyplots(script, call) else set()
                uses = (node for node in script.nodes() if getattr(node, "id", "") in theirs)
                if any(script.start(use) > script.start(loop) for use in uses):
                    return True
    return False


def _draws_again(script: Script, block: list[ast.stmt], loop: ast.AST) -> bool:
    """Whether pyplot may be asked for the current figure after the block, as by `plt.title`."""
    calls = [
        node
        for node in in_scope(ast.Module(script.flow.scope_of(loop).body, []))
        if isinstance(node, ast.Call) and _is_pyplots(script, node)
    ]
    own = {node for statement in block for node in ast.walk(statement)}
    since = script.end(block[-1]) if block[-1] in ast.walk(loop) else script.start(loop)
    later = [call for call in calls if script.start(call) >= since]
    next_round = [call for call in calls if call in ast.walk(loop)]
    after_loop = [call for call in later if call not in next_round]
    firsts = (min(each, key=script.start) for each in (later, next_round, after_loop) if each)
    return any(
        first not in own and script.function(first.func) not in {*_APART, "matplotlib.show"}
        for first in firsts
    )


def _is_pyplots(script: Script, call: ast.Call) -> bool:
    if script.function(call.func).startswith(("matplotlib.", "seaborn.")):
        return True
    # pandas draws on the current figure too.
    return any(getattr(node, "attr", "") in _OF_PANDAS for node in ast.walk(call.func))


SAME_RESULT = (Ranked(65, close_figures), Ranked(66, show_figures))
