"""Hold a Ray Data pipeline back, stream what holds everything, and size Ray Train's workers."""

from __future__ import annotations

import ast
import inspect
import math
import sys
from collections.abc import Iterator

from memguard.cells.editing import CellText, Edit, argument, keyword, wrapped
from memguard.fixes.proposal import Proposal, joined
from memguard.libraries.ray import built_in_training
from memguard.libraries.ray.findings import ClusterForecast
from memguard.libraries.ray.needs import ClusterNeed
from memguard.libraries.ray.pipelines import TrainObject, Use
from memguard.records import SPILLS_AT, Stages
from memguard.words import names

_OF_ANY_TRAINER = names("datasets dataset_config scaling_config run_config")
_MIB = 2**20
# Of the store. Blocks run up to half as large again as their target.
_STREAMING_SHARE = 0.4
_SHUFFLE_BUFFER_BYTES = 100_000_000
_MOST_BUFFERED_ROWS = 100_000
_MAPS = ("map", "map_batches", "flat_map", "filter")
_MARGIN = 1.25
_CHANGES = {
    "materialize": "the dataset is computed again for each pass over it",
    "train_test_split": "rows go to either side at random, so the sizes are only about as asked",
    "random_shuffle": "rows are shuffled only within a buffer, so the order is less random",
}


def streamed(text: CellText, outlook: ClusterForecast) -> Proposal:
    """Every step that holds everything, in its streaming form."""
    edits: list[Edit] = []
    changes = []
    # The shuffles that stay would give the two sides of a split other rows on each pass.
    shuffles: list[ast.Call] = []
    for use in (need.use for need in outlook.needs):
        found: list[Edit] = []
        if use.name == "materialize":
            found = [_without(text, use.call)]
        elif use.name == "train_test_split" and set(shuffles).isdisjoint(use.pipeline.calls):
            found = _streaming_split(text, use)
        elif use.name == "random_shuffle":
            found = list(_local_shuffle(text, use, outlook))
        if found:
            edits += found
            changes.append(_CHANGES[use.name])
            if use.name == "train_test_split" and keyword(use.call, "shuffle"):
                changes.append("neither side is shuffled")
        elif use.kind == "shuffle":
            shuffles.append(use.call)
    return Proposal("Stream the dataset", edits, joined(*changes))


