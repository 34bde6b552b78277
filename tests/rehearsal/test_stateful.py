"""Functions that are slow, or keep something as they go, in loops and in pandas' `apply`."""

import numpy as np
import pytest
from forecasts import MB, assert_peak, forecast, notebook, unknown_steps

from memguard.rehearsal.loops.growth import Curve
from memguard.rehearsal.measuring.untraced import Untraced
from memguard.rehearsal.runs import sample_sizes

SETUP = """
import functools, os, time
rng = np.random.default_rng(0)
keys = pd.Series(rng.integers(0, 50_000, 2_000_000))
texts = [f"a{n} b{n} c{n % 7}" for n in range(200_000)]
memo, log = {}, []

def remembered(key):
    if key not in memo:
        memo[key] = bytes(4000)
    return len(memo[key])

@functools.lru_cache(maxsize=10_000)
def cached(key):
    return bytes(10_000)

def logged(text):
    log.append(bytes(1000))
    return 1

class Splitter:
    def __init__(self):
        self.lexicon = {}

    def __call__(self, text):
        for word in text.split():
            self.lexicon.setdefault(word, bytes(400))
        return 1

splitter = Splitter()

def slow(key):
    time.sleep(0.5)
    sum(range(100_000))
    return bytes(100)

def with_files(key):
    with open("calls.log", "a") as file:
        file.write(f"{key}\\n")
    path = f"cache-{key % 3}.bin"
    if os.path.exists(path):
        return open(path, "rb").read()
    with open(path, "wb") as file:
        file.write(bytes(100))
    return bytes(100)
"""


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "megabytes", "holder"),
    [
        ("sizes = keys.apply(remembered)", 447, "memo"),
        ("sizes = [remembered(key) for key in keys]", 290, "memo"),
        ("for key in keys:\n    cached(key)", 102, "cached"),
        ("for text in texts:\n    logged(text)", 210, "log"),
        ("for one in map(splitter, texts):\n    pass", 215, "splitter.lexicon"),
        ("ones = [splitter(text) for text in texts]", 215, "splitter.lexicon"),
        ("ones = pd.Series(texts).map(lambda text: splitter(text))", 225, "splitter.lexicon"),
        (
            "seen, found = {}, []\nfor key in keys:\n    if key not in seen:\n"
            "        seen[key] = bytes(4000)\n    found.append(seen[key])",
            225,
            "seen",
        ),
    ],
)
def test_what_a_function_keeps_is_sized_and_named(namespace, cell, megabytes, holder):
    result = forecast(cell, namespace)
    assert_peak(result, megabytes, within=0.25)
    assert any(f"`{holder}` keeps" in step.cause for step in result.steps), result
    assert not namespace["memo"] and not namespace["splitter"].lexicon


@pytest.mark.parametrize("function", ["slow", "with_files"])
def test_a_function_that_waits_or_writes_is_sized(namespace, function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = forecast(f"blobs = keys.apply({function})", namespace)
    assert result.verdict == "fits" and 270 * MB < result.peak < 520 * MB, result
    assert not list(tmp_path.iterdir())


@pytest.fixture
def stray_pages(monkeypatch):
    """Resident memory seems a megabyte or two higher, as holes in the heap can make it."""
    monkeypatch.setattr(Untraced, "end", lambda self, start, peak: 1.2 * peak)
    monkeypatch.setattr(sample_sizes, "checked", lambda runs, *_: runs[-1].findings)


def test_stray_pages_are_not_counted_for_each_row(namespace, stray_pages):
    assert_peak(forecast("blobs = keys.apply(lambda key: bytes(100))", namespace, seconds=30), 440)


def test_stray_pages_leave_the_truth_in_the_range(stray_pages):
    namespace = notebook("from scipy import ndimage\nimage = np.ones((1_000_000, 20))")
    result = forecast("smooth = ndimage.uniform_filter(image)", namespace, seconds=30)
    assert result.low < 165 * MB and result.high > 340 * MB, result


@pytest.mark.parametrize(
    ("body", "seconds", "reason"), [("os.abort()", 6, "crashed"), ("while True: pass", 0.5, "time")]
)
def test_a_function_that_crashes_or_hangs_is_unknown(body, seconds, reason):
    namespace = notebook(f"import os\nkeys = pd.Series(range(10**6))\ndef bad(key):\n    {body}")
    (step,) = unknown_steps(forecast("keys.apply(bad)", namespace, seconds=seconds))
    assert reason in step.basis


def test_files_behind_bare_names_are_weighed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    for number in range(60):
        with open(tmp_path / "parts" / f"{number}.bin", "wb") as file:
            file.truncate(1_500_000 if number < 50 else 30_000_000)
    cell = """
        blobs = []
        for name in names:
            with open(os.path.join("parts", name), "rb") as file:
                blobs.append(file.read())
    """
    namespace = notebook("import os\nnames = [f'{n}.bin' for n in range(60)]")
    assert_peak(forecast(cell, namespace), 375, within=0.2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.zipf(1.2, n),
        lambda rng, n: rng.integers(0, 100_000, n),
        lambda rng, n: rng.integers(0, 10**15, n),
    ],
    ids=["long tail", "used up", "all new"],
)
def test_more_items_give_a_narrower_range_around_the_truth(draw):
    drawn = draw(np.random.default_rng(1), 2_000_000)
    firsts = np.sort(np.unique(drawn, return_index=True)[1])
    widths = []
    for seen in (20_000, 500_000):
        marks = np.geomspace(100, seen, 40).round()
        amount = Curve.of_keys(marks, np.searchsorted(firsts, marks)).at(len(drawn))
        assert amount.low * 0.97 <= len(firsts) <= amount.high * 1.03
        widths.append(amount.high / amount.low)
    assert widths[1] < widths[0] and widths[1] < 1.3
