"""No integer becomes a float that can't hold it without an error or a warning."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import assert_same, unheard

from memguard.readers import batches, chunks, read_csv, read_many, read_parquet

IDS = [2**62 + k for k in range(1, 30)]
UNSIGNED = [2**63 + k for k in range(30)]


def write(path, values):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"a": values, "y": [1] * len(values)}), path)
    elif path.suffix == ".jsonl":
        lines = (f'{{"a": {"null" if v is None else v}, "y": 1}}\n' for v in values)
        path.write_text("".join(lines))
    else:
        path.write_text("a,y\n" + "".join(f"{'' if v is None else v},1\n" for v in values))
    return path


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def path(request, tmp_path):
    return tmp_path / f"t.{request.param}"


@pytest.mark.parametrize("values", [[*IDS, 2**63 + 5], [*UNSIGNED, -1], [*UNSIGNED, None]])
def test_small_chunks_have_pandas_own_dtype(values, tmp_path):
    want = pd.read_csv(path := write(tmp_path / "t.csv", values))
    assert_same(pd.concat(chunks(path, reader=pd.read_csv, rows=7)), want, index_type=False)


@pytest.mark.filterwarnings("ignore::pandas.errors.DtypeWarning")
def test_ids_that_pandas_keeps_are_whole_in_chunks(tmp_path):
    ids = [2**62 + k if k % 20_000 != 9 else 2**63 + k for k in range(400_000)]
    path = tmp_path / "ids.csv"
    path.write_text("a,y\n" + "".join(f"{number},1\n" for number in ids))
    assert pd.concat(chunks(path, reader=pd.read_csv, rows=5000))["a"].tolist() == ids


def test_without_a_reader_a_null_leaves_ids_whole(path):
    got = pd.concat(chunks(write(path, [*IDS, None]), rows=7))["a"]
    assert (got.dtype, got.tolist()) == ("Int64", [*IDS, pd.NA])


def test_ids_in_quotes_keep_their_digits(tmp_path):
    path = write(tmp_path / "t.jsonl", [f'"{number}"' for number in IDS])
    assert next(chunks(path))["a"].tolist() == IDS


def test_ids_beside_decimals_are_an_error(path):
    paths = [write(path, IDS), write(path.with_stem("u"), [1.5])]
    with pytest.raises(ValueError, match=f"column 'a' has {IDS[0]}, which a float would round"):
        list(chunks(paths))
    assert len(pd.concat(chunks(paths, dtype={"a": "float64"}))) == 30


def test_where_pandas_rounds_there_is_a_warning(path):
    write(path, [*IDS, None])
    reader, options = {
        ".csv": (pd.read_csv, {}),
        ".jsonl": (pd.read_json, {"lines": True, "dtype": False}),
        ".parquet": (pd.read_parquet, {}),
    }[path.suffix]
    reads = [
        lambda: read_many([path], reader, **options),
        lambda: pd.concat(list(chunks(path, reader=reader, rows=7, **options))),
    ]
    if path.suffix != ".jsonl":
        reads.append(lambda: (read_csv if path.suffix == ".csv" else read_parquet)(path))
    for read in reads:
        with pytest.warns(pd.errors.DtypeWarning, match="'a' is read as floats") as caught:
            assert_same(read(), reader(path, **options), index_type=False)
        assert [warning.filename for warning in caught] == [__file__]


def test_stray_text_in_a_large_file_needs_no_whole_read(tmp_path, lean_loads):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1234567,1234567\n" * 1_100_000 + "x,1\n")
    with unheard():
        assert read_csv(path).equals(pd.read_csv(path))
    assert lean_loads


@pytest.mark.parametrize("last", [0, None])
def test_batches_name_a_feature_that_float32_would_merge(last, path):
    write(path, [2**24 + 1, last])
    with pytest.raises(ValueError, match=r"Column 'a' .* such as 16777217\. .*dtype="):
        batches(path, target="y")
    ((features, _),) = batches(path, target="y", dtype={"a": "float32"}, shuffle=False)
    assert features[0, 0] == 2**24


def test_batches_take_large_decimals_and_long_targets(path):
    assert batches(write(path, [2.0**24 + 1, 0.5]), target="y").rows == 2
    ((_, targets),) = batches(write(path, IDS), target="a", shuffle=False)
    assert (targets.dtype, targets.tolist()) == (np.int64, IDS)
    with pytest.raises(ValueError, match="The target 'a' has whole numbers that floats round"):
        batches(write(path, [*IDS, None]), target="a")
