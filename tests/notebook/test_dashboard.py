"""The dashboard in a real kernel, by its widgets. test_browser.py looks at it in JupyterLab."""

import queue
import re
import time

import pytest
from kernels import PATIENCE

HELPERS = """
import gc, time, weakref, memguard, numpy as np, pandas as pd
def _shown(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from _shown(child)
def _text():
    return " ".join(getattr(widget, "value", "") for widget in _shown(memguard.dashboard()))
def _click(label, beside=""):
    for line in list(_shown(memguard.dashboard()))[1:]:
        parts = getattr(line, "children", ())
        if parts and beside in getattr(parts[0], "value", "\\0"):
            for part in parts[1:]:
                if part.description == label:
                    return part.click()
    raise LookupError(label)
"""


@pytest.fixture
def board(module_kernel):
    module_kernel.must("%reset -f\n%reload_ext memguard")
    module_kernel.must(HELPERS + "%memguard dashboard")
    return module_kernel


def text_of(kernel, expected=""):
    """What the dashboard says, once it has settled on ``expected``."""
    deadline = time.monotonic() + PATIENCE / 4
    while True:
        text = " ".join(re.sub(r"<[^>]*>", " ", kernel.value("_text()")).split())
        if re.search(expected, text):
            return text
        assert time.monotonic() < deadline, text
        time.sleep(0.6)


def test_cells_are_listed_with_or_without_the_magic(board):
    board.must("plain = np.ones(5_000_000)  # <b>")
    board.must("%%memguard --rehearse 30\nlen(np.ones(10_000_000))")
    board.run("%%memguard --limit +300MB --rehearse 30\npd.get_dummies(np.arange(30_000))")
    text = text_of(board)
    assert re.search(r"# &lt;b&gt; none 4\d MB 4\d MB \S+ m?s finished", text)
    assert re.search(r"10_000_000\)\) 8\d MB (7|8)\d MB .*? finished", text)
    assert "refused" in text and "Latest fixes" in text
    # A cell that is only measured for the dashboard has no report.
    assert board.report()["outcome"] == "refused"


def test_it_moves_while_a_cell_runs_and_is_quiet_afterwards(board):
    result = board.must("x = np.ones(10**7); time.sleep(2)")
    assert "running" in repr(result.contents("comm_msg"))
    time.sleep(3)
    with pytest.raises(queue.Empty):
        while True:
            board.client.get_iopub_msg(timeout=0)
    with pytest.raises(queue.Empty):
        board.client.get_iopub_msg(timeout=1.5)


def test_delete_asks_first(board):
    board.must("big = alias = np.ones(10**7); alive = weakref.ref(big)\nbig")
    text_of(board, "big, alias")
    board.must("_click('Delete', 'big'); _click('Cancel'); _click('Delete', 'big')")
    assert board.value("alive() is not None")
    board.must("_click('Confirm')")
    assert board.value("[alive() is None, 'alias' in globals()]") == [True, False]
    text_of(board, r"Deleted big, alias : \d\d MB came back")


def test_a_name_that_was_bound_again_is_left_alone(board):
    board.must("big = np.ones(10**6)")
    text_of(board, "big float64")
    board.must("_click('Delete', 'big'); big = np.ones(5); _click('Confirm')")
    assert board.value("len(big)") == 5
    text_of(board, "has changed")


def test_shrink_saves_what_it_said(board):
    board.must("frame = pd.DataFrame({'n': np.arange(5_000_000), 'x': np.arange(5_000_000) / 3})")
    text_of(board, "80 MB about 20 MB")
    board.must("_click('Shrink', 'frame'); _click('Confirm')")
    assert board.value("list(map(str, frame.dtypes))") == ["int32", "float64"]
    text_of(board, r"5,000,000 x 2 60 MB")


def test_a_shrink_with_no_room_leaves_the_frame(board):
    board.must("frame = pd.DataFrame({'n': np.arange(40_000_000) % 5})")
    text_of(board, "about 160 MB")
    board.must("%config MemGuard.limit = '+50MB'")
    board.must("_click('Shrink', 'frame'); _click('Confirm')\n%config MemGuard.limit = None")
    text_of(board, "no room")
    assert board.value("str(frame.n.dtype)") == "int64"


def test_it_holds_no_data_and_unloading_closes_it(board):
    board.must("frame = pd.DataFrame({'n': np.arange(10**6)}); alive = weakref.ref(frame)")
    text_of(board, "frame DataFrame")
    board.must(
        "_click('Shrink', 'frame'); gc.disable(); del frame; gone = not alive(); gc.enable()"
    )
    assert board.value("gone")
    board.must("widgets = list(_shown(memguard.dashboard()))\n%unload_ext memguard")
    assert board.value("[widget.comm for widget in widgets if widget.comm]") == []


def test_another_value_at_the_old_address_is_left_alone(board):
    board.must("big = [0] * 10**6")
    text_of(board, "big list")
    board.must("_click('Delete', 'big'); big[:] = [1]; _click('Confirm')")
    assert board.value("big") == [1]


def test_a_click_from_a_subshell_changes_nothing_under_a_running_cell(board):
    board.must("import threading\nbig = np.ones(10**6)")
    text_of(board, "big float64")
    board.must(
        "_click('Delete', 'big'); other = threading.Thread(target=_click, args=['Confirm'])\n"
        "other.start(); other.join(); big.sum()"
    )
    text_of(board, "A cell is running")
