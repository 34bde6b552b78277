"""A cell under the magic behaves as it does without it."""

import re

import pytest

CELLS = {
    "last expression": "x = 20\nx + 22",
    "semicolon": "x = 1\nx;",
    "semicolon and comment": "x = 1\nx;  # quiet",
    "await": "import asyncio\nawait asyncio.sleep(0)\nawait asyncio.sleep(0, 'awaited')",
    "async with": "import asyncio\nasync with asyncio.Lock():\n    print('locked')",
    "own event loop": "import asyncio\nprint(asyncio.get_running_loop().is_running())",
    "shell": "name = 'abc'\nlines = %sx echo {name}\n!echo $name\nlines",
    "line magic": "%env MEANING=1\nvalue = %env MEANING\nvalue",
    "automagic": "pwd",
    "multi-line string": 's = """a\n    b\n%%memguard\n!c\n\n  d"""\nprint(repr(s))',
    "indented": "    x = 1\n    if x:\n        print('in')",
    "pasted prompts": ">>> x = 3\n>>> x + 1",
    "blank lines first": "\n\nprint('late')",
    "only a comment": "# nothing",
    "string first": "'a docstring'\nprint(1)",
    "future import": "from __future__ import division\n1 / 2",
    "globals": "def f():\n    global g\n    g = 5\nf()\n[g for _ in range(2)], __name__",
    "star import": "from math import *\nfloor(pi)",
    "source": "import inspect\ndef f():\n    return 1\nprint(inspect.getsource(f))",
    "non-ascii": "größe = 'é\\u2028😀'\ngröße",
    "error": "print('before')\n1 / 0\nprint('after')",
    "error after await": "import asyncio\nawait asyncio.sleep(0)\nraise KeyError('k')",
    "own MemoryError": "raise MemoryError('mine')",
    "missing file": "open('no such file.csv')",
    "syntax error": "print('never')\nx = (1 +",
    "indentation error": "if True:\n        a = 1\n    b = 2",
    "late syntax error": "print('first')\nreturn 3",
    "exit": "raise SystemExit(3)",
    "unknown magic": "%nonsense",
    "cell magic": "%%capture caught\nprint('hidden')",
    "script magic": "%%bash\necho from bash",
    "shown traceback": "try:\n    1 / 0\nexcept Exception:\n    get_ipython().showtraceback()\n7",
}


def behaviour(result):
    errors = [error["ename"] for error in result.contents("error")]
    return result.ok, result.error, errors, result.shown, result.stdout


@pytest.mark.parametrize("code", CELLS.values(), ids=CELLS)
def test_same_as_without_the_magic(module_kernel, code):
    plain = module_kernel.run(code)
    guarded = module_kernel.run(f"%%memguard\n{code}")
    assert behaviour(guarded) == behaviour(plain)
    assert "memguard could not" not in guarded.stderr


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%%memguard\nx = 1\n1 / 0", 3),
        ("%%memguard --force\n\n\n!true\n1 / 0", 5),
        ("\n\n%%memguard\n1 / 0", 4),
    ],
)
def test_tracebacks_have_the_editors_lines_and_none_of_ours(module_kernel, cell, line):
    traceback = module_kernel.run(cell).traceback
    assert re.search(rf"-> {line} 1 / 0", traceback)
    assert "memguard/" not in traceback


def test_syntax_error_has_the_editors_line(module_kernel):
    assert "line 3" in module_kernel.run("%%memguard\nx = 1\nx = = 2").traceback


def test_one_set_of_events_and_one_history_entry(kernel):
    kernel.must(
        "events = []\n"
        "for name in ('pre_run_cell', 'post_run_cell'):\n"
        "    get_ipython().events.register(name, lambda *a, name=name: events.append(name))"
    )
    bodies = ["x = 1", "1 / 0", "import asyncio\nawait asyncio.sleep(0)"]
    cells = [f"%%memguard\n{body}" for body in bodies]
    for cell in cells:
        kernel.run(cell)
    assert kernel.value("events") == ["post_run_cell", "pre_run_cell"] * 4
    assert kernel.value("get_ipython().history_manager.input_hist_raw[3:-2]") == cells


def test_leaves_no_names_and_fills_out(module_kernel):
    before = module_kernel.value("[name for name in globals() if not name.startswith('_')]")
    count = module_kernel.must("%%memguard\n6 * 7").reply["execution_count"]
    assert module_kernel.value(f"[Out[{count}], _]") == [42, 42]
    assert module_kernel.value("[name for name in globals() if not name.startswith('_')]") == before


def test_post_mortem_reaches_the_users_frame(module_kernel):
    module_kernel.run("%%memguard\ndef f():\n    clue = 9\n    1 / 0\nf()")
    frames = "__import__('traceback').walk_tb(__import__('sys').last_traceback)"
    assert module_kernel.value(f"dict(list({frames})[-1][0].f_locals)") == {"clue": 9}


@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "await asyncio.sleep(0.05)"])
def test_an_interrupt_stays_an_interrupt(module_kernel, wait):
    code = f"import asyncio, time\nprint('waiting', flush=True)\nfor _ in range(999): {wait}"
    plain = module_kernel.run(code, interrupt_on="waiting")
    guarded = module_kernel.run(f"%%memguard --rehearse 0\n{code}", interrupt_on="waiting")
    assert guarded.error == plain.error
    assert module_kernel.report()["outcome"] == "failed"


@pytest.mark.parametrize(
    "headers", ["%%time\n%%memguard", "%%memguard\n%%time", "%%memguard\n%%memguard"]
)
def test_nested_with_another_magic(module_kernel, headers):
    module_kernel.must("runs = 0")
    result = module_kernel.must(f"{headers}\nruns += 1\n!echo shell\nruns + 41")
    assert result.shown == "42"
    assert "shell" in result.stdout
    assert "peak" in result.card
    plain = module_kernel.run(f"{headers.replace('%%memguard', '')}\n1 / 0")
    assert behaviour(module_kernel.run(f"{headers}\n1 / 0"))[:3] == behaviour(plain)[:3]


def test_under_capture_the_card_is_captured_too(module_kernel):
    result = module_kernel.must("%%capture caught\n%%memguard\nprint('inside')")
    assert (result.stdout, result.displays) == ("", [])
    assert module_kernel.value("caught.stdout") == "inside\n"
    assert "peak" in module_kernel.value("caught.outputs[0].data['text/plain']")


def test_called_from_python(module_kernel):
    call = "get_ipython().run_cell_magic('memguard', '--limit +200MB', {!r})"
    assert module_kernel.must("x = 0\n" + call.format("x = 2\nx * 2")).shown == "4"
    assert module_kernel.must("x = 0\n" + call.format("x = 'é'; x;")).shown is None


def test_a_commented_out_header_guards_nothing(module_kernel):
    assert module_kernel.must("# %%memguard --dry-run\nprint('ran')").stdout == "ran\n"
