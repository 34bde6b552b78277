"""The cards in JupyterLab: each story is told once, and then looked at in every size and theme."""

import re
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter
from nbformat.v4 import new_notebook

SETUP = """%load_ext memguard
import os, time
from datetime import datetime
import numpy as np, pandas as pd, memguard
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
customer_visits = pd.DataFrame({"<b>$id$": np.arange(30_000).astype(str)})"""
WIDE = "%%memguard --limit +400MB\nencoded_visits = pd.get_dummies(customer_visits['<b>$id$'])"
WAITING = "%%memguard --limit +430MB --rehearse 0\nheld = b'x' * 110_000_000\nwait_for('{}')"
# The forecast and the search for fixes go on only as the test allows.
HELD_UP = """import memguard.fixes.search as search, memguard.rehearsal as rehearsal
rehearse, best = rehearsal.Rehearser.rehearse, search.Search.run
rehearsal.Rehearser.rehearse = lambda *a, **k: (wait_for("verdict"), rehearse(*a, **k))[1]
search.Search.run = lambda *a: (best(*a), wait_for("never"))"""
TIGHT = """from memguard import Budget, Forecast, Step
step = Step(2, "joined = orders.merge(visits, on='store')", 193 * 10**6, 10**8, "from the keys")
sizes = [size * 10**6 for size in (193, 94, 384, 100)]
budget = Budget(537 * 10**6, 10**8, 437 * 10**6, "the container")
display(Forecast(*sizes, "tight", (step,), (), budget))
store = "It holds about 900 MB in an object store of 200 MB, so Ray will spill to disk."
Forecast(10**7, 10**7, 10**7, 0, "tight", (), (), budget, (store,), constraint=store)"""
LOAD = """import memguard.readers.progress
memguard.readers.progress.QUIET_SECONDS = 0
customer_visits.to_csv("visits.csv")
visits = memguard.read_csv("visits.csv")"""


@pytest.fixture(scope="module")
def notebook(lab):
    lab.open("cards.ipynb", new_notebook())
    lab.wait_until_idle()
    lab.finish(SETUP)
    return lab


def says(output, *texts):
    shown = " ".join(output.inner_text().split())
    assert [text for text in texts if text not in shown] == [], shown


def test_a_card_gives_its_own_fix_by_its_button_and_by_its_command(notebook):
    older = notebook.finish(WIDE)
    says(older, "Not run:", "- encoded_visits = pd.get_dummies(customer_visits['<b>$id$'])")
    newer = notebook.finish("%%memguard --limit +400MB\nother = np.ones((20_000, 20_000))")
    command = re.search(r"%memguard fix \d --card \w+", older.inner_text())[0]
    count = len(notebook.sources())
    notebook.finish(command)
    notebook.cells.nth(count + 1).wait_for()
    by_command = notebook.sources()[-1]
    assert "get_dummies" in by_command
    latest = notebook.finish("%memguard fix 1")
    says(latest, "fix 1 of the latest card, for other = np.ones")
    notebook.check_everywhere("refused", older, newer, latest)

    older.get_by_role("button", name="Insert").first.click()
    notebook.cells.nth(count - 1).get_by_text("get_dummies").first.wait_for()
    assert notebook.sources()[count - 1] == by_command


def test_a_stop_loops_and_tight_cells_tell_the_truth(notebook):
    notebook.finish("rate, log = 1, [1]")
    stopped = notebook.finish(
        "%%memguard --limit +200MB --rehearse 0\nrate = 2\nlog.clear()\n"
        "blocks = [b'x' * 10**7 for _ in range(40)]"
    )
    says(stopped, "Lines 2 and 3 ran, and line 4 ran in part. The cell changed rate and log.")
    timed = notebook.finish(
        "%%memguard --limit +300MB\nstart, kept = datetime.now(), []\n"
        "while (datetime.now() - start).seconds < 3:\n"
        "    kept.append(np.ones(10**6))\n    time.sleep(0.5)"
    )
    says(timed, "Finished:", "goes by the clock")
    endless = notebook.finish(
        "%%memguard --limit +300MB --dry-run --rehearse 3\nkept = []\nwhile True:\n"
        "    kept.append(np.ones(10**7))\n    time.sleep(0.5)"
    )
    says(endless, "the loop on line 3 keeps growing", "No limit is enough", "line 4")
    assert "line 5" not in endless.inner_text() + timed.inner_text()
    notebook.check_everywhere("stopped", stopped, timed, endless)

    tight = notebook.finish(TIGHT)
    says(tight, "keeps 73 MB of that in reserve", "Tight: it holds about 900 MB in an object store")
    listing = notebook.finish("%memguard vars")
    says(notebook.finish("%%memguard --limit 400\npass"), "as in --limit 400MB")
    load = notebook.finish(LOAD)
    says(load, "visits.csv: 100%")
    assert load.locator("[data-mime-type$=stderr]").count() == 0
    notebook.check_everywhere("tight", tight, listing)


