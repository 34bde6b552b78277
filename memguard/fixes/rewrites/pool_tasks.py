"""For a pool: fewer workers, and data that they inherit instead of being sent a copy."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import binds
from memguard.cells.editing import STEP, Edit, argument, keyword
from memguard.cells.flow import free_names
from memguard.fixes.maps import (
    batched_maps,
    batching_changes,
    changed_by,
    may_change_variables,
    random_changes,
    room_for,
    top_statement,
)
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.side_effects import changes_nothing
from memguard.rehearsal.model.details import PoolUse

_WORKERS_OPTION = {
    "Pool": "processes", "ThreadPool": "processes", "ProcessPoolExecutor": "max_workers",
    "ThreadPoolExecutor": "max_workers", "process_map": "max_workers", "thread_map": "max_workers",
    "Parallel": "n_jobs",
}  # fmt: skip
_LIBRARIES = "multiprocessing multiprocess concurrent joblib tqdm"
_BY_NUMBER = {
    "map": "map", "starmap": "map", "imap": "imap", "imap_unordered": "imap_unordered",
    "map_async": "map_async", "starmap_async": "map_async",
}  # fmt: skip
_SHARED = "tasks now share the data, so whatever one changes in it, later ones see"
_OTHER_TASKS = "what a task changes, variables or random state, is now seen by other tasks"
_IN_THE_KERNEL = (
    "the tasks now run in the kernel, so what they change, variables or random state, stays changed"
)


def _pools(script: Script) -> Iterator[tuple[ast.Call, str, PoolUse]]:
    for call, observation in script.calls(_LIBRARIES, " ".join(_WORKERS_OPTION)):
        if (pool := observation.detail(PoolUse)) and pool.busy:
            yield call, observation.name, pool


def _has_side_effects(pool: PoolUse) -> bool:
    return pool.changes_arguments or pool.changes_shared


def _may_have_side_effects(script: Script, pool: ast.Call) -> bool:
    """Whether any of a pool's tasks may change something. Only the first was tried."""
    statement = script.flow.statement_of(pool)
    users = [
        s for s in script.flow.neighbours(statement)[1] if script.flow.reads(s) & binds(statement)
    ]
    return not all(changes_nothing(script, user) for user in (statement, *users))


def fewer_workers(script: Script) -> Iterator[Proposal]:
    edits, changes, counts = [], [], []

    def fewer(workers: int, taken: float) -> str:
        counts.append(max(1, int(workers * room_for(script, taken) / taken)))
        return str(counts[-1])

    for call, name, pool in _pools(script):
        if pool.busy > 1 and script.is_notable(pool.taken):
            workers = fewer(pool.busy, pool.taken)
            first = call.args[0] if call.args and not name.endswith("_map") else None
            option = script.with_keyword(call, _WORKERS_OPTION[name], workers)
            edits.append(script.replace(first, workers) if first else option)
            apart = name == "Parallel" and pool.start != "thread"
            if _has_side_effects(pool) or _may_have_side_effects(script, call):
                changes.append(_IN_THE_KERNEL if apart and workers == "1" else _OTHER_TASKS)
    for call, mapped in batched_maps(script):
        if mapped.cause in ("batch", "started") and mapped.workers > 1:
            workers = fewer(mapped.workers, mapped.batch_bytes + mapped.start_bytes)
            edits.append(script.with_keyword(call, "num_proc", workers))
            changes.append(batching_changes(script, call, mapped))
            changes.append("the function is given other ranks" * bool(keyword(call, "with_rank")))
            if changed := changed_by(mapped):
                changes.append(f"each worker changes {changed} for other rows")
            elif may_change_variables(script, call):
                changes.append(_OTHER_TASKS)
            changes.append(random_changes(mapped))
    most = max(counts, default=0)
    title = "Use one worker" if most == 1 else f"Use {most} workers"
    yield Proposal(title, edits, joined(*changes), "it takes longer")


def threads(script: Script) -> Iterator[Proposal]:
    pools = [
        call
        for call, name, pool in _pools(script)
        if name == "Parallel" and pool.start != "thread" and len(call.args) < 2
        if not _has_side_effects(pool) and pool.overhead > pool.taken / 2
    ]
    edits = [script.with_keyword(call, "backend", '"threading"') for call in pools]
    changes = _IN_THE_KERNEL * any(_may_have_side_effects(script, call) for call in pools)
    warning = "plain Python runs on one core"
    yield Proposal("Use threads, which share the data", edits, changes, warning)


def inherited_data(script: Script) -> Iterator[Proposal]:
    """A forked worker already has every variable that was there when the pool began."""
    edits: list[Edit] = []
    changes = ""
    for call, name, pool in _pools(script):
        opening = top_statement(script, call)
        if pool.start != "fork" or pool.changes_arguments or not opening:
            continue
        if script.is_notable(pool.sent) and (found := _first_use(script, opening, call)):
            first, use, method = found
            is_first = script.flow.statement_of(use) is first
            numbered = method in _BY_NUMBER and is_first
            made = _by_number(script, use, method, name != "Pool") if numbered else None
            made = made or _without_shared(script, use, method, pool)
            if made and not binds(*_block(script, opening)) & made[2]:
                if not is_first and _may_change(script, first, use, made[2]):
                    continue
                edits += [script.before(opening, [*made[0], ""]), *made[1]]
                changes = _SHARED if _may_have_side_effects(script, call) else changes
    yield Proposal("Let the workers inherit the data", edits, changes)


