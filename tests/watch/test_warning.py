"""The trend in real runs. Its waits are cut to a quarter, so that these take seconds."""

import time

import pytest
from tqdm import tqdm

from memguard.watch.progress import Bars

# Leaks until it has been warned, however busy the machine is.
LEAK = """
import time
from memguard.watch import trend, trend_warnings
trend_warnings.EARLIEST_WARNING = trend.SHORTEST_SPAN = 1.5
held = []

def is_warned(run):
    return getattr(run.live().projection, "is_warning", False)

def leak(steps, is_warned):
    for _ in steps:
        held.append(b"x" * 400_000)
        time.sleep(0.02)
        if is_warned():
            return
"""


def test_a_script_is_warned_once_and_its_report_keeps_the_warning(script):
    lines = script(
        LEAK
        + """
from tqdm import tqdm
sys.stderr = sys.stdout
with guard("+500MB") as run:
    leak(tqdm(range(10_000), file=open(os.devnull, "w")), lambda: is_warned(run))
    time.sleep(0.7)
print(*run.report.notes)
"""
    ).splitlines()
    assert len(lines) == 2
    assert lines[0].startswith("memguard: memory is growing by ")
    assert "will reach the limit at about " in lines[0]
    assert lines[1].startswith("Memory grew steadily, by ")


def test_the_gauge_shows_the_warning_and_each_worker(kernel):
    kernel.must(
        LEAK
        + """
import subprocess, sys, memguard.notebook.live as live
drawn, draw = [], live.LiveScreen._draw
live.LiveScreen._draw = lambda self, card, **options: (
    draw(self, card, **options), drawn.append(card.gauge.is_warning)
)
WORKER = [sys.executable, "-c", "held = b'x' * 60_000_000; print(flush=True); input()"]
"""
    )
    result = kernel.must(
        "%%memguard --limit +650MB --rehearse 0\n"
        "workers = [subprocess.Popen(WORKER, stdin=-1, stdout=-1) for _ in 'ab']\n"
        "for worker in workers: worker.stdout.readline()\n"
        "leak(range(10_000), lambda: any(drawn))\n"
        "for worker in workers: worker.communicate(b'\\n')"
    )
    frame = next(str(m) for m in result.contents("update_display_data") if "Warning." in str(m))
    assert "if that goes on, it will reach the limit in " in frame
    for pid in kernel.value("[worker.pid for worker in workers]"):
        assert f"worker {pid}: </span>6" in frame
    assert "Memory grew steadily" in result.card
    assert result.stderr == ""


# Any cell is forecast to fit, in 60 MB at most.
FORECAST_FITS = """
import memguard, memguard.forecasting as forecasting
forecasting.forecast_cell = forecasting.forecast_if_near = lambda code, names, budget, **_: (
    memguard.Forecast(55 * 10**6, 50 * 10**6, 60 * 10**6, 0, "fits", (), (), budget)
)
"""


def test_a_forecast_that_fits_puts_the_warning_off_and_always_on_takes_it_back(kernel):
    kernel.must(LEAK + FORECAST_FITS + "%memguard on --limit +400MB")
    # The warning comes from another thread.
    kernel.must(
        "import threading, memguard.notebook.live as live\n"
        "shown, warn = threading.Event(), live.LiveScreen.warn\n"
        "live.LiveScreen.warn = lambda *arguments: (warn(*arguments), shown.set())"
    )
    result = kernel.must("leak(range(10_000), shown.is_set)")
    [warning] = result.contents("display_data")
    assert warning["data"]["text/plain"].startswith("Warning: memory is growing by ")
    assert (result.displays, result.stderr) == ([], "")
    report = kernel.report()
    assert report["peak"] > 60e6
    assert report["notes"] == []

    stopped = kernel.run(
        "shown.clear()\nleak(range(10_000), shown.is_set)\nwhile True: held.append(b'x' * 10**6)"
    )
    assert stopped.card.startswith("Stopped") and "Memory grew steadily" in stopped.card
    assert "Warning:" not in stopped.card


def test_the_outermost_bar_of_this_run_gives_the_progress(tmp_path):
    with open(tmp_path / "bars", "w") as file, tqdm(total=10, file=file):
        time.sleep(0.02)
        bars = Bars()
        with (
            tqdm(file=file),
            tqdm(total=100, file=file) as outer,
            tqdm(total=5, file=file) as inner,
        ):
            for second in range(5):
                bars.note(second)
                outer.update(2)
                inner.update()
            progress = bars.progress(4, span=3)
            assert (progress.done, progress.seconds_left) == pytest.approx((0.08, 46))
        bars.note(5)
        assert bars.progress(5, span=3) is None


def test_a_warning_leaves_the_start_method_open_where_tqdm_has_no_bar(script):
    said = script("""
        import multiprocessing, tqdm
        from memguard.watch import trend_warnings
        sys.stderr = sys.stdout
        trend_warnings.log_warning("Growing.")
        assert multiprocessing.get_start_method(allow_none=True) is None
    """)
    assert said == "memguard: memory is growing.\n"
