"""What is unknown is named, what is harmless isn't, and the verdict follows from the range."""

import json

import numpy as np  # noqa: F401 (forecast() finds it among this module's globals)
import pytest
from forecasts import MB, assert_peak, forecast, notebook, unknown_steps

import memguard
from memguard.records import Budget


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return notebook("frame = pd.DataFrame({'x': np.arange(500_000.0)})")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("!ls", "runs a program"),
        ("%run other.py", "IPython magic"),
        ("%%bash\nls", "IPython magic"),
        ("import subprocess\nsubprocess.run(['true'])", "runs a program"),
        ("pd.read_csv('http://127.0.0.1:9/table.csv')", "download"),
        (
            "frame.to_csv('out', mode='a')\npd.read_csv('out')",
            "a file that the cell writes",
        ),
        ("pd.read_parquet('missing.parquet')", "can't be read"),
        (
            "import multiprocessing\nmultiprocessing.Process(target=print)",
            "other threads or processes",
        ),
        ("if frame.x.max() > 499_998:\n    big = pd.concat([frame] * 500)", "a sample may not"),
        (
            "a = []\nfor i in range(10**5):\n    a.append(np.ones(10**5))\n"
            "    if len(a) > 9000: a = []",
            "empties what it collects",
        ),
        ("a = []\nfor i in range(10**7):\n    if i > 10**6:\n        a.append(i)", "didn't reach"),
        ("await frame.fetch()", "awaits"),
        ("def deep(n):\n    return deep(n + 1)\ndeep(0)", "nested too deeply"),
        ("x = (", "valid Python"),
        ("x = 1\n" * 40_000, "longer than 200,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_step_that_cannot_be_sized_is_named(namespace, code, reason):
    result = forecast(code, namespace)
    assert result.verdict == "unknown"
    assert reason in unknown_steps(result)[0].basis
    assert unknown_steps(result)[0].peak is None


@pytest.mark.slow
@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(
    "line",
    [
        "print(frame.describe())",
        "import time; time.sleep(600)",
        "frame.to_parquet('out.parquet'); np.save('out', frame.values)",
        "with open('log.txt', 'w') as log:\n    log.write(str(len(frame)))",
        "import shutil; frame.to_csv('out.csv'); shutil.copyfile('out.csv', 'copy.csv')",
        "frame.x.hist(bins=10).set_title('x')",
        "%time small = frame.head()",
        "%matplotlib inline",
        "assert len(frame.x.unique()) == 123",
    ],
)
def test_output_plots_waits_and_saves_leave_a_cell_known(namespace, tmp_path, line, sealed):
    result = forecast(f"{line}\nbig = np.ones(10**8)", namespace, sealed=sealed)
    assert_peak(result, 800)
    assert not list(tmp_path.iterdir())


def test_the_lines_after_an_unknown_one_still_count(namespace):
    code = "files = %sx ls\ncount = len(files)\nbig = np.ones(10**8)"
    result = forecast(code, namespace)
    assert [step.peak is None for step in result.steps] == [True, True, False]
    assert result.steps[1].basis == "it needs `files`, which line 1 leaves unknown"
    assert forecast(code, namespace, budget=Budget(300 * MB, 0, 300 * MB, "")).verdict == "exceeds"


def test_a_cell_that_will_fail_early_is_not_refused_for_its_later_lines(namespace):
    code = "table = pd.read_csv('missing.csv')\nbig = np.ones(10**8)"
    assert forecast(code, namespace, budget=Budget(300 * MB, 0, 300 * MB, "")).verdict == "unknown"


@pytest.mark.parametrize(("free", "verdict"), [(1500, "fits"), (820, "tight"), (600, "exceeds")])
def test_the_verdict_follows_from_the_range(free, verdict):
    budget = Budget(free * MB, 0, free * MB, "a test")
    assert forecast("a = np.ones(10**8)", budget=budget).verdict == verdict


def test_slow_native_code_is_cut_off_and_the_earlier_lines_are_kept():
    result = forecast("a = np.ones(10**8)\nb = sum(range(10**12))", seconds=1)
    assert result.verdict == "unknown"
    assert result.steps[0].peak == pytest.approx(800 * MB, rel=0.05)
    assert "ran out" in result.steps[1].basis


def test_a_guarded_block_that_jumps_out_of_its_loop_ends_there():
    assert_peak(forecast("if True: continue\na = np.ones(10**8)"), 0)


def test_statements_on_one_line_are_one_step():
    (step,) = forecast("a = np.ones(10**8); b = a[:5]").steps
    assert step.peak == pytest.approx(800 * MB, rel=0.05)


def test_with_no_time_there_is_only_the_static_look(namespace):
    assert forecast("x = sorted([3, 1, 2])", namespace, seconds=0).verdict == "fits"
    assert forecast("y = frame * 2", namespace, seconds=0).verdict == "unknown"


@pytest.mark.parametrize(
    "code",
    [
        "a = np.ones((500, 500, 500))",
        "a = [0] * 1000 * 1000 * 100",
        "a = np.arange(0, 1, 1e-8)",
        "a = 'x'\nfor _ in range(30):\n    a = a + a",
        "a = np.ones(shape)",
        "a = np.ones(2 << 26)",
    ],
)
def test_small_numbers_that_multiply_are_not_taken_for_a_small_cell(code):
    result = forecast(code, notebook(shape=(500, 500, 500)))
    assert result.peak > 700 * MB or result.verdict == "unknown"


def test_forecast_takes_the_callers_globals_and_counts_lines_as_the_editor_does():
    result = memguard.forecast("%%memguard\n\nones = np.ones(10**8)", limit="+100MB")
    assert (result.verdict, result.steps[0].line) == ("exceeds", 3)
    assert json.loads(json.dumps(result.to_dict()))["steps"][0]["code"] == "ones = np.ones(10**8)"
