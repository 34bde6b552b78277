"""What a user sees and clicks in JupyterLab."""

import importlib.util
import re
import shutil

import pytest
from nbformat.v4 import new_code_cell, new_notebook

NEEDS = {
    "chromium": shutil.which("chromium"),
    **{name: importlib.util.find_spec(name) for name in ("playwright", "jupyterlab")},
}
MISSING = ", ".join(name for name, found in NEEDS.items() if not found)

SETUP = """%load_ext memguard
import os, time
import numpy as np, pandas as pd
table = pd.DataFrame(np.ones((600_000, 60))).rename(columns=str)
table.to_parquet("<b>$t$.parquet", row_group_size=50_000)"""
REFUSED = '%%memguard --limit +480MB --rehearse 60\ndf = pd.read_parquet("<b>$t$.parquet")'
SLOW = """%%memguard --limit +430MB --rehearse 0
for stage in ("first", "second"):
    globals()[stage] = b"x" * 110_000_000
    while not os.path.exists(stage):
        time.sleep(0.05)"""


@pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")
def test_the_gauge_moves_and_insert_gives_a_cell_that_runs(tmp_path):
    from .lab import jupyterlab

    cells = [new_code_cell(source) for source in (SETUP, SLOW, REFUSED)]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    with jupyterlab(tmp_path) as lab:
        lab.open("story.ipynb", new_notebook(cells=cells, metadata=metadata))
        lab.run(0)

        slow = lab.run(1)
        for stage, reading in [("first", "now +1"), ("second", "now +2")]:
            slow.locator(".widget-html").get_by_text(reading).wait_for()
            (tmp_path / stage).touch()
        slow.get_by_text("Finished:").wait_for()
        assert slow.locator(".jupyter-widgets").count() == 0
        assert slow.get_by_alt_text("Memory used over time").is_visible()

        refused = lab.run(2)
        refused.get_by_text("MemoryLimitError").wait_for()
        assert '- df = pd.read_parquet("<b>$t$.parquet")' in refused.inner_text()
        refused.get_by_role("button", name="Insert", exact=True).first.click()
        lab.page.locator(".jp-Cell").nth(3).get_by_text("read_parquet").wait_for()
        assert 'memguard.read_parquet("<b>$t$.parquet")' in lab.sources()[3]
        lab.run(3).get_by_text("Finished:").wait_for()


ANALYSIS = [
    "%load_ext memguard\n%memguard on --limit +900MB --rehearse 60\n%memguard dashboard",
    "import os, time\nimport numpy as np, pandas as pd",
    "visits = pd.DataFrame({name: np.arange(4_000_000) % 30_000 for name in 'abcd'})",
    "wide = pd.get_dummies(visits['a'].head(120_000))",
    # A rehearsal would wait for the files for as long as it is allowed.
    """%%memguard --rehearse 0
for stage in ("first", "second"):
    globals()[stage] = np.ones(13_000_000)
    while not os.path.exists(stage):
        time.sleep(0.05)""",
    "print(visits['a'].dtype, 'first' in globals())",
]


@pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")
def test_the_dashboard_moves_and_its_buttons_work(tmp_path):
    """It leaves a screenshot of each theme in ``tmp_path``."""
    from .lab import jupyterlab

    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = new_notebook(cells=list(map(new_code_cell, ANALYSIS)), metadata=metadata)
    with jupyterlab(tmp_path, height=2200) as lab:
        lab.open("dashboard.ipynb", notebook)
        board = lab.run(0).locator(".widget-vbox")
        board.get_by_text("every cell is guarded").wait_for()
        for index in (1, 2, 3):
            lab.run(index)
        board.get_by_text("Latest fixes").wait_for()

        lab.run(4)
        for stage, peak in [("first", r"1\d\d MB"), ("second", r"2\d\d MB")]:
            board.get_by_text(re.compile(rf"for stage.*{peak}.*running")).last.wait_for()
            (tmp_path / stage).touch()

        def click(label, variable):
            row = board.locator(".widget-hbox", has=lab.page.get_by_text(variable, exact=True))
            row.get_by_role("button", name=label).click()
            board.get_by_role("button", name="Confirm").wait_for()

        click("Shrink", "visits")
        board.screenshot(path=tmp_path / "light.png")
        board.get_by_role("button", name="Confirm").click()
        board.get_by_text("Shrank").wait_for()
        click("Delete", "first")
        board.get_by_role("button", name="Confirm").click()
        board.get_by_text("Deleted").wait_for()
        lab.run(5).get_by_text("int32 False").wait_for()

        lab.command("apputils:change-theme", theme="JupyterLab Dark")
        lab.page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
        lab.page.locator("#jupyterlab-splash").wait_for(state="detached")
        board.screenshot(path=tmp_path / "dark.png")
