"""Fixes for training. Each rewritten cell is run, and its model looked at."""

import numpy as np
import pandas as pd
import pytest

from memguard.fixes.rewrites import before_training, streamed_fit
from memguard.libraries.boosters import rewrites as boosters
from memguard.libraries.keras import rewrites as keras
from memguard.libraries.sklearn.rewrites import smaller_blocks

pytest.importorskip("sklearn")

TABLE = """
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.integers(0, 100, (12_000, 30))).add_prefix("v")
y = (X["v0"] > 50).astype(int)
"""
ONE_THREAD = "n_estimators=2, n_jobs=1, verbose=-1"
NATIVE = '{"num_threads": 1, "verbose": -1}'


@pytest.fixture
def lightgbm(notebook):
    pytest.importorskip("lightgbm")
    notebook.setup = f"import lightgbm as lgb{TABLE}earlier = lgb.LGBMRegressor({ONE_THREAD})\n"
    notebook.setup += f"params = {NATIVE}"
    return notebook


@pytest.fixture
def xgboost(notebook):
    pytest.importorskip("xgboost")
    notebook.setup = f"import xgboost as xgb{TABLE}"
    return notebook


@pytest.mark.parametrize(
    "cell",
    [
        f"model = lgb.LGBMClassifier({ONE_THREAD})\nmodel.fit(X, y)\nbooster = model.booster_",
        "booster = earlier.fit(X, y).booster_",
        "booster = lgb.train(params, lgb.Dataset(X, y), 2)",
        "booster = lgb.train({**params, 'subsample_for_bin': 50_000}, lgb.Dataset(X, y), 2)",
    ],
)
def test_the_binning_sample_reaches_lightgbm(lightgbm, cell):
    made = lightgbm.rewritten(boosters.binning_sample, cell)
    after = lightgbm.outcome(made.code)[0]
    assert "[bin_construct_sample_cnt: 5000]" in after["booster"].model_to_string()
    assert "model can change" in made.changes
    assert "subsample_for_bin" not in after["params"]
    is_kept = after["earlier"].get_params()["subsample_for_bin"] == 5000
    assert ("`earlier` keeps this `subsample_for_bin`" in made.changes) == is_kept


def test_bins_that_are_already_chosen_are_left_alone(lightgbm):
    cell = "data = lgb.Dataset(X, y, params=params).construct()\nlgb.train(params, data, 2)"
    assert not lightgbm.proposals(boosters.binning_sample, cell)
    assert not lightgbm.proposals(boosters.fewer_bins, cell)


@pytest.mark.parametrize(
    ("rewrite", "setting"),
    [
        (boosters.histogram_pool, "[histogram_pool_size: 16]"),
        (boosters.fewer_bins, "[max_bin: 63]"),
    ],
)
def test_histograms_are_cut_only_where_they_are_large(lightgbm, rewrite, setting):
    cell = f"model = lgb.LGBMClassifier(num_leaves=1000, {ONE_THREAD}).fit(X, y)"
    made = lightgbm.rewritten(rewrite, cell)
    assert setting in lightgbm.outcome(made.code)[0]["model"].booster_.model_to_string()
    assert not lightgbm.proposals(rewrite, cell.replace("1000", "4"))


@pytest.mark.parametrize("table", ["X", "X[X['v1'] >= 0]", "X.astype('int8').assign(age=X['v1'])"])
def test_float32_keeps_the_names_and_here_the_model(lightgbm, table):
    cell = f"model = lgb.LGBMClassifier(subsample_for_bin=900, {ONE_THREAD}).fit({table}, y)"
    made = lightgbm.rewritten(boosters.narrower_types, cell)
    before, after = (lightgbm.outcome(code)[0]["model"].booster_ for code in (cell, made.code))
    assert after.model_to_string() == before.model_to_string()
    assert ("`age`" in made.changes) == ("age" in table)


def test_a_quantile_matrix_gives_its_bins_to_the_validation_set(xgboost):
    cell = (
        "train = xgb.DMatrix(X, label=y, nthread=1)\n"
        "valid = xgb.DMatrix(X[:2000], y[:2000], nthread=1)\n"
        "model = xgb.train({'max_bin': 128, 'nthread': 1}, train, 2, [(valid, 'v')])\n"
        "scores = model.predict(valid)"
    )
    made = xgboost.rewritten(boosters.quantile_matrix, cell)
    before, after = (xgboost.outcome(code)[0] for code in (cell, made.code))
    assert {type(after[name]).__name__ for name in ("train", "valid")} == {"QuantileDMatrix"}
    np.testing.assert_allclose(after["scores"], before["scores"], atol=1e-6)
    exact = cell.replace("'max_bin': 128", "'tree_method': 'exact'")
    assert not xgboost.proposals(boosters.quantile_matrix, exact)


def test_only_tables_that_are_done_with_are_freed(lightgbm):
    cell = "wide = X * 2.0\npart = wide[::2].copy()\nspare = wide[1::2].copy()\n"
    cell += "earlier.fit(part, y[::2])"
    own, every = lightgbm.proposals(before_training.free_sources, cell)
    assert "del wide\n" in own.code
    assert "can't run again" in every.changes
    assert {"X", "wide", "spare"} & lightgbm.outcome(every.code)[0].keys() == {"spare"}
    assert (
        "wide"
        not in lightgbm.rewritten(before_training.free_sources, f"{cell}\nwide.shape").changes
    )


def test_smaller_blocks_give_the_same_silhouette(notebook):
    notebook.setup = f"from sklearn.metrics import silhouette_score{TABLE}"
    code = notebook.assert_exact(
        smaller_blocks, "score = silhouette_score(X[:3000], y[:3000])", free=40e6
    )
    assert "working_memory=4" in code


