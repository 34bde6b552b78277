"""The trend and its warning, on made-up timelines."""

import math
import random
import sys

import pytest

from memguard.watch import trend, trend_warnings
from memguard.watch.progress import BarProgress
from memguard.watch.timeline import Timeline

MB = 10**6
BASE, ROOM = 200 * MB, 1200 * MB


def replay(growth, seconds, *, noise=0.3, seed=0, room=ROOM, foreseen=None):
    """Each projection with its time, for a run that has grown by ``growth(t)`` MB at ``t``."""
    chance, timeline = random.Random(seed), Timeline()
    trend_watcher, step = trend_warnings.TrendWatcher(outermost=True), max(0.2, seconds / 3000)
    trend_watcher.foreseen = foreseen
    with trend_warnings.shown_on_a_gauge():
        for n in range(1, int(seconds / step)):
            timeline.add(n * step, BASE + int((growth(n * step) + chance.gauss(0, noise)) * MB))
            if trend_watcher.is_due(n * step):
                trend_watcher.update([(0.0, BASE), *timeline.points], BASE + room)
                yield n * step, trend_watcher.projection


def warnings(*arguments, **options):
    return [(at, said) for at, said in replay(*arguments, **options) if said and said.is_warning]


# Each reaches the limit after about two minutes.
LEAKS = {
    "plain": lambda t: 10 * t,
    "after imports": lambda t: min(t, 2) * 150 + 7.5 * t,
    "after a quiet start": lambda t: max(0, t - 3) * 10.2,
    "in batches": lambda t: 10 * (t // 1),
    "under temporaries": lambda t: 9.8 * t + 15 * (t % 0.7) / 0.7,
    "after a spike": lambda t: 10 * t + 600 * (0.5 < t < 1.5),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_told_early_and_its_time_is_right(name, seed):
    at, first = warnings(LEAKS[name], 14, seed=seed)[0]
    assert at <= 12
    assert at + first.seconds_to_limit == pytest.approx(120, rel=0.2)


def test_the_warning_holds_and_is_refitted():
    def growth(t):
        return 10 * t + 20 * max(0, t - 30)

    said = [(at, told) for at, told in replay(growth, 55) if at > 10]
    assert all(told and told.is_warning for _, told in said)
    at, last = said[-1]
    assert at + last.seconds_to_limit == pytest.approx(60, abs=1.5)


def test_a_leak_of_two_hours_is_told_in_minutes():
    at, first = warnings(lambda t: t / 6, 900)[0]
    assert at < 600
    assert at + first.seconds_to_limit == pytest.approx(7200, rel=0.1)
    assert first.text.endswith("MB a minute: if that goes on, it will reach the limit in 2 hours.")


def test_growth_that_slows_is_not_extended_as_a_line():
    at, first = warnings(lambda t: 1200 * (t / 600) ** 0.6, 300)[0]
    assert at < 150
    assert at + first.seconds_to_limit == pytest.approx(600, rel=0.3)


def test_a_leak_that_starts_late_is_told():
    at, first = warnings(lambda t: max(0, t - 300) * 10, 340)[0]
    assert at < 325
    assert at + first.seconds_to_limit == pytest.approx(420, rel=0.05)


HARMLESS = {
    "flat": lambda t: 0,
    "a warm-up": lambda t: 80 * min(t, 6),
    "a warm-up that tapers": lambda t: 600 * (1 - math.exp(-t / 4)),
    "a slow one": lambda t: 500 * (1 - math.exp(-t / 10)),
    "a filling cache": lambda t: 90 * math.log1p(t),
    "one jump": lambda t: 700 * (t > 11),
    "three loads": lambda t: 200 * ((t > 2) + (t > 15) + (t > 40)),
    "a fast sawtooth": lambda t: 300 * (t % 1.3),
    "a sawtooth": lambda t: 100 * (t % 5),
    "a slow sawtooth": lambda t: 80 * (t % 8),
    "a sawtooth after a load": lambda t: 50 * min(t, 3) + 60 * (t % 7.5),
    "waves": lambda t: 300 * (1 - math.cos(t / 2)),
    "a trickle": lambda t: 0.05 * t,
    "falling": lambda t: 800 - 5 * t,
}


@pytest.mark.parametrize("noise", [0.1, 5])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_levels_off_or_comes_back_raises_no_alarm(name, noise):
    assert warnings(HARMLESS[name], 120, noise=noise) == []


def test_a_slow_import_is_not_a_leak(monkeypatch):
    def importing(t):
        for n in range(3 * (t < 30)):
            monkeypatch.setitem(sys.modules, f"part_{t}_{n}", sys)
        return 10 * min(t, 30)

    assert warnings(importing, 60) == []


def test_only_the_first_of_a_sawtooths_long_teeth_can_be_taken_for_a_leak():
    assert max(at for at, _ in warnings(lambda t: 20 * (t % 25), 200)) < 30


def test_growth_within_a_forecast_that_fits_raises_no_alarm():
    assert warnings(lambda t: 10 * t, 60)[0][0] < 15
    assert warnings(lambda t: 10 * min(t, 49), 90, foreseen=BASE + 500 * MB) == []
    assert 50 <= warnings(lambda t: 10 * t, 60, foreseen=BASE + 500 * MB)[0][0] < 53


def test_a_warning_is_withdrawn_when_the_growth_ends():
    assert max(at for at, _ in warnings(lambda t: 10 * min(t, 20), 120)) < 30


@pytest.mark.parametrize(
    ("progress", "is_warning", "words"),
    [
        (None, True, "if that goes on, it will reach the limit in 40 minutes."),
        (BarProgress(0.12, 0.0002, 600), True, "will reach the limit at about 60%, in 40 minutes."),
        (BarProgress(0.5, 0.0005, 600), False, "will finish at about 9 GB, in 17 minutes."),
        # One of many short bars says nothing about the whole cell.
        (BarProgress(0.5, 0.1, 5), True, "if that goes on, it will reach the limit in 40 minutes."),
    ],
)
def test_progress_says_which_comes_first(progress, is_warning, words):
    said = trend_warnings.project(trend.Trend(600, 600, 4000 * MB, 5 * MB), progress, 16_000 * MB)
    assert (said.is_warning, said.text) == (is_warning, f"Growing by 5 MB a second: {words}")


@pytest.mark.parametrize("points", [[], [(0.0, 5)], [(0.0, 5), (0.0, 9)], [(0.0, 5), (60.0, 5)]])
def test_next_to_no_timeline_has_no_trend(points):
    assert trend.find(points) is None
