"""What each of a cell's uses of Ray takes: in the driver, in the object store and in workers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.libraries.ray import compat, training
from memguard.libraries.ray.capacity import Capacity
from memguard.libraries.ray.flows import OperatorOutput
from memguard.libraries.ray.pipelines import CellPipelines, RayPipeline, TrainObject, Use, loop_of
from memguard.libraries.ray.stages import PipelineMeasurement, against_cluster, measure_pipeline
from memguard.libraries.ray.training import TrainingDataset, TrainingJob
from memguard.records import SPILLS_AT, Stages
from memguard.sizes import format_size

# What each step that holds everything does, and what would stream in its place.
_HOLDS = {
    "materialize": "`materialize` holds the whole dataset in the object store",
    "train_test_split": (
        "`train_test_split` holds the whole dataset in the object store, which "
        "`streaming_train_test_split` doesn't"
    ),
    "random_shuffle": (
        "`random_shuffle` holds the whole dataset in the object store, twice, which "
        "`local_shuffle_buffer_size=` doesn't"
    ),
}
_BY_KIND = {
    "store": "`{name}` holds the whole dataset in the object store",
    "shuffle": "`{name}` holds the whole dataset in the object store before it gives a row",
    "fetch": "`{name}` brings the whole dataset into this process",
    "put": "`{name}` copies all of its data into the object store, as one block",
}
_BATCH_ROWS = 256
_MEASURED = "measured on a few of its tasks"


@dataclass(frozen=True)
class ClusterNeed:
    """The memory that one use of Ray takes.

    ``store`` and ``heap`` are the cluster's. ``kept`` stays in the store afterwards.
    """

    use: Use
    driver: float = 0
    driver_kept: float = 0
    store: float = 0
    kept: float = 0
    heap: float = 0
    # The part of the heap that can't be avoided by running fewer tasks at once.
    least_heap: float = 0
    cause: str = ""
    basis: str = _MEASURED
    unknown: str = ""
    # What the cluster lacks for it, as a sentence.
    strain: str = ""
    advice: str = ""
    stages: Stages | None = None
    # The bytes of one row that comes out.
    row: float = 0
    job: TrainingJob | None = None
    workers: int = 0
    workers_fit: bool = True


@dataclass
class UseSizer:
    """Sizes each use of Ray in a cell. ``capacity`` is None if the cluster isn't to be asked."""

    reading: CellPipelines
    capacity: Capacity | None
    deadline: float
    # What the cell's earlier steps have left in the store.
    _kept: float = 0
    _measured: dict[tuple[Any, ...], PipelineMeasurement] = field(default_factory=dict)

    def needs(self) -> list[ClusterNeed]:
        found = []
        for use in self.reading.uses:
            cause = _HOLDS.get(use.name) or _BY_KIND.get(use.kind, "").format(name=use.name)
            need = self._size(ClusterNeed(use, cause=cause))
            found.append(self._with_strain(replace(need, store=need.store + self._kept)))
            self._kept += need.kept
        return found

    def _size(self, need: ClusterNeed) -> ClusterNeed:
        use = need.use
        if use.trainer:
            return self._training(need, use.trainer)
        if use.kind == "put":
            if use.size is None:
                return replace(need, unknown="the size of its data isn't known until the cell runs")
            # Ray copies a frame before it stores it.
            copy = use.size * (use.name == "from_pandas")
            basis = "from the size of its data"
            return replace(need, driver=copy, store=use.size, kept=use.size, basis=basis)
        if use.kind == "shuffle":
            return replace(need, basis="it runs when a later step asks for rows")
        if use.pipeline.dataset is None:
            return replace(need, unknown=use.pipeline.why)
        found = self._measure(use.pipeline)
        stages = against_cluster(found, _rows_ahead(use))
        need = replace(need, stages=stages, heap=stages.heap, store=stages.store)
        need = replace(need, least_heap=max(stage.heap or 0 for stage in stages))
        need = replace(need, unknown=_why_unsized(stages))
        if use.pipeline.stored:
            need = replace(need, heap=0, least_heap=0, store=0, basis="its blocks are in the store")
        elif self.reading.stand_ins.keys() & compat.sources_of(use.pipeline.dataset):
            # The step that put the source in the store has counted it.
            need = replace(need, store=max(0, need.store - (stages[0].store or 0)))
        return self._consumed(need, found.flow)

    def _consumed(self, need: ClusterNeed, flow: OperatorOutput) -> ClusterNeed:
        use = need.use
        need = replace(need, row=flow.row)
        if use.kind == "stream":
            shuffled = _number(use.arguments.get("local_shuffle_buffer_size"), 0)
            # The buffer is copied whenever it is topped up.
            rows = min(
                _rows_ahead(use) + _batch_rows(use) + 2 * shuffled, 2 * (flow.rows or math.inf)
            )
            cause = "" if use.pipeline.stored else _worst_stage(need.stages)
            return replace(need, driver=rows * flow.row, cause=cause)
        if flow.total is None:
            return replace(need, unknown=need.unknown or "its source doesn't say how large it is")
        total = flow.total * use.pipeline.share
        need = replace(need, cause=f"{need.cause}: {format_size(total)}")
        if use.name == "to_pandas" and _stays_in_arrow(use.pipeline, flow):
            # The frame is a view of the blocks, which a kernel beside the store maps.
            mapped = 0 if self.capacity and self.capacity.is_ours else total
            need = replace(need, driver=mapped, driver_kept=mapped)
        elif use.kind == "fetch":
            # Each block as a frame, and then all of them as one.
            return replace(need, driver=2 * total, driver_kept=total)
        kept = 0 if use.pipeline.stored else total
        return replace(need, store=max(need.store, kept), kept=kept)

    def _measure(self, pipeline: RayPipeline) -> PipelineMeasurement:
        dataset, context = pipeline.dataset, pipeline.dataset.context
        limits = context.execution_options.resource_limits
        key = (compat.identity(dataset), context.target_max_block_size, repr(limits))
        if key not in self._measured:
            assert self.capacity
            found = measure_pipeline(dataset, self.capacity, self.deadline, self.reading.stand_ins)
            self._measured[key] = found
        return self._measured[key]

    def _training(self, need: ClusterNeed, trainer: TrainObject) -> ClusterNeed:
        given = trainer.arguments
        scaling = _arguments(given.get("scaling_config"))
        resources = scaling.get("resources_per_worker") or {}
        workers, datasets = scaling.get("num_workers", 1), given.get("datasets") or {}
        to_split = _arguments(given.get("dataset_config")).get("datasets_to_split", "all")
        pipelines = list(datasets.values()) if type(datasets) is dict else [None]
        if why := next((p.why for p in pipelines if isinstance(p, RayPipeline) and p.why), ""):
            return replace(need, unknown=why)
        plain = type(workers) is int and type(resources) is dict and type(to_split) in (str, list)
        if not plain or not all(isinstance(each, RayPipeline) for each in pipelines) or workers < 1:
            return replace(need, unknown="its datasets or its number of workers can't be told")
        shards, store, tasks = [], 0.0, 0
        for name, pipeline in datasets.items():
            found = self._measure(pipeline)
            if reason := _why_unsized(against_cluster(found)):
                return replace(need, unknown=reason)
            flow, split = _share(found.flow, pipeline.share), to_split == "all" or name in to_split
            shards.append(TrainingDataset(name, flow, split))
            store += 0 if pipeline.stored else (flow.total or 0) * (1 if split else workers)
            tasks = max(tasks, against_cluster(found).heap * (not pipeline.stored))
        cpus = _number(resources.get("CPU"), 1)
        config = given.get("train_loop_config", given.get("params"))
        job = training.job_of(trainer.kind, loop_of(trainer), tuple(shards), config, cpus)
        if isinstance(job, str):
            return replace(need, unknown=job)
        heap = workers * job.worker(workers) + job.steering
        need = replace(need, job=job, workers=workers, store=store, least_heap=heap)
        basis = f"from a few of its tasks, and how {job.booster} holds a table"
        need = replace(need, heap=heap + tasks, basis=basis, cause=_shares(job, workers, store))
        return self._with_advice(need, job, _number(resources.get("memory"), 0))

    def _with_advice(self, need: ClusterNeed, job: TrainingJob, asked: float) -> ClusterNeed:
        assert self.capacity
        workers, each = need.workers, job.worker(need.workers)
        strain = ""
        if not job.fits(workers, self.capacity, max(each, int(asked))):
            strain = (
                f"The cluster has {format_size(self.capacity.memory)} and {self.capacity.cpus:g} "
                f"CPUs, too little for {_workers(workers)} of {format_size(max(each, asked))}."
            )
        elif 0 < asked < each:
            strain = f"Each worker asks for {format_size(asked)} and needs {format_size(each)}."
        if count := job.workers_that_fit(self.capacity, workers):
            advice = f"On this cluster, use {_workers(count)} of {format_size(job.request(count))}."
        else:
            sizes = (f"{n} of {format_size(job.request(n))}" for n in (workers, workers * 2))
            advice = f"No number of workers fits this cluster. It takes {', or '.join(sizes)}."
        return replace(need, strain=strain, advice=advice, workers_fit=not strain)

    def _with_strain(self, need: ClusterNeed) -> ClusterNeed:
        if self.capacity is None or need.use.kind == "shuffle":
            return need
        store, memory = self.capacity.store, self.capacity.memory
        strains = [need.strain]
        if need.store > store * SPILLS_AT and (need.kept or need.store > self._kept):
            will = "will" if need.store > store else "may"
            strains.append(
                f"It holds about {format_size(need.store)} in an object store of "
                f"{format_size(store)}, so Ray {will} spill to disk."
            )
        if need.heap > memory and not need.job:
            strains.append(
                f"Its tasks take about {format_size(need.heap)} together, and the cluster has "
                f"{format_size(memory)} for them."
            )
        return replace(need, strain=" ".join(filter(None, strains)))