def test_a_forecast_shows_its_progress_and_can_be_interrupted(notebook):
    def interrupt(output):
        notebook.kernel("interrupt")
        output.get_by_text("KeyboardInterrupt").last.wait_for()
        notebook.wait_until_idle()

    notebook.finish(HELD_UP)
    early = notebook.start(WIDE)
    early.get_by_text("trying the cell on samples").wait_for()
    interrupt(early)
    line = "KeyboardInterrupt: none of the cell ran; it was still being forecast."
    assert early.inner_text().strip() == line

    (notebook.folder / "verdict").touch()
    later = notebook.start(WIDE)
    later.get_by_text("Encode it sparsely").wait_for()
    says(later, "Won't fit:", "Looking for more fixes")
    notebook.check_everywhere("forecasting", later)
    interrupt(later)
    says(later, "Encode it sparsely", "The search for fixes was interrupted.", line)

    notebook.finish("rehearsal.Rehearser.rehearse, search.Search.run = rehearse, best")
    running = notebook.start(WAITING.format("never"))
    running.get_by_text("now +1").wait_for()
    interrupt(running)
    says(running, "Interrupted: peak 1")


def test_a_running_card_owns_up_after_a_restart_a_reload_and_an_export(notebook):
    from .lab import WIDTHS, faults_in

    def goes_stale(output):
        output.get_by_text("Updates have ceased").wait_for()
        says(output, "Last seen running:")
        assert "Running" not in output.inner_text() and "model" not in output.inner_text()

    notebook.finish("held = None")
    refused = len(notebook.sources())
    notebook.finish(WIDE)
    running = notebook.start(WAITING.format("never"))
    running.get_by_text("now +1").wait_for()
    running.get_by_text("Running", exact=True).wait_for()
    notebook.check_everywhere("running", running)
    notebook.save()
    saved = nbformat.read(notebook.folder / "cards.ipynb", as_version=4)
    notebook.load("cards.ipynb")
    goes_stale(notebook.output(refused + 1))
    notebook.kernel("shutdown")

    # With other cells its signature no longer holds.
    saved.cells = saved.cells[refused:]
    notebook.open("untrusted.ipynb", saved)
    goes_stale(notebook.output(1))
    assert notebook.output(0).get_by_role("button", name="Insert").count() == 0
    notebook.check_everywhere("untrusted", notebook.output(0), notebook.output(1))

    notebook.wait_until_idle()
    notebook.finish(SETUP)
    running = notebook.start(WAITING.format("never"))
    running.get_by_text("now +1").wait_for()
    notebook.kernel("restart")
    goes_stale(running)
    notebook.kernel("shutdown")

    page = notebook.page.context.browser.new_page()
    # The export names scripts on the web, which its cards don't need.
    page.route("**/*", lambda request: request.abort())
    for theme in ("light", "dark"):
        page.set_content(HTMLExporter(theme=theme).from_notebook_node(saved)[0])
        for width in (360, *WIDTHS):
            page.set_viewport_size({"width": width, "height": 1200})
            page.screenshot(path=notebook.folder / f"export-{width}-{theme}.png")
            assert faults_in(page.locator("body")) == []
    page.close()


def test_the_first_demo_is_open_to_play_with_after_run_all(lab):
    demo = nbformat.read(Path(__file__).parents[2] / "demo_notebooks/01_big_parquet.ipynb", 4)
    outcomes = [cell.metadata.get("memguard", {}).get("outcome") for cell in demo.cells]
    lab.open("demo.ipynb", demo)
    lab.wait_until_idle()
    lab.command("notebook:run-all-cells")
    lab.wait_for_cell(len(demo.cells) - 1)
    first = outcomes.index("refused")
    lab.output(first).get_by_role("button", name="Insert").first.click()
    lab.cells.nth(first + 1).get_by_text("import").first.wait_for()
    assert "memguard.read_parquet" in lab.sources()[first + 1]
    fixed = lab.run(first + 1)
    lab.wait_for_cell(first + 1)
    says(fixed, "Finished:")
    lab.check_everywhere(
        "demo", lab.output(first), fixed, lab.output(outcomes.index("stopped") + 1)
    )
    lab.kernel("shutdown")
