import gzip
import io
import random
import warnings
import zipfile

import numpy as np
import pandas as pd
import pyarrow.csv as pacsv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.reads import assert_rows_are_real, assert_stands_for, describe, trips, whole_column

from memguard.sources import lines, text
from memguard.sources.runs import positions

ROWS = 40_000


@pytest.fixture(scope="module")
def frame():
    return trips(ROWS)


@pytest.fixture(scope="module")
def file(tmp_path_factory, frame):
    path = tmp_path_factory.mktemp("csv") / "trips.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"engine": "python", "nrows": 3_000},
        {"engine": "pyarrow"},
        {"usecols": ["id", "city"], "dtype": {"city": "category", "id": "int32"}},
        {"usecols": lambda name: name != "id", "low_memory": False},
        {"index_col": "id", "dtype_backend": "pyarrow"},
        {"nrows": 0},
        {"nrows": 5},
        {"nrows": 10**9},
        {"header": None, "skiprows": 1},
        {"header": 0, "names": list("abcd")},
        {"names": list("abcd"), "skiprows": 30_000},
        {"header": [0, 1]},
        {"skiprows": range(1, 25_000), "nrows": 1_000},
        {"skiprows": range(1, ROWS, 2)},
        {"skiprows": [3, 5, 10**9]},
        {"skiprows": lambda line: line % 10},
        {"skipfooter": 3, "engine": "python"},
        {"sep": None, "engine": "python", "nrows": 900},
        {"converters": {"id": float}},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(file, options):
    assert_stands_for(describe(pd.read_csv, file, **options), pd.read_csv(file, **options))


def test_a_sample_is_real_rows_at_the_usual_positions(file, frame):
    load = describe(pd.read_csv, file)
    sample = load.sample(700)
    assert (load.rows, load.rows_error) == (ROWS, 0)
    assert sample["id"].tolist() == positions(ROWS, 700).tolist()
    assert_rows_are_real(sample, frame)
    pd.testing.assert_frame_equal(load.sample(ROWS), frame)


def test_samples_come_from_the_rows_that_are_read(file):
    sample = describe(pd.read_csv, file, skiprows=range(1, 9_001), nrows=5_000).sample(100)
    assert sample["id"].tolist() == (9_000 + positions(5_000, 100)).tolist()


def test_a_large_file_whose_lines_grow_is_estimated_from_all_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_COUNTED_BYTES", 0)
    rows = [f"{k},{'x' * (1 + k // 400)}\n" for k in range(60_000)]
    (tmp_path / "t.csv").write_text("id,text\n" + "".join(rows))
    load = describe(pd.read_csv, tmp_path / "t.csv")
    assert 0 < load.rows_error < 0.15
    sample = assert_stands_for(load, pd.read_csv(tmp_path / "t.csv"), 1_000)
    assert sample["text"].str.len().mean() == pytest.approx(75, rel=0.1)


@pytest.mark.parametrize("note", ['one\ntwo, "three"\n\n1,2,3,4', "\n", 'a 5" nail'])
def test_quoted_newlines(tmp_path, frame, note):
    frame = frame.assign(note=frame["note"].where(frame["id"] % 3 > 0, note))
    frame.to_csv(tmp_path / "t.csv", index=False)
    load = describe(pd.read_csv, tmp_path / "t.csv")
    assert load.rows_error < 0.05
    assert_rows_are_real(assert_stands_for(load, frame, 1_000), frame)


