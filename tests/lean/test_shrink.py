import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lean.samples import COLUMNS, assert_same, random_frame, random_index

from memguard.lean import narrow_dtypes, narrow_types, read_csv, read_many, read_parquet, shrink


def narrowed(values, dtype=None, **options):
    frame = pd.DataFrame({"x": pd.Series(values, dtype=dtype)})
    return str(shrink(frame, report=False, **options)["x"].dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "options", "expected"),
    [
        ([0, 23], None, {}, "int32"),
        ([0, 23], None, {"min_bits": 16}, "int16"),
        ([-128, 127], None, {"min_bits": 8}, "int8"),
        ([0, 128], None, {"min_bits": 8}, "int16"),
        ([0, 23], "int8", {}, "int8"),
        ([0, 21_474_836], None, {}, "int32"),
        ([0, 21_474_837], None, {}, "int64"),
        ([1_700_000_000], None, {"min_bits": 8}, "int32"),
        ([2**63 + 1], "uint64", {}, "uint64"),
        ([200], "uint64", {"min_bits": 8}, "int16"),
        ([1, None], "Int64", {}, "Int32"),
        ([1, None], "int64[pyarrow]", {}, "int32[pyarrow]"),
        ([0.5, None], "Float64", {}, "Float32"),
        ([0.5, np.nan, np.inf, -0.0], None, {"min_bits": 8}, "float32"),
        ([0.1], None, {}, "float64"),
        ([0.1], None, {"float32": True}, "float32"),
        ([1e300, 0.5], None, {"float32": True}, "float64"),
        ([1_700_000_001.0, np.nan], None, {"float32": True}, "float64"),
        ([16_777_216.0], None, {}, "float64"),
        (["02134"] * 4, object, {}, "object"),
        (["02134"] * 4, object, {"categories": True}, "category"),
        (["a", "b"], object, {"categories": True}, "object"),
        ([[1]] * 4, object, {"categories": True}, "object"),
        ([True], None, {"min_bits": 8}, "bool"),
        ([0, 0, 1], "Sparse[int64]", {}, "Sparse[int64, 0]"),
    ],
)
def test_the_type_chosen(values, dtype, options, expected):
    assert narrowed(values, dtype, **options) == expected


def test_the_last_row_decides(monkeypatch):
    monkeypatch.setattr(narrow_types, "SLICE_ROWS", 4)
    assert narrowed([1] * 20 + [2**40]) == "int64"
    assert narrowed([1.0] * 20 + [0.1]) == "float64"


@pytest.mark.parametrize("seed", range(12))
def test_values_survive_and_the_original_is_left_alone(seed):
    rng = np.random.default_rng(seed)
    frame = random_frame(rng, 30 * bool(seed), COLUMNS)
    frame = frame.assign(k=rng.integers(0, 9, len(frame)), h=frame["c3"].astype(float))
    frame = random_index(rng, frame, seed % 6).rename(columns={"c1": "c0"})
    frame.attrs["unit"] = "m"
    before = frame.copy()
    result = shrink(frame, min_bits=8, report=False)
    assert (result["k"].dtype, result["h"].dtype) == (np.int8, np.float32)
    pd.testing.assert_frame_equal(result, frame, check_dtype=False, check_exact=True)
    assert result.attrs == {"unit": "m"}
    for position in range(frame.shape[1] if seed else 0):
        if frame.columns[position] != "c18":  # pandas takes a dict for a row of values
            result.isetitem(position, result.iloc[::-1, position].array)
    result.iloc[:, -2] = 0
    assert_same(frame, before)


def test_everyday_arithmetic_is_unchanged():
    frame = pd.DataFrame({"hour": [23, 0], "minute": [59, 1], "cents": [30_000_000, 1]})
    small = shrink(frame, report=False)
    for formula in "hour * 60 + minute", "hour - minute", "cents * 100", "minute ** 4":
        assert small.eval(formula).tolist() == frame.eval(formula).tolist()
    assert list(small.select_dtypes(int)) == list(frame)


def test_the_table(capsys):
    shrink(pd.DataFrame({"a": range(1000), "b": 1, "price": 0.1}))
    assert capsys.readouterr().out.splitlines() == [
        "Columns  From     To     Before  After",
        "a, b     int64    int32   16 kB   8 kB",
        "price    float64  kept     8 kB   8 kB",
        "All 3                     24 kB  16 kB  33% less",
    ]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="to_frame"):
        shrink(pd.Series([1]))
    with pytest.raises(ValueError, match="8, 16, 32 or 64"):
        shrink(pd.DataFrame(), min_bits=12)


SHARDS = [
    {
        "small": [1, 2],
        "big": [1, 2],
        "gap": [1, 2],
        "half": [0.5, 1],
        "tenth": [0.5, 1],
        "s": [1, 2],
    },
    {
        "small": [3, 300],
        "big": [1, 2**40],
        "gap": [1, None],
        "half": [2, 1.5],
        "tenth": [1, 0.1],
        "s": ["x", "y"],
    },
]


@pytest.mark.parametrize("kind", ["csv", "parquet", "bare parquet"])
def test_a_dtype_map_holds_for_every_file(kind, tmp_path, small_pieces):
    paths = [tmp_path / "0", tmp_path / "1"]
    for path, shard in zip(paths, SHARDS, strict=True):
        if kind == "csv":
            pd.DataFrame(shard).to_csv(path, index=False)
        else:
            pq.write_table(pa.table(shard), path, write_statistics=kind == "parquet")
    reader = read_csv if kind == "csv" else read_parquet
    found = narrow_dtypes(read_many, (paths, reader), {}, min_bits=8)
    assert found == {"small": "int16", "gap": "float32", "half": "float32"}
    assert_same(read_many(paths, reader, dtype=found), read_many(paths, reader).astype(found))
    assert narrow_dtypes(reader, (paths[0],), {})["big"] == "int32"


def test_what_is_not_proved_is_left_out(tmp_path):
    frame = pd.DataFrame({"k": [1, 2], "x": [0.5, 1.0]})
    frame.to_csv(csv := tmp_path / "t.csv", index=False)
    frame.to_parquet(parquet := tmp_path / "t.parquet")
    assert narrow_dtypes(pd.read_csv, (csv,), {}, seconds=-1) == {}
    assert narrow_dtypes(pd.read_parquet, (parquet,), {}, seconds=-1) == {"k": "int32"}
    assert narrow_dtypes(pd.read_csv, (csv,), {"dtype": {"k": "int64"}}) == {"x": "float32"}
    assert narrow_dtypes(pd.read_csv, (tmp_path / "absent.csv",), {}) == {}
