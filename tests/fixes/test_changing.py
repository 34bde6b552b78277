"""Rewrites that change the result: each must say so, and change only what it says."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from memguard.fixes.rewrites import (
    float32,
    mistakes,
    neighbours,
    observed,
    one_hot,
    sampled,
)
from memguard.libraries.scipy.rewrites import stay_sparse
from memguard.libraries.sklearn.rewrites import sparse_encoding

SETUP = """
import scipy.sparse
from sklearn.metrics.pairwise import cosine_similarity, pairwise_distances
from sklearn.preprocessing import OneHotEncoder
rng = np.random.default_rng(0)
n = 5000
loans = pd.DataFrame({'firm': rng.integers(0, 900, n).astype(str)})
loans['grade'] = rng.choice(list('ab'), n)
loans['qty'] = rng.integers(1, 9, n)
coded = loans.astype({'firm': 'category', 'qty': 'category'}).assign(v=1)
promos = loans.sample(2000, random_state=0).drop(columns='firm').assign(off=0.1)
sales = loans.assign(week=loans.qty)
promos = promos.head(300)
words = scipy.sparse.random(n, 300, density=0.01, format='csr', random_state=0)
pixels = rng.integers(0, 256, (2000, 16, 16, 3), 'uint8')
points, y = rng.normal(size=(1500, 8)), rng.normal(size=1500)
pred = y.reshape(-1, 1) + 1
"""


@pytest.fixture
def compare(notebook):
    """What a rewrite says, and the variable `out` without and with it."""
    notebook.setup = SETUP

    def both(rewrite, cell):
        made = notebook.rewritten(rewrite, cell)
        assert made.changes
        return made.changes, notebook.outcome(cell)[0]["out"], notebook.outcome(made.code)[0]["out"]

    return both


@pytest.mark.parametrize("options", ["", ", columns=['firm', 'grade']"])
def test_an_id_column_is_pointed_out_and_left_out(compare, options):
    changes, before, after = compare(one_hot.without_ids, f"out = pd.get_dummies(loans{options})")
    assert "`firm` is left out" in changes
    pd.testing.assert_frame_equal(after, before[["qty", "grade_a", "grade_b"]])


def test_sparse_dummies_hold_the_same_values(compare):
    _, before, after = compare(one_hot.sparse, "out = pd.get_dummies(loans['firm'])")
    pd.testing.assert_frame_equal(after.sparse.to_dense(), before)


def test_an_encoder_can_stay_sparse(compare):
    cell = "out = OneHotEncoder(sparse_output=False).fit_transform(loans[['firm']])"
    _, before, after = compare(sparse_encoding, cell)
    np.testing.assert_array_equal(after.toarray(), before)


def test_a_sparse_matrix_stays_sparse(compare):
    _, before, after = compare(stay_sparse, "out = words.toarray()\nrows = out.shape[0]")
    assert scipy.sparse.issparse(after)
    np.testing.assert_array_equal(after.toarray(), before)


def test_a_matrix_that_is_multiplied_is_only_made_narrower(compare):
    changes, before, after = compare(stay_sparse, "X = words.toarray()\nout = X * X")
    assert "seven digits" in changes
    np.testing.assert_allclose(after, before, rtol=1e-6)


def test_only_observed_groups_are_kept(compare):
    cell = "groups = coded.groupby(['firm', 'qty'], observed=False)\nout = groups['v'].sum()"
    _, before, after = compare(observed.propose, cell)
    pd.testing.assert_series_equal(after, before[before > 0])


@pytest.mark.parametrize(
    "cell",
    [
        "out = pixels / 255",
        "out = np.array(list(pixels[:1900])) / 255.0  # to 0-1",
        "out = pixels.astype(float) / 255",
        "out = np.array([image / 255.0 for image in list(pixels[:900])])",
    ],
)
def test_images_are_scaled_to_float32(compare, cell):
    _, before, after = compare(float32.propose, cell)
    assert after.dtype == np.float32
    np.testing.assert_allclose(after, before, rtol=1e-6)


@pytest.mark.parametrize(
    "cell",
    [
        "sims = cosine_similarity(points)\nnp.fill_diagonal(sims, -1)\nout = sims.argmax(axis=1)",
        "out = np.argsort(-(points @ points.T), axis=1)[:, 1:4]",
        "d = pairwise_distances(points, points[:1200] + 1, metric='cityblock')\n"
        "best = d.min(1)\nout = (d < 6).sum(axis=1)\ndel d",
    ],
)
def test_neighbours_are_found_in_blocks(compare, cell):
    _, before, after = compare(neighbours.propose, cell)
    np.testing.assert_array_equal(after, before)


def test_mismatched_shapes_are_pointed_out(compare):
    changes, before, after = compare(mistakes.matching_shapes, "out = pred - y")
    assert "probably a bug" in changes
    np.testing.assert_array_equal(after, before.diagonal())


def test_a_repeating_key_is_pointed_out(compare):
    changes, before, after = compare(mistakes.unique_keys, "out = sales.merge(promos, on='grade')")
    assert "`grade` repeats on both sides" in changes
    assert len(after) == (before.qty_x == before.qty_y).sum()


def test_a_sample_is_seeded_and_keeps_tables_in_line(notebook):
    notebook.setup = "X = pd.DataFrame({'a': np.arange(200_000)})\ny = X['a'].to_numpy() * 2"
    made = notebook.rewritten(sampled.propose, "out = X.assign(b=y - X.a * 2)", free=500_000)
    first, second = notebook.outcome(made.code)[0], notebook.outcome(made.code)[0]
    assert "% of the rows" in made.changes
    assert 0 < len(first["out"]) < len(first["X"]) == 200_000
    assert first["out"].equals(second["out"])
    assert not first["out"]["b"].any()


def test_a_load_is_sampled_as_it_is_read(notebook):
    cell = "out = pd.read_csv('trips.csv').sort_values('fare')"
    got = notebook.outcome(notebook.rewritten(sampled.propose, cell).code)[0]["out"]
    whole = notebook.outcome(cell)[0]["out"]
    assert len(got) < len(whole) * 0.6
    pd.testing.assert_frame_equal(got, whole.loc[got.index])


@pytest.mark.parametrize(
    ("rewrite", "cell"),
    [
        (one_hot.without_ids, "out = pd.get_dummies(loans, columns=['grade'])"),
        (one_hot.sparse, "out = pd.get_dummies(loans['firm'], sparse=True)"),
        (stay_sparse, "out = words * 2"),
        (observed.propose, "out = coded.groupby(['firm', 'qty'], observed=True).v.sum()"),
        (float32.propose, "out = points / 3"),
        (neighbours.propose, "out = cosine_similarity(points).max(axis=0)"),
        (neighbours.propose, "s = cosine_similarity(points)\na = s.max(axis=1)\nout = s[0]"),
        (mistakes.matching_shapes, "out = y[:, None] - y"),
        (mistakes.unique_keys, "out = sales.merge(promos.drop_duplicates('qty'), on='qty')"),
        (
            sampled.propose,
            "out = pd.read_csv('trips.csv').join(pd.read_table('trips.tsv').id, rsuffix='2')",
        ),
    ],
)
def test_they_do_not_fire_elsewhere(notebook, rewrite, cell):
    notebook.setup = SETUP
    assert not notebook.proposals(rewrite, cell)
