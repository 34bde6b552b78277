"""The fixes that spill, and the diagnosis that follows a stop."""

import textwrap

import pytest

from memguard import forecasting, spilling
from memguard.records import Budget
from memguard.settings import DefaultSeconds

MB = 10**6
ON_DISK = "Run it on disk"
LIMIT = "%%memguard --limit +100MB --rehearse 10\n"
# A rehearsal makes no call through ctypes, so the size is unknown.
HIDDEN = "import ctypes\nn = ctypes.c_long(30_000_000).value\n"


def fixes_for(cell, free=100 * MB):
    import numpy as np

    budget, seconds = Budget(free + 1, 1, free, "a test"), DefaultSeconds(10)
    forecast = forecasting.forecast_cell(
        textwrap.dedent(cell).lstrip(), {"np": np}, budget, rehearse=seconds
    )
    return {fix.title: fix for fix in forecast.fixes}


def first_fix(kernel):
    return kernel.report()["forecast"]["fixes"][0]


def test_a_refused_cell_finishes_with_its_fix_as_promised(kernel):
    cell = "a = np.arange(15_000_000) / 2\nb = np.sort(a[::-1])\nb.sum()"
    assert "%memguard fix 1" in kernel.run(LIMIT + cell).card
    fix = first_fix(kernel)
    assert (fix["title"], fix["exact"], fix["fits"]) == (ON_DISK, True, True)
    assert "MB of disk" in fix["caveat"] and "slower" in fix["caveat"]
    assert "56249996250000" in kernel.must(LIMIT + fix["code"]).shown
    report = kernel.report()
    assert report["forecast"]["verdict"] == "fits" and report["forecast"]["on_disk"] > 150 * MB
    assert report["peak"] < fix["peak"] + 20 * MB


def test_a_fix_from_the_function_keeps_its_limit(kernel):
    call = "memguard.forecast('a = np.ones(30_000_000)', limit='+100MB')"
    kernel.must(kernel.value(f"{call}.fixes[0].code"))
    assert kernel.value("on_disk()") == pytest.approx(240, abs=1)


def test_the_flag_fix_takes_it(kernel):
    kernel.must("%%memguard --limit +100MB --rehearse 10 --fix\na = np.ones(30_000_000)")
    assert kernel.report()["applied_fix"]["title"] == ON_DISK


def test_text_stays_as_it_was_and_a_last_value_is_shown():
    fix = fixes_for('''
        import math
        text = """one
          two"""
        # Large.
        np.ones(10**8).sum()
        ''')[ON_DISK]
    assert fix.code == textwrap.dedent('''\
        import math
        import memguard
        with memguard.spill():
            text = """one
          two"""
            # Large.
            result = np.ones(10**8).sum()
        result
        ''')


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        ("-a", "    result = -a\nresult"),
        ("a.shape", "(10**8)\na.shape"),
        ("b = 1; a.sum()", "    b = 1; result = a.sum()\nresult"),
        ("a.sum();", "    a.sum();"),
    ],
)
def test_only_a_light_last_line_stays_outside(last, ending):
    assert fixes_for(f"a = np.ones(10**8)\n{last}")[ON_DISK].code.endswith(ending)


def test_it_is_not_offered_where_a_block_would_be_invalid():
    assert ON_DISK not in fixes_for("a = np.ones(10**8)\nglobal a")


@pytest.mark.parametrize(
    "cell",
    [
        "rows = [{'n': n} for n in range(3_000_000)]",
        "rows = np.arange(10_000_000).tolist()",
        "rows = [np.ones(100) for _ in range(1_000_000)]",
    ],
)
def test_it_is_not_offered_for_small_objects(cell):
    assert ON_DISK not in fixes_for(cell)


def test_it_is_offered_for_many_large_arrays():
    assert fixes_for("rows = [np.ones(100_000) for _ in range(1000)]")[ON_DISK].fits


def test_a_likely_mistake_is_mended_first():
    titles = list(fixes_for("a = np.ones((10_000, 1))\nb = np.ones(10_000)\nerror = a - b"))
    assert titles[:2] == ["Match the shapes", ON_DISK]


