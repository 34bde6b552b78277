"""The dashboard in a real kernel, by its widgets. tests/browser looks at it in JupyterLab."""

import ast
import queue
import re
import time

import pytest
from kernels import PATIENCE

HELPERS = """
import asyncio, gc, threading, time, weakref, ipywidgets, memguard, numpy as np, pandas as pd
import memguard.notebook.actions, memguard.notebook.variables
# Time to spare, since the machine may be busy.
memguard.notebook.actions._TRIAL_SECONDS = memguard.notebook.variables._PROBE_SECONDS = 60
def _shown(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from _shown(child)
def _text():
    return " ".join(getattr(widget, "value", "") for widget in _shown(memguard.dashboard()))
def _button(label, beside=""):
    for line in _shown(memguard.dashboard()):
        parts = getattr(line, "children", ())
        if len(parts) == 2 and beside in getattr(parts[0], "value", ""):
            for button in getattr(parts[1], "children", ()):
                if button.description == label:
                    return button
    raise LookupError(label)
"""


@pytest.fixture
def board(module_kernel):
    module_kernel.must("%reset -f\n%reload_ext memguard")
    module_kernel.must(HELPERS + "%memguard dashboard")
    return module_kernel


def peek(kernel, expression):
    """An expression's value, from a silent request, which is no cell."""
    reply = kernel.client.execute(
        "", silent=True, user_expressions={"it": expression}, reply=True, timeout=PATIENCE
    )
    return ast.literal_eval(reply["content"]["user_expressions"]["it"]["data"]["text/plain"])


