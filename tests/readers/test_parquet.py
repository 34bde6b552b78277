import io
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import (
    COLUMNS,
    assert_same,
    assert_same_outcome,
    joined,
    pick,
    random_frame,
    random_index,
    unheard,
)

from memguard.readers import chunks, read_many, read_parquet

pytestmark = pytest.mark.usefixtures("small_pieces")


def write_random(rng, folder):
    """Three files of one table under ``folder``, and options to read them with."""
    kinds = rng.choice(list(COLUMNS), rng.integers(1, 8))
    style, bare = rng.integers(6), rng.random() < 0.3
    paths, schema = [], None
    for key in ("b", "a", "c"):
        frame = random_frame(rng, rng.integers(1, 60), kinds).assign(n=lambda f: f.index % 7)
        table = pa.Table.from_pandas(random_index(rng, frame, style))
        metadata = None if bare else {**table.schema.metadata, b"PANDAS_ATTRS": b'{"unit": "m"}'}
        table = table.replace_schema_metadata(metadata)
        schema = schema or table.schema
        paths.append(folder / f"year={len(paths) % 2}" / f"site={key}" / "0.parquet")
        paths[-1].parent.mkdir(parents=True)
        groups, statistics = pick(rng, [7, 1000]), rng.random() < 0.7
        pq.write_table(table, paths[-1], row_group_size=groups, write_statistics=statistics)
    options = {}
    if rng.random() < 0.3:
        options["columns"] = [f"c{k}" for k in rng.permutation(len(kinds))[:3]]
    if rng.random() < 0.4:
        options["filters"] = pick(rng, [[("n", "<", 3)], [[("n", "==", 0)], [("n", "in", [5, 6])]]])
    if rng.random() < 0.3:
        options["dtype_backend"] = pick(rng, ["numpy_nullable", "pyarrow"])
    return paths, options


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_tables_read_as_in_pandas(seed, tmp_path, lean_loads):
    paths, options = write_random(np.random.default_rng(seed), tmp_path)
    for path in paths[0], str(tmp_path), [str(path) for path in paths]:
        lean_loads.clear()
        want = assert_same_outcome(
            lambda path=path: read_parquet(path, **options),
            lambda path=path: pd.read_parquet(path, **options),
        )
        if isinstance(want, pd.DataFrame):
            assert lean_loads
            pieces = (
                chunks(str(path), rows=9, reader=pd.read_parquet, **options)
                if not isinstance(path, list)
                else [want]
            )
            assert_same(joined(pieces, want), want, index_type=False)


@pytest.mark.parametrize("seed", range(100, 130))
def test_random_parts_join_as_in_pandas(seed, tmp_path, lean_loads):
    paths, options = write_random(np.random.default_rng(seed), tmp_path)
    fresh = bool(seed % 2)
    want = assert_same_outcome(
        lambda: read_many(paths, pd.read_parquet, ignore_index=fresh, **options),
        lambda: pd.concat([pd.read_parquet(p, **options) for p in paths], ignore_index=fresh),
    )
    assert lean_loads or isinstance(want, Exception)