def test_a_rewrite_that_changes_the_result_comes_after_it(kernel):
    kernel.must("import scipy.sparse\nwords = scipy.sparse.eye(20_000, 5_000, format='csr')")
    kernel.run(LIMIT + "X = words.toarray()")
    titles = [fix["title"] for fix in kernel.report()["forecast"]["fixes"]]
    assert titles[:2] == [ON_DISK, "Keep it sparse"]


def test_it_does_not_fit_on_a_small_disk(monkeypatch):
    monkeypatch.setattr(spilling, "disk_room", lambda: 200 * MB)
    fix = fixes_for("a = np.ones(10**8)")[ON_DISK]
    assert not fix.fits and "only 200 MB is free" in fix.caveat


def test_many_arrays_are_not_taken_for_objects():
    cell = "kept = []\nfor _ in range(10_000):\n    kept.append(np.ones(10**8))"
    fix = fixes_for(cell, free=1000 * MB)[ON_DISK]
    assert fix.peak == pytest.approx(spilling.allowance(1000 * MB), abs=20 * MB)


@pytest.mark.parametrize("length", [10**6, 10**8])
def test_it_is_not_said_to_fit_a_loop_that_never_ends(length):
    cell = f"kept = []\nwhile True:\n    kept.append(np.ones({length}))"
    fix = fixes_for(cell, free=1000 * MB)[ON_DISK]
    assert not fix.fits and "never ends fills the disk" in fix.caveat


def test_a_system_that_swaps_says_so_instead(monkeypatch, capsys):
    import memguard

    monkeypatch.setattr(spilling, "swaps_by_itself", lambda: True)
    assert ON_DISK not in fixes_for("a = np.ones(10**8)")
    memguard.spill([])
    with memguard.spill() as run:
        pass
    assert "by itself" in capsys.readouterr().out and "by itself" in run.report.notes[0]


def test_an_unused_variable_is_moved_to_make_room(kernel):
    kernel.must("old = np.ones(25_000_000)\nused_here = np.ones(25_000_000)")
    kernel.run(LIMIT + "new = used_here * 2")
    fix = first_fix(kernel)
    assert fix["code"].endswith("memguard.spill(old)\nnew = used_here * 2") and fix["exact"]
    kernel.must(LIMIT + fix["code"])
    assert kernel.value("[old.sum(), new.sum()]") == [25e6, 5e7]


@pytest.mark.parametrize(
    ("mode", "header", "line"),
    [("off", LIMIT, 5), ("on --limit +100MB", "", 4), ("on --limit +100MB", "%%time\n", 5)],
)
def test_a_stop_is_followed_by_a_fix_from_what_it_measured(kernel, mode, header, line):
    kernel.must(f"%memguard {mode}")
    result = kernel.run(f"{header}{HIDDEN}first = np.ones(n // 10)\nsecond = np.ones(n)")
    report = kernel.value("memguard.last_report().to_dict()") if mode == "off" else None
    assert "Stopped" in result.card and f"line {line}  second = np.ones(n)" in result.card
    assert "`first` (24 MB)" in result.card and "also the lines that have run" in result.card
    assert "at least" in result.card and ON_DISK in result.card
    assert report is None or report["forecast"]["fixes"][0]["fits"]
    code = kernel.must("%memguard fix").reply["payload"][0]["text"]
    kernel.must(code)
    assert kernel.value("second.sum()") == 3e7


def test_a_stop_in_small_objects_is_offered_no_disk(kernel):
    result = kernel.run(f"{LIMIT}{HIDDEN}rows = []\nfor i in range(n): rows.append(str(i))")
    assert "Stopped" in result.card and "`del rows`" in result.card and ON_DISK not in result.card


def test_deleting_a_view_is_not_said_to_free_anything(kernel):
    kernel.must("whole = np.ones(10_000_000)")
    result = kernel.run(f"{LIMIT}{HIDDEN}part = whole[1:]\nmore = np.ones(n)")
    assert "Stopped" in result.card and "del part" not in result.card
