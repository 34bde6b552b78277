"""The check of a figure on a much larger sample."""

from unittest import mock

import numpy as np
import pytest
from forecasts import MB, forecast, notebook

from memguard.records import Budget

BUDGET = Budget(1000 * MB, 0, 1000 * MB, "a test")
LIBRARY = """
import numpy as np

def in_blocks(rows):
    return np.ones((min(len(rows), 20_000), 100)).sum()

def at_once(rows):
    return np.ones((len(rows), 100)).sum()

def after_a_point(rows):
    return np.ones((len(rows), 100 if len(rows) > 15_000 else 20)).sum()
"""


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "summing.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    with mock.patch("memguard.fixes.find_fixes", return_value=()):
        yield notebook("import summing", rows=np.ones(4_000_000))


def test_a_figure_that_holds_refuses_the_cell(namespace):
    result = forecast("summing.at_once(rows)", namespace, budget=BUDGET)
    assert (result.verdict, result.notes) == ("exceeds", ())
    assert result.peak / MB == pytest.approx(3200, rel=0.05)


def test_working_memory_that_levels_off_refuses_nothing(namespace):
    result = forecast("summing.in_blocks(rows)", namespace, budget=BUDGET)
    assert result.verdict != "exceeds"
    assert result.peak < 500 * MB
    assert "Small samples misled" in result.notes[0]


def test_the_larger_sample_is_believed_and_the_range_widened(namespace):
    result = forecast("summing.after_a_point(rows)", namespace, budget=BUDGET)
    assert result.verdict == "exceeds"
    assert result.low < 3200 * MB < result.high
    assert result.high > 1.4 * result.peak


def test_an_unchecked_extension_refuses_nothing(namespace):
    with mock.patch("memguard.rehearsal.runs.check._largest_step", return_value=0):
        code = "words = [str(n) for n in range(10**8)]"
        result = forecast(code, namespace, budget=BUDGET)
        assert (result.verdict, result.peak > BUDGET.free) == ("tight", True)
        assert forecast("x = np.ones(10**9)", namespace, budget=BUDGET).verdict == "exceeds"
    assert forecast(code, namespace, budget=BUDGET).verdict == "exceeds"
