import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import COLUMNS, assert_same, random_frame, random_index

import memguard
from memguard.readers import narrow_dtypes, narrow_types, read_csv, read_many, read_parquet, shrink
from memguard.readers.shrinking import saving_in_place, shrink_in_place
from memguard.readers.slices import Slices
from memguard.values.pandas_compat import copies_on_write


def narrowed(values, dtype=None, **options):
    frame = pd.DataFrame({"x": pd.Series(values, dtype=dtype)})
    return str(shrink(frame, report=False, **options)["x"].dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "options", "expected"),
    [
        ([0, 23], None, {}, "int64"),
        ([0, 23], None, {"float32": True}, "int64"),
        ([0, 23], None, {"min_bits": 32}, "int32"),
        ([0, 23], None, {"min_bits": 16}, "int16"),
        ([-128, 127], None, {"min_bits": 8}, "int8"),
        ([0, 128], None, {"min_bits": 8}, "int16"),
        ([0, 23], "int8", {"min_bits": 32}, "int8"),
        ([0, 21_474_836], None, {"min_bits": 32}, "int32"),
        ([0, 21_474_837], None, {"min_bits": 32}, "int64"),
        ([1_700_000_000], None, {"min_bits": 8}, "int32"),
        ([2**63 + 1], "uint64", {"min_bits": 8}, "uint64"),
        ([200], "uint64", {"min_bits": 8}, "int16"),
        ([1, None], "Int64", {"min_bits": 32}, "Int32"),
        ([1, None], "int64[pyarrow]", {"min_bits": 32}, "int32[pyarrow]"),
        ([0.5, None], "Float64", {"float32": True}, "Float32"),
        ([0.5, np.nan, np.inf, -0.0], None, {"float32": True}, "float32"),
        ([0.5], None, {}, "float64"),
        ([0.5], None, {"min_bits": 8}, "float64"),
        ([0.1], None, {"float32": True}, "float32"),
        ([1e300, 0.5], None, {"float32": True}, "float64"),
        ([1e-60, 0.5], None, {"float32": True}, "float64"),
        ([1_700_000_001.0, np.nan], None, {"float32": True}, "float64"),
        (["02134"] * 4, object, {}, "object"),
        (["02134"] * 4, object, {"categories": True}, "category"),
        (["a", "b"], object, {"categories": True}, "object"),
        ([[1]] * 4, object, {"categories": True}, "object"),
        ([True], None, {"min_bits": 8}, "bool"),
        ([0, 0, 1], "Sparse[int64]", {"min_bits": 8}, "Sparse[int64, 0]"),
    ],
)
def test_the_type_chosen(values, dtype, options, expected):
    assert narrowed(values, dtype, **options) == expected


def test_the_last_row_decides(monkeypatch):
    monkeypatch.setattr(narrow_types, "SLICE_ROWS", 4)
    assert narrowed([1] * 20 + [2**40], min_bits=32) == "int64"
    assert narrowed([1.0] * 20 + [1e300], float32=True) == "float64"


@pytest.mark.parametrize("seed", range(12))
def test_values_survive_and_the_original_is_left_alone(seed):
    rng = np.random.default_rng(seed)
    frame = random_frame(rng, 30 * bool(seed), COLUMNS)
    frame = frame.assign(k=rng.integers(0, 9, len(frame)), h=frame["c3"].astype(float))
    frame = random_index(rng, frame, seed % 6).rename(columns={"c1": "c0"})
    frame.attrs["unit"] = "m"
    before = frame.copy()
    result = shrink(frame, min_bits=8, report=False)
    assert (result["k"].dtype, result["h"].dtype) == (np.int8, np.float64)
    pd.testing.assert_frame_equal(result, frame, check_dtype=False, check_exact=True)
    assert result.attrs == {"unit": "m"}
    for position in range(frame.shape[1] if seed else 0):
        if frame.columns[position] != "c18":  # pandas takes a dict for a row of values
            result.isetitem(position, result.iloc[::-1, position].array)
    result.iloc[:, -2] = 0
    assert_same(frame, before)


def test_it_prints_what_it_saved_and_what_the_options_would(capsys):
    towns = pd.Series([f"town {n % 10}" for n in range(1000)], dtype=object)
    variables = {"memguard": memguard}
    variables["df"] = pd.DataFrame({"a": range(1000), "b": 1, "price": 0.1, "town": towns})
    exec("memguard.shrink(df)", variables)
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"town +object +shared +\d\d kB +8.\d kB", lines[1])
    assert re.fullmatch(r"a, b +int64 +kept +16 kB +16 kB", lines[2])
    calls = [line.strip() for line in lines if "memguard.shrink" in line]
    options = ["min_bits=32", "min_bits=8", "float32=True", "categories=True"]
    assert calls == [f"df = memguard.shrink(df, {option})" for option in options]
    text = " ".join(" ".join(lines).split())
    assert "Saves 8 kB more, on a, b. A sum or product past 2,147,483,647 in int32" in text
    assert "Saves 13 kB more, on a, b. A sum or product past 127 in int8 or 32,767 in int16" in text
    assert "Saves 4 kB more, on price. In float32" in text


