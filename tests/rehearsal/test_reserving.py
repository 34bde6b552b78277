"""Reserving is not using, and a `MemoryError` that a cell catches is no reason to refuse it."""

import pytest
from forecasts import MB, forecast, notebook

from memguard.records import Budget

SETUP = """
import contextlib, lzma, mmap
ids = np.random.default_rng(0).integers(0, 1000, 2_000_000)
line = np.arange(2_000_000.0)
earlier = np.zeros(10**9, bool)

def count(ids):
    seen = np.zeros(10**9, bool)
    seen[ids] = True
    return int(seen[ids].sum())

def square_or_none(n):
    try:
        return np.ones((n, n))
    except (MemoryError, ValueError):
        return None
"""
TABLE = "a = np.zeros((100_000, 10_000))\n"


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "short.txt"
    path.write_text("hello")
    return notebook(SETUP, path=str(path))


@pytest.fixture
def judged(namespace, monkeypatch):
    monkeypatch.setattr("memguard.fixes.find_fixes", lambda *_: ())
    budget = Budget(160 * MB, 80 * MB, 80 * MB, "a test")
    return lambda code, **options: forecast(code, namespace, budget=budget, **options)


@pytest.mark.parametrize(
    "code",
    [
        "n = count(np.arange(5000))",
        "earlier[[1, 5, 10**8]] = True",
        TABLE + "for i in range(20):\n    a[i] = 1",
        "a = np.zeros((10_000, 100_000), order='F')\na[:, 0] = 1",
        "b = bytes(10**9)\nhead = b[:10]",
        "b = open(path, 'rb').read(2**27)",
        "b = open(path, 'rb', buffering=2**27).read()",
        "z = lzma.compress(b'hello' * 1000)",
    ],
)
def test_what_is_only_reserved_takes_nothing(judged, code):
    result = judged(code)
    assert result.verdict == "fits", result


@pytest.mark.parametrize(
    "code",
    [
        "n = count(ids)",
        "a = np.zeros(10**9)\nnp.add.at(a, ids, 1)",
        "a = np.zeros(10**9, int)\nfor i in ids:\n    a[i] += 1",
        "a = np.zeros((10, 10**8))\na[:, :100] = 1",
        TABLE + "a.put([1, 2], 3)",
        TABLE + "for i in range(20):\n    np.add(1, 1, out=a[i])",
        TABLE + "for i in range(len(a)):\n    a[i] = 1\n    if i > 500:\n        break",
        TABLE + "for epoch in range(50):\n    for i in range(50):\n        a[i] = epoch",
        "r = pd.Series(range(5)).apply(lambda n: np.zeros(10**9)[n])",
        "counts = np.bincount([3, 10**9])",
        "blocks = [bytes(10**8) for _ in range(500)]",
        "m = mmap.mmap(-1, 2**32)\nm[:3] = b'abc'",
        "b = open(path, 'rb').read(2**30)",
        "z = lzma.compress(b'hello' * 1000, preset=9)",
        "c = lzma.LZMACompressor()\nz = c.compress(b'hello') + c.flush()",
    ],
)
def test_what_may_stay_unwritten_refuses_no_cell(judged, code):
    result = judged(code)
    assert result.verdict != "exceeds", result


@pytest.mark.parametrize(
    "write",
    [
        "a[np.arange(len(a))] = 1",
        "for i in range(len(a)):\n    a[i] = 1",
        "for j in range(10_000):\n    a[:, j] = 1",
        "for i in range(0, len(a), 1000):\n    a[i : i + 1000] = 1",
        "a[ids] = 1\na[:] = 2",
    ],
)
def test_what_is_sure_to_be_written_does(judged, write):
    result = judged(TABLE + write)
    assert result.verdict == "exceeds", result
    assert result.low > 6000 * MB


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(
    "code",
    [
        "try:\n    a = np.ones((10**7, 10**7))\nexcept MemoryError:\n    a = np.ones(5)",
        "try:\n    a = np.zeros((10**7, 10**7))\nexcept:\n    a = np.zeros(5)\na[:] = 1",
        "try:\n    a = [0] * 10**14\nexcept Exception:\n    a = []",
        "try:\n    a = line[:, None] - line\nexcept MemoryError:\n    a = None",
        "try:\n    a = np.mgrid[:2000, :2000, :2000, :2000]\nexcept MemoryError:\n    a = None",
        "with contextlib.suppress(MemoryError):\n    a = bytearray(10**14)",
        "a = square_or_none(10**7)",
    ],
)
def test_a_cell_may_catch_what_the_system_would_raise(judged, code, sealed):
    result = judged(code, sealed=sealed)
    assert result.verdict == "unknown", result
    assert result.high < 40 * MB


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        # The system would give this much, and then kill the kernel for it.
        ("a = square_or_none(10_000)", 800),
        ("try:\n    a = np.ones(10**14)\nexcept MemoryError:\n    a = np.ones(10**8)", 800),
        ("try:\n    a = np.ones(10**14)\nexcept KeyError:\n    pass", 8e8),
        ("try:\n    a = np.ones(10**14)\nexcept Exception:\n    raise", 8e8),
    ],
)
def test_a_handler_excuses_nothing_else(judged, code, megabytes):
    result = judged(code)
    assert result.verdict == "exceeds", result
    assert result.peak / MB == pytest.approx(megabytes, rel=0.05)