@pytest.mark.parametrize(
    "filters",
    [
        None,
        [("part", "==", 1)],
        [("x", "!=", 2.0)],
        [("late", ">", 4), ("part", ">", 0)],
        [("late", ">", 99)],
    ],
)
def test_files_that_differ_from_the_first(filters, tmp_path, lean_loads):
    tables = [
        {"late": [1, 2], "x": [2.0, np.nan], "gone": [1, 2], "flag": [True, False]},
        {"late": [5, None], "x": pa.array([3, 2], "int8"), "flag": [None, True]},
        {"x": pa.array([0.5, None], "float32"), "late": [7.0, 8.0], "new": ["a", "b"]},
    ]
    for part, columns in enumerate(tables):
        (tmp_path / f"part={part}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"part={part}" / "0.parquet")
    want = pd.read_parquet(tmp_path, filters=filters)
    assert_same(read_parquet(tmp_path, filters=filters), want)
    assert lean_loads or want.empty
    if len(want):
        pieces = chunks(tmp_path, rows=1, reader=pd.read_parquet, filters=filters)
        assert_same(joined(pieces, want), want, index_type=False)


def test_a_row_group_longer_than_the_read_buffer(tmp_path, lean_loads):
    rng = np.random.default_rng(0)
    rows = 400_000
    late_null = pa.array(np.arange(rows), mask=np.arange(rows) == rows - 1)
    words = pa.array(["a", "bb", "ccc"]).take(rng.integers(0, 3, rows))
    table = pa.table({"x": rng.random(rows), "k": late_null, "w": words})
    pq.write_table(table, path := tmp_path / "t")
    for filters in None, [("x", "<", 0.5)]:
        assert_same(read_parquet(path, filters=filters), pd.read_parquet(path, filters=filters))
    assert len(lean_loads) == 2


@pytest.mark.parametrize("labels", [[3, 1], pd.MultiIndex.from_tuples([("a", "x"), ("a", "y")])])
def test_column_labels_that_are_not_text(labels, tmp_path, lean_loads):
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).set_axis(labels, axis=1)
    frame.to_parquet(path := tmp_path / "t")
    assert_same(read_parquet(path), pd.read_parquet(path))
    assert lean_loads


def test_the_result_is_writable_and_not_fragmented(tmp_path):
    frame = random_frame(np.random.default_rng(0), 20, list(COLUMNS) + ["float32", "date"] * 120)
    frame.to_parquet(path := tmp_path / "t")
    for result in read_parquet(path), read_many([path, path], pd.read_parquet):
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.PerformanceWarning)
            result["new"] = 1
        for position in range(15):
            result.iloc[0, position] = result.iloc[1, position]
        assert result.iloc[0, 1] == frame.iloc[1, 1]


@pytest.mark.parametrize("fault", ["missing", "junk", "page", "column", "filter", "keyword"])
def test_errors_are_pandas_own(fault, tmp_path):
    path = tmp_path / "t.parquet"
    pd.DataFrame({"x": np.arange(5000)}).to_parquet(path)
    data = path.read_bytes()
    if fault == "missing":
        path.unlink()
    elif fault in ("junk", "page"):
        path.write_bytes(b"junk" * 9 if fault == "junk" else data[:4] + bytes(200) + data[204:])
    options = {
        "column": {"columns": ["y"]},
        "filter": {"filters": [("y", "==", 1)]},
        "keyword": {"colums": ["x"]},
    }.get(fault, {})
    error = assert_same_outcome(
        lambda: read_parquet(path, **options), lambda: pd.read_parquet(path, **options)
    )
    assert isinstance(error, Exception)


def test_an_open_file_and_positional_arguments(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 4]})
    assert_same(read_parquet(io.BytesIO(frame.to_parquet())), frame)
    frame.to_parquet(tmp_path / "t")
    with unheard():
        assert_same(read_parquet(tmp_path / "t", "pyarrow", ["y"]), frame[["y"]])


@pytest.mark.parametrize("opened", [False, True])
def test_a_dtype_map_narrows_and_never_wraps(opened, tmp_path):
    table = pa.table({"a": [1, 300], "b": [0.5, None], "c": [1, None], "s": ["x", "y"]})
    pq.write_table(table, path := tmp_path / "t")

    def read(dtype):
        return read_parquet(io.BytesIO(path.read_bytes()) if opened else path, dtype=dtype)

    narrow = {"a": "int16", "b": "float32", "c": "Int8"}
    want = pd.read_parquet(path).astype(narrow)
    assert_same(read(narrow), want)
    assert_same(read_many([path] * 2, read_parquet, dtype=narrow), pd.concat([want] * 2))
    for column in "abcs":
        with pytest.raises(ValueError, match=f"olumn '{column}'"):
            read({column: "int8"})
