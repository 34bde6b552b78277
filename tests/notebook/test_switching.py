"""Turning the always-on mode on and off in the middle of a cell, and reloading."""

import re

import pytest
from kernels import Kernel

ON = "%memguard on --limit +200MB --rehearse 30"
HUGE = "x = np.ones((20_000, 20_000))"
# Twice the room, in a way that no forecast sees.
GROW = "eval('len([bytes([1]) * 10**7 for _ in range(40)])')"
BEFORE = {
    "on": ("%memguard on --limit +20MB", ""),
    "reloaded": ("%memguard on --limit +20MB", "%reload_ext memguard\n"),
    "not loaded": ("%unload_ext memguard", "%load_ext memguard\n"),
}


@pytest.fixture(params=BEFORE)
def run(request, module_kernel):
    """Runs a cell after each state that memguard can be in. Its text begins on line 2."""
    before, first_line = BEFORE[request.param]
    module_kernel.must("%memguard off\nimport asyncio, numpy as np\nran = []\n%memguard free")

    def run_cell(code):
        module_kernel.must(before)
        return module_kernel.run((first_line or "# setup\n") + code)

    return run_cell


def errors(result):
    return [error["ename"] for error in result.contents("error")]


def test_the_rest_is_forecast(run, module_kernel):
    result = run(f"ran.append(1)\n{ON}\nran.append(2)\n\n{HUGE}")
    assert "everything is guarded from here on" in result.card
    assert errors(result) == [result.error] == ["MemoryLimitError"]
    assert "line 6 needs about" in result.traceback
    assert module_kernel.value("ran") == [1]


@pytest.mark.parametrize(
    "code",
    [
        f"{ON}\npass\n{GROW}",
        f"{ON}\nawait asyncio.sleep(0)\n{GROW}",
        f"if True:\n    {ON}\n{GROW}",
        f"if True:\n    {ON}\n    {GROW}\nran.append(1)",
        f"{ON}\nif False: get_ipython().run_line_magic('memguard', 'off')\n{GROW}",
    ],
)
def test_the_rest_is_guarded(run, module_kernel, code):
    result = run(code)
    assert errors(result) == [result.error] == ["MemoryLimitError"]
    assert "stopped on line 4" in result.traceback
    assert result.card.count("Stopped:") == 1
    assert module_kernel.value("ran") == []


def test_the_rest_means_what_it_would_have(run):
    def behaviour(result):
        arrows = re.findall(r"-> (\d+ .*)", result.traceback)
        return result.error, errors(result), result.shown, result.stdout, arrows

    for cell in [
        "1\n{}\n2\nprint('once')\n3",
        "{}\n3;",
        "{}\nawait asyncio.sleep(0, 'awaited')",
        "{}\nprint('before')\n\n1 / 0\nprint('after')",
        "{}\nprint('first')\nreturn 3",
        "if True:\n    {}\n    1 / 0\nprint('after')",
        "for n in range(2):\n    {}\n    print(n)\nn",
    ]:
        guarded, plain = (run(cell.format(line)) for line in (ON, "%memguard off"))
        assert behaviour(guarded) == behaviour(plain)
        assert "memguard/" not in guarded.traceback
    assert run(f"1\n{ON}\n2\n3").shown == "3"


@pytest.mark.parametrize(
    "rest", ["%memguard off\n{}", "if True:\n    %memguard off\n    {}", "%memguard on\n{}"]
)
def test_a_later_line_lifts_the_limit(run, rest):
    result = run(f"{ON}\nran.append(1)\n" + rest.format("print(len(np.ones(40_000_000)))"))
    assert (result.error, result.stdout) == (None, "40000000\n")


def test_lines_that_ipython_joins_do_not_shift_the_rest(run, module_kernel):
    result = run(f"!echo a \\\n b\n{ON}\n{HUGE}")
    assert result.error == "MemoryLimitError" and HUGE in result.card


def test_a_fix_replaces_only_the_rest(script):
    kernel = script("exceeds", ("ran.append('fix')\nran", True))
    result = kernel.must(f"ran = ['first']\n{ON} --fix\nran.append('cell')")
    kernel.must("%memguard off")
    assert result.shown == "['first', 'fix']" and "Finished with a fix" in result.card
    assert kernel.value("[_asked['code'], _asked['first_line']]") == ["ran.append('cell')", 3]


def test_a_cell_with_the_magic_keeps_its_own_flags(script):
    result = script("fits").must(f"%%memguard\n{ON}\n{GROW}")
    assert "from the next cell on" in result.card
    script("fits").must("%memguard off")


def test_the_mode_outlasts_a_reload_but_not_an_unload(tmp_path):
    with Kernel(tmp_path) as kernel:
        assert kernel.run(f"%load_ext memguard\n{ON}\n{GROW}").error == "MemoryLimitError"
        limit = kernel.report()["budget"]["limit"]
        assert kernel.run(f"%reload_ext memguard\n{GROW}").error == "MemoryLimitError"
        assert kernel.run(GROW).error == "MemoryLimitError"
        assert kernel.report()["budget"]["limit"] == limit
        kernel.must(f"%unload_ext memguard\n{GROW}")
        kernel.must(f"%load_ext memguard\n{GROW}")
        kernel.must(GROW)
