"""A CSV read in threads gives what one parser gives: the same bits, types, warnings and errors."""

import math
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from lean.samples import assert_same, pick, unheard

from memguard.lean import csv_text, csv_threads, read_csv, read_many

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
    """Has three threads read files of any size. Gets their number at each piece they cut."""
    pieces = []
    up_to_each = csv_threads.ReadAhead._up_to_each

    def recorded(*args):
        for piece in up_to_each(*args):
            pieces.append(running())
            yield piece

    monkeypatch.setattr(csv_threads.ReadAhead, "_up_to_each", recorded)
    monkeypatch.setattr(csv_threads, "_address_room", lambda: math.inf)
    monkeypatch.setattr(csv_threads, "MIN_FILE_BYTES", 0)
    monkeypatch.setattr(csv_threads, "thread_count", lambda: 3)
    monkeypatch.setattr(csv_threads, "_EXTRA_SHARE", 1)
    monkeypatch.setattr(csv_threads, "_PARSER_A_FIELD", 0)
    monkeypatch.setattr(csv_threads, "release_unused", lambda: None)
    monkeypatch.setattr(csv_text, "_BLOCK", 200)
    return pieces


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
    floats = [frame.select_dtypes("float64").to_numpy(float, na_value=0) for frame in (got, want)]
    assert floats[0].tobytes() == floats[1].tobytes()


def compare_with_one_parser(path, options, monkeypatch):
    got, heard = outcome(read_csv, path, **options)
    with monkeypatch.context() as patch:
        patch.setattr(csv_threads, "thread_count", lambda: 1)
        want, said = outcome(read_csv, path, **options)
    assert_same_bits(got, want)
    assert heard == said


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_threads_change_nothing(options, tmp_path, small_pieces, threaded, monkeypatch):
    for seed in range(4):
        rng = np.random.default_rng([seed, OPTIONS.index(options)])
        path = awkward_file(rng, tmp_path / "t.csv", 50, faults=seed)
        compare_with_one_parser(path, options, monkeypatch)
    assert bool(threaded) == (options.get("on_bad_lines") != "warn")


@pytest.mark.parametrize("fault", FAULTS)
def test_an_odd_line_around_a_cut(fault, tmp_path, small_pieces, threaded, monkeypatch):
    lines = [b"a,b,c,d,n", *(b"1,x,-0,2.5,%d" % k for k in range(40))]
    for at in 2, 16, 17, 18:
        (path := tmp_path / "t.csv").write_bytes(b"\n".join([*lines[:at], fault, *lines[at:]]))
        compare_with_one_parser(path, {}, monkeypatch)


@pytest.mark.parametrize("seed", range(6))
def test_pandas_own_pieces_to_the_bit(seed, tmp_path, threaded, monkeypatch):
    # So many columns make pandas infer types from 256 rows at a time.
    monkeypatch.setattr(csv_text, "_BLOCK", 50_000)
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


def test_threads_retire_as_the_frame_grows(plain, small_pieces, threaded):
    assert_same(read_csv(plain), pd.read_csv(plain))
    assert (threaded[0], threaded[-1], running()) == (3, 1, 0)


def test_near_the_limit_one_parser_reads(plain, small_pieces, threaded, monkeypatch):
    monkeypatch.setattr(csv_threads, "_address_room", lambda: 10**6)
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
    def stopping(ahead):
        if ahead.position > 1000:
            raise error
        return 3

    monkeypatch.setattr(csv_threads.ReadAhead, "_lanes_allowed", stopping)
    with pytest.raises(error):
        read_csv(plain)
    assert (threaded[-1], running()) == (3, 0)


def test_without_threads_the_read_goes_on(plain, small_pieces, threaded, monkeypatch):
    starts, start = iter(range(2)), threading.Thread.start

    def scarce(thread):
        if next(starts, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", scarce)
    assert_same(read_csv(plain), pd.read_csv(plain))
