import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from sources.reads import assert_rows_are_real, assert_stands_for, describe, trips, whole_column

from memguard.sources import Unsized, parquet_layout, tables
from memguard.sources.runs import positions

ROWS = 20_000


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / "trips.parquet"
    trips(ROWS).to_parquet(path, row_group_size=3_000)
    return path


@pytest.fixture(scope="module")
def hive(tmp_path_factory):
    path = tmp_path_factory.mktemp("hive")
    frame = trips(ROWS)
    frame.assign(month=frame["id"] // 1_000).to_parquet(path, partition_cols=["month"], index=False)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": ["note", "id"]},
        {"dtype_backend": "pyarrow"},
        {"dtype_backend": "numpy_nullable"},
        {"filters": [("id", ">=", 15_000)]},
        {"filters": [("city", "==", "Oslo")], "columns": ["fare"]},
        {"filters": ds.field("fare") < 0.001},
        {"filters": [("id", "<", 0)]},
        {"read_dictionary": ["city"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["file", "hive"])
def test_pandas_options(source, options, request):
    path = request.getfixturevalue(source)
    load, real = describe(pd.read_parquet, path, **options), pd.read_parquet(path, **options)
    assert load.rows_error == 0
    assert_stands_for(load, real)
    pd.testing.assert_frame_equal(load.sample(ROWS), real, check_categorical=False)


def test_a_sample_is_real_rows_at_the_usual_positions(file):
    load = describe(pd.read_parquet, file)
    load.prepare(10_000)
    sample = load.sample(500)
    assert sample["id"].tolist() == positions(ROWS, 500).tolist()
    assert_rows_are_real(sample, trips(ROWS))


def test_partitions_are_pruned_and_keep_every_category(hive):
    options = {"filters": [("month", "in", [3, 4])]}
    real = pd.read_parquet(hive, **options)
    sample = assert_stands_for(describe(pd.read_parquet, hive, **options), real)
    assert sample["month"].dtype == real["month"].dtype
    assert set(sample["month"]) == {3, 4}


def test_lists_handles_and_buffers(file, hive):
    files = sorted(map(str, hive.glob("*/*.parquet")))[:3]
    assert_stands_for(describe(pd.read_parquet, files), pd.read_parquet(files))
    for reader in (pd.read_parquet, pq.read_table):
        assert_stands_for(describe(reader, files[0]), reader(files[0]))
    with open(file, "rb") as handle:
        for source in (handle, io.BytesIO(file.read_bytes())):
            assert_stands_for(describe(pd.read_parquet, source), trips(ROWS))
            assert source.tell() == 0


def test_a_null_that_no_sample_meets_still_changes_the_type(tmp_path):
    late = np.arange(100_000) == 99_998
    columns = {"n": pa.array(np.arange(100_000), mask=late), "flag": pa.array(late, mask=late)}
    pq.write_table(pa.table(columns), tmp_path / "t", row_group_size=10_000)
    load = describe(pd.read_parquet, tmp_path / "t")
    sample = assert_stands_for(load, pd.read_parquet(tmp_path / "t"))
    assert list(sample.dtypes) == [float, object]


@pytest.mark.parametrize("index", ["range", "city", ["city", "id"]])
def test_indexes_categories_dates_and_nested_columns(tmp_path, index):
    frame = trips(2_000).assign(
        kind=pd.Categorical(["a", "b"] * 1_000, ["a", "b", "unused"]),
        time=pd.date_range("2024", periods=2_000, freq="h", tz="Europe/Oslo"),
        **{"a.b": [[k, k] for k in range(2_000)], "a": [{"x": k} for k in range(2_000)]},
    )
    frame = frame.rename_axis("row") if index == "range" else frame.set_index(index)
    frame.to_parquet(tmp_path / "t", row_group_size=500)
    for columns in (None, ["a.b", "time"]):
        real = pd.read_parquet(tmp_path / "t", columns=columns)
        assert_stands_for(describe(pd.read_parquet, tmp_path / "t", columns=columns), real)


def test_a_column_that_later_files_lack(tmp_path):
    pd.DataFrame({"a": range(900), "b": range(900)}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": range(900)}).to_parquet(tmp_path / "1.parquet")
    assert_stands_for(describe(pd.read_parquet, tmp_path), pd.read_parquet(tmp_path))


def test_pyarrow_readers(file, hive):
    calls = [
        (pq.read_table, [hive], {"columns": ["id", "month"]}),
        (pq.read_pandas, [file], {}),
        (pq.ParquetDataset(hive, filters=[("month", "<", 2)]).read, [], {}),
        (pq.ParquetFile(file).read, [["city"]], {}),
        (pq.ParquetFile(file).read_row_group, [6], {}),
        (pq.ParquetFile(file).read_row_groups, [[0, 2]], {}),
        (ds.dataset(hive, partitioning="hive").to_table, [], {"filter": ds.field("month") > 9}),
    ]
    for function, args, kwargs in calls:
        load, real = describe(function, *args, **kwargs), function(*args, **kwargs)
        sample = assert_stands_for(load, real)
        assert load.result_bytes(sample) == pytest.approx(real.nbytes, rel=0.1)
        assert sample.get_total_buffer_size() < 3 * sample.nbytes


def test_batches(file):
    load = describe(pq.ParquetFile(file).iter_batches, batch_size=700)
    sample = load.sample(100)
    assert (load.rows, load.chunk_rows, type(sample)) == (ROWS, 700, pa.RecordBatch)
    first = next(pq.ParquetFile(file).iter_batches(700))
    assert load.result_bytes(sample) == pytest.approx(first.nbytes, rel=0.1)


def test_computed_columns_are_unsized(file):
    with pytest.raises(Unsized, match="computed"):
        describe(ds.dataset(file).to_table, columns={"x": ds.field("id") * 2})


def test_a_whole_column_after_filters(hive):
    filters = [("fare", "<", 0.5), ("month", ">", 4)]
    load = describe(pd.read_parquet, hive, filters=filters)
    real = pd.read_parquet(hive, filters=filters)
    assert whole_column(load, "id") == real["id"].tolist()
    assert whole_column(load, "month") == real["month"].tolist()
    assert load.column("absent") is None


def test_some_files_stand_for_a_large_folder(hive, monkeypatch):
    monkeypatch.setattr(parquet_layout, "_MOST_FOOTERS", 8)
    load = describe(pd.read_parquet, hive)
    assert 0 < load.rows_error < 0.1
    assert_stands_for(load, pd.read_parquet(hive))


def test_a_huge_row_group_is_not_decoded(tmp_path, monkeypatch):
    rows = 6_000_000
    table = pa.table({"id": np.arange(rows)})
    pq.write_table(table, tmp_path / "t", row_group_size=rows, use_dictionary=False)
    decoded, batches = [], parquet_layout.ParquetLayout.batches

    def counted(*args):
        for batch in batches(*args):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(parquet_layout.ParquetLayout, "batches", counted)
    load = describe(pd.read_parquet, tmp_path / "t")
    assert (load.rows, load.sample(1_000)["id"].nunique()) == (rows, 1_000)
    assert max(decoded) <= 65_536
    assert sum(decoded) < 0.6 * rows


def test_long_text_below_the_sample_is_known_from_metadata(tmp_path):
    rows = 600_000
    text = pa.array([f"{k:07d}" if k < 0.9 * rows else f"{k:0400d}" for k in range(rows)])
    pq.write_table(pa.table({"text": text}), tmp_path / "t")
    load = describe(pq.read_table, tmp_path / "t")
    assert load.result_bytes(load.sample(100)) == pytest.approx(text.nbytes, rel=0.1)


def test_an_iteration_under_way_is_left_alone(file):
    opened = pq.ParquetFile(file)
    batches = opened.iter_batches(700)
    next(batches)
    describe(opened.read).sample(100)
    assert len(next(batches)) == 700


def test_equal_strings_count_once_where_pandas_shares_them(file):
    load = describe(pd.read_parquet, file, columns=["city", "note"])
    sample = load.sample(500)
    if sample["city"].dtype == object:
        expected = ROWS * (8 + 8 + 64)
    else:
        expected = pd.read_parquet(file, columns=["city", "note"]).memory_usage().sum()
    assert load.result_bytes(sample) == pytest.approx(expected, rel=0.03)


def test_to_pandas_copies_numbers_but_not_arrow_backed_columns():
    table = pa.table({"a": np.arange(1_000), "b": np.arange(1_000)})
    assert tables.to_pandas(table, table.to_pandas(), 10**6)[0] == 16 * 10**6
    assert tables.to_pandas(table, table.to_pandas(types_mapper=pd.ArrowDtype), 10**6)[0] == 0
