"""Matrices whose sides are the number of keys, or the largest id."""

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_kept, forecast, notebook

pytest.importorskip("sklearn")

USERS, FILMS, ROWS = 20_000, 5_000, 600_000
MEGABYTES = USERS * FILMS * 8 / 1e6
CODES = [
    "ratings[KEY].astype('category').cat.codes",
    "pd.Categorical(ratings[KEY]).codes",
    "pd.factorize(ratings[KEY])[0]",
    "np.unique(ratings[KEY].values, return_inverse=True)[1]",
    "LabelEncoder().fit_transform(ratings[KEY])",
    "ratings.groupby(KEY).ngroup()",
    "ratings[KEY].map({key: n for n, key in enumerate(ratings[KEY].unique())})",
]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    ratings = pd.DataFrame(
        {
            "user": np.sort(rng.integers(0, USERS, ROWS)) * 7,
            "film": rng.zipf(1.1, ROWS) % FILMS * 3,
            "stars": rng.integers(1, 6, ROWS).astype(float),
            "month": rng.integers(0, 36, ROWS),
        }
    )
    setup = "from scipy.sparse import csr_matrix\nfrom sklearn.preprocessing import LabelEncoder"
    return notebook(setup, ratings=ratings)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(
    "matrix",
    ["csr_matrix((ratings.stars, (u, f))).toarray()", "np.ones((u.max() + 1, np.max(f) + 1))"],
)
def test_codes_stand_for_every_key(data, codes, matrix):
    users, films = codes.replace("KEY", "'user'"), codes.replace("KEY", "'film'")
    assert_kept(forecast(f"u = {users}\nf = {films}\nR = {matrix}", data), MEGABYTES)


def test_raw_ids_leave_room_for_those_that_are_unused(data):
    code = "R = csr_matrix((ratings.stars, (ratings.user, ratings.film))).toarray()"
    assert_kept(forecast(code, data), MEGABYTES * 21)


def test_a_column_whose_every_value_was_met_keeps_its_largest(data):
    assert_kept(forecast("R = np.ones((ratings.month.max() + 1, 10**6))", data), 288)


@pytest.mark.parametrize("method", ["item()", "tolist()"])
def test_the_largest_code_has_numpys_methods(data, method):
    code = f"codes = pd.factorize(ratings.user)[0]\nR = np.ones((codes.max().{method}, 5000))"
    assert_kept(forecast(code, data), MEGABYTES)
