"""pandas' private API is used in one module, which does without what it doesn't find."""

import subprocess
import sys

import numpy as np
import pandas as pd

from memguard.libraries.pandas import compat


class PublicOnly:
    """One of pandas' objects, as if all of its private names had changed."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def frame():
    return pd.DataFrame({"key": [3, 1, 3], "count": pd.array([1, None, 2], "Int64")})


def test_it_is_imported_without_pandas():
    code = "import sys, memguard.libraries.pandas.compat; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tables_are_read_the_public_way():
    table = frame()
    keys, counts = compat.blocks_of(PublicOnly(table))
    assert np.shares_memory(keys, table["key"].to_numpy()) and counts.dtype == "Int64"
    assert compat.values_of(PublicOnly(pd.Index([4, 2]))).tolist() == [4, 2]
    assert compat.take_by_block(PublicOnly(table), [2, 0], np.take).equals(table.take([2, 0]))
    column = table["key"].copy()
    compat.replace_values(PublicOnly(column), np.arange(3))
    assert column.tolist() == [0, 1, 2]


def test_a_groupby_is_read_the_public_way():
    grouped = PublicOnly(frame().groupby("key"))
    assert compat.grouper_of(grouped) is grouped
    assert compat.group_labels(grouped).tolist() == [1, 3]
    assert compat.grouped_values(grouped) is grouped.obj
    assert compat.selection_of(grouped) is None
    assert not compat.has_numbered_groups(grouped)


def test_the_private_way_is_found_in_this_pandas():
    table = frame()
    grouped = table.groupby("key")
    assert compat.grouper_of(grouped) is compat.grouper_of(grouped["count"])
    assert compat.selection_of(grouped[["count"]]) == ["count"]
    assert list(compat.grouped_values(grouped)) == ["count"]
    grouped.sum()
    assert compat.has_numbered_groups(grouped)
    for name in ("loc", "at", "iloc", "iat"):
        assert compat.indexer_of(getattr(table, name)) == (name, table)
    times = pd.Series(pd.date_range("2020", periods=2))
    assert compat.times_of(times.dt).equals(times)
