"""Cells that have run before, in a real kernel. A rehearsal can't size work in a thread."""

import pytest

MB = 10**6
SETUP = """
import os, threading, time, weakref, memguard, numpy as np, pandas as pd
def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
def take(size):
    in_thread(lambda: (np.ones(size, np.uint8), time.sleep(0.2)))
"""


@pytest.fixture(scope="module")
def kernel(module_kernel):
    module_kernel.must(SETUP)
    return module_kernel


def run(kernel, cell, flags=""):
    return kernel.run(f"%%memguard --rehearse 20 {flags}\n{cell}")


def forecast(kernel, cell, limit=None):
    return kernel.value(f"memguard.forecast({cell!r}, limit={limit!r}).to_dict()")


def assert_recalled(result, megabytes):
    assert (result["verdict"], result["from_earlier_run"]) == ("fits", True), result
    assert result["peak"] / MB == pytest.approx(megabytes, abs=10)
    assert result["low"] <= megabytes * MB <= result["high"]


def test_an_unknown_cell_gets_the_figure_of_its_last_run(kernel):
    kernel.must("rows = np.ones(1000)")
    cell = "take(len(rows) * 60_000)"
    assert "could not be sized" in run(kernel, cell, "--dry-run").card
    assert run(kernel, cell).ok
    card = run(kernel, f"# Again.\n{cell}\n", "--dry-run").card
    assert "needs about" in card and "from an earlier run on inputs of the same size" in card
    assert "could not be sized" not in card
    kernel.must("rows = np.zeros(1000)")
    assert_recalled(forecast(kernel, cell), 60)
    # Nothing shows that these rows are like the others.
    assert forecast(kernel, cell, "+30MB")["verdict"] == "tight"
    kernel.must("rows = np.ones(2000)")
    assert forecast(kernel, cell)["verdict"] == "unknown"


def test_the_always_on_mode_records_and_recalls(kernel):
    cell = "take(len(os.sep) * 9000 * len(os.sep * 9000))"
    kernel.must("%memguard on --rehearse 20")
    kernel.must(cell)
    assert kernel.report()["forecast"] is None
    kernel.must("%memguard on --limit +150MB --rehearse 20")
    kernel.must(cell)
    report = kernel.report()
    kernel.must("%memguard off")
    assert_recalled(report["forecast"], 81)


def test_a_run_that_failed_is_only_a_lower_bound(kernel):
    cell = "take(70_000_000)\nint('x')"
    assert run(kernel, cell).error == "ValueError"
    result = forecast(kernel, cell)
    assert (result["verdict"], result["from_earlier_run"]) == ("unknown", False)
    assert result["peak"] / MB == pytest.approx(70, abs=10)


def test_an_import_is_not_counted_again(kernel):
    kernel.must("""
        os.mkdir("heavy")
        open("heavy/__init__.py", "w").write("table = b'x' * 40_000_000")
        """)
    cell = "in_thread(lambda: __import__('heavy'))"
    assert run(kernel, cell).ok
    assert forecast(kernel, cell)["low"] == 0


def test_old_outputs_are_allowed_for(kernel):
    cell = "first = np.ones(6_000_000)\nsecond = first + 1"
    assert run(kernel, cell).ok
    assert_recalled(forecast(kernel, cell), 48)
    assert run(kernel, cell).ok
    kernel.must("del first, second")
    assert_recalled(forecast(kernel, cell), 96)


def test_the_record_gives_way_to_other_keys(kernel):
    table = "left = pd.DataFrame({{'k': np.arange(20_000) % {}, 'v': 1.0}})"
    cell = "print(len(left.merge(left, on='k')))"
    kernel.must(table.format(20_000))
    assert run(kernel, cell).ok
    kernel.must(table.format(10))
    result = forecast(kernel, cell)
    assert result["peak"] > 500 * MB and not result["from_earlier_run"]


def test_a_cell_that_is_refused_on_its_record_still_gets_fixes(kernel):
    cell = "parts = [np.ones(500_000) for _ in range(15)]\nwhole = np.stack(parts)\ndel parts"
    assert run(kernel, cell).ok
    kernel.must("del whole")
    assert run(kernel, cell, "--limit +40MB").error == "MemoryLimitError"
    result = kernel.report()["forecast"]
    assert (result["verdict"], result["from_earlier_run"]) == ("exceeds", True)
    assert result["fixes"]


def test_no_value_is_kept_alive(kernel):
    kernel.must("given = np.ones(10)\ndef double(): return given * 2")
    assert run(kernel, "made = double()").ok
    kernel.must("alive = [*map(weakref.ref, (given, made, double))]\ndel given, made, double")
    assert kernel.value("[reference() is None for reference in alive]") == [True] * 3
