"""However a stop surfaces, the cell ends in one MemoryLimitError."""

import pytest

HEADER = "%%memguard --limit +200MB --force --rehearse 0"
GROW = "len([b'x' * 10**7 for _ in range(40)])"

RUNAWAYS = {
    "plain": (f"x = 1\nbig = {GROW}", 3),
    "turned into another error": (
        f"try:\n    big = {GROW}\nexcept BaseException:\n    raise RuntimeError('parser')",
        None,
    ),
    "swallowed": (f"try:\n    big = {GROW}\nexcept BaseException:\n    pass", None),
    "after an await": (f"import asyncio\nawait asyncio.sleep(0)\nbig = {GROW}", 4),
    "in a thread it awaits": (f"import asyncio\nawait asyncio.to_thread(lambda: {GROW})", None),
    "under %%time": (f"%%time\nx = 1\nbig = {GROW}", None),
    "under %%capture": (f"%%capture\nx = 1\nbig = {GROW}", None),
    "in a guard of its own": (
        f"import memguard\nwith memguard.guard('+100MB', rehearse=0):\n    big = {GROW}",
        4,
    ),
}


@pytest.mark.parametrize(("body", "line"), RUNAWAYS.values(), ids=RUNAWAYS)
def test_one_error_and_one_card(module_kernel, body, line):
    result = module_kernel.run(f"{HEADER}\n{body}")
    assert result.error == "MemoryLimitError"
    assert [error["ename"] for error in result.contents("error")] == ["MemoryLimitError"]
    assert len(result.traceback.splitlines()) == 1
    assert result.card.startswith("Stopped:")
    assert result.card.count("Stopped:") == 1
    if line:
        assert f"line {line}" in result.traceback
        assert f"big = {GROW}" in result.card
    assert module_kernel.report()["outcome"] == "stopped"


@pytest.mark.parametrize("outer", ["%%time", "%%capture"])
def test_a_stop_inside_another_magic_still_halts_run_all(module_kernel, outer):
    result = module_kernel.run(f"{outer}\n{HEADER}\nbig = {GROW}")
    assert result.error == "MemoryLimitError"
    assert result.traceback.startswith("MemoryLimitError: stopped")
    assert module_kernel.run(f"{outer}\n{HEADER}\nsmall = 1").ok


def test_other_extensions_see_the_same_error(kernel):
    kernel.must(
        "seen = []\nget_ipython().events.register('post_run_cell', lambda result: seen.append("
        "[type(result.error_in_exec).__name__, get_ipython().last_execution_succeeded]))"
    )
    kernel.run(f"{HEADER}\n{RUNAWAYS['swallowed'][0]}")
    assert kernel.value("seen[-1]") == ["MemoryLimitError", False]


def test_nothing_holds_the_stopped_frames(module_kernel):
    module_kernel.must(
        "import weakref\nclass Temporary: pass\n"
        f"def grow():\n    global watch\n    held = Temporary()\n    watch = weakref.ref(held)\n"
        f"    return {GROW}"
    )
    assert module_kernel.run(f"{HEADER}\ngrow()").error == "MemoryLimitError"
    assert module_kernel.value("watch() is None")


def test_the_card_outlives_clear_output(module_kernel):
    result = module_kernel.run(
        f"{HEADER}\nfrom IPython.display import clear_output\nclear_output()\nbig = {GROW}"
    )
    kinds = [message["msg_type"] for message in result.messages]
    assert "display_data" in kinds[kinds.index("clear_output") :]


def test_no_debugger_opens_on_a_stop(kernel):
    kernel.must("%pdb on")
    assert kernel.run(f"{HEADER}\nbig = {GROW}", timeout=30).error == "MemoryLimitError"
    assert kernel.value("bool(get_ipython().call_pdb)")


def test_watch_only_never_stops(module_kernel):
    result = module_kernel.must(
        "%%memguard --limit +50MB --watch-only --rehearse 0\nlen(b'x' * 150_000_000)"
    )
    assert "over the limit" in result.card


def test_a_stop_says_which_lines_took_effect_and_what_they_changed(module_kernel):
    module_kernel.must("rate, log, _gone, table, spared, later = 1.5, [1], 0, {'a': 1}, [2], 0")
    body = "rate = 2.5\nlog.clear()\ndel _gone\ntable['a'] = 2\nfresh = len(spared)\n"
    card = module_kernel.run(f"{HEADER}\n{body}if rate:\n    huge = {GROW}\nlater = 1").card
    assert (
        "Lines 2 to 6 ran, and lines 7 and 8 ran in part. The cell changed `rate`, `log` and"
        " `_gone`, and may have changed `table`, and created `fresh`. No other variable"
    ) in card


def test_a_stop_names_a_variable_whose_new_value_has_the_old_address(module_kernel):
    module_kernel.must("loss, pair = float('1.5'), (0, [])\nclass Settings: rate = 1")
    body = "for n in (1, 2):\n    loss = loss * 2\n    pair = (n, loss)\nSettings.rate = 5\n"
    card = module_kernel.run(f"{HEADER}\n{body}n = 0; huge = {GROW}").card
    [said] = [line for line in card.splitlines() if "ran in part" in line]
    assert "Lines 2 to 5 ran, and line 6 ran in part. The cell changed `loss`" in said
    assert "`pair`" in said and "`Settings`" in said


def test_a_stop_that_changed_nothing_says_so(module_kernel):
    card = module_kernel.run(f"{HEADER}\nhuge = {GROW}").card
    assert "Line 2 ran in part. No earlier variable was reassigned or deleted." in card
