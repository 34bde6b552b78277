"""What a user sees and clicks in JupyterLab."""

import importlib.util
import os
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


@pytest.mark.skipif(bool(MISSING) and not os.getenv("CI"), reason=f"needs {MISSING}")
def test_the_gauge_moves_and_insert_gives_a_cell_that_runs(tmp_path):
    assert not MISSING, f"CI must have {MISSING}"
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
