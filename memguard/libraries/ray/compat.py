"""Every use of Ray's private API: reading a Dataset's plan, and running single tasks of it.

Check ``is_known`` first. Nothing here changes the user's Dataset or starts its executor.
"""

from __future__ import annotations

import copy
import functools
import importlib.metadata
import importlib.util
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

KNOWN_VERSIONS = ("2.59", "2.60", "2.61")

# What decides where a task may run. The other options are for retries and streaming.
_PLACEMENT = (
    *("num_cpus", "num_gpus", "resources", "accelerator_type"),
    *("runtime_env", "label_selector", "scheduling_strategy"),
)
# The columns of a list of files. Their module moves between versions, and their names don't.
_FILE_SIZE, _FILE_CHUNK = "__file_size", "__file_chunk_metadata"
_KEEP_THEIR_ROWS = ("RandomShuffle", "RandomizeBlocks", "Repartition", "Sort")


class ProbeError(Exception):
    """A task couldn't be measured. The text says why, as part of a sentence."""


class Piece(NamedTuple):
    """A block in the object store, or the description of a read task."""

    content: Any
    size: int | None
    rows: int | None


class Measure(NamedTuple):
    """One task. Unless it is ``complete``, it had more blocks to give."""

    heap: int | None
    sizes: list[int]
    rows: int
    complete: bool
    schema: Any


@dataclass
class PlanPart:
    """A stretch of a plan: stored blocks, maps that stream, or a step that needs all its input."""

    kind: Literal["stored", "maps", "union", "reordering", "combining"]
    name: str
    inputs: list[PlanPart]
    # The plan's own objects for this stretch, first to last.
    steps: list[Any]
    blocks: list[Piece] = field(default_factory=list)
    schema: Any = None
    block_count: int | None = None


@dataclass
class Operator:
    """Maps that Ray has fused into one task, or a `limit`."""

    name: str
    row_limit: int | None = None
    # The inputs of a source's tasks. None for an operator that takes blocks from the one before.
    reads: list[Piece] | None = None
    least_rows: int = 0
    most_tasks: float = float("inf")
    options: dict[str, Any] = field(default_factory=dict)
    transformer: Any = None
    block_size: int | None = None


def is_known(ray: Any) -> bool:
    return ".".join(ray.__version__.split(".")[:2]) in KNOWN_VERSIONS


def detached(dataset: Any) -> Any:
    """The same pipeline, with settings that can be changed without touching the original's."""
    return type(dataset).copy(dataset, _deep_copy=True)


def identity(dataset: Any) -> int:
    """The same for a Dataset and its detached copies: the id of its plan's last step."""
    return id(dataset._logical_plan.dag)


def sources_of(dataset: Any) -> set[int]:
    """The identities of the datasets that a pipeline starts from."""
    return set(map(id, dataset._logical_plan.sources()))


def arguments_of(made: Any) -> dict[str, Any]:
    """What a trainer or one of its configurations was made with, as far as memguard needs it."""
    held = {
        **{name: name for name in ("train_loop_per_worker", "train_loop_config", "datasets")},
        **{name: name for name in ("scaling_config", "num_workers", "resources_per_worker")},
        "dataset_config": "data_config",
        "datasets_to_split": "_datasets_to_split",
    }
    state = getattr(made, "__dict__", {})
    # Ray Train's first version keeps some of them under private names.
    spelled = ((name, form) for name, each in held.items() for form in (each, f"_{each}"))
    return {name: state[attribute] for name, attribute in spelled if attribute in state}


def needs_function(trainer: str) -> bool:
    """Whether the trainer with that dotted name has no training function of its own."""
    if trainer.count(".") > 3:
        return trainer.startswith("ray.train.v2.")
    # It isn't imported yet. The second version of Ray Train is the default since Ray 2.51.
    release = importlib.metadata.version("ray").split(".")[:2] if _installed() else ()
    default = tuple(map(int, release)) >= (2, 51)
    return os.environ.get("RAY_TRAIN_V2_ENABLED", str(default)).lower() in ("1", "true")


def lightgbm_helpers_include(name: str) -> bool:
    """Whether `ray.train.lightgbm` has that name, told without importing it."""
    folder = _installed()
    return bool(folder) and name in Path(folder, "train", "lightgbm", "__init__.py").read_text()


def _installed() -> str:
    """Ray's folder; empty if there is none."""
    spec = importlib.util.find_spec("ray")
    return os.path.dirname(spec.origin or "") if spec else ""


