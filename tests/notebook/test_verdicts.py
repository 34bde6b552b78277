"""What each verdict and flag does to a cell, and ``%memguard fix``."""

import re

import pytest

LIMIT = "--limit +300MB"
BODY = "ran = 'cell'"
EXACT, INEXACT = ("ran = 'exact fix'\nran", True), ("ran = 'other fix'", False)


def run(kernel, flags, body=BODY):
    kernel.must("ran = None")
    result = kernel.run(f"%%memguard {LIMIT} {flags}\n{body}")
    return result, kernel.value("ran")


@pytest.mark.parametrize(
    ("verdict", "flags", "ran", "outcome"),
    [
        ("fits", "", "cell", "finished"),
        ("tight", "", "cell", "finished"),
        ("unknown", "", "cell", "finished"),
        ("exceeds", "", None, "refused"),
        ("exceeds", "--force", "cell", "finished"),
        ("exceeds", "--watch-only", "cell", "finished"),
        ("exceeds", "--dry-run", None, "forecast-only"),
        ("fits", "--dry-run", None, "forecast-only"),
        ("exceeds", "--fix --dry-run", None, "forecast-only"),
        ("exceeds", "--fix", "exact fix", "finished"),
        ("tight", "--fix", "exact fix", "finished"),
        ("fits", "--fix", "cell", "finished"),
    ],
)
def test_what_runs(script, verdict, flags, ran, outcome):
    kernel = script(verdict, INEXACT, EXACT)
    result, actually_ran = run(kernel, flags)
    assert actually_ran == ran
    assert kernel.report()["outcome"] == outcome
    assert result.error == ("MemoryLimitError" if outcome == "refused" else None)


def test_a_refusal_is_a_card_and_a_one_line_error(script):
    result, _ = run(script("exceeds", EXACT), "")
    assert result.card.startswith("Not run: this cell needs about 600 MB")
    assert "+ ran = 'exact fix'" in result.card
    assert result.traceback == "MemoryLimitError: line 2 needs about 300 MB more than is free."
    assert result.reply["evalue"].startswith("Not run:")


def test_a_cell_that_awaits_can_be_refused_and_fixed(script):
    wait = "await __import__('asyncio').sleep(0)"
    kernel = script("exceeds", (f"{wait}\nran = 'fix'", True))
    assert run(kernel, "", f"{wait}\n{BODY}")[0].error == "MemoryLimitError"
    assert run(kernel, "--fix", f"{wait}\n{BODY}")[1] == "fix"


def test_fix_shows_the_code_it_ran_and_its_value(script):
    result, _ = run(script("exceeds", EXACT), "--fix")
    assert result.card.startswith("Finished with a fix")
    assert "+ ran = 'exact fix'" in result.card
    assert result.shown == "'exact fix'"


def test_fix_never_runs_one_that_changes_the_result(script):
    result, ran = run(script("exceeds", INEXACT), "--fix")
    assert (result.error, ran) == ("MemoryLimitError", None)


def test_an_error_in_a_fix_shows_the_fixs_lines(script):
    result, _ = run(script("exceeds", ("!true\nundefined_name", True)), "--fix")
    assert "-> 3 undefined_name" in result.traceback


def test_verdicts_hold_inside_another_magic(script):
    kernel = script("exceeds", EXACT)
    refused = kernel.run(f"%%time\n%%memguard {LIMIT}\nprint('ran')")
    assert (refused.error, "ran\n" in refused.stdout) == ("MemoryLimitError", False)
    assert kernel.must(f"%%time\n%%memguard {LIMIT} --fix\n{BODY}").shown == "'exact fix'"
    assert "ran\n" not in kernel.must("%%time\n%%memguard --dry-run\nprint('ran')").stdout


def test_the_forecaster_gets_the_cell_as_typed(script):
    kernel = script("fits")
    kernel.must("seconds = 0.5")
    kernel.must("\n%%memguard --rehearse {seconds}  # quick\n!true\nx = 1")
    asked = kernel.value("_asked")
    assert (asked["code"], asked["first_line"], asked["rehearse"]) == ("!true\nx = 1", 3, 0.5)


