"""What one Ray Train worker needs to fit LightGBM or XGBoost, and how many a cluster can hold."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.clusters.capacity import Capacity
from memguard.clusters.flows import Flow
from memguard.rehearsal import boosters
from memguard.sizes import MB

# A worker's process once it has imported Ray Train, pandas and the booster.
_EMPTY_WORKER = 180 * MB
# The processes that steer a run: a controller and its aides, and a coordinator for each dataset.
_CONTROLLER, _COORDINATOR = 700 * MB, 130 * MB
# Room for the estimate's error, in what a worker is told to ask for.
_MARGIN = 1.25
_REQUEST_STEP = 100 * MB


@dataclass(frozen=True)
class Shard:
    """One of a trainer's datasets. Unless it is ``split``, every worker gets all of it."""

    name: str
    flow: Flow
    split: bool


@dataclass(frozen=True)
class Job:
    booster: str
    shards: tuple[Shard, ...]
    parameters: Mapping[str, Any]
    # The names and attributes in the workers' function.
    words: frozenset[str]
    cpus: float = 1

    def worker(self, workers: int) -> int:
        """The peak heap of one worker. Its blocks are in the object store, and don't count."""
        held = peak = 0.0
        for shard in sorted(self.shards, key=lambda shard: -(shard.flow.total or 0)):
            share = 1 / workers if shard.split else 1
            size, table = (shard.flow.total or 0) * share, _table(shard.flow, share)
            if self.booster == "LightGBM":
                need = boosters.lightgbm_need(table, self.parameters)
            else:
                quantile = "DMatrix" not in self.words
                need = boosters.xgboost_need(table, self.parameters, quantile=quantile)
            frames = size * self._frames()
            peak = max(peak, held + frames + need.peak)
            held += frames + need.data_set
        return round(_EMPTY_WORKER + peak)

    def _frames(self) -> float:
        """How many copies of its shard a worker has in its heap before the booster sees it.

        `to_pandas` makes none, since its columns are Arrow's, in the store. A booster needs them as
        NumPy's, and Ray's function for that adds a mask to each.
        """
        return 1.25 if "normalize_pandas_for_lightgbm" in self.words else 1.0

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
    trainer: str, loop: ast.AST | None, shards: tuple[Shard, ...], config: Any, cpus: float
) -> Job | str:
    """The job, or why it can't be sized. ``loop`` is the function that the workers run."""
    if loop is None:
        return "the source of its workers' function can't be found"
    nodes = list(ast.walk(loop))
    words = frozenset(getattr(node, "id", "") or getattr(node, "attr", "") for node in nodes)
    signs = {
        "LightGBM": {"LightGBMTrainer", "lightgbm", "lgb"},
        "XGBoost": {"XGBoostTrainer", "xgboost", "xgb"},
    }
    booster = next((name for name, own in signs.items() if own & {trainer, *words}), "")
    if not booster:
        return "memguard sizes the workers of LightGBM and XGBoost only"
    if not shards or "to_pandas" not in words:
        return "its workers don't take their data from `datasets=` with `to_pandas()`"
    for shard in shards:
        if None in (shard.flow.total, shard.flow.rows, shard.flow.schema):
            return f"the size of its dataset `{shard.name}` is unknown"
    return Job(booster, shards, _parameters(nodes, config), words, cpus)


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


def _table(flow: Flow, share: float) -> boosters.Table:
    dtypes = []
    for kind in flow.schema.types:
        name = {"float": "float32", "double": "float64"}.get(str(kind), str(kind))
        name = name.removesuffix("[pyarrow]").lower()
        # Categories and the like reach the booster as codes.
        dtypes.append(name if name.startswith(("float", "int", "uint", "bool")) else "int16")
    # One column is the label, which is most often the only one of its type.
    label = min(dtypes, key=dtypes.count)
    dtypes.remove(label)
    return boosters.Table((flow.rows or 0) * share, len(dtypes), dtypes or [label])
