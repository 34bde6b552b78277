"""The last resort: work on a seeded sample of the rows."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.loads import ReadCall, in_chunks, loads, renumbers, size_of
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.row_order import order_may_matter
from memguard.fixes.script import Script
from memguard.fixes.tables import inputs
from memguard.rehearsal.model.details import TimeBins

_TITLE = "Work on a sample of the rows"
_SHARES = (0.5, 0.4, 0.3, 0.25, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
_SHARE_OF_FREE = 0.55


def propose(script: Script) -> Iterator[Proposal]:
    wanted = script.forecast.budget.free * _SHARE_OF_FREE / max(script.forecast.peak, 1)
    share = next((share for share in _SHARES if share <= wanted), None)
    if share is None or script.forecast.high <= script.forecast.budget.free:
        return
    # Fewer rows don't make a span of time shorter.
    if any((seen := script.seen(node)) and seen.detail(TimeBins) for node in script.nodes()):
        return
    found = sorted(loads(script), key=lambda load: -size_of(load.frame) if load.frame else 0)
    proposal = _of_load(script, found[0], share) if found else _of_variables(script, share)
    yield from filter(None, [proposal])


def _changes(subject: str, share: float) -> str:
    rows = f"a random {share * 100:g}% of the rows"
    return f"{subject} {rows}, so counts, sums and joins change, and no row keeps its neighbours"


def _of_load(script: Script, load: ReadCall, share: float) -> Proposal | None:
    chunks = in_chunks(script, load)
    if chunks is None or load.frame is None or order_may_matter(script, [], load.call):
        return None
    # A table of the same length, such as the labels, would no longer line up.
    read = (
        s.result
        for node in script.nodes()
        if node is not load.call
        and (s := script.seen(node))
        and s.name.startswith(("read_", "load"))
    )
    lengths = [table.shape[0] for table in read if table] + [
        _length(value) for _, value in inputs(script)
    ]
    if any(abs(length - load.frame.shape[0]) <= load.frame.shape[0] * 0.02 for length in lengths):
        return None
    seed, chunk = script.fresh("seed"), script.fresh("chunk")
    indent = script.indent(script.flow.statement_of(load.call))
    mask = f"{script.module('numpy')}.random.default_rng({seed}).random(len({chunk})) < {share}"
    rows = f"{indent}    {chunk}[{mask}]\n{indent}    for {seed}, {chunk} in enumerate({chunks})\n"
    afresh = ", ignore_index=True" * renumbers(script, load)
    code = f"{script.module('pandas')}.concat([\n{rows}{indent}]{afresh})"
    return Proposal(
        _TITLE, [script.replace(load.call, code)], _changes("you get", share), replaces_read=True
    )


def _length(value: object) -> int:
    shape = getattr(value, "shape", None)
    return int(shape[0]) if shape else len(value) if isinstance(value, list | tuple) else 0


def _of_variables(script: Script, share: float) -> Proposal | None:
    """Every table as long as the largest gets the same rows, under a new name."""
    tables = list(inputs(script))
    rows = _length(tables[0][1]) if tables else 0
    aligned = {name: value for name, value in tables if _length(value) == rows}
    kinds = {name: type(value).__module__.partition(".")[0] for name, value in aligned.items()}
    if not rows or not set(kinds.values()) <= {"pandas", "numpy"}:
        return None
    uses = [n for n in script.nodes() if isinstance(n, ast.Name) and n.id in aligned]
    in_cell = all(isinstance(script.flow.scope_of(use), ast.Module) for use in uses)
    shadowed = any(isinstance(n, ast.arg) and n.arg in aligned for n in script.parents)
    others = (n for n in script.nodes() if isinstance(n, ast.Name | ast.Call) and n not in uses)
    hidden = any(
        (script.flow.reads(n) - {u.id for u in uses if u in set(ast.walk(n))}) & set(aligned)
        for n in others
    )
    if not in_cell or shadowed or hidden or order_may_matter(script, aligned, None):
        return None
    picked, names = (
        script.fresh("picked"),
        {name: script.fresh(f"{name}_sample") for name in aligned},
    )
    mask = f"{script.module('numpy')}.random.default_rng(0).random(len({tables[0][0]})) < {share}"
    lines = [f"{picked} = {mask}"]
    lines += [
        f"{new} = {name}[{picked}]{'.copy()' * (kinds[name] == 'pandas')}"
        for name, new in names.items()
    ]
    first = next(s for s in script.body if any(script.flow.mentions([s], name) for name in aligned))
    edits = [script.before(first, lines), *(script.replace(use, names[use.id]) for use in uses)]
    changes = _changes(f"the cell works on {listed(names.values())},", share)
    return Proposal(_TITLE, edits, changes)
