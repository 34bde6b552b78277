"""Boosters and scikit-learn's estimators. The figures are peaks that real runs of the cells had."""

import numpy as np
import pandas as pd
import pytest
from forecasts import MB, assert_kept, assert_peak, forecast, notebook

import memguard
from memguard.libraries.boosters.formulas import TrainingTable, lightgbm_need, xgboost_need
from memguard.records import Budget

pytest.importorskip("sklearn")

SETUP = """
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import DBSCAN, HDBSCAN, AgglomerativeClustering, SpectralClustering
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.multioutput import MultiOutputClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix, silhouette_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

rng = np.random.default_rng(0)
X = rng.standard_normal((400_000, 30))
y = (X[:, 0] + rng.normal(size=len(X)) > 0) * 1
answers = pd.DataFrame({f"q{i}": rng.integers(0, 5, len(y), "int8") for i in range(60)})
loans = pd.DataFrame(rng.random((200_000, 10))).add_prefix("amount")
loans["grade"] = rng.choice(list("ABCDEFG"), len(loans))
loans["state"] = rng.choice([f"S{k}" for k in range(50)], len(loans))
"""


@pytest.fixture(scope="module")
def data():
    return notebook(SETUP)


def with_library(data, name, alias):
    return {**data, alias: pytest.importorskip(name)}


def normal(rows, columns):
    return np.random.default_rng(0).normal(size=(rows, columns))


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(
    ("library", "code", "megabytes"),
    [
        ("lightgbm", "model = lib.LGBMClassifier().fit(answers, y)\nmodel.predict(answers)", 257),
        ("lightgbm", "model = lib.train({}, lib.Dataset(answers, y))\nmodel.num_trees()", 257),
        ("xgboost", "model = lib.XGBClassifier().fit(answers, y)\nmodel.feature_importances_", 156),
    ],
)
def test_a_booster_is_sized_and_its_model_can_be_used(data, library, code, megabytes, sealed):
    namespace = with_library(data, library, "lib")
    assert_peak(forecast(code, namespace, sealed=sealed), megabytes, within=0.15)


def test_the_column_that_widens_the_copy_is_named_and_the_fit_is_refused(data):
    namespace = with_library(data, "lightgbm", "lgb") | {"age": np.arange(400_000)}
    code = "lgb.LGBMClassifier().fit(answers.assign(age=age), y)"
    result = forecast(code, namespace, budget=Budget(251 * MB, MB, 250 * MB, "a test"))
    assert result.verdict == "exceeds"
    assert "to float64 (195 MB, because of `age`)" in result.steps[0].cause
    assert result.fixes[0].peak < 250 * MB
    assert "model can change" in result.fixes[0].caveat


def test_a_data_set_from_an_earlier_cell_is_sized_and_left_unbuilt(data):
    namespace = with_library(data, "lightgbm", "lgb")
    namespace["rows"] = namespace["lgb"].Dataset(data["answers"], data["y"])
    assert_peak(forecast("model = lgb.train({}, rows)\nmodel.predict(answers)", namespace), 257)
    assert namespace["rows"].data is data["answers"]


def test_a_matrix_from_an_earlier_cell_gives_predictions_that_line_up(data):
    namespace = with_library(data, "xgboost", "xgb")
    namespace["rows"] = namespace["xgb"].DMatrix(data["X"], data["y"], nthread=1)
    code = "model = xgb.train({}, rows, 5, [(rows, 'train')])\n"
    code += "wide = np.tile(model.predict(rows) - y, 90)"
    assert_kept(forecast(code, namespace), 288 + 30, within=0.15)


def test_a_custom_metric_and_the_leaves_of_every_tree(data):
    code = """
        def error(guess, rows):
            return "error", np.abs(guess - rows.get_label()).mean(), False

        rows = lgb.Dataset(X, y)
        model = lgb.train({}, rows, 1000, valid_sets=[rows], feval=error)
        leaves = model.predict(X, pred_leaf=True)
    """
    assert_kept(forecast(code, with_library(data, "lightgbm", "lgb")), 1600 + 70)


