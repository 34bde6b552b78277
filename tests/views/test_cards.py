"""What the cards say, for records built by hand."""

import json
import re
from dataclasses import replace

import pytest

from memguard.records import Step, Stop
from memguard.views import as_html, as_text, card, error_message, offers, text, words
from memguard.words import shortened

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

  %memguard fix 1 --card ID puts the code in a new cell. %%memguard --force runs the cell anyway."""


def test_a_refusal_under_the_magic():
    shown = text.render(card.of(report("refused", TOO_BIG), "%%memguard"))
    assert re.sub(r"--card \w{6}", "--card ID", shown) == REFUSAL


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
        replace(CHUNKS, peak=40 * GB, fits=False),
        replace(IN_PLACE, peak=30 * GB, fits=False),
    )
    shown = as_text(replace(TOO_BIG, fixes=fixes))
    assert shown.count("doesn't fit") == 2
    assert "No fix fits. As it is, the cell needs a limit of about 56.8 GB;" in shown
    assert "with fix 2, about 36.8 GB." in shown
    assert "No fix was found. As it is" in as_text(replace(TOO_BIG, fixes=()))


def test_a_fix_that_may_not_fit_is_neither_ruled_out_nor_recommended():
    forecast = replace(TOO_BIG, fixes=(replace(CHUNKS, fits=False),))
    shown = text.render(card.of(forecast, "%%memguard"))
    assert "600 MB   may fit" in shown and "No fix is sure to fit" in shown
    assert "%memguard fix" not in shown and "with fix" not in shown


def test_no_fix_is_said_to_need_more_than_the_cell():
    fixes = (replace(CHUNKS, peak=TOO_BIG.high, fits=False),)
    assert "with fix" not in as_text(replace(TOO_BIG, fixes=fixes))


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
    stopped = replace(ran(FITS), outcome="stopped", stop=Stop(4, "more()"))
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
    message = error_message(replace(ran(UNKNOWN), outcome="stopped", stop=stop))
    for part in (
        "line 4  blocks.append(more())",
        "had taken 16.9 GB",
        "asked for 800 MB more",
        "limit 32.2 GB",
        "`blocks` (16 GB)",
        "`del blocks`",
        "2 processes",
        "Work on it in pieces",
    ):
        assert part in message


def test_a_stopped_fix_is_plain_data_and_its_stop_shows_itself():
    stop = Stop(4, "more()", 800 * MB, (("blocks", 16 * GB),))
    stopped = replace(ran(TOO_BIG), outcome="stopped", applied_fix=IN_PLACE, stop=stop)
    plain = stopped.to_dict()
    assert json.loads(json.dumps(plain)) == plain
    assert plain["stop"]["partial_results"] == [["blocks", 16 * GB]]
    assert plain["applied_fix"]["fits"] and plain["forecast"]["code"] == TOO_BIG.code
    assert repr(stop) == "  line 4  more()     asked for 800 MB"
    assert "more()" in as_html(stop)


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


def test_a_tight_cell_that_seems_to_fit_is_shown_the_reserve():
    budget = replace(BUDGET, used=100 * MB, free=437 * MB, limit=537 * MB)
    tight = replace(FITS, peak=193 * MB, low=94 * MB, high=384 * MB, verdict="tight", budget=budget)
    assert "keeps 73 MB of that in reserve, so it stops a cell at 364 MB." in as_text(tight)
    assert "reserve 73 MB" in as_html(tight)
    assert "reserve" not in as_text(FITS) + as_html(FITS) + as_text(TOO_BIG)


def test_a_card_leads_with_the_cluster_where_that_is_the_constraint():
    strain = "It holds about 900 MB in an object store of 200 MB, so Ray will spill to disk."
    shown = as_text(replace(FITS, verdict="tight", constraint=strain, notes=(strain,)))
    assert shown.startswith("Tight: it holds about 900 MB in an object store of 200 MB")
    assert shown.count("object store") == 1


def test_a_limit_of_a_few_bytes_gets_a_hint_about_units():
    assert "did you mean `400MB`?" in as_text(replace(BUDGET, limit=400, free=0))
    assert "did you mean" not in as_text(BUDGET)


def test_no_limit_is_named_for_an_endless_loop():
    grows = Step(4, "kept.append(more())", 49 * GB, 49 * GB, "rehearsed")
    refused = report("refused", replace(TOO_BIG, steps=(*UNKNOWN.steps, grows), fixes=()))
    shown = as_text(refused) + card.error_line(refused)
    assert "the loop on line 3 keeps growing" in shown and "No limit is enough" in shown
    assert set(re.findall(r"[\d.]+ GB", shown)) == {"28.9 GB", "32.2 GB"}


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("short()", "short()"),
        ("table.groupby(customer_number)", "table.groupby(…"),
        ("table.groupby(shop) + something", "table.groupby(shop)…"),
        ("x" * 30, "x" * 19 + "…"),
    ],
)
def test_code_is_cut_between_words(code, shown):
    assert shortened(code, 20) == shown


def test_fixes_that_are_still_being_sought_cannot_be_inserted():
    interim = card.forecasting(TOO_BIG, 3)
    assert text.render(interim).startswith("Won't fit: this cell needs about 49 GB")
    assert text.render(interim).endswith("Looking for more fixes (3 s so far)…")
    assert [offer.cell for offer in interim.offers] == ["", ""]


def test_an_interrupted_run_is_not_called_failed():
    assert as_text(replace(ran(FITS), outcome="failed")).startswith("Failed:")
    assert as_text(replace(ran(FITS), outcome="failed", interrupted=True)).startswith(
        "Interrupted:"
    )
