"""What the cards say, for records built by hand."""

import re
from dataclasses import replace

import pytest

from memguard.records import Step, Stop
from memguard.views import as_html, as_text, card, error_message, offers, text, words

from .sample_records import (
    BUDGET,
    CHUNKS,
    FITS,
    GB,
    IN_PLACE,
    MB,
    TOO_BIG,
    UNKNOWN,
    ran,
    report,
)

REFUSAL = """\
Not run: this cell needs about 49 GB (44-53) and 28.9 GB is free \
(limit 32.2 GB, from the container).

  line 2  df = pd.read_parquet(path)     peak 49 GB, keeps 16.3 GB
          47,127,338 rows x 92 columns
          (from the file's metadata)

  1. Load it in place      17 GB   fits   same result
     - df = pd.read_parquet(path)
     + import memguard
     + df = memguard.read_parquet(path)
  2. Read it in chunks    600 MB   fits   you get one piece at a time
     - df = pd.read_parquet(path)
     + pieces = memguard.chunks(path)

  %memguard fix 1 puts the code in a new cell. %%memguard --force runs the cell anyway."""


def test_a_refusal_under_the_magic():
    assert text.render(card.of(report("refused", TOO_BIG), "%%memguard")) == REFUSAL


def test_outside_the_magic_the_advice_is_for_guard():
    message = error_message(report("refused", TOO_BIG))
    assert message.endswith("force=True runs it anyway.")
    assert "%memguard" not in message


def test_a_range_across_units_spells_them_out():
    assert "about 1.1 GB (900 MB to 1.3 GB)" in as_text(
        replace(FITS, peak=1100 * MB, low=900 * MB, high=1300 * MB)
    )


def test_a_range_from_nothing_gives_only_its_top():
    assert "about 8 MB (up to 42 MB)" in as_text(replace(FITS, peak=8 * MB, low=0, high=42 * MB))


def test_when_no_fix_fits_it_says_how_much_would_do():
    fixes = (
        replace(CHUNKS, peak=40 * GB, _fits=False),
        replace(IN_PLACE, peak=30 * GB, _fits=False),
    )
    shown = as_text(replace(TOO_BIG, fixes=fixes))
    assert shown.count("doesn't fit") == 2
    assert "No fix fits. As it is, the cell needs a limit of about 56.8 GB;" in shown
    assert "with fix 2, 36.8 GB would do." in shown
    assert "No fix was found. As it is" in as_text(replace(TOO_BIG, fixes=()))


@pytest.mark.parametrize("view", [as_text, as_html])
def test_a_fix_says_whether_the_result_is_the_same(view):
    assert "same result" not in view(CHUNKS)
    assert CHUNKS.caveat in view(CHUNKS)
    careful = view(replace(IN_PLACE, caveat="the old value is gone; even if the load fails"))
    assert "same result" in careful
    assert "the old value is gone; even if the load fails" in careful


def test_unknown_steps_are_named_and_never_called_zero():
    shown = as_text(UNKNOWN)
    assert shown.startswith("Unknown: line 3 could not be sized. 28.9 GB is free")
    assert "a loop with no known end" in shown
    assert "0 B" not in shown
    assert "at least" not in as_html(replace(UNKNOWN, high=5 * MB))


def test_a_step_that_was_cut_short_is_a_floor():
    step = Step(2, "x = f()", 49 * GB, None, "it ran out of time")
    shown = as_text(replace(TOO_BIG, steps=(step,)))
    assert "needs at least 44 GB" in shown
    assert "line 2 could not be sized" in shown
    assert "at least 49 GB" in shown
    assert "a limit of at least 47.8 GB" in as_text(replace(TOO_BIG, steps=(step,), fixes=()))


def test_a_long_cell_shows_the_lines_that_matter():
    steps = [Step(n, f"step_{n}()", n * GB, n * GB, "rehearsed") for n in range(2, 200)]
    steps[50] = Step(52, "join()", 900 * GB, 52 * GB, "keys counted", "`store` repeats")
    steps[90:120] = [Step(n, "fetch()", None, None, "it uses the network") for n in range(92, 122)]
    forecast = replace(TOO_BIG, steps=tuple(steps), fixes=())
    shown = as_text(forecast)
    assert len(shown.splitlines()) < 22
    assert "`store` repeats" in shown
    assert "lines 92, 93, 94, 95, 96 and 25 more could not be sized" in shown
    assert "step_199()" in as_html(forecast).partition("<details>")[2]