def is_built_in(function: Any) -> bool:
    """Whether a trainer's function is the one that Ray made from `label_column`."""
    return type(function) is functools.partial and "label_column" in function.keywords


def parts_of(dataset: Any) -> PlanPart:
    return _part(dataset._logical_plan.dag)


def _part(step: Any) -> PlanPart:
    from ray.data._internal.logical import operators as kinds

    if isinstance(step, kinds.Write):
        return _part(step.input_dependencies[0])
    streaming = (kinds.AbstractMap, kinds.Limit, kinds.ListFiles)
    chain, below = [], [step]
    while len(below) == 1 and isinstance(below[0], streaming):
        chain.append(below[0])
        below = below[0].input_dependencies
    if chain:
        return PlanPart("maps", step.name, [_part(each) for each in below], chain[::-1])
    inputs = [_part(each) for each in step.input_dependencies]
    if not inputs:
        blocks = [
            Piece(ref, facts.size_bytes, facts.num_rows)
            for bundle in step.output_data()
            for ref, facts in zip(bundle.block_refs, bundle.metadata, strict=True)
        ]
        return PlanPart("stored", step.name, [], [step], blocks, step.infer_schema())
    if isinstance(step, kinds.Union | kinds.Mix):
        return PlanPart("union", step.name, inputs, [step])
    reorders = type(step).__name__ in _KEEP_THEIR_ROWS
    kind: Any = "reordering" if reorders else "combining"
    return PlanPart(kind, step.name, inputs, [step], block_count=step.num_outputs)


@contextmanager
def settings_of(context: Any) -> Iterator[Any]:
    """Make a copy of a DataContext the current one."""
    own = context.copy()
    # Planning with checkpoints tidies their files.
    own.checkpoint_config = None
    with type(context).current(own):
        yield own


def operators_of(part: PlanPart, context: Any, deadline: float) -> list[Operator]:
    """A stretch of maps, as Ray would run it."""
    from ray.data._internal.logical.interfaces import LogicalPlan
    from ray.data._internal.logical.operators import InputData
    from ray.data._internal.logical.optimizers import get_execution_plan

    below = [InputData([])] if part.inputs else []
    for step in part.steps:
        below = [step._with_new_input_dependencies(below) if below else _own_source(step)]
    plan, _ = get_execution_plan(LogicalPlan(below[0], context))
    source, *physical = plan.dag.post_order_iter()
    reads = None
    if physical[0].name == "ListFiles":
        reads = _listed_files(source, physical.pop(0), deadline)
    elif not part.inputs:
        reads = _read_tasks(physical[0]._logical_operators[0], context)
    operators = [_operator(each) for each in physical]
    operators[0].reads = reads
    return operators


def _own_source(step: Any) -> Any:
    """A copy, since planning marks it. Its files are listed here, by one thread and one actor."""
    own = copy.copy(step)
    if hasattr(step, "file_indexer"):
        indexer = copy.copy(step.file_indexer)
        indexer._num_workers = indexer._num_actors = 1
        object.__setattr__(own, "file_indexer", indexer)
    return own


def _read_tasks(read: Any, context: Any) -> list[Piece]:
    tasks = read.datasource_or_legacy_reader.get_read_tasks(
        read.get_detected_parallelism(),
        per_task_row_limit=read.per_block_limit,
        data_context=context,
    )
    return [Piece(task, task.metadata.size_bytes, task.metadata.num_rows) for task in tasks]


def _listed_files(source: Any, listing: Any, deadline: float) -> list[Piece]:
    """The groups of files that the read's tasks would get. This reads only their metadata."""
    import ray
    from ray.data._internal.execution.interfaces import TaskContext

    pieces = []
    for index, bundle in enumerate(source._input_data):
        paths, task = iter(ray.get(list(bundle.block_refs))), TaskContext(index, listing.name)
        for group in listing._map_transformer.apply_transform(paths, task, **_task_options()):
            if time.monotonic() > deadline:
                raise ProbeError("the time ran out while its files were being listed")
            if len(group):
                size = sum(group[_FILE_SIZE].to_pylist())
                chunks = group[_FILE_CHUNK].to_pylist()
                counted = all(chunk and "num_rows" in chunk for chunk in chunks)
                if counted:
                    # Before Ray 2.61 it has the second name.
                    size = sum(c.get("size_bytes", c.get("uncompressed_size")) for c in chunks)
                rows = sum(chunk["num_rows"] for chunk in chunks) if counted else None
                pieces.append(Piece(group, size, rows))
    return pieces


