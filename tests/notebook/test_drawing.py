"""Figures and the display of a cell's value are drawn under the guard."""

import pytest

# Drawing a `Big` takes memory until it is stopped, or has taken twice the room.
SETUP = """
import asyncio, matplotlib.artist, matplotlib.pyplot as plt
from matplotlib_inline.config import InlineBackend
plt.rcParams["figure.figsize"] = 1, 1
shell, tries = get_ipython(), []

def grow():
    tries.append(1)
    return str(len([b"x" * 10**7 for _ in range(40)]))

class Big(matplotlib.artist.Artist):
    def draw(self, renderer): grow()
    def _repr_html_(self): return grow()

class Huge:
    def _repr_html_(self): return str(len(b"x" * 400_000_000))

plt.plot([1]);
"""
FLAGS = "--limit +200MB --force --rehearse 0"
BIG = "plt.figure().gca().add_artist(Big())"
DOORS = {
    "magic": f"%%memguard {FLAGS}\n",
    "always on": f"%memguard on {FLAGS}\n",
    "under %%time": f"%%time\n%%memguard {FLAGS}\n",
}


@pytest.fixture(scope="module")
def plotting(module_kernel):
    module_kernel.must(SETUP)
    return module_kernel


@pytest.fixture
def kernel(plotting):
    yield plotting
    plotting.must("%memguard off\ntries.clear()\nkept = None\n%memguard free")


def errors(result):
    return [error["ename"] for error in result.contents("error")]


def pictures(result):
    return sum("image/png" in bundle for bundle in result.displays)


def assert_nothing_is_tried_again(kernel):
    kernel.must("%memguard off\ntries.clear()")
    assert pictures(kernel.must("plt.plot([1]);")) == 1
    assert kernel.value("tries") == []


@pytest.mark.slow
@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
@pytest.mark.parametrize("code", [f"{BIG}\nNone", "Big()", "Huge()", f"{BIG}.figure"])
def test_drawing_is_stopped(kernel, door, code):
    result = kernel.run(door + code)
    assert (result.error, errors(result)) == ("MemoryLimitError", ["MemoryLimitError"])
    assert result.card.count("Stopped:") == 1 and "Finished" not in result.card
    assert "caught the error" not in result.card and "Error in callback" not in result.stdout
    assert result.shown is None
    assert kernel.report()["outcome"] == "stopped"
    assert_nothing_is_tried_again(kernel)


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("await asyncio.sleep(0)", ["MemoryLimitError"]),
        ("grow()", ["MemoryLimitError"]),
        ("1 / 0", ["ZeroDivisionError", "MemoryLimitError"]),
        ("raise KeyboardInterrupt", ["KeyboardInterrupt"]),
    ],
)
def test_a_figure_is_guarded_however_its_cell_ends(kernel, ending, shown):
    result = kernel.run(f"%%memguard {FLAGS}\n{BIG}\n{ending}")
    assert (result.error, errors(result)) == (shown[-1], shown)
    assert "as its figure" in result.card or "was not drawn" in result.card
    assert kernel.value("__import__('sys').last_type.__name__") == shown[0]
    assert_nothing_is_tried_again(kernel)


def test_nothing_holds_a_stopped_figure(kernel):
    kernel.run(f"%%memguard {FLAGS}\nwatch = __import__('weakref').ref({BIG})")
    assert kernel.value("watch() is None")


def test_the_figures_that_fit_are_shown(kernel):
    result = kernel.run(f"%%memguard {FLAGS}\nplt.plot([1])\n{BIG}\nplt.figure().gca();")
    assert (result.error, pictures(result)) == ("MemoryLimitError", 2)
    runaway = "kept = []\nwhile True: kept.append(b'x' * 10**6)"
    result = kernel.run(f"%%memguard {FLAGS}\nplt.plot([1])\n{runaway}")
    assert (errors(result), pictures(result)) == (["MemoryLimitError"], 1)


def test_figures_that_stay_open_are_not_drawn_again(kernel):
    kernel.must("InlineBackend.instance().close_figures = False\nolder = plt.figure()")
    try:
        assert kernel.run(f"%%memguard {FLAGS}\n{BIG}\n{BIG}\n{BIG};").error == "MemoryLimitError"
        kernel.must("tries.clear()")
        assert kernel.value("[tries, plt.fignum_exists(older.number)]") == [[], True]
    finally:
        kernel.must("InlineBackend.instance().close_figures = True\nplt.close('all')")


def test_the_peak_includes_the_drawing(kernel):
    assert pictures(kernel.must(f"%%memguard --limit +900MB --rehearse 0\n{BIG};")) == 1
    assert kernel.report()["peak"] > 350e6


def test_any_library_is_guarded_even_after_a_cell_that_takes_nothing(kernel):
    kernel.must(
        "def draw():\n    if kept == 1: grow()\nkept = 0\n"
        f"shell.events.register('post_execute', draw)\n%memguard on {FLAGS}"
    )
    result = kernel.run("kept = 1")
    kernel.must("shell.events.unregister('post_execute', draw)")
    assert errors(result) == ["MemoryLimitError"]


CALLBACKS = """
def once():
    print("once", shell.last_execution_result.info.raw_cell[-5:], shell.last_execution_succeeded)
    shell.events.unregister("post_execute", once)

def broken():
    shell.events.unregister("post_execute", broken)
    raise KeyError

def last(result):
    print("last", result.success)
    shell.events.unregister("post_run_cell", last)

def register():
    shell.events.register("post_execute", broken)
    shell.events.register("post_execute", once)
    shell.events.register("post_run_cell", last)
"""


@pytest.mark.parametrize("ending", ["6 * 7", "1 / 0", "await asyncio.sleep(0)"])
def test_callbacks_and_outputs_keep_their_order(kernel, ending):
    def outputs(header):
        result = kernel.run(f"{header}register()\nplt.plot([1])\n{ending}")
        kinds = [
            message["msg_type"]
            for message in result.messages
            if message["msg_type"] in ("error", "execute_result")
            or "image/png" in message["content"].get("data", {})
        ]
        return result.error, errors(result), kinds, result.stdout

    kernel.must(CALLBACKS)
    assert outputs("%%memguard --rehearse 0\n") == outputs("")


def test_the_callbacks_after_a_stopped_one_run_once(kernel):
    kernel.must(CALLBACKS)
    result = kernel.run(f"%%memguard {FLAGS}\nregister()\n{BIG};")
    assert (result.stdout.count("once "), result.stdout.count("last False")) == (1, 1)


def test_the_guard_is_told_of_each_statement_and_of_other_work(kernel):
    kernel.must(
        "from memguard.run import Run\ntold, tell = [], Run.before_code\n"
        "Run.before_code = lambda run, code, names: ("
        "told.append(code and code.co_names[0]), tell(run, code, names))"
    )
    kernel.must("%memguard on\nplt.plot([1])\nlen(told)\n")
    kernel.must("%memguard off\nRun.before_code = tell")
    assert kernel.value("told[:5]") == ["plt", "len", None, "len", None]
