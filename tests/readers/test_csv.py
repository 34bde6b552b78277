import gzip
import io
import warnings

import numpy as np
import pandas as pd
import pytest
from readers.samples import WORDS, assert_same, assert_same_outcome, joined, pick, unheard

from memguard import settings
from memguard.readers import chunks, csv_stream, progress, read_csv, read_many

FIELDS = {
    "int": lambda r: str(r.integers(-99, 99)),
    "float": lambda r: f"{r.random():.3f}",
    "bool": lambda r: pick(r, ["True", "False"]),
    "text": lambda r: '"' + pick(r, WORDS).replace('"', '""') + '"',
    "null": lambda r: pick(r, ["", "NA"]),
    "day": lambda r: f"{r.integers(1, 13):02}/{r.integers(1, 13):02}/2021",
    "late day": lambda r: f"{r.integers(13, 28)}/{r.integers(1, 13):02}/2021",
    "instant": lambda r: f"2021-03-{r.integers(10, 28)} 04:05:06+01:00",
}
DATES = ["day", "late day", "instant", "null", "text"]


def write_random(rng, path, rows, kinds, padding=0):
    """Five columns that may each change type part of the way down."""
    columns = []
    for _ in range(5):
        early, late = pick(rng, kinds), pick(rng, kinds)
        turn = pick(rng, [rows, rows - 1, rows // 2, 1])
        columns.append([FIELDS[early if k < turn else late](rng) for k in range(rows)])
    lines = [",".join([*"abcde", *(f"p{k}" for k in range(padding)), "n"])]
    lines += [
        ",".join(row) + "," * padding + f",{k}" for k, row in enumerate(zip(*columns, strict=True))
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def check(path, options, lean_loads):
    want = assert_same_outcome(
        lambda: read_csv(path, **options), lambda: pd.read_csv(path, **options)
    )
    if lean_loads:
        with unheard():
            pieces = chunks(path, rows=len(want) // 3 + 1, reader=pd.read_csv, **options)
            assert_same(joined(pieces, want), want, index_type=False)
    return bool(lean_loads)


@pytest.mark.parametrize("seed", range(16))
def test_types_that_change_between_pandas_own_pieces(seed, tmp_path, lean_loads):
    # So many columns make pandas infer types from 256 rows at a time.
    rng = np.random.default_rng(seed)
    path = write_random(rng, tmp_path / "t.csv", 600, list(FIELDS)[:5], padding=2050)
    options = pick(
        rng, [{}, {}, {"dtype_backend": "numpy_nullable"}, {"nrows": 530}, {"index_col": "n"}]
    )
    assert check(path, {"usecols": [*"abcde", "n"], **options}, lean_loads)


def test_categories_keep_pandas_order(tmp_path, lean_loads):
    rng = np.random.default_rng(0)
    path = tmp_path / "t.csv"
    header = ",".join(f"p{k}" for k in range(2050))
    words = [pick(rng, "zy" if k < 300 else "abz") for k in range(600)]
    path.write_text("\n".join([header, *(word + "," * 2049 for word in words)]))
    assert check(path, {"usecols": ["p0", "p1"], "dtype": "category"}, lean_loads)


OPTIONS = [
    {},
    {"index_col": "n"},
    {"index_col": ["n", "a"]},
    {"index_col": 0},
    {"header": None, "skiprows": 1},
    {"header": 0, "names": list("vwxyz")},
    {"header": [0, 1]},
    {"usecols": ["d", "b"], "nrows": 19},
    {"dtype": str},
    {"dtype": {"a": "category", "n": "int16"}},
    {"dtype": {"n": pd.CategoricalDtype([9, 3, 1])}},
    {"dtype_backend": "numpy_nullable"},
    {"dtype_backend": "pyarrow"},
    {"converters": {"a": len}},
    {"na_values": ["True"], "keep_default_na": False},
    {"skiprows": lambda k: k > 0 and k % 3 == 0},
]


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("engine", [{"low_memory": False}, {"engine": "python"}], ids=["c", "py"])
def test_options_with_whole_column_inference(options, engine, tmp_path, small_pieces, lean_loads):
    lean = 0
    for seed in range(6):
        rng = np.random.default_rng([seed, OPTIONS.index(options)])
        kinds = pick(rng, [["int", "float", "null", "text"], ["bool", "null", "text"]])
        lean_loads.clear()
        path = write_random(rng, tmp_path / "t.csv", 30, kinds if seed else ["text"])
        lean += check(path, {**options, **engine}, lean_loads)
    assert lean


@pytest.mark.parametrize("seed", range(30))
def test_dates_take_the_format_of_the_first(seed, tmp_path, small_pieces, lean_loads):
    rng = np.random.default_rng(seed)
    path = write_random(rng, tmp_path / "t.csv", 30, DATES)
    options = pick(
        rng,
        [
            {"parse_dates": list("abcde")},
            {"parse_dates": list("abcde"), "dayfirst": True},
            {"parse_dates": [0, 2]},
            {"parse_dates": [1, 3], "usecols": [1, 2, 3, 4]},
            {"parse_dates": True, "index_col": 0},
            {"parse_dates": ["a", "b"], "index_col": "b"},
            {"parse_dates": ["a", "b"], "date_format": "%d/%m/%Y"},
        ],
    )
    assert check(path, {**options, "low_memory": False}, lean_loads)


def test_mixed_types_warn_at_the_callers_line(tmp_path, small_pieces):
    (path := tmp_path / "t.csv").write_text("zip\n" + "1\n" * 8 + "x\n")
    with pytest.warns(pd.errors.DtypeWarning, match=r"\(zip\) have mixed types") as caught:
        read_csv(path)
    assert [warning.filename for warning in caught] == [__file__]


def test_compressed_and_open_files(tmp_path, small_pieces, lean_loads):
    text = "a,b\n" + "1,2\n" * 20 + "x,3\n"
    want = pd.read_csv(io.StringIO(text))
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert_same(read_csv(tmp_path / "t.csv.gz", low_memory=False), want)
    for opened in io.StringIO("skip\n" + text), io.BytesIO(f"skip\n{text}".encode()):
        opened.readline()
        assert_same(read_csv(opened, low_memory=False), want)
        assert not opened.closed
    assert len(lean_loads) == 3


def test_an_open_file_is_rewound_for_pandas(small_pieces, lean_loads):
    text = "a\n" + "1\n" * 8 + "True\n"
    assert_same(read_csv(io.StringIO(text), low_memory=False), pd.read_csv(io.StringIO(text)))
    assert not lean_loads


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (None, {}),
        ("", {}),
        ("a,b\n", {}),
        ("a,b\n", {"index_col": 0, "parse_dates": ["b"]}),
        ("a,b\n", {"dtype": "category"}),
        ("a,a\n1,2\n", {}),
        ("a,b\n0,1,2\n1,3,4\n", {}),
        ("a,b\n1,2\n3,4\n5,6\n7,8,9\n", {}),
        ('a,b\n1,"2\n', {}),
        ("a,b\n1,x\n", {"dtype": int}),
        ("a,b\n1,2\n", {"usecols": ["c"]}),
        ("a,b\n1,2\n", {"parse_dates": ["c"]}),
        ("a,b\n1,2\n", {"seperator": ";"}),
        ("a,b\n1,2\n", {"nrows": 0}),
        ("a,b\n1,2\n", {"engine": "pyarrow"}),
        ("a,b\n1,2\n3,4\n", {"skipfooter": 1}),
        ("a::b\n1::2\n", {"sep": "::"}),
    ],
)
def test_edges_and_errors_are_pandas_own(text, options, tmp_path):
    if text is not None:
        (tmp_path / "t.csv").write_text(text)
    path = tmp_path / "t.csv"
    assert_same_outcome(lambda: read_csv(path, **options), lambda: pd.read_csv(path, **options))


def test_chunksize_gives_pandas_reader(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\n1\n2\n3\n")
    with read_csv(path, chunksize=2) as reader:
        assert [len(chunk) for chunk in reader] == [2, 1]


def test_long_lines_make_smaller_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_stream, "PIECE_TEXT", 10_000)
    (path := tmp_path / "t.csv").write_text("a\n" + ("x" * 999 + "\n") * 50)
    assert max(map(len, csv_stream.CsvStream(path, {}).frames())) <= 11
    assert_same(read_csv(path), pd.read_csv(path))


def test_a_wide_result_is_not_fragmented(tmp_path):
    pd.DataFrame([[1, 0.5, "x"] * 110]).to_csv(path := tmp_path / "t.csv", index=False)
    frame = read_csv(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        frame["new"] = 1
        frame.iloc[0, 0] = 7
    assert frame.iloc[0, 0] == 7


@pytest.mark.parametrize("seed", range(12))
def test_many_files_join_as_in_pandas(seed, tmp_path, small_pieces):
    rng = np.random.default_rng(seed)
    kinds = ["int", "float", "null", "text"]
    paths = [write_random(rng, tmp_path / f"{k}.csv", pick(rng, [0, 9, 20]), kinds) for k in "abc"]
    with unheard():
        want = pd.concat([pd.read_csv(path) for path in paths])
        assert_same(read_many(paths, pd.read_csv, low_memory=False), want)
        pieces = chunks(paths, rows=6, reader=pd.read_csv, low_memory=False)
        if len(want):
            assert_same(joined(pieces, want), want, index_type=False)


def test_progress_shows_only_for_a_long_load(tmp_path, monkeypatch, capsys, small_pieces):
    (path := tmp_path / "trips.csv").write_text("a\n" + "1\n" * 30)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    read_csv(path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    read_csv(path)
    assert "trips.csv: 100%" in capsys.readouterr().err
    read_many([path, path], pd.read_csv)
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert "trips.csv" not in shown
    monkeypatch.setitem(settings.configured, "progress", False)
    read_csv(path)
    assert capsys.readouterr().err == ""


def test_semicolons_are_told_from_decimal_commas_in_a_long_file(tmp_path):
    path = tmp_path / "german.csv"
    path.write_text("a;b;c;d;e;f;g\n" + "1;2;3;4;1,5;2,5;x\n" * 20_000)
    with pytest.warns(pd.errors.ParserWarning, match="sep=';', decimal=','"):
        read_csv(path)
