"""The dashboard in JupyterLab, with its buttons clicked by the mouse."""

import re

import nbformat
import pytest
from nbformat.v4 import new_notebook

SETUP = """%load_ext memguard
%memguard on --limit +900MB
%memguard dashboard"""
DATA = """import asyncio, os, ipywidgets, numpy as np, pandas as pd
visits_by_customer = pd.DataFrame({name: np.arange(4_000_000) % 30_000 for name in 'abcd'})
visits_by_customer = visits_by_customer[:2_000_000]
class Cfg:
    data = np.ones(3_000_000)"""
CALLBACK = """kept, more = [], ipywidgets.Button(description="More")
more.on_click(lambda _: kept.append(np.ones(10_000_000)))
more"""
AWAITING = """%%memguard --rehearse 0
while not os.path.exists("clicked"):
    await asyncio.sleep(0.05)"""


@pytest.fixture(scope="module")
def board(lab):
    lab.open("dashboard.ipynb", new_notebook())
    lab.wait_until_idle()
    board = lab.finish(SETUP).locator(".widget-vbox")
    board.get_by_text("every cell is guarded").wait_for()
    lab.finish(DATA)
    return board


def row_of(board, name):
    return board.locator(".widget-hbox", has=board.page.get_by_text(name, exact=True))


def megabytes(element, pattern):
    """The figure in some text, once that is there."""
    found = element.get_by_text(re.compile(pattern)).last
    return int(re.search(pattern, " ".join(found.inner_text().split()))[1])


def promised_and_freed(board, button):
    button.click()
    promised = megabytes(board, r"That frees (?:about )?(\d+) MB")
    board.get_by_role("button", name="Confirm").click()
    return promised, megabytes(board, r"(\d+) MB came back")


def test_it_follows_cells_a_del_and_a_callback(lab, board):
    lab.finish("wide = pd.get_dummies(visits_by_customer['a'].head(120_000))")
    lab.finish("wide = np.ones(40_000_000)")
    lab.finish("del wide")
    board.get_by_text(re.compile(r"^-3\d\d MB")).wait_for()
    before = megabytes(board, r"(\d+) MB used")
    assert megabytes(board, r"now (\d+) MB") == pytest.approx(before, abs=10)

    lab.finish(CALLBACK).get_by_role("button", name="More").click()
    row_of(board, "kept").get_by_text("80 MB").first.wait_for()
    board.get_by_text("between cells").first.wait_for()
    assert megabytes(board, r"now (\d+) MB") > before + 50
    assert "Cfg.data" in board.inner_text() and "__name__" not in board.inner_text()
    row_of(board, "kept").get_by_role("button", name="Delete").click()
    board.get_by_role("button", name="Confirm").wait_for()
    lab.check_everywhere("dashboard", board)
    board.get_by_role("button", name="Cancel").click()


def test_each_button_frees_what_it_said(lab, board):
    lab.finish("visits_by_customer")
    lab.finish("np.ones(12_000_000)")
    row = row_of(board, "visits_by_customer")
    row.get_by_text("Delete frees 128 MB").wait_for()
    for button, size in [
        (row.get_by_role("button", name="Shrink"), 64),
        (row.get_by_role("button", name="Delete"), 64),
        (board.get_by_role("button", name="Free"), 96),
    ]:
        assert promised_and_freed(board, button) == pytest.approx((size, size), abs=10)


def test_a_button_acts_only_between_cells_on_what_it_showed(lab, board):
    delete = row_of(board, "Cfg.data").get_by_role("button", name="Delete")
    delete.click()
    board.get_by_role("button", name="Confirm").wait_for()
    lab.finish("Cfg.data = np.ones(3_000_000)")
    board.get_by_text("A cell has run since you were asked").wait_for()
    board.get_by_role("button", name="Confirm").wait_for(state="hidden")

    waiting = lab.start(AWAITING)
    board.get_by_text("running", exact=True).wait_for()
    delete.click()
    board.get_by_text("A cell is running").wait_for()
    lab.check_everywhere("busy", board)
    (lab.folder / "clicked").touch()
    waiting.get_by_text("Finished:").wait_for()
    lab.finish("len(Cfg.data)").get_by_text("3000000").wait_for()


def test_an_untrusted_notebook_has_a_snapshot(lab, board):
    lab.finish("%memguard dashboard")
    lab.save()
    lab.kernel("shutdown")
    saved = nbformat.read(lab.folder / "dashboard.ipynb", as_version=4)
    saved.cells = saved.cells[-1:]
    lab.open("snapshot.ipynb", saved)
    lab.output(0).get_by_text("This is a snapshot").wait_for()
    assert lab.output(0).get_by_alt_text("Memory used by each cell").is_visible()
    lab.check_everywhere("snapshot", lab.output(0))
