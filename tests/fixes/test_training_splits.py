"""Training on batches where the cell scales its rows and holds some out."""

import numpy as np
import pandas as pd
import pytest

from memguard.fixes.rewrites import streamed_fit
from memguard.libraries.keras import rewrites as keras

pytest.importorskip("sklearn")

SETUP = """
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

class Model:
    __module__ = 'keras.models'
    def fit(self, x, y=None, **options):
        return x, options
"""
LOAD = (
    "df = pd.concat([pd.read_csv(f) for f in files])\nX, y = df.drop(columns='label'), df.label\n"
)
SPLIT = "X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y)\n"
FIT = "model = SGDClassifier().fit(X_train, y_train)\n"


@pytest.fixture(autouse=True)
def with_shards(notebook, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(5):
        part = pd.DataFrame(rng.normal(100, 9, (2500, 3)).round(2), columns=list("abc"))
        part.assign(label=(part["a"] > 100) * 1).to_csv(tmp_path / f"{number}.csv", index=False)
    notebook.setup = f"{SETUP}files = sorted(glob.glob({str(tmp_path / '*.csv')!r}))"


def test_the_test_rows_are_loaded_and_scaled_by_the_cells_own_line(notebook):
    scale = "scaler = StandardScaler()\nX_train = scaler.fit_transform(X_train)\n"
    cell = f"{LOAD}{SPLIT}{scale}X_test = scaler.transform(X_test)\n{FIT}"
    made = notebook.rewritten(streamed_fit.propose, f"{cell}score = model.score(X_test, y_test)")
    after = notebook.outcome(made.code)[0]
    assert after["scaler"].n_samples_seen_ == after["batches"].rows == 10_000
    assert after["X_test"].shape == (2500, 3)
    assert isinstance(after["y_test"], pd.Series)
    assert after["score"] > 0.95
    assert "whole files are held out" in made.changes
    assert "`stratify` is left out" in made.changes
    assert notebook.forecast(made.code, notebook.variables(), 10**9)[0].verdict == "fits"


def test_keras_gets_scaled_batches_to_validate_on_too(notebook):
    notebook.setup += "\nmodel = Model()"
    cell = f"{LOAD}X = StandardScaler().fit_transform(X)\n{SPLIT}size = 500\n"
    cell += (
        "fitted = model.fit(X_train, y_train, batch_size=size, validation_data=(X_test, y_test))"
    )
    made = notebook.rewritten(keras.streamed, cell)
    after = notebook.outcome(made.code)[0]
    feed, options = after["fitted"]
    assert (options["steps_per_epoch"], options["validation_steps"]) == (20, 5)
    for features, _ in (next(feed), next(options["validation_data"])):
        assert (features.mean(), features.std()) == pytest.approx((0, 1), abs=0.15)
    assert "X_test" not in after


@pytest.mark.parametrize(
    "steps",
    [
        # One of five files would be four times as much.
        SPLIT.replace("0.2", "0.05"),
        f"{SPLIT}scaler = StandardScaler()\nX_train = scaler.fit_transform(X_train)\n"
        "X_test = scaler.fit_transform(X_test)\n",
    ],
)
def test_a_small_share_or_a_refitted_scaler_stays_in_memory(notebook, steps):
    assert not notebook.proposals(streamed_fit.propose, LOAD + steps + FIT)