def _task_options() -> dict[str, Any]:
    """What one call of ``apply_transform`` needs besides its blocks: since Ray 2.60, a clock."""
    from ray.data._internal.execution.operators import map_transformer

    clock = getattr(map_transformer, "TransformClock", None)
    return {"clock": clock()} if clock else {}


def _operator(physical: Any) -> Operator:
    from ray.data._internal.execution.operators import map_operator, map_transformer
    from ray.data._internal.execution.operators.limit_operator import LimitOperator

    if isinstance(physical, LimitOperator):
        return Operator(physical.name, row_limit=physical._limit)
    transformer = physical._map_transformer
    if (ways := physical.get_additional_split_factor()) > 1:
        split = map_operator._split_blocks
        splitting = map_transformer.BlockMapTransformFn(
            lambda blocks, _: split(blocks, ways), disable_block_shaping=True
        )
        transformer = transformer.fuse(map_transformer.MapTransformer([splitting]))
    steps = physical._logical_operators
    compute = steps[-1].compute
    most = getattr(compute, "max_size", None) or getattr(compute, "size", None)
    return Operator(
        physical.name,
        least_rows=max(step.min_rows_per_bundled_input or 0 for step in steps),
        most_tasks=most or float("inf"),
        options=physical._ray_remote_args,
        transformer=transformer,
        block_size=physical.target_max_block_size_override,
    )


def probe(
    operator: Operator, context: Any, tasks: Sequence[Sequence[Any]], most: int, deadline: float
) -> list[tuple[Any, Measure]]:
    """Run tasks one after another in a worker of their own, each for ``most`` blocks at most.

    Gives each task's first block, and its measure. Raises ``ProbeError``.
    """
    import ray

    placement = {key: operator.options[key] for key in _PLACEMENT if key in operator.options}
    worker: Any = ray.remote(_worker_class()).options(**placement).remote()
    try:
        results = []
        for inputs in tasks:
            work = operator.transformer, context, operator.name, operator.block_size, most
            outputs = worker.run.remote(*work, *inputs, **_task_options())
            refs: list[Any] = []
            while len(refs) < 2:
                if not ray.wait([outputs], timeout=max(0, deadline - time.monotonic()))[0]:
                    raise ProbeError("the time ran out before one of its tasks had run")
                refs.append(next(outputs, None) or refs[-1])
            results.append((refs[0], Measure(*ray.get(refs[1]))))
        return results
    except ray.exceptions.RayTaskError as error:
        raise ProbeError(f"one of its tasks raised {_root_cause(error)}") from error
    except ray.exceptions.RayError as error:
        raise ProbeError(f"Ray lost the worker that tried it ({type(error).__name__})") from error
    finally:
        ray.kill(worker)


def _root_cause(error: Any) -> str:
    """Ray wraps an error of the user's twice, and only the text of its traceback has it."""
    first = re.sub(r"\x1b\[\d+m", "", str(error)).partition("\n\nThe above exception")[0]
    return first.strip().rpartition("\n")[2][:200]


def _worker_class() -> type:
    """Defined in a function so that it travels whole: the cluster needs no memguard."""

    class MemguardProbe:
        """The actor that runs an operator's tasks on the cluster, and measures them."""

        started = False

        def run(
            self,
            transformer: Any,
            context: Any,
            name: str,
            size: Any,
            most: int,
            *inputs: Any,
            **options: Any,
        ) -> Iterator[Any]:
            from ray.data._internal.execution.interfaces import TaskContext
            from ray.data._internal.util import MemoryProfiler
            from ray.data.block import BlockAccessor

            task = TaskContext(0, name, target_max_block_size_override=size)
            sizes: list[int] = []
            rows, schema = 0, None
            with context.current(context), task.current(task), MemoryProfiler(0.002) as profiler:
                if not self.started:
                    self.started = True
                    transformer.init()
                transformer.override_target_max_block_size(size)
                for block in transformer.apply_transform(iter(inputs), task, **options):
                    facts = BlockAccessor.for_block(block)
                    sizes.append(facts.size_bytes())
                    rows, schema = rows + facts.num_rows(), schema or facts.schema()
                    if len(sizes) == 1:
                        yield block
                    if len(sizes) == most:
                        break
                heap = profiler.estimate_max_uss()
            if not sizes:
                yield None
            yield heap, sizes, rows, len(sizes) < most, schema

    return MemguardProbe