def held_back(text: CellText, outlook: ClusterForecast) -> Proposal:
    """Smaller blocks, fewer tasks and less prefetching, as far as each is needed."""
    streams = (need for need in outlook.needs if need.use.kind in ("stream", "fetch"))
    need = next((need for need in streams if need.strain and not need.use.pipeline.stored), None)
    if need is None or need.stages is None or any(s.tasks == 0 for s in need.stages[1:]):
        return Proposal("", ())
    stages, use = need.stages, need.use
    edits: list[Edit] = []
    changes = ""
    tasks = most = max(stage.tasks for stage in stages)
    heap = max(stage.heap or 0 for stage in stages)
    if stages.heap > stages.memory:
        tasks = max(1, min(tasks, int(stages.memory // (heap * _MARGIN))))
    if stages.store > stages.object_store * SPILLS_AT:
        if keyword(use.call, "prefetch_batches") and use.arguments["prefetch_batches"] != 1:
            edits.append(text.with_keyword(use.call, "prefetch_batches", "1"))
        tasks, block = _tasks_and_block(need, stages, tasks)
        if block < max(stage.output or 0 for stage in stages) and (
            edit := _with_block_size(text, use, block)
        ):
            edits.append(edit)
            changes = "blocks are smaller, so batches may hold other rows than before"
            if "DataContext" in edit.text:
                changes += ", in the datasets of later cells too"
    if tasks < most:
        memory = math.ceil(heap * _MARGIN / 10**7) * 10**7 if stages.heap > stages.memory else 0
        edits += _with_fewer_tasks(text, outlook, use, tasks, memory)
    return Proposal("Hold back the source", edits, changes)


def with_training_function(text: CellText, outlook: ClusterForecast) -> Proposal:
    """Write out the function that a trainer with `label_column` used to have built in."""
    for trainer in outlook.reading.rejected_trainers[:1]:
        call, datasets = trainer.call, trainer.arguments.get("datasets")
        assert call
        given = {word.arg: text.argument(word.value) for word in call.keywords}
        own = {name: given.pop(name) for name in built_in_training.ARGUMENTS if name in given}
        name = "train_on_shard"
        if type(datasets) is not dict or name in text.text or given.keys() - _OF_ANY_TRAINER:
            continue
        function = built_in_training.function_for(
            trainer.kind, name, datasets, own["label_column"], own.get("num_boost_round", "10")
        )
        statement = [each for each in text.tree.body if each.lineno <= call.lineno][-1]
        given = {"train_loop_config": own.get("params", "{}"), **given}
        arguments = [name, *(f"{word}={value}" for word, value in given.items())]
        lines = wrapped(f"{text.of(call.func)}(", arguments, ")")
        edits = [text.before(statement, [function]), text.replace(call, "\n".join(lines))]
        return Proposal("Give the trainer its function", edits if function else ())
    return Proposal("", ())


def sized_workers(text: CellText, outlook: ClusterForecast) -> Proposal:
    for need in outlook.needs:
        scaling = need.use.trainer and need.use.trainer.arguments.get("scaling_config")
        if not (
            need.job and outlook.capacity and isinstance(scaling, TrainObject) and scaling.call
        ):
            continue
        if need.workers_fit or not (
            count := need.job.workers_that_fit(outlook.capacity, need.workers)
        ):
            continue
        resources = dict(scaling.arguments.get("resources_per_worker") or {})
        pairs = (resources | {"memory": need.job.request(count)}).items()
        asked = "{" + ", ".join(f'"{name}": {amount:_}' for name, amount in pairs) + "}"
        edits = [text.with_keyword(scaling.call, "resources_per_worker", asked)]
        changes = ""
        if count != need.workers:
            given = argument(scaling.call, 0, "num_workers")
            edits.insert(
                0,
                text.replace(given, str(count))
                if given
                else _added(text, scaling.call, f"num_workers={count}"),
            )
            changes = "the rows are shared among another number of workers, so the model may differ"
        return Proposal("Size the workers", edits, changes)
    return Proposal("", ())


def _added(text: CellText, call: ast.Call, first: str) -> Edit:
    place = text.text.index("(", text.end(call.func)) + 1
    return Edit(place, place, f"{first}, ")


def _accepts(name: str, parameter: str) -> bool:
    """Whether the installed Ray has this argument. It takes unknown ones, and fails later."""
    data = sys.modules["ray.data"]
    function = getattr(data.Dataset, name, None) or getattr(data, name, None)
    return function is not None and parameter in inspect.signature(function).parameters


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", "") or getattr(call.func, "id", "")


def _without(text: CellText, call: ast.Call, replacement: str = "") -> Edit:
    """Take a method call out of its chain."""
    assert isinstance(call.func, ast.Attribute)
    dot = text.text.rindex(".", 0, text.end(call.func))
    start = dot if replacement else len(text.text[:dot].rstrip(" \\\n"))
    # A comment on the line above must not swallow what follows.
    if "#" in text.text[text.end(call.func.value) : dot]:
        ends_line = text.text[text.end(call) :].startswith("\n")
        start = text.text.rindex("\n", 0, dot) if ends_line and not replacement else dot
    return Edit(start, text.end(call), replacement)


def _streaming_split(text: CellText, use: Use) -> list[Edit]:
    """Each side draws its rows afresh, so they are disjoint only if the rows keep their order."""
    size, statement = argument(use.call, 0, "test_size"), _top_statement(text, use.call)
    if not size or type(use.arguments.get("test_size")) is not float or "stratify" in use.arguments:
        return []
    reordered = any(keyword(call, "shuffle") for call in use.pipeline.calls)
    if reordered or not _accepts("streaming_train_test_split", "seed"):
        return []
    match statement:
        case ast.Assign([ast.Tuple([ast.Name(first), _])]) if text.stands_alone(statement):
            seed = keyword(use.call, "seed")
            arguments = text.argument(size) + (f", seed={text.argument(seed)}" if seed else "")
            return [
                _without(text, use.call, f".streaming_train_test_split({arguments})"),
                text.after(statement, [f"{first}.context.execution_options.preserve_order = True"]),
            ]
    return []


def _top_statement(text: CellText, node: ast.expr) -> ast.stmt:
    return next(top for top in text.tree.body if (top.end_lineno or 0) >= node.lineno)


def _local_shuffle(text: CellText, shuffle: Use, outlook: ClusterForecast) -> Iterator[Edit]:
    """Only where the cell's own loops take all that was shuffled, so that they can shuffle it."""
    later = [need for need in outlook.needs if shuffle.call in need.use.pipeline.calls]
    loops = [need for need in later if need.use.kind == "stream"]
    if not loops or not all(_accepts(n.use.name, "local_shuffle_buffer_size") for n in loops):
        return
    # A step that takes the first rows, or a split by position, relies on the whole shuffle.
    splits = [need.use for need in later if need.use.kind != "stream"]
    if any(_name(call) == "limit" for need in later for call in need.use.pipeline.calls) or not all(
        use.name == "materialize"
        or (use.name == "train_test_split" and _streaming_split(text, use))
        for use in splits
    ):
        return
    yield _without(text, shuffle.call)
    seed = keyword(shuffle.call, "seed")
    for need in loops:
        room = min(_SHUFFLE_BUFFER_BYTES, outlook.capacity.store // 8 if outlook.capacity else 0)
        rows = min(_MOST_BUFFERED_ROWS, int(room / need.row) if need.row else _MOST_BUFFERED_ROWS)
        seeded = f", local_shuffle_seed={text.argument(seed)}" if seed else ""
        if not keyword(need.use.call, "local_shuffle_buffer_size"):
            size = f"{max(rows, 2):_}{seeded}"
            yield text.with_keyword(need.use.call, "local_shuffle_buffer_size", size)
    source = _source_of_only(shuffle)
    # With a seed the order was repeatable, which "files" alone isn't.
    in_order = seed or any(use.name == "train_test_split" for use in splits)
    if (
        source
        and _accepts(_name(source), "shuffle")
        and not (keyword(source, "shuffle") or in_order)
    ):
        yield text.with_keyword(source, "shuffle", '"files"')


def _source_of_only(shuffle: Use) -> ast.Call | None:
    """The read, if nothing relies on the order of its files: no `zip`, and no other pipeline."""
    source, *steps = shuffle.pipeline.calls or [None]
    unnamed = any(node is source for node in ast.walk(shuffle.call))
    return source if unnamed and all(step and _name(step) in _MAPS for step in steps) else None


def _tasks_and_block(need: ClusterNeed, stages: Stages, most: int) -> tuple[int, int]:
    """The most tasks whose blocks fit in the store, and the size of those blocks."""
    room = stages.object_store * _STREAMING_SHARE
    for tasks in range(most, 0, -1):
        blocks = 2 + sum(2 * min(tasks, stage.tasks) for stage in stages)
        block = max(_MIB, 2 ** int(math.log2(max(room / blocks, 1))))
        if blocks * max(block, need.row) <= room:
            break
    return tasks, block


def _setting(text: CellText, use: Use, assignment: str) -> Edit | None:
    """Change a setting of the dataset that a call is made on. It holds for all of its steps."""
    owner = use.call.func.value if isinstance(use.call.func, ast.Attribute) else None
    while isinstance(owner, ast.Call) and isinstance(owner.func, ast.Attribute):
        if use.pipeline.calls and owner is use.pipeline.calls[0] and _is_source(owner):
            return None
        owner = owner.func.value
    top = _top_statement(text, use.call)
    if not isinstance(owner, ast.Name):
        return None
    return text.before(top, [f"{owner.id}.context.{assignment}".replace("DATASET", owner.id)])


def _is_source(call: ast.Call) -> bool:
    return _name(call).startswith(("read_", "range", "from_"))


def _with_block_size(text: CellText, use: Use, block: int) -> Edit | None:
    size = f"target_max_block_size = {block // _MIB} * 2**20"
    if edit := _setting(text, use, size):
        return edit
    # A dataset without a name takes its settings from the default ones, as it is made.
    first = use.pipeline.calls[0] if use.pipeline.calls else use.call
    top = _top_statement(text, first)
    return text.before(top, ["import ray", f"ray.data.DataContext.get_current().{size}"])


def _with_fewer_tasks(
    text: CellText, outlook: ClusterForecast, use: Use, tasks: int, memory: int
) -> Iterator[Edit]:
    calls = use.pipeline.calls
    if not (calls and _is_source(calls[0]) and outlook.reading.ray_name):
        limits = "execution_options.resource_limits"
        if edit := _setting(text, use, f"{limits} = DATASET.context.{limits}.copy(cpu={tasks})"):
            yield edit
        return
    # Ray fuses steps only if they ask for the same, so every step gets the same.
    for call in calls:
        name = _name(call)
        asked = {"memory": f"{memory:_}"} if memory and _accepts(name, "memory") else {}
        asked |= _at_most(call, tasks, call is calls[0], call in outlook.reading.actor_calls)
        yield from (text.with_keyword(call, key, value) for key, value in asked.items())


def _at_most(call: ast.Call, tasks: int, is_source: bool, has_actors: bool) -> dict[str, str]:
    """Never more actors than before: a pool of a fixed size waits until all of them can start."""
    name, given = _name(call), keyword(call, "concurrency") or keyword(call, "compute")
    match given:
        case (
            ast.Constant(int(most))
            | ast.Tuple([_, ast.Constant(int(most))])
            | ast.Call(keywords=[*_, ast.keyword("size" | "max_size", ast.Constant(int(most)))])
        ) if most <= tasks:
            return {}
    if keyword(call, "concurrency") or (is_source and _accepts(name, "concurrency")):
        return {"concurrency": f"(1, {tasks})" if has_actors else str(tasks)}
    if name not in _MAPS or not _accepts(name, "compute"):
        return {}
    pool = "ActorPoolStrategy(min_size=1, max_size" if has_actors else "TaskPoolStrategy(size"
    return {"compute": f"ray.data.{pool}={tasks})"}