@pytest.fixture
def shards(notebook, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(3):
        part = pd.DataFrame(rng.normal(size=(4000, 4)), columns=list("abcd"))
        part.assign(label=(part["a"] > 0) * 1).to_csv(tmp_path / f"{number}.csv", index=False)
    notebook.setup = (
        "from sklearn.linear_model import SGDClassifier, LogisticRegression\n"
        f"files = sorted(glob.glob({str(tmp_path / '*.csv')!r}))"
    )
    return notebook


JOINED = "table = pd.concat(map(pd.read_csv, files), ignore_index=True)\n"
SPLIT = "X = table.drop(columns='label').to_numpy('float32')\ny = table['label'].values\n"


@pytest.mark.parametrize(
    "cell",
    [
        f"{JOINED}{SPLIT}model = SGDClassifier().fit(X, y)",
        "parts = []\nfor path in files:\n    part = pd.read_csv(path, sep=',')\n"
        "    parts.append(part)\ntable = pd.concat(parts).sample(frac=1)\ndel parts\n"
        "y = table.pop('label')\nmodel = SGDClassifier()\nmodel.fit(table, y)",
        "table = pd.concat([pd.read_csv(f) for f in files])\nnames = ['a', 'b', 'c', 'd']\n"
        "model = SGDClassifier()\nmodel.fit(table[names], table['label'])",
    ],
)
def test_loading_then_fitting_becomes_partial_fit(shards, cell):
    made = shards.rewritten(streamed_fit.propose, cell)
    after = shards.outcome(made.code)[0]
    assert after["batches"].rows == 12_000
    assert list(after["model"].predict([[2, 0, 0, 0], [-2, 0, 0, 0]])) == [1, 0]
    assert "`table`" in made.changes
    forecast, _ = shards.forecast(made.code, shards.variables(), 10**9)
    assert forecast.verdict == "fits", forecast


@pytest.mark.parametrize(
    "rest",
    [
        f"{SPLIT}LogisticRegression().fit(X, y)",
        f"table['a'] *= 2\n{SPLIT}SGDClassifier().fit(X, y)",
        f"table = table.dropna()\n{SPLIT}model = SGDClassifier().fit(X, y)",
        f"{SPLIT}X /= 2\nmodel = SGDClassifier().fit(X, y)",
        f"{SPLIT}model = SGDClassifier().fit(X, y)\nmodel.score(X, y)",
    ],
)
def test_rows_that_the_cell_changes_or_needs_stay_loaded(shards, rest):
    assert not shards.proposals(streamed_fit.propose, JOINED + rest)


def test_a_keras_fit_gets_an_endless_feed_with_its_steps(shards):
    shards.setup += (
        "\nclass Model:\n    __module__ = 'keras.models'\n"
        "    def fit(self, x, y=None, **options):\n        return x, options\nmodel = Model()"
    )
    cell = f"{JOINED}{SPLIT}width = X.shape[1]\n"
    cell += "fitted = model.fit(X, y, epochs=3, batch_size=500, validation_split=0.1)"
    made = shards.rewritten(keras.streamed, cell)
    after = shards.outcome(made.code)[0]
    feed, options = after["fitted"]
    assert options == {"steps_per_epoch": 24, "shuffle": False, "epochs": 3}
    assert next(feed)[0].shape == (500, after["width"]) == (500, 4)
    assert "`validation_split` is left out" in made.changes


@pytest.mark.parametrize("fit", ["model.fit(X, y)", "fitted = model.fit(X, y)"])
def test_a_model_that_was_fitted_before_starts_afresh(shards, fit):
    shards.setup += "\nfrom sklearn.naive_bayes import GaussianNB\n"
    shards.setup += "model = GaussianNB().fit(np.eye(4), [0, 1, 0, 1])"
    made = shards.rewritten(streamed_fit.propose, JOINED + SPLIT + fit)
    assert shards.outcome(made.code)[0]["model"].class_count_.sum() == 12_000
    assert shards.forecast(made.code, shards.variables(), 10**9)[0].verdict == "fits"


def test_a_table_deleted_inside_a_block_is_not_deleted_again(lightgbm):
    cell = "wide = X * 2.0\nif len(wide):\n    part = wide[::2].copy()\n    del wide\n"
    made = lightgbm.rewritten(before_training.free_sources, f"{cell}earlier.fit(part, y[::2])")
    assert "part" in lightgbm.outcome(made.code)[0]


def test_float32_says_that_the_training_scores_are_renamed(lightgbm):
    cell = f"model = lgb.LGBMClassifier(subsample_for_bin=900, {ONE_THREAD})\n"
    made = lightgbm.rewritten(boosters.narrower_types, f"{cell}model.fit(X, y, eval_set=[(X, y)])")
    assert "no longer named `training`" in made.changes
    assert "training" not in lightgbm.outcome(made.code)[0]["model"].evals_result_


def test_smaller_blocks_impute_the_same_values_but_for_ties(notebook):
    notebook.setup = f"from sklearn.impute import KNNImputer{TABLE}"
    notebook.setup += "gaps = X[:2000].where(rng.random((2000, 30)) > 0.05) / 7"
    cell = "filled = KNNImputer().fit_transform(gaps)"
    made = notebook.rewritten(smaller_blocks, cell, free=20e6)
    assert "a tie" in made.changes
    before, after = (notebook.outcome(code)[0]["filled"] for code in (cell, made.code))
    assert np.isclose(after, before).mean() > 0.999
