"""Keras on JAX, against peaks that were measured for the same cells."""

import importlib.util

import pytest
from forecasts import MB
from kernels import Kernel

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("keras", "jax"))), reason="needs Keras and JAX"
)

SETUP = """
import memguard, keras, numpy as np, pandas as pd
from keras import layers
from memguard.forecasting import forecast_cell

rng = np.random.default_rng(0)
X = rng.random((100_000, 20), "float32")
# JAX now has threads, which a fork won't.
model = keras.Sequential([keras.Input((20,)), layers.Dense(32, "relu"), layers.Dense(500)])
weights = [np.array(each) for each in model.weights]
"""
LSTM = """
words = rng.integers(0, 5000, (1024, 200))
net = keras.Sequential([layers.Embedding(5000, 32), layers.LSTM(64), layers.Dense(1, "sigmoid")])
net.compile(keras.optimizers.RMSprop(1e-3), "binary_crossentropy", metrics=["accuracy"])
stop = keras.callbacks.EarlyStopping()
history = net.fit(words, words[:, 0] % 2, batch_size=512, callbacks=[stop])
loss, accuracy = net.evaluate(words, words[:, 0] % 2)
best = min(history.history["loss"])
"""
ATTENTION = """
class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.dense = layers.MultiHeadAttention(4, 8), layers.Dense(32)

    def call(self, x):
        return self.dense(x + self.attention(x, x))

inputs = keras.Input((256, 32))
net = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(Block()(inputs))))
net.compile("adam", "mse")
net.fit(rng.random((128, 256, 32), "float32"), np.ones(128), batch_size=64)
"""
FILES = """
table = pd.concat(map(pd.read_csv, files), ignore_index=True)
X = table.drop(columns="label").to_numpy("float32")
y = table["label"].to_numpy()
model.compile("adam", "mse")
model.fit(X, y, batch_size=512)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("keras"), env={"KERAS_BACKEND": "jax"}) as started:
        started.must(SETUP)
        yield started


def forecast(kernel, cell, budget="memguard.budget()"):
    kernel.must(f"said = forecast_cell({cell!r}, globals(), {budget}, rehearse=10)")
    return kernel.value("said.to_dict()")


@pytest.mark.parametrize(
    ("cell", "megabytes", "cause"),
    [
        ("best = model.predict(X, batch_size=512).argmax(axis=1)", 413, "its output of 200 MB"),
        (LSTM, 537, "512 rows"),
        (ATTENTION, 420, "64 rows"),
    ],
    ids=["predict", "lstm", "attention"],
)
def test_peaks(kernel, cell, megabytes, cause):
    said = forecast(kernel, cell)
    assert said["verdict"] == "fits", said
    assert said["peak"] / MB == pytest.approx(megabytes, rel=0.15)
    assert any(cause in step["cause"] for step in said["steps"]), said
    assert kernel.value("all(map(np.array_equal, weights, model.weights))")


def test_a_model_too_large_to_build_is_sized(kernel):
    said = forecast(kernel, "huge = keras.Sequential([keras.Input((10**5,)), layers.Dense(10**5)])")
    assert said["kept"] / MB == pytest.approx(40_000, rel=0.01)


@pytest.mark.parametrize(
    "cell", ["model.get_weights()", "pd.Series(X[:, 0]).map(lambda _: model.predict(X[:1]))"]
)
def test_what_needs_a_computation_is_unknown_at_once(kernel, cell):
    assert "needs Keras to compute" in forecast(kernel, cell)["steps"][-1]["basis"]


def test_a_fit_on_files_is_offered_batches_that_are_sized_too(kernel):
    kernel.must(
        "rows = pd.DataFrame(np.ones((40_000, 20), int)).assign(label=1)\n"
        "rows.to_csv('part.csv', index=False)\nfiles = ['part.csv'] * 23"
    )
    said = forecast(kernel, FILES, "memguard.records.Budget(2 * 10**8, 0, 2 * 10**8, 'a test')")
    assert said["verdict"] == "exceeds"
    fix = next(fix for fix in said["fixes"] if fix["title"] == "Train on batches from the files")
    assert forecast(kernel, fix["code"])["verdict"] == "fits"
