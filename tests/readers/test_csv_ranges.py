"""A CSV read in threads gives what one parser gives: the same bits, types, warnings and errors."""

import io
import itertools
import math
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from readers.samples import assert_same, pick, unheard

from memguard.readers import csv_by_arrow, csv_ranges, read_csv, read_many

FIELDS = {
    "int": lambda r: str(r.integers(-99, 99)),
    "zero": lambda r: pick(r, ["-0", "0", "-0.0", "007", "+1"]),
    "huge": lambda r: str(2 ** int(pick(r, [53, 62, 63, 64])) + int(r.integers(9))),
    "float": lambda r: repr(float(r.standard_normal() * 10.0 ** r.integers(-30, 30))),
    "null": lambda r: pick(r, ["", "NA", "nan"]),
    "bool": lambda r: pick(r, ["True", "false"]),
    "text": lambda r: pick(r, ["ash", "élan", '"b,c"', '"say ""x"""', '5" disk', " pad"]),
    "day": lambda r: f"2021-03-{r.integers(10, 28)}",
}
FAULTS = [
    b"",
    b"   ",
    b"# a remark",
    b"1,2",
    b"1,2,3,4,5,6,7",
    b'1,"two\nlines",3,4,5',
    b'1,"never closed,3,4,5',
    b"1,2,3,4,5\r6,7,8,9,10",
    b"1,caf\xe9,3,4,5",
    b"\xef\xbb\xbf1,2,3,4,5",
    b"a,b,c,d,n",
]
OPTIONS = [
    {},
    {"low_memory": False},
    {"columns": list("ndcba")},
    {"skiprows": -2},
    {"index_col": ["n", "a"]},
    {"index_col": False, "names": list("wxyz"), "header": 0},
    {"names": list("wxyz"), "skiprows": 2},
    {"header": None},
    {"header": [0, 1]},
    {"usecols": ["d", "a"]},
    {"dtype": str},
    {"dtype": {"a": "category", "b": "string", "n": "Int16"}},
    {"dtype": {"n": "int8", "a": float}},
    {"dtype_backend": "numpy_nullable"},
    {"dtype_backend": "pyarrow"},
    {"parse_dates": ["a"]},
    {"parse_dates": ["a"], "date_format": "ISO8601"},
    {"comment": "#", "on_bad_lines": "skip"},
    {"on_bad_lines": "warn"},
    {"skip_blank_lines": False, "na_filter": False},
    {"encoding": "utf-8-sig", "encoding_errors": "replace"},
    {"quoting": 3, "escapechar": "\\", "usecols": [0, 1]},
]


def running():
    return sum(thread.name.startswith("memguard-csv") for thread in threading.enumerate())


@pytest.fixture
def threaded(monkeypatch):
    """Has three threads read files of any size. Gets an entry for each range that they read."""
    ranges, read = [], csv_ranges.Ranges._read

    def recorded(*args):
        frame = read(*args)
        ranges.append(threading.current_thread().name)
        return frame

    monkeypatch.setattr(csv_ranges.Ranges, "_read", recorded)
    monkeypatch.setattr(csv_ranges, "address_room", lambda: math.inf)
    monkeypatch.setattr(csv_ranges, "MIN_FILE_BYTES", 0)
    monkeypatch.setattr(csv_ranges, "cores", lambda: 3)
    monkeypatch.setattr(csv_ranges, "release_unused", lambda: None)
    monkeypatch.setattr(csv_ranges, "_BLOCK", 200)
    return ranges


