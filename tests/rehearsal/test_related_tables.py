"""Tables that share keys are sampled by the same ones, from files as from variables."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from forecasts import forecast, notebook

from memguard import sources
from memguard.cells.keys import keys_of
from memguard.rehearsal.runs import sample_sizes
from memguard.rehearsal.sampling.cohorts import Cohorts
from memguard.rehearsal.sampling.key_counts import hash_rows

USERS, ORDERS, LINES = 20_000, 100_000, 400_000


@pytest.fixture(autouse=True)
def no_check(monkeypatch):
    """The small runs must be right by themselves."""
    monkeypatch.setattr(sample_sizes, "checked", lambda small, *_: small[-1].findings)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    rng = np.random.default_rng(0)
    owners, order = rng.integers(0, USERS, ORDERS), rng.integers(0, ORDERS // 2, LINES)
    tables = {
        "users": pd.DataFrame(rng.random((USERS, 30))).add_prefix("x").assign(user=range(USERS)),
        "orders": pd.DataFrame({"order": range(ORDERS), "user": owners, "limit": 1}),
        "lines": pd.DataFrame(
            {"order": order, "item": (owners[order] * 7 + rng.integers(0, 9, LINES)) % 5_000}
        ),
    }
    folder = tmp_path_factory.mktemp("shop")
    tables["orders"].to_csv(folder / "orders.csv", index=False)
    tables["lines"].to_csv(folder / "lines.csv", index=False)
    tables["lines"].to_parquet(folder / "lines.parquet", row_group_size=50_000)
    return notebook(folder=str(folder), **tables)


def assert_rows(code, namespace, within=0.12, **options):
    """Compare the forecast length of `result`, read from a text that grows with it, to the real."""
    steps = forecast(f"{code}\nprobe = 'x' * (len(result) * 400)", namespace, **options).steps
    real = dict(namespace)
    exec(code, real)
    assert steps[-1].kept is not None, steps
    rows = (steps[-1].kept - steps[-2].kept) / 400
    assert rows == pytest.approx(len(real["result"]), rel=within)


CHAIN = """
def bought(table, key):
    return table.groupby([key, "item"]).size().groupby(key).agg(["size", "max"])
joined = {orders}.merge({lines}, on="order")
result = users.join(bought(joined, "user"), on="user").query("size >= 7")
"""


@pytest.mark.parametrize(
    ("orders", "lines", "sealed"),
    [
        ("orders", "lines", True),
        ("pd.read_csv(folder + '/orders.csv')", "pd.read_csv(folder + '/lines.csv')", True),
        ("orders", "pd.read_parquet(folder + '/lines.parquet')", False),
    ],
)
def test_a_chain_of_two_keys(shop, orders, lines, sealed):
    assert_rows(CHAIN.format(orders=orders, lines=lines), shop, within=0.2, sealed=sealed)


@pytest.mark.parametrize("factor", [4, 64])
def test_a_much_larger_sample(shop, monkeypatch, factor):
    monkeypatch.setattr(sample_sizes, "_FIRST_FACTOR", factor)
    monkeypatch.setattr(sample_sizes, "_steps", lambda *_: [])
    code = CHAIN.format(orders="orders", lines="pd.read_csv(folder + '/lines.csv')")
    assert_rows(code, shop, within=0.08)


@pytest.mark.parametrize("by_keys", [True, False])
def test_an_aggregate_is_joined_one_to_one(shop, monkeypatch, by_keys):
    if not by_keys:
        monkeypatch.setattr(Cohorts, "choose", lambda *_: False)
    code = (
        "sizes = pd.read_csv(folder + '/orders.csv').groupby('user').size().rename('n')\n"
        "result = sizes.reset_index().merge(orders, on='user')"
    )
    # Without whole groups, the number of users is itself estimated from a sample.
    assert_rows(code, shop, within=0.03 if by_keys else 0.08)


def test_windows_over_series_in_day_major_order():
    names = pd.Series([f"meter {k}" for k in range(1_000)] * 1_400, dtype=object)
    usage = notebook(usage=pd.DataFrame({"meter": names, "kwh": 1.0}))
    code = "result = usage.groupby('meter').kwh.transform(lambda s: s.rolling(700).mean()).dropna()"
    assert_rows(code, usage, within=0.03)


def test_a_few_series_lack_some_values_of_a_lookup_table():
    readings = pd.DataFrame({"meter": np.tile(np.arange(400), 2_000), "kwh": 1.0})
    meters = pd.DataFrame({"meter": range(400), "site": np.arange(400) % 50})
    code = (
        "joined = readings.merge(meters, on='meter')\n"
        "joined['before'] = joined.groupby('meter').kwh.shift()\n"
        "result = pd.get_dummies(joined['site']).columns"
    )
    steps = forecast(code, notebook(readings=readings, meters=meters)).steps
    assert "50 distinct values" in steps[-1].cause


def test_tables_that_are_merged_by_reduce(shop):
    code = """from functools import reduce