def test_a_booster_that_was_used_before_the_fork_does_not_hang(data):
    namespace = with_library(data, "lightgbm", "lgb")
    model = namespace["lgb"].LGBMClassifier(n_estimators=2, n_jobs=2, verbose=-1)
    namespace["model"] = model.fit(data["X"][:3000], data["y"][:3000])
    assert forecast("model.predict(X)\nmodel.fit(X, y)", namespace).verdict == "fits"


@pytest.mark.parametrize(
    ("need", "table", "parameters", "megabytes"),
    [
        (
            lightgbm_need,
            TrainingTable(1_500_000, 30, ["float32"], "array"),
            {"subsample_for_bin": 5000},
            146,
        ),
        (lightgbm_need, TrainingTable(40_000, 300, ["int64"], distinct=[100]), {}, 296),
        (lightgbm_need, TrainingTable(20_000, 100, layout="array"), {"num_leaves": 500}, 214),
        (lightgbm_need, TrainingTable(200_000, 2000, layout="sparse", nonzero=0.015), {}, 388),
        (xgboost_need, TrainingTable(800_000, 40, ["float32"], "array"), {}, 122),
        (xgboost_need, TrainingTable(20_000, 500, ["float32"], "array"), {"max_depth": 3}, 266),
        (xgboost_need, TrainingTable(100_000, 50, layout="array"), {"max_depth": 12}, 447),
    ],
)
def test_the_formulas(need, table, parameters, megabytes):
    assert need(table, parameters).peak / MB == pytest.approx(megabytes, rel=0.15)


@pytest.mark.parametrize(
    ("code", "shape", "megabytes"),
    [
        ("make_pipeline(StandardScaler(), SVC()).fit(P, labels).predict(P)", (7000, 10), 133),
        ("P[DBSCAN(eps=0.5).fit_predict(P) == 0]", (20_000, 2), 333),
        ("P[AgglomerativeClustering(5).fit(P).labels_ == 0]", (5000, 5), 201),
        ("P[fcluster(linkage(P, 'ward'), 5, 'maxclust') == 1]", (7000, 24), 395),
        ("HDBSCAN(algorithm='brute').fit(P)", (3500, 8), 196),
        ("HDBSCAN(min_cluster_size=200).fit(P)", (15_000, 2), 97),
        ("SpectralClustering(3).fit_predict(P)", (2200, 5), 162),
        ("np.hstack([P, TSNE().fit_transform(P)])", (12_000, 5), 79),
        ("silhouette_score(P, labels)", (7000, 5), 393),
        ("silhouette_score(P, labels)", (200_000, 5), 1090),
        ("silhouette_score(P, labels, sample_size=7000)", (200_000, 5), 393),
        ("HistGradientBoostingClassifier().fit(P, labels)", (300_000, 30), 133),
        ("confusion_matrix(labels, labels[::-1])", (2_000_000, 1), 32),
    ],
)
def test_estimators_that_a_sample_would_mislead_about(data, code, shape, megabytes):
    points = normal(*shape)
    labels = (points[:, 0] + np.random.default_rng(1).normal(size=len(points)) > 0) * 1
    assert_peak(forecast(code, {**data, "P": points, "labels": labels}), megabytes, within=0.25)


def test_an_imputer_compares_rows_with_gaps_to_all_the_others(data):
    points = np.where(np.random.default_rng(1).random((5000, 8)) < 0.1, np.nan, normal(5000, 8))
    assert_peak(forecast("KNNImputer().fit_transform(P)", {**data, "P": points}), 246, within=0.2)


def test_all_pairs_of_many_rows_surely_exceed(data):
    assert forecast("AgglomerativeClustering().fit(X)", data).low > 10**12


def test_an_encoder_inside_a_column_transformer(data):
    code = """
        numbers = make_pipeline(SimpleImputer(), StandardScaler())
        prepare = ColumnTransformer([
            ("numbers", numbers, make_column_selector(dtype_include="number")),
            ("words", OneHotEncoder(sparse_output=False), ["grade", "state"]),
        ])
        table = prepare.fit_transform(loans)
        table = pd.DataFrame(table, columns=prepare.get_feature_names_out(), copy=False)
    """
    assert_peak(forecast(code, data), 236)