def test_a_line_that_adds_a_trifle_is_neither_blamed_nor_shown():
    steps = (
        Step(2, "import pandas", 0, 0, "an import"),
        Step(3, "load()", 49 * GB, 49 * GB, "rehearsed"),
        Step(4, "df.head()", 49 * GB + MB, 49 * GB, "rehearsed"),
    )
    refused = report("refused", replace(TOO_BIG, steps=steps))
    assert re.findall(r"line \d", as_text(refused)) == ["line 3"]
    assert card.error_line(refused) == "line 3 needs about 20.1 GB more than is free."


def test_a_line_is_not_shown_for_what_the_one_before_freed():
    steps = (Step(2, "join()", GB, -GB, "rehearsed"), Step(3, "assert True", 0, -GB, "rehearsed"))
    assert re.findall(r"line \d", as_text(replace(FITS, steps=steps))) == ["line 2"]


def test_a_loops_body_is_blamed_and_not_its_head():
    steps = (
        Step(2, "for path in paths:", 48_900 * MB, 48_900 * MB, "rehearsed"),
        Step(3, "parts.append(read(path))", 49 * GB, 49 * GB, "rehearsed"),
    )
    assert re.findall(r"line \d", as_text(replace(TOO_BIG, steps=steps))) == ["line 3"]
    assert "line 2" in as_text(replace(TOO_BIG, steps=steps[:1]))


def test_a_stop_owns_up_to_a_forecast_that_was_too_low():
    stopped = replace(ran(FITS), outcome="stopped", _stop=Stop(4, "more()"))
    assert "It asked for more than the forecast of 17 GB." in as_text(stopped)


def test_a_finished_cell_sets_the_forecast_against_what_happened():
    assert as_text(ran(FITS)).startswith(
        "Finished: peak 16.9 GB against a forecast of 17 GB (16-18), kept 16.5 GB, in 42.0 s."
    )


def test_only_a_small_quick_cell_is_quiet():
    small = replace(ran(FITS), peak=3 * MB, kept=0, seconds=0.02)
    assert as_text(small) == "memguard: peak 3 MB in 20 ms, 28.9 GB free"
    assert as_text(replace(small, forecast=UNKNOWN)).endswith("; line 3 could not be sized")
    assert as_text(replace(small, notes=("Pass sep.",))).endswith("free\nPass sep.")
    for changes in (
        {"seconds": 30},
        {"peak": GB},
        {"forecast": TOO_BIG},
        {"budget": replace(BUDGET, free=4 * MB)},
    ):
        assert as_text(replace(small, **changes)).startswith("Finished")


def test_the_card_of_a_tight_cell_says_what_was_free():
    small = replace(ran(replace(FITS, verdict="tight")), peak=3 * MB, kept=0)
    assert re.match(r"Finished: .* It had 28.9 GB free.\n", as_text(small))


def test_a_cell_that_was_only_slow_lists_only_what_was_not_sized():
    steps = (Step(2, "import torch", 30 * MB, 30 * MB, "imported"), *UNKNOWN.steps)
    slow = replace(ran(replace(UNKNOWN, peak=30 * MB, steps=steps)), peak=30 * MB, kept=0)
    assert re.findall(r"line \d", as_text(slow)) == ["line 3"]


@pytest.mark.parametrize(
    ("peak", "kept", "figures"),
    [
        (41_000, -3000, "peak under 1 MB"),
        (8 * MB, -3000, "peak 8 MB, keeps under 1 MB"),
        (0, -8 * MB, "peak under 1 MB, frees 8 MB"),
    ],
)
def test_a_line_gives_no_figure_below_a_megabyte(peak, kept, figures):
    assert f"f()     {figures}\n" in as_text(Step(2, "f()", peak, kept, "rehearsed"))


def test_a_stop_gives_the_line_the_use_the_limit_and_what_to_try():
    stop = Stop(4, "blocks.append(more())", 800 * MB, (("blocks", 16 * GB),), ended_processes=2)
    message = error_message(replace(ran(UNKNOWN), outcome="stopped", _stop=stop))
    for part in (
        "line 4  blocks.append(more())",
        "had taken 16.9 GB",
        "asked for 800 MB more",
        "limit 32.2 GB",
        "`blocks` (16 GB)",
        "`del blocks`",
        "2 processes",
        "Try it on less data",
    ):
        assert part in message


def test_a_diff_has_only_the_changes():
    before = "a\nb\nc\nd\ne\nf\ng\nh"
    after = "a\nB\nc\nD\ne\nf\nG\nh"
    shown = "|".join(sign + line for sign, line in offers.diff(before, after))
    assert shown == "-b|+B| c|-d|+D|…|-g|+G"


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(0.0204, "20 ms"), (0.999, "1.0 s"), (59.99, "1 min 0 s"), (7500, "2 h 5 min")],
)
def test_times(seconds, shown):
    assert words.format_seconds(seconds) == shown