def test_a_warning_comes_before_the_cell_runs(script):
    result, _ = run(script("tight", EXACT), "", "print('started')")
    first = next(m for m in result.messages if m["msg_type"] in ("display_data", "stream"))
    assert first["content"]["data"]["text/plain"].startswith("Running, but tight")
    assert "1. Scripted" in first["content"]["data"]["text/plain"]


@pytest.mark.parametrize(("argument", "code"), [("", INEXACT[0]), ("2", EXACT[0])])
def test_line_magic_puts_a_fix_in_a_new_cell(script, argument, code):
    kernel = script("exceeds", INEXACT, EXACT)
    run(kernel, "--dry-run")
    [payload] = kernel.must(f"%memguard fix {argument}").reply["payload"]
    assert payload == {
        "source": "set_next_input",
        "text": f"%%memguard {LIMIT}\n{code}",
        "replace": False,
    }


def test_a_cards_command_gives_that_cards_fix(script):
    older = run(script("exceeds", EXACT), "")[0].card
    kernel = script("exceeds", INEXACT)
    run(kernel, "", "later = 1")
    command = re.search(r"%memguard fix 1 --card \w+", older)[0]
    assert kernel.must(command).reply["payload"][0]["text"] == f"%%memguard {LIMIT}\n{EXACT[0]}"
    assert "of the latest card, for `later = 1`" in kernel.must("%memguard fix 1").card
    assert "has shown no card 0a0a0a" in kernel.run("%memguard fix 1 --card 0a0a0a").stderr


def test_a_fix_from_guard_is_inserted_without_the_magic(script):
    kernel = script("exceeds", EXACT)
    kernel.run("import memguard\nwith memguard.guard('+300MB'):\n    x = 1")
    assert kernel.must("%memguard fix").reply["payload"][0]["text"] == EXACT[0]


@pytest.mark.parametrize(
    ("fixes", "argument", "message"),
    [
        ([], "", "has no fixes"),
        ([EXACT], "2", "only fix 1"),
        ([EXACT, INEXACT], "0", "fixes 1 to 2"),
        ([EXACT], "first", "%memguard fix [N]"),
        ([EXACT], "1 2", "%memguard fix [N]"),
    ],
)
def test_a_fix_that_isnt_there(script, fixes, argument, message):
    kernel = script("exceeds", *fixes)
    run(kernel, "")
    result = kernel.run(f"%memguard fix {argument}")
    assert result.error == "UsageError"
    assert message in result.stderr


def test_a_card_that_fails_costs_one_line_and_not_the_cell(kernel):
    kernel.must("import memguard.views.html as html\nhtml.render = None")
    result = kernel.must("%%memguard\n6 * 7")
    assert result.shown == "42"
    assert result.stderr.count("memguard could not show its card") == 1


@pytest.fixture
def always(script, module_kernel):
    """``always(flags, verdict, *fixes)`` turns the mode on, with that forecast for every cell."""

    def turn_on(flags, *forecast):
        script(*forecast).must(f"%memguard on {LIMIT} {flags}")
        return module_kernel

    yield turn_on
    module_kernel.must("%memguard off")


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [("", "tight"), ("--fix", "tight"), ("--force", "exceeds"), ("--watch-only", "exceeds")],
)
@pytest.mark.parametrize("code", ["len(b'x' * 150_000_000)", "[][0]"])
def test_always_on_takes_its_warning_back_from_a_cell_that_fits(always, flags, verdict, code):
    result = always(flags, verdict).run(code)
    assert result.contents("display_data")[0]["data"]["text/plain"].startswith("Running")
    assert (result.displays, result.stderr) == ([], "")


def test_always_on_says_that_it_ran_a_fix(always):
    result = always("--fix", "tight", EXACT).must("sum([])")
    assert result.card.startswith("Finished with a fix")
