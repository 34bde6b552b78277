"""Ray forecasts against real runs, on a small local cluster. Linux only.

python benchmarks/ray_stages.py [images] [train]
"""

from __future__ import annotations

import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import memguard
from memguard.forecasting import forecast_cell

sys.path.append(str(Path(__file__).parents[1] / "demo_notebooks"))
from local_cluster import start_ray

MB = 10**6
STORE = 200 * MB
IMAGES, SIDE = 48, 1200
ROWS, COLUMNS = 1_000_000, 40

PIPELINE = """\
import time
import numpy as np
import ray

class Normalise:
    def __call__(self, batch):
        pixels = batch["image"].astype("float32")
        return {"image": (pixels - pixels.mean()) / pixels.std()}

def crop(row):
    return {"image": row["image"][50:-50, 50:-50]}

def flip(row):
    return {"image": row["image"][::-1].copy()}

ds = ray.data.read_images(folder, override_num_blocks=8).map(crop).map(flip)
ds = ds.map_batches(Normalise, batch_size=2, compute=ray.data.ActorPoolStrategy(size=1))
for batch in ds.iter_batches(batch_size=1, prefetch_batches=4):
    time.sleep(0.25)
"""

TRAINING = {
    "LightGBM": """\
def fit(config):
    import lightgbm as lgb
    from ray.train.lightgbm import get_network_params, normalize_pandas_for_lightgbm

    table = ray.train.get_dataset_shard("train").materialize().to_pandas()
    table = normalize_pandas_for_lightgbm(table)
    data = lgb.Dataset(table.drop(columns="label"), table["label"])
    settings = {"objective": "binary", "tree_learner": "data_parallel", "pre_partition": True}
    lgb.train({**settings, **get_network_params()}, data, num_boost_round=3)
""",
    "XGBoost": """\
def fit(config):
    import xgboost as xgb

    table = ray.train.get_dataset_shard("train").materialize().to_pandas()
    data = xgb.DMatrix(table.drop(columns="label"), table["label"])
    xgb.train({"objective": "binary:logistic"}, data, num_boost_round=3)
""",
}
TRAINER = """
from ray.train.{module} import {name}Trainer

trainer = {name}Trainer(
    fit,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    datasets={{"train": ray.data.read_parquet(folder)}},
    run_config=ray.train.RunConfig(storage_path=results),
)
trainer.fit()
"""


class Sampler:
    """The highest of a reading, taken from outside while a block runs."""

    def __init__(self, read, seconds):
        self.read, self.seconds, self.highest = read, seconds, 0

    def __enter__(self):
        self.running = True
        self.thread = threading.Thread(target=self.watch)
        self.thread.start()
        return self

    def watch(self):
        while self.running:
            self.highest = max(self.highest, self.read())
            time.sleep(self.seconds)

    def __exit__(self, *_):
        self.running = False
        self.thread.join()


def forecast_of(code, namespace):
    """As `%%memguard --dry-run --rehearse 120` would."""
    return forecast_cell(code, namespace, memguard.budget(), rehearse=120)


def store_used():
    import ray

    return STORE - ray.available_resources().get("object_store_memory", 0)


def spilled(spill_folder):
    return sum(path.stat().st_size for path in Path(spill_folder).rglob("*") if path.is_file())


def row(what, forecast, real):
    print(f"| {what} | {forecast / MB:.0f} MB | {real / MB:.0f} MB | {forecast / real:.2f} |")


def run(code, namespace, spill_folder):
    """The highest use of the store, and the most that was on disk."""

    def on_disk():
        try:
            return spilled(spill_folder)
        except OSError:
            return 0

    with Sampler(store_used, 0.1) as store, Sampler(on_disk, 0.1) as disk:
        exec(code, namespace)
    return store.highest, disk.highest


def images(folder, spill_folder):
    import ray

    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        tile = rng.integers(0, 255, (SIDE // 20, SIDE // 20, 3), dtype="uint8")
        Image.fromarray(tile.repeat(20, 0).repeat(20, 1)).save(f"{folder}/{number}.png")
    ray.data.DataContext.get_current().memory_usage_poll_interval_s = 0.005
    forecast = forecast_of(PIPELINE, {"folder": folder})
    (fix,) = forecast.fixes
    for label, code in (("as written", PIPELINE), ("with the fix", fix.code)):
        namespace = {"folder": folder}
        exec(code[: code.index("for batch")], namespace)
        stages = memguard.stages(namespace["ds"])
        store, on_disk = run(code[code.index("for batch") :], namespace, spill_folder)
        summary, real = namespace["ds"].get_stats_summary(), []
        while summary:
            real[:0] = [(each, summary.extra_metrics) for each in summary.operators_stats]
            summary = summary.parents[0] if summary.parents else None
        for stage, (seen, metrics) in zip(stages, real[-len(stages) :], strict=True):
            row(f"{label}: `{stage.name}`, heap", stage.heap, metrics["max_uss_bytes"]["max"])
            row(f"{label}: `{stage.name}`, block", stage.output, seen.output_size_bytes.max)
        if not on_disk:  # What is spilled has left the store.
            row(f"{label}: object store", stages.store, store)
        total = stages[-1].total
        print(f"| {label}: spilled, of {total / MB:.0f} MB | | {on_disk / MB:.0f} MB | |")
        namespace.clear()


def train(folder, results):
    import ray.train

    rng = np.random.default_rng(0)
    for part in range(8):
        table = pd.DataFrame(rng.random((ROWS // 8, COLUMNS), "float32")).add_prefix("x")
        table.assign(label=(table.x0 > 0.5).astype("int64")).to_parquet(f"{folder}/{part}.parquet")
    for name, function in TRAINING.items():
        code = function
        code += TRAINER.format(name=name, module=name.lower())
        namespace = {"ray": ray, "folder": folder, "results": results}
        cause = forecast_of(code, namespace).steps[-1].cause
        number, unit = re.search(r"peaks at ([\d.]+) (MB|GB)", cause).groups()
        with Sampler(WorkerHeaps(), 0.005) as heap:
            exec(code, namespace)
        row(
            f"{name}: one of two workers", float(number) * MB * 1000 ** (unit == "GB"), heap.highest
        )


class WorkerHeaps:
    """Reads the private memory of the largest Ray Train worker."""

    def __init__(self):
        self.workers, self.looked = [], 0

    def __call__(self):
        import psutil

        try:
            if time.monotonic() > self.looked + 1:
                family = psutil.Process().children(recursive=True)
                self.workers = [p for p in family if "RayTrainWorker" in "".join(p.cmdline()[:1])]
                self.looked = time.monotonic()
            return max(
                (m.rss - m.shared for p in self.workers if (m := p.memory_info())), default=0
            )
        except psutil.Error:
            return 0


def main():
    chosen = sys.argv[1:] or ["images", "train"]
    with tempfile.TemporaryDirectory() as root:
        pictures, tables, results, spill = (tempfile.mkdtemp(dir=root) for _ in range(4))
        start_ray(cpus=3, store=STORE, object_spilling_directory=spill)
        print("| Figure | Forecast | Measured | Ratio |\n|---|---|---|---|")
        try:
            if "images" in chosen:
                images(pictures, spill)
            if "train" in chosen:
                train(tables, results)
        finally:
            sys.modules["ray"].shutdown()


if __name__ == "__main__":
    main()