def send_click(kernel, button):
    content = {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", content))


def click(kernel, label, beside=""):
    """Press a button as a front end does."""
    send_click(kernel, peek(kernel, f"_button({label!r}, {beside!r}).model_id"))


def text_of(kernel, expected=""):
    """What the dashboard says, once it has settled on ``expected``."""
    deadline = time.monotonic() + PATIENCE / 2
    while True:
        bare = re.sub(r"<[^>]*>", " ", peek(kernel, "_text()").replace("<wbr>", ""))
        if re.search(expected, text := " ".join(bare.split())):
            return text
        assert time.monotonic() < deadline, text
        time.sleep(0.1)


def promised_and_freed(kernel, verb, beside=""):
    """The megabytes that a button's question names, and those that then come back."""
    click(kernel, verb, beside)
    promised = re.search(pattern := r"That frees (?:about )?(\d+) MB", text_of(kernel, pattern))
    click(kernel, "Confirm")
    freed = re.search(pattern := r": (\d+) MB came back", text_of(kernel, pattern))
    return int(promised[1]), int(freed[1])


def test_cells_are_listed_with_or_without_the_magic(board):
    board.must("plain = np.ones(5_000_000)  # <b>")
    board.must("%%memguard --rehearse 30\nlen(np.ones(10_000_000))")
    board.run("%%memguard --limit +300MB --rehearse 30\npd.get_dummies(np.arange(30_000))")
    text = text_of(board)
    assert re.search(r"# &lt;b&gt; finished none 4\d MB 4\d MB \S+ m?s", text)
    assert re.search(r"10_000_000\)\) finished 8\d MB (7|8)\d MB", text)
    assert "refused" in text and "Latest fixes" in text
    # A cell that is only measured for the dashboard has no report.
    assert board.report()["outcome"] == "refused"
    assert board.must(re.search(r"%memguard fix \d --card \w+", text)[0]).reply["payload"]


def test_it_moves_while_a_cell_runs_and_is_quiet_afterwards(board):
    result = board.must("x = np.ones(10**7); time.sleep(2)")
    assert "running" in repr(result.contents("comm_msg"))
    text_of(board, "x float64")
    time.sleep(1.5)
    with pytest.raises(queue.Empty):
        while True:
            board.client.get_iopub_msg(timeout=0)
    with pytest.raises(queue.Empty):
        board.client.get_iopub_msg(timeout=1.5)


def test_the_timeline_follows_a_del_and_a_callback(board):
    def header_and_timeline():
        text = text_of(board)
        return [int(re.search(level, text)[1]) for level in (r"(\d+) MB used", r"now (\d+) MB")]

    board.must("%memguard on\nwide = np.ones(20_000_000)")
    board.must("del wide")
    text_of(board, r"del wide finished none 0 MB -1[56]\d MB")
    before, _ = levels = header_and_timeline()
    assert levels == pytest.approx([before, before], abs=6)

    board.must("%memguard off\nkept, more = [], ipywidgets.Button()")
    board.must("more.on_click(lambda _: kept.append(np.ones(10**7)))")
    send_click(board, peek(board, "more.model_id"))
    text_of(board, r"between cells [78]\d MB [78]\d MB.*kept list")
    assert header_and_timeline() == pytest.approx([before + 80] * 2, abs=12)


def test_delete_asks_first_and_counts_out_as_gone(board):
    board.must("big = alias = np.ones(10**7); alive = weakref.ref(big)\nbig")
    text_of(board, "big, alias float64 array, 10,000,000 Delete frees 80 MB")
    click(board, "Delete", "big")
    click(board, "Cancel")
    assert peek(board, "alive() is not None")
    assert promised_and_freed(board, "Delete", "big") == pytest.approx((80, 80), abs=4)
    assert board.value("[alive() is None, 'alias' in globals()]") == [True, False]


def test_delete_takes_a_list_from_a_class(board):
    board.must("class Cfg:\n    data = [np.ones(5 * 10**6)]")
    text_of(board, "Cfg.data list")
    assert promised_and_freed(board, "Delete", "Cfg.data") == pytest.approx((40, 40), abs=4)
    assert board.value("hasattr(Cfg, 'data')") is False


def test_no_button_promises_what_a_library_holds_too(board):
    board.must("np._held = np.ones((10**7, 1)); frame = pd.DataFrame(np._held[:9], copy=False)")
    text_of(board, "frame DataFrame")
    click(board, "Shrink", "frame")
    text_of(board, "Shrinking frame would free nothing")
    click(board, "Delete", "frame")
    text_of(board, "That frees under 1 MB, since something else holds its data too")
    board.must("np._held[0] = 3; del np._held")
    assert board.value("int(frame.iat[0, 0])") == 3


@pytest.mark.parametrize("make", ["np.ones(10**6)", "[0] * 10**6"])
def test_a_new_object_under_the_same_name_is_left_alone(board, make):
    board.must(
        f"big, swap = {make}, ipywidgets.Button()\n@swap.on_click\n"
        f"def _swap(_):\n    global big\n    del big\n    big = {make}"
    )
    text_of(board, "big (float64|list)")
    click(board, "Delete", "big")
    send_click(board, peek(board, "swap.model_id"))
    click(board, "Confirm")
    text_of(board, "has changed")
    assert board.value("len(big)") == 10**6


def test_what_a_later_cell_put_in_a_variable_is_not_deleted(board):
    board.must("big = np.zeros(10**6) + 0")
    text_of(board, "big float64")
    click(board, "Delete", "big")
    board.must("big[:] = 7")
    click(board, "Confirm")
    text_of(board, "A cell has run since")
    assert board.value("int(big[0])") == 7


def test_free_counts_out_garbage_and_allocators(board):
    board.must("%memguard free\nnp.ones(5 * 10**6)")
    board.must(
        "gc.disable(); cycle = [np.ones(5 * 10**6)]; cycle.append(cycle); del cycle\n"
        "pieces = [b'x' * 50_000 + b'%d' % n for n in range(1000)]; del pieces[:-1]"
    )
    text_of(board, r"(8|9|10)\d MB more is held only by")
    assert promised_and_freed(board, "Free") == pytest.approx((130, 130), abs=15)
    assert board.value("[gc.enable(), len(Out)]") == [None, 0]


def test_shrink_saves_what_it_said_and_keeps_the_frame_and_its_types(board):
    board.must(
        "rows = 1_000_000\nframe = pd.DataFrame({'cents': np.full(rows, 250_000)})\n"
        "frame['town'] = pd.Series([f'town {n % 100:04}' for n in range(rows)], dtype=object)\n"
        "identity = id(frame)"
    )
    # What building the frame left in the heap would come back too.
    board.must("%memguard free")
    text_of(board, r"Shrink about 5\d MB")
    promised, freed = promised_and_freed(board, "Shrink", "frame")
    # What else lives among the strings decides how much of their memory Python can return.
    assert 30 < freed < 70 and promised == pytest.approx(freed, abs=10)
    assert board.value("list(map(str, frame.dtypes))") == ["int64", "object"]
    assert board.value("int((frame.cents * 10_000).max())") == 2_500_000_000
    assert board.value("id(frame) == identity")


def test_shrink_is_not_offered_where_only_narrowing_would_save(board):
    board.must("frame = pd.DataFrame({'n': np.arange(5_000_000) % 5})")
    assert "Shrink about" not in text_of(board, "frame DataFrame")


def test_a_view_of_another_variable_stays_one(board):
    board.must("whole = np.zeros((4 * 10**6, 1)) + 0\nframe = pd.DataFrame(whole[:9], copy=False)")
    assert "Shrink about" not in text_of(board, "frame DataFrame")
    click(board, "Shrink", "DataFrame")
    text_of(board, "would free nothing")
    board.must("whole[0] = 3")
    assert board.value("int(frame.iat[0, 0])") == 3


def test_spill_moves_a_variable_to_disk(board):
    board.must("table = np.ones(10_000_000)")
    text_of(board, "table float64")
    click(board, "Spill", "table")
    text_of(board, "Move 80 MB of table to disk")
    click(board, "Confirm")
    assert "maps 80 MB of files" in text_of(board, r"Spilled table : (7[89]|8\d) MB came back")
    assert board.value("table.sum()") == 1e7


def test_a_shrink_with_no_room_leaves_the_frame(board):
    board.must("frame = pd.DataFrame({'n': np.arange(40_000_000)})[:20_000_000]")
    board.must("%config MemGuard.limit = '+50MB'")
    text_of(board, "about 160 MB")
    click(board, "Shrink", "frame")
    click(board, "Confirm")
    text_of(board, "no room")
    board.must("%config MemGuard.limit = None")
    assert board.value("int(frame.n.iloc[-1])") == 19_999_999


def test_it_holds_no_data_and_unloading_closes_it(board):
    board.must("rows = [np.arange(10**6)]; alive = weakref.ref(rows[0])")
    text_of(board, "rows list")
    click(board, "Delete", "rows")
    board.must("gc.disable(); del rows; gone = not alive(); gc.enable()")
    assert board.value("gone")
    board.must("widgets = list(_shown(memguard.dashboard()))\n%unload_ext memguard")
    assert board.value("[widget.comm for widget in widgets if widget.comm]") == []


@pytest.mark.parametrize(
    "clicks",
    [
        "other = threading.Thread(target=_clicks); other.start(); other.join()",
        "asyncio.get_running_loop().call_soon(_clicks); await asyncio.sleep(0.01)",
    ],
    ids=["from a subshell", "while the cell awaits"],
)
def test_a_click_changes_nothing_under_a_running_cell(board, clicks):
    board.must(
        "big = np.ones(10**6)\n"
        "def _clicks():\n    _button('Delete', 'big').click(); _button('Confirm').click()"
    )
    text_of(board, "big float64")
    board.must(f"{clicks}\nbig.sum()")
    text_of(board, "A cell is running")
