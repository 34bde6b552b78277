"""The live gauge, and the static card that is left in a saved notebook."""

import nbformat
import pytest
from kernels import ThisPythonManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

# Goes on until the gauge has drawn three frames, however busy the machine is.
THREE_FRAMES = """
import threading, memguard.notebook.live as live
frames, draw = threading.Semaphore(0), live.LiveScreen._draw
live.LiveScreen._draw = lambda *given, **named: (draw(*given, **named), frames.release())
"""
SLOW = """%%memguard --limit +600MB --rehearse 0
held = b'x' * 150_000_000
while frames.acquire(timeout=0):
    pass
for _ in range(3):
    assert frames.acquire(timeout=60)
del held"""


def test_a_small_quick_cell_gets_one_quiet_line(module_kernel):
    result = module_kernel.must("%%memguard\nx = 1")
    assert result.card.startswith("memguard: peak ")
    assert "\n" not in result.card


def test_the_gauge_is_html_that_is_replaced_in_place(kernel):
    kernel.must(THREE_FRAMES)
    result = kernel.must(SLOW)
    frames = [update["data"]["text/html"] for update in result.contents("update_display_data")]
    assert any("now <b>+15" in frame and "Last seen running" in frame for frame in frames)
    assert not result.contents("comm_open")

    [card] = result.displays
    assert set(card) == {"text/html", "text/plain"}
    assert card["text/plain"].startswith("Finished: peak 15")
    assert "Last seen" not in card["text/html"]


# A forecast or a search that goes on until it is interrupted.
ENDLESS = """
import threading, time, memguard.fixes, memguard.rehearsal
from memguard.records import Fix
def _wait():
    while True:
        time.sleep(0.01)
def _search(*given):
    given[-1]((Fix("Found early", "x = 1", 1, True),))
    _wait()
_own = memguard.fixes.find_fixes, memguard.rehearsal.Rehearser.rehearse
"""
HUGE = "ran = True\nx = np.ones((20_000, 20_000))"


@pytest.fixture
def waiting(module_kernel):
    module_kernel.must(f"import numpy as np\nran = False\n{ENDLESS}")
    yield module_kernel
    module_kernel.must("memguard.fixes.find_fixes, memguard.rehearsal.Rehearser.rehearse = _own")


@pytest.mark.parametrize("above", ["", "%%time\n"])
def test_a_forecast_is_shown_and_an_interrupt_of_it_is_one_line(waiting, above):
    waiting.must("memguard.rehearsal.Rehearser.rehearse = lambda *_, **__: _wait()")
    result = waiting.run(f"{above}%%memguard\n{HUGE}", interrupt_on="Forecasting: trying")
    assert result.traceback == (
        "KeyboardInterrupt: none of the cell ran; it was still being forecast."
    )
    assert (result.displays, waiting.value("ran")) == ([], False)


def test_the_verdict_and_the_first_fixes_come_before_the_search_ends(waiting):
    waiting.must("memguard.fixes.find_fixes = _search")
    cell = f"%%memguard --limit +300MB --rehearse 30\n{HUGE}"
    result = waiting.run(cell, interrupt_on="Looking for more fixes")
    assert (result.error, len(result.traceback.splitlines())) == ("KeyboardInterrupt", 1)
    assert result.card.startswith("Won't fit") and "1. Found early" in result.card
    assert "The search for fixes was interrupted." in result.card
    assert waiting.value("ran") is False


def test_an_interrupt_of_the_search_after_a_stop_leaves_the_stop(waiting):
    waiting.must("memguard.fixes.find_fixes = _search")
    cell = f"%%memguard --limit +300MB --rehearse 0\n{HUGE}"
    result = waiting.run(cell, interrupt_on="Looking for fixes")
    assert result.error == "MemoryLimitError"
    assert result.card.startswith("Stopped:") and "was interrupted" in result.card


def test_under_nbclient_a_stop_halts_the_run_and_cards_survive_nbconvert(tmp_path):
    runaway = (
        "%%memguard --limit +200MB --force --rehearse 0\nlen([b'x' * 10**7 for _ in range(40)])"
    )
    sources = ["%load_ext memguard", THREE_FRAMES, SLOW, runaway, "print('too far')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = NotebookClient(notebook, kernel_manager_class=ThisPythonManager, timeout=120)
    with pytest.raises(CellExecutionError, match="stopped on line 2 for lack of memory"):
        client.execute(cwd=str(tmp_path))
    assert not notebook.cells[-1].outputs

    nbformat.validate(notebook)
    assert "widget-view" not in nbformat.writes(nbformat.v4.new_notebook(cells=notebook.cells))
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert "<b>Finished:</b>" in page
    assert "<b>Stopped:</b>" in page


def test_a_loads_progress_bar_is_not_on_stderr(module_kernel):
    result = module_kernel.must(
        "from memguard.readers import progress\nprogress.QUIET_SECONDS = 0\n"
        "with progress.LoadProgress('trips.csv', 10, ' rows') as bar:\n    bar.reach(10)"
    )
    assert ("trips.csv: 100%" in result.stdout, result.stderr) == (True, "")