def test_a_search_is_sized_by_its_largest_fit_and_can_be_read(data):
    code = """
        model = make_pipeline(StandardScaler(), Ridge())
        search = GridSearchCV(model, {"ridge__alpha": [1, 2]}, cv=3).fit(X, y)
        ranked = pd.DataFrame(search.cv_results_).sort_values("rank_test_score")
        search.best_params_["ridge__alpha"], search.predict(X) - y
    """
    assert_peak(forecast(code, data), 247, within=0.2)


def test_each_worker_of_a_cross_validation_has_its_own_fold(data):
    alone, shared = (
        forecast(f"cross_val_score(Ridge(), X, y, n_jobs={jobs}).mean()", data) for jobs in (1, 4)
    )
    assert shared.verdict == "fits"
    assert shared.peak > 4 * alone.peak


def test_out_of_fold_predictions_have_a_row_for_each(data):
    code = "wide = np.tile(cross_val_predict(Ridge(), X, y) - y, 300)"
    assert_kept(forecast(code, data), 960)


@pytest.mark.parametrize(
    "wrapper",
    [
        "VotingClassifier([('a', booster), ('b', DummyClassifier())]).fit(answers, y).classes_",
        "MultiOutputClassifier(booster).fit(answers, np.c_[y, y]).estimators_[1]",
        "SelectFromModel(booster).fit_transform(answers, y)",
    ],
)
def test_a_booster_inside_a_wrapper(data, wrapper):
    namespace = with_library(data, "lightgbm", "lgb")
    assert_peak(forecast(f"booster = lgb.LGBMClassifier()\n{wrapper}", namespace), 257, within=0.15)


@pytest.mark.parametrize("options", [{}, {"reader": pd.read_csv}])
def test_batches_are_forecast_without_reading_the_files_through(tmp_path, options):
    path = tmp_path / "rows.csv"
    pd.DataFrame(normal(2000, 9).round(2)).assign(y=1).to_csv(path, index=False)
    code = """
        data = memguard.batches([path] * 200, target="y", buffer="8MB", **options)
        kept = [np.tile(X, 20) for X, y in data]
    """
    assert_kept(
        forecast(code, notebook(memguard=memguard, path=path, options=options)),
        288 + 15,
        within=0.15,
    )


def test_batches_count_their_file_where_every_folder_is_in_ram(tmp_path, monkeypatch):
    pd.DataFrame(normal(2000, 99).round(2)).assign(y=1).to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.setattr("memguard.host.scratch.folder_on_disk", lambda: None)
    code = 'data = memguard.batches([path] * 500, target="y", buffer="8MB")'
    assert_kept(
        forecast(code, notebook(memguard=memguard, path=tmp_path / "a.csv")), 404, within=0.15
    )


@pytest.mark.parametrize(
    "grid",
    [
        "{'model': [Ridge(), Lasso(), DummyRegressor(), KernelRidge()][::-1]}",
        "[{'model': [DummyRegressor()], 'widen__degree': [5]},"
        " {'model': [DummyRegressor()], 'widen__degree': [1], 'model__constant': [1e6]}]",
    ],
    ids=["the fourth kind of model", "a count beside a large rate"],
)
def test_a_search_finds_its_costliest_candidate(data, grid):
    code = f"""
        from sklearn.dummy import DummyRegressor
        from sklearn.kernel_ridge import KernelRidge
        from sklearn.linear_model import Lasso
        from sklearn.pipeline import Pipeline
        from sklearn.preprocessing import PolynomialFeatures
        steps = Pipeline([("widen", PolynomialFeatures(1)), ("model", Ridge())])
        GridSearchCV(steps, {grid}, cv=2).fit(X[:20_000, :12], y[:20_000])
    """
    assert forecast(code, data).peak > 400 * MB
