"""Sizes a Ray Train worker that fits LightGBM or XGBoost, and finds how many a cluster can hold.

benchmarks/ray_stages.py compares the result with real workers.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.cells.parsing import called_name
from memguard.libraries.boosters import formulas
from memguard.libraries.ray.capacity import Capacity
from memguard.libraries.ray.flows import OperatorOutput
from memguard.sizes import MB

# A worker's process once it has imported Ray Train, pandas and the booster.
_EMPTY_WORKER = 180 * MB
# The processes that steer a run: a controller and its helpers, and a coordinator for each dataset.
_CONTROLLER, _COORDINATOR = 700 * MB, 130 * MB
# Room for the estimate's error, in what a worker is told to ask for.
_MARGIN = 1.25
_REQUEST_STEP = 100 * MB
# `to_pandas` leaves the columns in the store, and a booster needs a copy of them as NumPy's. Ray's
# function for that adds a mask to each: a byte a value, which is a quarter of a float32.
_MASKED_COPY = 1.25
# By the trainer's class, or else by a module whose function the workers call.
_BOOSTERS = {
    **dict.fromkeys(("LightGBMTrainer", "lightgbm", "lgb"), "LightGBM"),
    **dict.fromkeys(("XGBoostTrainer", "xgboost", "xgb"), "XGBoost"),
}


@dataclass(frozen=True)
class TrainingDataset:
    """One of a trainer's datasets. Unless it is ``split``, every worker gets all of it."""

    name: str
    flow: OperatorOutput
    split: bool


@dataclass(frozen=True)
class TrainingJob:
    """Sizes the workers of one call of a trainer's ``fit``."""

    booster: str
    shards: tuple[TrainingDataset, ...]
    parameters: Mapping[str, Any]
    # How many times its shard a worker has in its heap before the booster sees it.
    frame_copies: float
    # False if XGBoost is given a plain `DMatrix`.
    quantile: bool
    cpus: float = 1

    def worker(self, workers: int) -> int:
        """The peak heap of one worker. Its blocks are in the object store, and don't count."""
        held = peak = 0.0
        for shard in sorted(self.shards, key=lambda shard: -(shard.flow.total or 0)):
            share = 1 / workers if shard.split else 1
            size, table = (shard.flow.total or 0) * share, _table(shard.flow, share)
            if self.booster == "LightGBM":
                need = formulas.lightgbm_need(table, self.parameters)
            else:
                need = formulas.xgboost_need(table, self.parameters, quantile=self.quantile)
            frames = size * self.frame_copies
            peak = max(peak, held + frames + need.peak)
            held += frames + need.data_set
        return round(_EMPTY_WORKER + peak)

    def request(self, workers: int) -> int:
        """The memory that each worker should ask Ray for."""
        return -(-round(self.worker(workers) * _MARGIN) // _REQUEST_STEP) * _REQUEST_STEP

    @property
    def steering(self) -> int:
        return _CONTROLLER + _COORDINATOR * sum(shard.split for shard in self.shards)

    def fits(self, workers: int, capacity: Capacity, each: int) -> bool:
        """Whether the nodes have room for this many workers, each of which stays on one node."""
        largest = max(capacity.nodes, key=lambda node: node.memory)
        places = 0.0
        for node in capacity.nodes:
            memory = max(0, node.memory - self.steering * (node is largest))
            places += min(memory // each, node.cpus // self.cpus if self.cpus else workers)
        return places >= workers

    def workers_that_fit(self, capacity: Capacity, wanted: int) -> int | None:
        """The count nearest to ``wanted``. A CPU stays free, for the tasks that read the data."""
        most = max(1, int((capacity.cpus - 1) // (self.cpus or 1)))
        counts = sorted({wanted, *range(1, most + 1)}, key=lambda count: abs(count - wanted))
        return next((n for n in counts if self.fits(n, capacity, self.request(n))), None)


def job_of(
    trainer: str,
    loop: ast.AST | None,
    shards: tuple[TrainingDataset, ...],
    config: Any,
    cpus: float,
) -> TrainingJob | str:
    """The job, or why it can't be sized. ``loop`` is the function that the workers run."""
    if loop is None:
        return "the source of its workers' function can't be found"
    nodes = list(ast.walk(loop))
    calls = _functions_called(nodes)
    parts = {part for path in calls for part in path.split(".")}
    booster = _BOOSTERS.get(trainer) or next((_BOOSTERS[k] for k in _BOOSTERS if k in parts), "")
    if not booster:
        return "memguard sizes the workers of LightGBM and XGBoost only"
    called = {path.rpartition(".")[2] for path in calls}
    if not shards or "to_pandas" not in called:
        return "its workers don't take their data from `datasets=` with `to_pandas()`"
    for shard in shards:
        if None in (shard.flow.total, shard.flow.rows, shard.flow.schema):
            return f"the size of its dataset `{shard.name}` is unknown"
    copies = _MASKED_COPY if "normalize_pandas_for_lightgbm" in called else 1
    parameters = _parameters(nodes, config)
    return TrainingJob(booster, shards, parameters, copies, "DMatrix" not in called, cpus)


def _functions_called(nodes: list[ast.AST]) -> set[str]:
    """The dotted name of each function that is called, with the code's own imports spelled out."""
    imported: dict[str, str] = {}
    functions: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
        elif isinstance(node, ast.Call):
            functions += [node.func, *node.args[:1]] if called_name(node) == "pipe" else [node.func]

    def path_of(node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{path_of(node.value)}.{node.attr}"
        return imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    return set(map(path_of, functions))


def _parameters(nodes: list[ast.AST], config: Any) -> dict[str, Any]:
    """The literal settings in the function, and those in `train_loop_config`."""
    pairs: list[tuple[Any, ast.expr]] = []
    for node in nodes:
        if isinstance(node, ast.Dict):
            keys = (getattr(key, "value", None) for key in node.keys)
            pairs += zip(keys, node.values, strict=True)
        elif isinstance(node, ast.keyword):
            pairs.append((node.arg, node.value))
    found = {}
    for key, value in pairs:
        with suppress(ValueError, TypeError):
            found[key] = ast.literal_eval(value)
    if type(config) is dict:
        for layer in (config, *(inner for inner in config.values() if type(inner) is dict)):
            found |= {k: v for k, v in layer.items() if isinstance(v, int | float | str)}
    return found


def _table(flow: OperatorOutput, share: float) -> formulas.TrainingTable:
    dtypes = []
    for kind in flow.schema.types:
        name = {"float": "float32", "double": "float64"}.get(str(kind), str(kind))
        name = name.removesuffix("[pyarrow]").lower()
        # Categories and the like reach the booster as codes.
        dtypes.append(name if name.startswith(("float", "int", "uint", "bool")) else "int16")
    # One column is the label, which is most often the only one of its type.
    label = min(dtypes, key=dtypes.count)
    dtypes.remove(label)
    return formulas.TrainingTable((flow.rows or 0) * share, len(dtypes), dtypes or [label])