def awkward_file(rng, path, rows, faults, padding=0):
    """Columns that may change type part of the way down, and some lines that aren't a plain row."""
    columns = []
    for _ in range(4):
        early, late = pick(rng, FIELDS), pick(rng, FIELDS)
        turn = pick(rng, [rows, rows, rows - 1, rng.integers(rows)])
        columns.append([FIELDS[early if k < turn else late](rng) for k in range(rows)])
    lines = [",".join([*"abcdn", *(f"p{k}" for k in range(padding))]).encode()]
    for k, row in enumerate(zip(*columns, strict=True)):
        lines.append(f"{','.join(row)},{k}{',' * padding}".encode())
    for _ in range(faults):
        # Most of all where a piece begins or ends.
        at = pick(rng, [rng.integers(rows), 8 * rng.integers(rows // 8) + rng.integers(3)])
        lines.insert(at, pick(rng, FAULTS))
    newline, mark = pick(rng, [b"\n", b"\r\n"]), pick(rng, [b"", b"\xef\xbb\xbf"])
    path.write_bytes(mark + newline.join(lines) + newline * pick(rng, [0, 1, 1, 9]))
    return path


def outcome(read, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # of whatever is collected meanwhile
        try:
            result = read(*args, **options)
        except Exception as error:
            result = type(error), str(error)
    return result, {(warning.category, str(warning.message)) for warning in caught}


def assert_same_bits(got, want):
    if not isinstance(want, pd.DataFrame):
        assert got == want
        return
    assert_same(got, want)
    # Whether "-0" keeps its sign depends on the rows beside it, in pandas too.
    floats = [
        f.select_dtypes("float64").astype(float).fillna(0).to_numpy() + 0.0 for f in (got, want)
    ]
    assert floats[0].tobytes() == floats[1].tobytes()


def compare_with_one_parser(path, options, monkeypatch):
    got, heard = outcome(read_csv, path, **options)
    with monkeypatch.context() as patch:
        patch.setattr(csv_ranges, "cores", lambda: 1)
        want, said = outcome(read_csv, path, **options)
    assert_same_bits(got, want)
    assert heard == said


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_threads_change_nothing(options, tmp_path, small_pieces, threaded, monkeypatch):
    for seed in range(4):
        rng = np.random.default_rng([seed, OPTIONS.index(options)])
        path = awkward_file(rng, tmp_path / "t.csv", 50, faults=seed)
        compare_with_one_parser(path, options, monkeypatch)
    is_serial = options.get("on_bad_lines") == "warn" or options.get("header") == [0, 1]
    assert not (threaded and is_serial)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_odd_line_around_a_cut(fault, tmp_path, small_pieces, threaded, monkeypatch):
    lines = [b"a,b,c,d,n", *(b"1,x,-0,2.5,%d" % k for k in range(40))]
    for at in 2, 16, 17, 18:
        (path := tmp_path / "t.csv").write_bytes(b"\n".join([*lines[:at], fault, *lines[at:]]))
        compare_with_one_parser(path, {}, monkeypatch)
        got, want = (outcome(read, path, low_memory=False)[0] for read in (read_csv, pd.read_csv))
        if isinstance(want, tuple):
            assert got[0] is want[0]
        else:
            assert_same_bits(got, want)


@pytest.mark.parametrize("seed", range(6))
def test_pandas_own_pieces_to_the_bit(seed, tmp_path, threaded, monkeypatch):
    # So many columns make pandas infer types from 256 rows at a time.
    monkeypatch.setattr(csv_ranges, "_BLOCK", 50_000)
    monkeypatch.setattr(csv_ranges, "RANGE_BYTES", 50_000)
    rng = np.random.default_rng(seed)
    path = awkward_file(rng, tmp_path / "t.csv", 800, faults=seed % 2, padding=2050)
    with unheard():
        got, want = (read(path, usecols=range(5)) for read in (read_csv, pd.read_csv))
    assert_same_bits(got, want)
    assert threaded


@pytest.fixture
def plain(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{k},x\n" for k in range(400)))
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"index_col": "a"}, {"header": None, "skiprows": 1}, {"dtype": {"b": "category"}}],
)
def test_every_range_is_read_in_a_thread(options, plain, small_pieces, threaded):
    assert_same(read_csv(plain, **options), pd.read_csv(plain, **options))
    assert (len(threaded) % 50, running()) == (0, 0)
    assert threaded
    assert all(name.startswith("memguard-csv") for name in threaded)


@pytest.mark.parametrize("columns", [["b", "a"], ["b"], ["a", "b", "a"]])
def test_chosen_columns_keep_their_values(columns, plain, small_pieces, threaded):
    plain.write_text("a,b\n" + "".join(f"{k},{-k}\n" for k in range(400)))
    assert_same(read_csv(plain, columns=columns), pd.read_csv(plain)[columns])


@pytest.mark.parametrize(("nulls", "warns"), [(range(2, 10), False), (range(8, 16), True)])
def test_a_whole_piece_of_nulls_among_text_warns(
    nulls, warns, plain, small_pieces, threaded, monkeypatch
):
    plain.write_text("a,b\n" + "".join(f"{k},{'x' * (k not in nulls)}\n" for k in range(40)))
    monkeypatch.setattr(csv_ranges, "RANGE_BYTES", 4)
    compare_with_one_parser(plain, {}, monkeypatch)
    assert len(threaded) > 5
    assert bool(outcome(read_csv, plain)[1]) == warns


def test_more_rows_than_lines_in_the_last_range(plain, small_pieces, threaded):
    plain.write_bytes(plain.read_bytes() + b"1,x\r2,y\r3,z\n")
    assert_same(read_csv(plain), pd.read_csv(plain))


def test_columns_of_a_type_share_a_block_that_is_filled_in_place(tmp_path, small_pieces, threaded):
    lines = (f"{k},{k / 2},{k if k < 90 else ''},{-k},{k > 5}\n" for k in range(100))
    (path := tmp_path / "t.csv").write_text("a,b,late,d,e\n" + "".join(lines) + "\n\n")
    frame = read_csv(path)
    assert_same(frame, pd.read_csv(path))
    assert frame["late"].to_numpy().base is frame["a"].to_numpy().base
    frame.loc[3, "late"] = 0.5
    assert frame.loc[3].tolist() == [3, 1.5, 0.5, -3, False]


def test_equal_strings_are_one_object_as_in_pandas(plain, threaded, monkeypatch):
    plain.write_text("a,b\n" + "".join(f"{k},word{k % 50}\n" for k in range(400)))
    monkeypatch.setattr(csv_ranges, "RANGE_BYTES", 100)
    assert len(set(map(id, read_csv(plain, dtype={"b": object})["b"]))) == 50
    assert len(threaded) > 5


SPELLINGS = """0x1F 0X1f +1 -0 007 1. .5 +1.5 1e5 1E+5 1e 1e400 -1e400 1e-400 1d5 1_0 NAN nan +nan
-nan NaN nan(1) inf -Infinity INF NA N/A null None <NA> True false TRUE - . e ١٢"""
ODD_FIELDS = [
    *SPELLINGS.split(),
    *map(str, [2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64, 10**30, "0" * 20 + "1"]),
    *["", " ", " 1", "1 ", "\t1", " NA", '""', '"NA"', '"1"', '" 1"', '"a"b', '"a"b"c"', 'a"b'],
    *['"a""b"', '"a,b"', '"a\nb"', '"a\rb"', '"open', "a\0b", "\ufeffa", "\x0b1", "1\xa0"],
]


@pytest.mark.parametrize("column", range(3), ids=["integers", "floats", "text"])
@pytest.mark.parametrize("others", ["ordinary", "alike"])
def test_arrow_reads_as_pandas_does_or_declines(column, others):
    model = pd.read_csv(io.BytesIO(b"1,2.5,a\n"), header=None)
    parser, read = csv_by_arrow.ArrowParser(model, ","), 0
    for field, place in itertools.product(ODD_FIELDS, (0, 2)):
        rows = [["1", "2.5", "a"] for _ in range(3)]
        for row in rows if others == "alike" else [rows[place]]:
            row[column] = field
        text = "".join(",".join(row) + "\n" for row in rows).encode()
        if (got := parser.parse(text)) is not None:
            want, read = pd.read_csv(io.BytesIO(text), header=None), read + 1
            assert_same_bits(got, want.astype({1: float}) if want[1].dtype == "int64" else want)
    assert read > 10


def test_arrow_rounds_floats_as_pandas_does_or_declines():
    rng, read = np.random.default_rng(0), 0
    parser = csv_by_arrow.ArrowParser(pd.DataFrame({0: [1], 1: [0.5]}), ",")
    for digits, power, form in itertools.product(range(2, 20), range(-30, 20, 4), "fg"):
        numbers = rng.uniform(1, 10, 100) * 10.0**power
        text = "".join(f"1,{number:.{digits}{form}}\n" for number in numbers).encode()
        if (got := parser.parse(text)) is not None:
            want, read = pd.read_csv(io.BytesIO(text), header=None), read + 1
            assert got[1].tolist() == want[1].tolist()
    assert read > 100


def test_near_the_limit_one_parser_reads(plain, small_pieces, threaded, monkeypatch):
    monkeypatch.setattr(csv_ranges, "address_room", lambda: 10**6)
    assert_same(read_csv(plain), pd.read_csv(plain))
    assert not threaded


def test_two_byte_order_marks(plain, small_pieces, threaded):
    plain.write_bytes(2 * b"\xef\xbb\xbf" + plain.read_bytes())
    options = {"encoding": "utf-8-sig", "header": None, "dtype": str}
    assert_same(read_csv(plain, **options), pd.read_csv(plain, **options))


def test_many_files_are_read_in_threads(plain, small_pieces, threaded):
    assert_same(read_many([plain] * 2, pd.read_csv), pd.concat([pd.read_csv(plain)] * 2))
    assert len(threaded) == 100


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_stop_ends_the_threads(error, plain, small_pieces, threaded, monkeypatch):
    read = csv_ranges.Ranges._read

    def stopping(ranges, start, end):
        if start > 1000:
            raise error
        return read(ranges, start, end)

    monkeypatch.setattr(csv_ranges.Ranges, "_read", stopping)
    with pytest.raises(error):
        read_csv(plain)
    assert threaded
    assert not running()


def test_without_threads_the_read_goes_on(plain, small_pieces, threaded, monkeypatch):
    starts, start = iter(range(1)), threading.Thread.start

    def scarce(thread):
        if next(starts, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", scarce)
    assert_same(read_csv(plain), pd.read_csv(plain))
