"""scikit-learn, scipy and polars."""

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_kept, assert_peak, forecast, notebook, unknown_steps
from traced import traced_peak

pytest.importorskip("sklearn")
sparse = pytest.importorskip("scipy.sparse")

SETUP = """
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform
from scipy.stats import norm
from sklearn.cluster import MeanShift
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.utils import resample
"""


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    words = np.array([f"word{number}" for number in range(10_000)])
    return notebook(
        SETUP,
        baskets=sparse.random(30_000, 5_000, 0.02, "csr", random_state=rng),
        X=np.broadcast_to(rng.random(50), (1_000_000, 50)),
        y=rng.integers(0, 2, 1_000_000),
        points=rng.random((20_000, 8)),
        codes=pd.DataFrame({"code": rng.integers(0, 2_000, 50_000)}),
        texts=pd.Series([" ".join(rng.choice(words, 20)) for _ in range(10_000)], name="text"),
        ends=rng.integers(0, 10_000, (2, 100_000)),
    )


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        ("parts = train_test_split(X, y, test_size=100_000, stratify=y)", 408),
        ("scaled = StandardScaler().fit_transform(X)", 400),
        ("wide = PolynomialFeatures(4).fit_transform(X[:100_000, :20])", 8_500),
        ("folds = [X[train] for train, _ in KFold(5).split(X)]", 1_600),
        ("model = Ridge().fit(X, y)\nout = np.tile(model.predict(X), 100)", 800),
        ("similar = cosine_similarity(points)", 3_200),
        ("apart = pdist(points)", 1_600),
        ("apart = squareform(X=pdist(X=points))", 3_200),
        ("folds = [X[train] for train, _ in KFold(5).split(X=X)]", 1_600),
        ("hot = OneHotEncoder(sparse_output=False).fit_transform(codes.values.tolist())", 800),
        ("apart = squareform(pdist(points))", 3_200),
        ("drawn = norm.rvs(size=(10_000, 10_000))", 800),
        ("more = resample(X, n_samples=2_000_000)", 800),
        # Nearly every pair of the 5,000 columns shares a row, and each takes 12 bytes.
        ("together = baskets.T @ baskets", 300),
        ("hot = OneHotEncoder(sparse_output=False).fit_transform(codes)", 800),
        ("hot = OneHotEncoder().fit_transform(codes)", 0),
        ("counts = CountVectorizer().fit_transform(texts).toarray()", 800),
        ("counts = CountVectorizer().fit_transform(pd.concat([texts] * 40))", 96),
        (
            "links = sp.coo_matrix((np.ones(100_000), tuple(ends)), shape=(10_000, 10_000))\n"
            "dense = links.toarray()",
            800,
        ),
    ],
)
def test_what_a_step_keeps(data, code, megabytes):
    assert_kept(forecast(code, data), megabytes)


def test_a_model_with_memory_of_its_own_is_unknown(data):
    (step,) = unknown_steps(forecast("model = MeanShift().fit(X)", data))
    assert "`MeanShift`" in step.basis


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        ("pairs = left.join(right, on='key')", 40_000_000 * 24 / 1e6),
        ("more = left.with_columns([(pl.col('a') * k).alias(f'a{k}') for k in range(200)])", 640),
        ("pairs = left.join(right, on=pl.col('key'))", 40_000_000 * 24 / 1e6),
        ("sizes = left.group_by(rest=pl.col('key') % 7).len()", 0),
        ("wide = left.pivot('key', values='a', aggregate_function='sum')", 0),
        ("hot = left.to_dummies(pl.selectors.by_name('key'))", 40),
    ],
)
def test_eager_polars(code, megabytes):
    pl = pytest.importorskip("polars")
    if "pivot" in code and pl.__version__.startswith("1."):
        pytest.skip("this polars can't pivot without an index")
    left = pl.DataFrame({"key": np.arange(400_000) * 7 % 101, "a": np.arange(400_000) + 0.5})
    right = pl.DataFrame({"key": np.arange(10_100) % 101, "b": 1.5})
    result = forecast(code, notebook(pl=pl, left=left, right=right))
    assert_kept(result, megabytes)


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        ("frame = texts.to_arrow()", 96),
        ("frame = texts.to_pandas(use_pyarrow_extension_array=True)", 96),
        ("array = numbers.to_numpy()", 64),
        ("view = numbers['a'].to_numpy()", 0),
    ],
)
def test_what_polars_allocates_for_another_library(code, megabytes):
    pl = pytest.importorskip("polars")
    rows = pl.int_range(2_000_000)
    texts = pl.select(text=rows.cast(pl.String).str.zfill(40))
    numbers = pl.select(a=rows, b=rows + 1, c=rows + 2, d=rows + 3)
    assert_kept(forecast(code, notebook(texts=texts, numbers=numbers)), megabytes)


@pytest.mark.parametrize(
    "code",
    [
        "frame.group_by('other').len()",
        "frame.join(frame, on='other')",
        "frame.lazy().select('other').collect()",
    ],
)
def test_a_wrong_column_is_not_reported_as_a_failure(code):
    pl = pytest.importorskip("polars")
    frame = pl.select(key=pl.int_range(400_000))
    assert forecast(f"result = {code}", notebook(frame=frame)).verdict == "unknown"


def test_a_lazy_polars_query_is_never_collected():
    pl = pytest.importorskip("polars")
    calls = []
    lazy = pl.LazyFrame({"a": [1]}).map_batches(lambda frame: calls.append(1) or frame)
    assert forecast("frame = lazy.collect()", notebook(pl=pl, lazy=lazy)).verdict == "unknown"
    assert not calls


def test_topics_take_a_few_matrices_of_the_rows_and_of_the_terms(data):
    code = "topics = TruncatedSVD(100, n_iter=1).fit_transform(baskets)"
    assert_peak(forecast(code, data), traced_peak(code, dict(data)), within=0.3)


@pytest.mark.parametrize("product", ["graph @ graph", "sp.diags(np.ones(400_000)) @ graph"])
def test_the_product_of_a_graph_stays_sparse(product):
    ends = np.random.default_rng(0).integers(0, 400_000, (2, 2_000_000))
    graph = sparse.csr_matrix((np.ones(2_000_000), tuple(ends)), shape=(400_000, 400_000))
    namespace = notebook(SETUP, graph=graph)
    assert forecast(f"paths = {product}", namespace).peak / 1e6 < 4 * traced_peak(
        product, namespace
    )


def test_scaling_a_frame_with_dummies_boxes_its_numbers():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((300_000, 16))).add_prefix("x")
    namespace = notebook(SETUP, table=table.join(pd.get_dummies(table.index % 4, prefix="k")))
    code = "scaled = StandardScaler().fit_transform(table)"
    assert_peak(forecast(code, namespace), traced_peak(code, dict(namespace)), within=0.2)