tables = [orders, lines, lines.groupby("order").size().rename("n").reset_index()]
result = reduce(lambda left, right: left.merge(right, on="order"), tables)"""
    assert_rows(code, shop)


def test_the_last_rows_of_groups_that_are_often_shorter(shop):
    assert_rows("result = orders.groupby('user').tail(6)", shop, within=0.08)


def test_sessions_of_users_of_whom_a_few_have_most_rows():
    rng = np.random.default_rng(1)
    users, times = rng.zipf(1.3, 600_000) % 30_000, np.sort(rng.integers(0, 500_000, 600_000))
    code = (
        "events = events.sort_values(['user', 'time'])\n"
        "events['session'] = (~(events.groupby('user').time.diff() < 1800)).cumsum()\n"
        "result = events.groupby('session').size()"
    )
    assert_rows(code, notebook(events=pd.DataFrame({"user": users, "time": times})), within=0.5)


def test_missing_keys_match_each_other():
    cards = pd.Series([f"LC{k:07d}" for k in range(150_000)])
    members = pd.DataFrame({"card": cards.mask(cards.index % 40 == 7), "spend": 1.0})
    crm = pd.DataFrame({"card": cards.mask(cards.index % 70 == 3)[::-1], "score": 1.0})
    namespace = notebook(members=members, crm=crm)
    result = forecast("members.merge(crm, how='left', on='card')", namespace)
    assert re.search(r"give 8\.\d million", result.steps[0].cause)
    assert result.peak < 700e6


def test_a_loop_over_a_frame_with_a_column_named_limit(shop):
    code = "names = [name for name in orders]\ncopy = orders.copy()"
    assert forecast(code, shop).verdict == "fits"


@pytest.mark.parametrize("name", ["lines.csv", "lines.parquet"])
def test_rows_are_picked_from_a_file(shop, name):
    reader = pd.read_csv if name.endswith("csv") else pd.read_parquet
    source = sources.describe(reader, (f"{shop['folder']}/{name}",), {})
    positions = np.r_[0, 1, 49_999, 50_000, 123_456, LINES - 1]
    expected = shop["lines"].take(positions).reset_index(drop=True)
    assert source.can_pick
    pd.testing.assert_frame_equal(source.pick(positions)(), expected)


def test_text_has_one_hash_whatever_holds_it():
    values = ["", "a", None, "é" * 9, "x" * 16 + "1", "x" * 16 + "2"]
    # pandas 2 itself takes a text to end at a null character.
    values += ["a\0"] * (len(pd.Series(["a", "a\0"], dtype=object).factorize()[1]) == 2)
    kinds = (object, "string[python]", "string[pyarrow]", "category")
    hashes = [hash_rows([pd.Series(["-", *values], dtype=kind).iloc[1:]]) for kind in kinds]
    assert len(set(hashes[0])) == len(values)
    assert all(np.array_equal(hashes[0], other) for other in hashes)


def test_the_key_that_serves_most_groupings_comes_first():
    code = """
def add(frame, by):
    return frame.merge(frame.groupby(by).size().reset_index(), on=by)
for keys in (["ip", "app"], ["ip", "os"]):
    clicks = add(clicks, keys)
"""
    assert keys_of(list(ast.walk(ast.parse(code))), {})[0] == ("ip",)