def test_long_quoted_fields_whose_lines_look_like_rows(tmp_path):
    frame = pd.DataFrame({"text": "x,y\n" * 3_000, "id": range(200)})
    frame.to_csv(tmp_path / "t.csv", index=False)
    sample = assert_stands_for(describe(pd.read_csv, tmp_path / "t.csv"), frame, 40)
    assert_rows_are_real(sample, frame)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.text('ab ,"\n', min_size=1, max_size=6), min_size=1, max_size=30),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_any_small_file_is_split_as_pandas_splits_it(values, newline, ends):
    data = pd.DataFrame({"a": values, "b": 1}).to_csv(index=False, lineterminator=newline)
    data = data if ends else data.removesuffix(newline)
    load = describe(pd.read_csv, io.BytesIO(data.encode()))
    assert load.rows == len(values)
    pd.testing.assert_frame_equal(load.sample(99), pd.read_csv(io.StringIO(data)))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('{0},a 5" nail\n', {}),
        ("{0},x\n\n", {}),
        ("{0},x\r", {}),
        ("{0},x\n# remark\n", {"comment": "#"}),
        ("{0}   x\n", {"sep": r"\s+"}),
        ("{0}::x\n", {"sep": "::", "engine": "python"}),
        ('{0},"a \\" b\n c"\n', {"escapechar": "\\"}),
        ('{0},"x\n', {"quoting": 3}),
        ("{0},é\n", {"encoding": "latin-1"}),
        ("{0},é\n", {"encoding": "utf-16"}),
        ("{0},é\n", {"encoding": "utf-8-sig"}),
    ],
)
def test_dialects(tmp_path, line, options):
    data = "".join(line.format(k) for k in range(100_000, 170_000))
    (tmp_path / "t").write_bytes(data.encode(options.get("encoding", "utf-8")))
    options = {**options, "names": ["id", "text"]}
    real = pd.read_csv(tmp_path / "t", **options)
    assert_rows_are_real(
        assert_stands_for(describe(pd.read_csv, tmp_path / "t", **options), real), real
    )


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zip", "zst", "tar.gz"])
def test_only_the_start_of_a_compressed_file_is_unpacked(tmp_path, frame, ending, monkeypatch):
    monkeypatch.setattr(text, "HEAD_BYTES", 400_000)
    path = tmp_path / f"t.csv.{ending}"
    fast = {"bz2": {"compresslevel": 1}, "xz": {"preset": 0}}.get(ending, {})
    frame.to_csv(path, index=False, compression={"method": "infer", **fast})
    load = describe(pd.read_csv, path)
    assert "start" in load.basis
    assert load.rows == pytest.approx(ROWS, rel=0.1)
    assert_stands_for(load, frame, 30_000)


def test_handles_and_buffers_keep_their_place(file, tmp_path):
    data = b"a title\n" + file.read_bytes()
    (tmp_path / "t").write_bytes(data)
    with (
        open(tmp_path / "t") as as_text,
        open(tmp_path / "t", "rb") as as_bytes,
    ):
        for source in (as_text, as_bytes, io.BytesIO(data), io.StringIO(data.decode())):
            source.readline()
            load = describe(pd.read_csv, source)
            load.sample(100)
            assert_stands_for(load, pd.read_csv(source))


def test_handles_into_archives(file, tmp_path, frame):
    (tmp_path / "t.gz").write_bytes(gzip.compress(file.read_bytes(), 1))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("readme", "")
        archive.write(file, "t.csv")
    with zipfile.ZipFile(tmp_path / "t.zip") as archive:
        for source in (archive.open("t.csv"), gzip.open(tmp_path / "t.gz", "rt")):  # noqa: SIM115
            with source:
                assert_stands_for(describe(pd.read_csv, source), frame)
                assert len(pd.read_csv(source)) == ROWS


def test_a_blank_in_the_last_row_makes_floats(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 300_000 + ",2\n")
    assert describe(pd.read_csv, tmp_path / "t.csv").sample(50)["a"].dtype == float


def test_chunks(file):
    load = describe(pd.read_csv, file, chunksize=1_000, usecols=["id", "fare"])
    assert (load.rows, load.chunk_rows) == (ROWS, 1_000)
    assert load.result_bytes(load.sample(100)) == 16_000


def test_random_generators_and_warnings_are_left_alone(tmp_path, capfd):
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n1,2\n1,2,3\n" * 500)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        options = {"skiprows": lambda k: k > 1 and random.random() < np.random.rand()}
        describe(pd.read_csv, tmp_path / "t.csv", on_bad_lines="warn", **options).sample(99)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    assert capfd.readouterr() == ("", "")


def test_a_missing_option_is_noted(tmp_path, frame):
    frame[:200].to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    for options, advice in [({}, "sep=';'"), ({"sep": ";"}, "decimal=','")]:
        load = describe(pd.read_csv, tmp_path / "t.csv", **options)
        load.prepare(50)
        assert advice in load.notes[0]
    frame[:200].to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    load = describe(pd.read_table, tmp_path / "t.tsv")
    assert_stands_for(load, frame[:200])
    assert load.notes == ()


def test_whole_columns(tmp_path):
    frame = trips(500).assign(day=pd.date_range("2020", periods=500))
    frame.to_csv(tmp_path / "t.csv", index=False)
    load = describe(pd.read_csv, tmp_path / "t.csv", parse_dates=["day"], nrows=400)
    for name in ("id", "city", "day"):
        assert whole_column(load, name) == frame[name][:400].tolist()


def test_pyarrow(file, frame):
    options = {
        "read_options": pacsv.ReadOptions(skip_rows_after_names=100),
        "convert_options": pacsv.ConvertOptions(include_columns=["id", "city"]),
    }
    load = describe(pacsv.read_csv, file, **options)
    assert_stands_for(load, pacsv.read_csv(file, **options))
    assert whole_column(load, "city") == frame["city"][100:].tolist()
    assert options["read_options"].skip_rows_after_names == 100