def _may_change(script: Script, around: ast.stmt, use: ast.Call, names: set[str]) -> bool:
    """Whether a loop reaches the data between its tasks, which the workers would never see."""
    inside = set(ast.walk(use))
    others = (n for n in ast.walk(around) if isinstance(n, ast.Name) and n not in inside)
    heading = set(ast.walk(around.iter)) if isinstance(around, ast.For) else set()
    return any(script.flow.reads(n) & names for n in others if n not in heading)


def _block(script: Script, opening: ast.stmt) -> list[ast.stmt]:
    """The statement that makes the pool, and the one that first uses it."""
    place = script.body.index(opening)
    return script.body[place : place + (1 if isinstance(opening, ast.With) else 2)]


def _first_use(
    script: Script, opening: ast.stmt, pool: ast.Call
) -> tuple[ast.stmt, ast.Call, str] | None:
    """The first statement after the fork, and the call in it that hands out the tasks."""
    match opening:
        case ast.With([ast.withitem(made, ast.Name(name))], [first, *_]) if made is pool:
            pass
        case ast.Assign([ast.Name(name)], made) if made is pool and opening is not script.body[-1]:
            first = _block(script, opening)[1]
        case _:
            return None
    for node in ast.walk(first):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method)) if owner == name:
                return first, node, method
    return None


# Lines to put before the pool, edits of the call, and the names that those lines go by.
_Rewritten = tuple[list[str], list[Edit], set[str]]


def _by_number(script: Script, use: ast.Call, method: str, executor: bool) -> _Rewritten | None:
    """Each worker looks its task up in a list."""
    several = executor and len(use.args) > 2
    if len(use.args) < 2 or any(isinstance(given, ast.Starred) for given in use.args):
        return None
    if not script.flow.runs_once(use) and not _heads_loop(script, use):
        return None
    function, iterables = use.args[0], use.args[1:] if several else use.args[1:2]
    tasks, run = script.fresh("tasks"), script.fresh("run_task")
    items = ", ".join(map(script.argument, iterables))
    listed = isinstance(iterables[0], ast.List | ast.ListComp)
    items = f"list(zip({items}))" if several else items if listed else f"list({items})"
    star = "*" * bool(several or method.startswith("star"))
    # A `partial` must be made once, not for each task.
    called = (
        script.of(function) if isinstance(function, ast.Name) else script.fresh("task_function")
    )
    lines = [f"{called} = {script.argument(function)}"] * (not isinstance(function, ast.Name))
    lines += [
        f"{tasks} = {items}",
        "",
        f"def {run}(number):",
        f"{STEP}return {called}({star}{tasks}[number])",
    ]
    numbers = f"{run}, range(len({tasks}))"
    assert isinstance(use.func, ast.Attribute)
    edits = [
        script.replace(use.func, f"{script.of(use.func.value)}.{_BY_NUMBER[method]}"),
        Edit(script.start(function), script.end(iterables[-1]), numbers),
    ]
    names = set().union(*map(free_names, (function, *iterables)))
    return None if called == "number" else (lines, edits, names)


def _heads_loop(script: Script, use: ast.Call) -> bool:
    statement = script.flow.statement_of(use)
    return isinstance(statement, ast.For) and use in ast.walk(statement.iter)


def _without_shared(script: Script, use: ast.Call, method: str, pool: PoolUse) -> _Rewritten | None:
    """`submit(function, frame, key)` becomes a call of a function that knows the frame."""
    packed = argument(use, 1, "args") if method == "apply_async" else None
    if method != "submit" and not isinstance(packed, ast.Tuple | ast.List):
        return None
    given = list(packed.elts if isinstance(packed, ast.Tuple | ast.List) else use.args[1:])
    function = argument(use, 0, "func")
    places = [place - 1 for place in pool.sent_to_all if 0 < place <= len(given)]
    if function is None or not places or any(isinstance(node, ast.Starred) for node in given):
        return None
    moved = [function, *(given[place] for place in places)]
    names = {node.id for node in moved if isinstance(node, ast.Name)}
    loops = (node for node in script.flow.ancestors(use) if hasattr(node, "generators"))
    if len(names) < len(moved) or any(names - free_names(loop) for loop in loops):
        return None
    run = script.fresh("run_task")
    own = [script.fresh(f"arg{place}") for place in range(len(given))]
    passed = [script.of(node) if n in places else own[n] for n, node in enumerate(given)]
    parameters = [name for n, name in enumerate(own) if n not in places]
    lines = [
        f"def {run}({', '.join([*parameters, '**options'])}):",
        f"{STEP}return {script.of(function)}({', '.join(passed)}, **options)",
    ]
    rest = [script.argument(node) for n, node in enumerate(given) if n not in places]
    if packed is not None:
        arguments = script.replace(packed, f"[{', '.join(rest)}]")
        return lines, [script.replace(function, run), arguments], names
    edit = Edit(script.start(function), script.end(given[-1]), ", ".join([run, *rest]))
    return lines, [edit], names
