"""The live gauge, and the static card that is left in a saved notebook."""

import nbformat
import pytest
from kernels import ThisPythonManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

from memguard.notebook.live import WIDGET_VIEW

# Goes on until the gauge has drawn three frames, however busy the machine is.
THREE_FRAMES = """
import threading, memguard.notebook.live as live
frames, draw = threading.Semaphore(0), live.LiveScreen._draw
live.LiveScreen._draw = lambda *arguments: (draw(*arguments), frames.release())
"""
SLOW = """%%memguard --limit +600MB --rehearse 0
held = b'x' * 150_000_000
for _ in range(3):
    assert frames.acquire(timeout=60)
del held"""


def test_a_small_quick_cell_gets_one_quiet_line(module_kernel):
    result = module_kernel.must("%%memguard\nx = 1")
    assert result.card.startswith("memguard: peak ")
    assert "\n" not in result.card


def test_the_gauge_is_a_widget_that_ends_as_html(kernel):
    kernel.must(THREE_FRAMES)
    result = kernel.must(SLOW)
    assert any(WIDGET_VIEW in update["data"] for update in result.contents("update_display_data"))
    frames = [
        message["data"].get("state", {}).get("value") for message in result.contents("comm_msg")
    ]
    assert any(frame and "now <b>+15" in frame for frame in frames)

    [card] = result.displays
    assert set(card) == {"text/html", "text/plain"}
    assert card["text/plain"].startswith("Finished: peak 15")
    opened, closed = (
        {message["comm_id"] for message in result.contents(kind)}
        for kind in ("comm_open", "comm_close")
    )
    assert opened == closed


def test_on_colab_the_display_itself_is_updated(kernel):
    kernel.must(THREE_FRAMES + "import sys\nsys.modules['google.colab'] = sys")
    result = kernel.must(SLOW)
    assert not result.contents("comm_open")
    assert len(result.contents("update_display_data")) > 3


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
    assert WIDGET_VIEW not in nbformat.writes(nbformat.v4.new_notebook(cells=notebook.cells))
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert "<b>Finished:</b>" in page
    assert "<b>Stopped:</b>" in page
