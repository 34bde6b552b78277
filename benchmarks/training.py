"""Keras on CSV shards: memory above its own baseline, fed by memguard.batches or loaded whole.

    python benchmarks/training.py [--files 23] [--rows 100000] [--whole] [--data FOLDER]

The default is 2.3 million rows x 120 columns: 1.8 GB of CSV, and 1.2 GB of temporary disk. --whole
also loads them the usual way, which needs about 6 GB of memory. The baseline is a kernel that has
compiled the model and trained it on one batch. Forecasts of training are scored by
`benchmarks/forecasts.py training_`.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
from kernel import Kernel

MB = 10**6
FEATURES, EPOCHS, BATCH = 119, 2, 1024
BASELINE = f"""
import glob, os
os.environ["KERAS_BACKEND"] = "jax"
import keras, memguard, numpy as np, pandas as pd
files = sorted(glob.glob("part_*.csv"))
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input(({FEATURES},)), *layers])
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(np.zeros(({BATCH}, {FEATURES}), "float32"), np.zeros({BATCH}, int), {BATCH}, verbose=0)
"""
# What prepares the rows, and the arguments that give them to `fit`.
WAYS = {
    "memguard.batches": (
        f"data = memguard.batches(files, target='label', batch_size={BATCH})\nrows = data.rows",
        "data.repeat(), steps_per_epoch=len(data), shuffle=False",
    ),
    "load them all": (
        "table = pd.concat(map(pd.read_csv, files), ignore_index=True)\nrows = len(table)\n"
        "X, y = table.drop(columns='label').to_numpy('float32'), table['label'].to_numpy()",
        f"X, y, batch_size={BATCH}",
    ),
}


def write_shards(folder: Path, files: int, rows: int) -> None:
    """Each file has one class, so a model learns only if the files are mixed."""
    for number in range(files):
        path = folder / f"part_{number:02d}.csv"
        if not path.exists():
            rng, label = np.random.default_rng(number), number % 2
            values = rng.integers(-40, 40, (FEATURES, rows)) + 4 * label - 2
            columns = {f"x{k}": column / 16 for k, column in enumerate(values)}
            csv.write_csv(pa.table({**columns, "label": np.full(rows, label)}), path)


def measure(folder: Path, way: str) -> None:
    prepare, given = WAYS[way]
    with Kernel(folder) as kernel:
        kernel.run(BASELINE)
        baseline, started = kernel.used(), time.perf_counter()
        reading = kernel.peak(prepare)
        held, prepared = kernel.used() - baseline, time.perf_counter()
        fitting = kernel.peak(f"fitted = model.fit({given}, epochs={EPOCHS}, verbose=0)")
        epoch = (time.perf_counter() - prepared) / EPOCHS
        rows, accuracy = kernel.value("[rows, fitted.history['accuracy'][-1]]")
    print(
        f"| {way} | {rows:,} | {baseline / MB:.0f} | {max(reading, held + fitting) / MB:.0f} "
        f"| {prepared - started:.1f} | {epoch:.1f} | {accuracy:.3f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=23)
    parser.add_argument("--rows", type=int, default=100_000, help="in each file")
    parser.add_argument("--whole", action="store_true", help="also load all the files at once")
    parser.add_argument("--data", type=Path, help="keep the files here between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.data or Path(scratch)) / f"{options.files}x{options.rows}"
        folder.mkdir(parents=True, exist_ok=True)
        write_shards(folder, options.files, options.rows)
        print("| Rows from | Rows | Baseline MB | MB above it | Reading s | Epoch s | Accuracy |")
        print("|---|---|---|---|---|---|---|")
        for way in list(WAYS)[: 1 + options.whole]:
            measure(folder, way)


if __name__ == "__main__":
    main()
