"""The always-on mode refuses a native call that is well above what is free."""

import pytest
from forecasts import MB, notebook

from memguard import forecasting
from memguard.records import Budget

pytest.importorskip("sklearn")
pytest.importorskip("lightgbm")

SETUP = """
import lightgbm as lgb
from scipy.cluster.hierarchy import linkage
from sklearn.cluster import AgglomerativeClustering
from sklearn.ensemble import RandomForestClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

rng = np.random.default_rng(0)
df = pd.DataFrame(rng.integers(0, 100, (200_000, 200), dtype="int8")).add_prefix("c")
y = df["c0"] % 2
points = rng.random((28_800, 4))
plane = rng.random((1_000_000, 2))

def train():
    return lgb.train({}, lgb.Dataset(df, y))
"""
FIT = "model = lgb.LGBMClassifier().fit(df, y)"


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.fixture
def judged(namespace, monkeypatch):
    monkeypatch.setattr("memguard.fixes.find_fixes", lambda *_: ())
    # What earlier tests left in the heap would otherwise be taken off each figure.
    monkeypatch.setattr("memguard.host.pages.resident_spare", lambda: 0)

    def judge(code, megabytes):
        budget = Budget(2 * megabytes * MB, megabytes * MB, megabytes * MB, "a test")
        # With time to spare, since the machine may be busy.
        return forecasting.forecast_if_near(code, namespace, budget, rehearse=6)

    return judge


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        (FIT, 400),
        ("model = lgb.LGBMClassifier().fit(df, y.map({0: 'no', 1: 'yes'}))", 400),
        ("model = train()", 400),
        (f"copy = df.astype(float)\n{FIT}", 750),
        ("for a, b in KFold().split(df):\n    lgb.LGBMRegressor().fit(df.iloc[a], y.iloc[a])", 400),
        ("labels = AgglomerativeClustering().fit_predict(points)", 4000),
        ("tree = linkage(points, 'ward')", 4000),
        ("make_pipeline(StandardScaler(), KernelRidge()).fit(points, points[:, 0])", 8000),
        ("means = [rbf_kernel(points, gamma=g).mean() for g in (1, 2, 3, 4)]", 4000),
    ],
)
def test_a_native_call_well_above_what_is_free_is_refused(judged, code, megabytes):
    result = judged(code, megabytes)
    assert result.verdict == "exceeds", result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        # About 750 MB, which is too near to be sure of.
        (FIT, 680),
        ("rows = df.to_dict('records')", 200),
        ("rows = pd.Series(plane[:, 0]).apply(lambda n: [n] * 100)", 100),
        # The real trees grow far more slowly than the rows.
        ("RandomForestClassifier(600).fit(plane, plane[:, 0] > plane[:, 1])", 120),
        ("kept = [df.to_numpy(float)[:, :30].copy() for _ in range(100)]", 1000),
    ],
)
def test_one_that_is_near_or_runs_python_only_warns(judged, code, megabytes):
    result = judged(code, megabytes)
    assert result.verdict == "tight", result
    assert result.peak > megabytes * MB


def test_one_that_depends_on_the_samples_values_only_warns(judged):
    result = judged(f"if plane[:, 0].mean() > 0.1:\n    {FIT}", 400)
    assert result.verdict == "tight", result