def test_narrowing_that_was_asked_for_states_its_risk(capsys):
    shrink(pd.DataFrame({"a": range(1000), "x": 0.5}), min_bits=16)
    text = capsys.readouterr().out
    assert "past 32,767 in int16" in text and "same results" not in text
    assert "memguard.shrink(frame, min_bits=16, float32=True)" in text


def test_a_string_in_many_rows_is_counted_once(capsys):
    shrink(pd.DataFrame({"town": pd.Series(["x" * 951] * 1000, dtype=object)}))
    assert re.search(r"kept +9 kB +9 kB", capsys.readouterr().out)


@pytest.mark.parametrize("dtype", [object, "string[python]"])
def test_equal_strings_become_one_object(dtype):
    frame = pd.DataFrame({"town": pd.Series([f"town {n % 7}" for n in range(500)], dtype=dtype)})
    assert len(set(map(id, shrink(frame, report=False).town.array))) == 7
    assert len(set(map(id, frame.town.array))) == 500


@pytest.mark.parametrize("distinct", [10, 20_000, 200_000])
def test_the_saving_is_told_from_a_sample(distinct):
    towns = pd.Series([f"town {n % distinct:06}" for n in range(200_000)], dtype=object)
    frame, size = towns.to_frame(), sys.getsizeof(towns[0])
    other = frame[::-1].copy()
    assert saving_in_place(frame, copy_slices=True) == 0
    del other
    saving = saving_in_place(frame, copy_slices=True)
    assert saving == pytest.approx((200_000 - distinct) * size, rel=0.1)
    shrink_in_place(frame, copy_slices=True)
    assert saving_in_place(frame, copy_slices=True) == 0


@pytest.mark.parametrize("dtype", ["int64", "Int64", "datetime64[ns]", "int64[pyarrow]", object])
def test_a_slice_lets_go_of_its_buffer(dtype, capsys):
    whole = pd.DataFrame({"a": np.arange(100_000), "k": np.arange(100_000) ** 2}).astype(dtype)
    part = whole.set_index("k")[:10]
    assert Slices(part).unused_bytes > 700_000
    small = shrink(part)
    assert "Rest of a sliced buffer" in capsys.readouterr().out
    shrink_in_place(part, copy_slices=True)
    assert Slices(small).unused_bytes == Slices(part).unused_bytes == 0
    assert_same(small, whole.set_index("k")[:10])
    assert_same(part, small)


def test_what_is_unchanged_is_not_copied_where_pandas_copies_on_write():
    frame = pd.DataFrame({"a": np.arange(1000), "x": 0.5})
    small = shrink(frame, report=False)
    assert np.shares_memory(small.a.to_numpy(), frame.a.to_numpy()) == copies_on_write()
    small.iloc[0, 0] = frame.iloc[1, 1] = 9
    assert (frame.iloc[0, 0], small.iloc[1, 1]) == (0, 0.5)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="to_frame"):
        shrink(pd.Series([1]))
    with pytest.raises(ValueError, match="8, 16, 32 or 64"):
        shrink(pd.DataFrame(), min_bits=12)
    with pytest.raises(TypeError, match="float32= takes True or False"):
        shrink(pd.DataFrame(), float32=["price"])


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


def test_the_forecast_does_not_scale_the_work_on_text(monkeypatch):
    monkeypatch.setenv("MEMGUARD_REHEARSE", "60")
    # What earlier tests left in the heap would otherwise be taken off the figure.
    monkeypatch.setattr("memguard.host.pages.resident_spare", lambda: 0)
    towns = pd.Series([f"town {n % 500}" for n in range(1_000_000)], dtype=object)
    variables = {"memguard": memguard, "df": towns.to_frame()}
    peak = memguard.forecast("small = memguard.shrink(df)", namespace=variables).peak
    assert 20e6 < peak < 60e6


def test_a_column_of_arrows_string_views_is_reported(capsys):
    views = pd.arrays.ArrowExtensionArray(pa.array(["a", "b"], pa.string_view()))
    assert list(memguard.shrink(pd.DataFrame({"text": views})).text.array.__arrow_array__()) == [
        *views.__arrow_array__()
    ]
    assert "text" in capsys.readouterr().out
