"""Fixes for merges, concats and cross tables. Both versions of each cell are run and compared."""

import pandas as pd
import pytest
from fixes.notebook import assert_equal

from memguard.fixes.rewrites import mistakes, null_keys, shared_categories, sparse_crosstab

TABLES = """
rng = np.random.default_rng(0)
ids = pd.Series(np.arange(20_000.0))
members = pd.DataFrame({'card': ids.mask(ids % 50 == 7), 'spend': rng.random(20_000)})
crm = pd.DataFrame({'id': ids.mask(ids % 60 == 11), 'score': rng.random(20_000)})
towns = [f'town {n}' for n in range(40)]
sales = pd.DataFrame({'town': pd.Categorical(rng.choice(towns[:30], 20_000)), 'n': ids % 70})
sales.loc[::97, 'town'] = None
sizes = pd.DataFrame({'town': towns[:4:-1], 'size': range(35)})
later = sales.assign(town=sales.town.cat.rename_categories(towns[10:]))
"""
BY_CARD = "out = members.merge(crm, left_on='card', right_on='id', how={!r})"


@pytest.fixture(autouse=True)
def with_tables(notebook):
    notebook.setup = TABLES


def both(notebook, cell, code):
    return [notebook.outcome(version)[0] for version in (cell, code)]


def test_missing_keys_no_longer_match_and_their_rows_stay(notebook):
    cell = BY_CARD.format("left")
    made = notebook.rewritten(null_keys.propose, cell)
    before, after = (variables["out"] for variables in both(notebook, cell, made.code))
    assert len(after) == 20_000 < len(before)
    assert after["score"][after["card"].isna()].isna().all()
    assert after.dropna(subset="card").to_numpy().tobytes() == (
        before.dropna(subset="card").to_numpy().tobytes()
    )
    _, findings = notebook.forecast(made.code, notebook.variables(), 10**9)
    (merge,) = (seen for seen in findings.observations.values() if seen.name == "merge")
    assert merge.result.shape[0] == pytest.approx(20_000, rel=0.1)


def test_an_outer_join_keeps_its_missing_keys_and_they_are_no_duplicates(notebook):
    def either(script):
        return [*null_keys.propose(script), *mistakes.unique_keys(script)]

    cell = "out = members.merge(crm.rename(columns={'id': 'card'}), on='card', how='outer')"
    assert not notebook.proposals(either, cell)


@pytest.mark.parametrize(
    ("rewrite", "cell"),
    [
        (shared_categories.for_merge, "out = pd.merge(sales, sizes, on='town', how='left')"),
        (shared_categories.for_concat, "out = pd.concat([sales, later])"),
    ],
)
def test_shared_categories_hold_the_same_values(notebook, rewrite, cell):
    cell += "\ntotals = out.groupby('town', observed=True)['n'].sum().tolist()"
    made = notebook.rewritten(rewrite, cell)
    before, after = both(notebook, cell, made.code)
    assert after["out"]["town"].dtype == "category"
    wanted, got = before["out"], after["out"].astype(before["out"].dtypes)
    assert_equal(wanted, got, "out")
    assert after["totals"] == before["totals"]
    assert_equal(before["sales"], after["sales"], "sales")


def test_a_key_that_gets_new_values_stays_text(notebook):
    cell = "out = sales.merge(sizes, on='town')\nout['town'] = out['town'].fillna('none')"
    assert not notebook.proposals(shared_categories.for_merge, cell)


def test_a_sparse_cross_table_has_the_same_counts(notebook):
    pytest.importorskip("scipy")
    notebook.setup += (
        "log = pd.DataFrame(rng.integers(0, [3000, 40], (20_000, 2)), columns=[*'ab'])"
    )
    notebook.setup += "\nlog['b'] = log['b'].map('code {}'.format).mask(log['a'] == 5)"
    cell = "out = pd.crosstab(log['a'], log.b)\ntotals = out.sum()"
    made = notebook.rewritten(sparse_crosstab.propose, cell)
    before, after = both(notebook, cell, made.code)
    pd.testing.assert_frame_equal(after["out"].sparse.to_dense(), before["out"])
    assert_equal(before["totals"], after["totals"], "totals")
    assert notebook.forecast(made.code, notebook.variables(), 10**9)[0].verdict == "fits"


def test_a_cross_table_that_is_computed_with_stays_dense(notebook):
    cell = "out = pd.crosstab(sales.n, sales.town)\nshares = out / 2"
    assert not notebook.proposals(sparse_crosstab.propose, cell)