def _arguments(made: Any) -> dict[str, Any]:
    if made is None or isinstance(made, TrainObject):
        return made.arguments if made else {}
    return {"num_workers": None, "datasets_to_split": None}


def _number(value: Any, default: float) -> float:
    return value if type(value) in (int, float) else default


def _batch_rows(use: Use) -> float:
    if not use.name.endswith("batches"):
        return 0
    return _number(use.arguments.get("batch_size", _BATCH_ROWS), 0)


def _rows_ahead(use: Use) -> float:
    return _number(use.arguments.get("prefetch_batches"), 1) * _batch_rows(use)


def _share(flow: OperatorOutput, share: float) -> OperatorOutput:
    return replace(
        flow, total=flow.total and flow.total * share, rows=flow.rows and flow.rows * share
    )


def _why_unsized(stages: Stages) -> str:
    reasons = (f"`{s.name}` can't be sized: {s.basis}" for s in stages if s.output is None)
    return next(reasons, "")


def _stays_in_arrow(pipeline: RayPipeline, flow: OperatorOutput) -> bool:
    """Columns of tensors or objects are converted, and so are blocks that are frames already."""
    plain = hasattr(flow.schema, "field") and not any(
        hasattr(kind, "extension_name") for kind in flow.schema.types
    )
    return bool(plain and pipeline.dataset.context.enable_arrow_backed_pandas_conversion)


def _worst_stage(stages: Stages | None) -> str:
    sized = [stage for stage in stages or () if stage.heap and stage.output]
    if not stages or not sized:
        return ""
    worst = max(sized, key=lambda stage: stage.heap or 0)
    return (
        f"`{worst.name}` takes {format_size(worst.heap or 0)} a task and gives blocks of "
        f"{format_size(worst.output or 0)}; the object store holds about "
        f"{format_size(stages.store)} of its {format_size(stages.object_store)}"
    )


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"


def _shares(job: TrainingJob, workers: int, store: float) -> str:
    parts = [
        f"{f'1/{workers}' if shard.split and workers > 1 else 'all'} of `{shard.name}` "
        f"({format_size((shard.flow.total or 0) / (workers if shard.split else 1))})"
        for shard in job.shards
    ]
    who = f"each of {workers} workers" if workers > 1 else "the one worker"
    return (
        f"{who} gets {' and '.join(parts)}, and peaks at "
        f"{format_size(job.worker(workers))} with {job.booster}'s copies; the object store holds "
        f"{format_size(store)}; the driver holds no data"
    )
