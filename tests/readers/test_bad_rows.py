"""A row with too many fields raises wherever the pieces are cut and whichever columns are kept."""

import pandas as pd
import pytest
from readers.samples import assert_same, assert_same_outcome

from memguard import sources
from memguard.readers import chunks, read_csv, read_many, working_memory


def with_line(path, line, at):
    rows = [b"%d,x,2.5" % k for k in range(20)]
    path.write_bytes(b"\n".join([b"a,b,c", *rows[:at], line, *rows[at:], b""]))
    return path


@pytest.mark.parametrize("at", [1, 2, 3, 4, 8, 16, 20])
@pytest.mark.parametrize("columns", [None, ["c", "a"], []])
def test_a_long_row_at_any_cut(at, columns, tmp_path, small_pieces):
    path = with_line(tmp_path / "t.csv", b"1,x,2,500", at)
    reads = [lambda: read_csv(path, columns=columns, low_memory=False)]
    for rows in 1, 2, 3:
        reads.append(lambda rows=rows: list(chunks(path, rows=rows, columns=columns)))
    for read in reads:
        with pytest.raises(pd.errors.ParserError, match=f"3 fields in line {at + 2}, saw 4"):
            read()


@pytest.mark.parametrize("line", [b"1,x,2,500", b"1", b"1,caf\xe9,2", b"oops,x,2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nrows": 4},
        {"on_bad_lines": "skip"},
        {"usecols": ["a", "c"]},
        {"dtype": {"a": int}},
        {"names": ["a", "b", "c"], "skiprows": 1},
        {"index_col": "b"},
        {"engine": "python"},
    ],
)
def test_columns_are_picked_from_pandas_result(line, options, tmp_path):
    path = with_line(tmp_path / "t.csv", line, 4)
    for ours in (
        lambda: read_csv(path, columns=["c"], **options),
        lambda: read_many([path], read_csv, columns=["c"], **options),
        lambda: pd.concat(chunks(path, rows=2, reader=pd.read_csv, columns=["c"], **options)),
    ):
        assert_same_outcome(ours, lambda: pd.read_csv(path, **options)[["c"]])


@pytest.mark.parametrize("columns", [["c", "a"], ["a", "a"], [], ["a", "z"]])
@pytest.mark.parametrize("options", [{}, {"engine": "pyarrow"}])
def test_any_list_of_columns(columns, options, tmp_path):
    path = with_line(tmp_path / "t.csv", b"", 0)
    assert_same_outcome(
        lambda: read_csv(path, columns=columns, **options),
        lambda: pd.read_csv(path, **options)[columns],
    )


def test_columns_that_make_no_sense(tmp_path):
    path = with_line(tmp_path / "t.csv", b"", 0)
    with pytest.raises(TypeError, match=r"takes a list, such as \['a'\]"):
        read_csv(path, columns="a")
    with pytest.raises(TypeError, match=r"use memguard\.chunks"):
        read_csv(path, columns=["a"], chunksize=5)


def test_a_read_of_some_columns_is_sized(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b,c\n" + "1,2,3\n" * 50_000)
    load = sources.describe(pd.read_csv, (path,), {"columns": ["c"]})
    assert_same(sample := load.sample(9), pd.read_csv(path, nrows=9)[["c"]])
    assert load.result_bytes(sample) == pytest.approx(400_000, rel=0.01)
    assert load.cost(sample, 400_000).working >= 800_000
    assert working_memory(read_csv, (path,), {"columns": ["c"]})
