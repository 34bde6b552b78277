"""A cell that fails part-way: its exact fix fails too, and leaves what the cell would have left."""

import os

import pandas as pd
import pytest
from fixes.notebook import run

from memguard.fixes.rewrites import chunked, fewer_columns, many_reads

ROWS = "key,n,day,a,b\n" + "".join(f"{row % 7},{row},2023-01-02,1,1\n" for row in range(120_000))
LOAD = "df = pd.read_csv('rows.csv')\n"


@pytest.fixture(autouse=True)
def rows(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "rows.csv").write_text(ROWS)
    return path


def after_failing(notebook, code, error):
    namespace = notebook.variables()
    with pytest.raises(error):
        run(code, namespace)
    return namespace


@pytest.mark.parametrize("write", ["to_csv('out.csv')", "to_parquet('out.parquet')"])
def test_a_late_failure_leaves_the_old_file(notebook, rows, write):
    target = rows.with_name(write.split("'")[1])
    cell = f"{LOAD}df['n'] = df.n.astype('int64')\ndf[['key', 'n']].{write}\ndel df"
    made = notebook.rewritten(chunked.propose, cell)
    target.write_text("old")
    rows.write_text(f"{ROWS}1,,2023-01-02,1,1\n")
    after_failing(notebook, made.code, ValueError)
    assert not made.changes and target.read_text() == "old"


def test_a_write_keeps_the_files_permissions_and_leaves_no_draft(notebook, rows):
    notebook.setup = "from pathlib import Path\ntarget = Path('out.csv')"
    rows.with_name("out.csv").write_text("old")
    os.chmod("out.csv", 0o600)
    mode, cell = os.stat("out.csv").st_mode, f"{LOAD}df.to_csv(target)\ndel df"
    notebook.outcome(notebook.rewritten(chunked.propose, cell).code)
    assert len(pd.read_csv("out.csv")) == 120_000 and os.stat("out.csv").st_mode == mode
    assert sorted(os.listdir()) == ["out.csv", "rows.csv"]
    # Its other name would keep the old rows.
    os.link("out.csv", "link.csv")
    assert not notebook.proposals(chunked.propose, cell)


@pytest.mark.parametrize("target", ["out.csv", "old.csv"])
def test_a_chunked_write_is_forecast_without_writing(notebook, rows, target):
    rows.with_name("old.csv").write_text("old")
    made = notebook.rewritten(chunked.propose, f"{LOAD}df[df.key > 0].to_csv({target!r})\ndel df")
    assert notebook.forecast(made.code, notebook.variables(), 10**9)[0].verdict == "fits"
    assert sorted(os.listdir()) == ["old.csv", "rows.csv"]
    assert rows.with_name("old.csv").read_text() == "old"


@pytest.mark.parametrize("rewrite", [chunked, fewer_columns])
def test_a_row_with_too_many_fields_is_still_an_error(notebook, rows, rewrite):
    made = notebook.rewritten(rewrite.propose, f"{LOAD}out = df.groupby('key').n.sum()\ndel df")
    rows.write_text(f"{ROWS}1,1,500,2023-01-02,1,1\n")
    after_failing(notebook, made.code, pd.errors.ParserError)


def test_a_chunk_of_dates_in_another_format_is_still_an_error(notebook, rows):
    cell = f"{LOAD}out = pd.to_datetime(df.day).dt.month.max()\ndel df"
    made = notebook.rewritten(chunked.propose, cell)
    rows.write_text(f"{ROWS}1,1,03/04/2023,1,1\n")
    for code in (cell, made.code):
        after_failing(notebook, code, ValueError)


@pytest.mark.parametrize(("setup", "exact"), [("", True), ("low = 3", True), ("low = 4", False)])
def test_a_setting_that_moves_ahead_of_the_load_must_not_replace_another(notebook, setup, exact):
    notebook.setup = setup
    cell = f"{LOAD}low = 3\nout = df[df.key > low].n.sum()\ndel df"
    changes = notebook.rewritten(chunked.propose, cell).changes
    assert changes == "the old value of `low` is replaced even if the cell fails before it" * (
        not exact
    )


def test_a_join_that_is_read_early_leaves_its_variable_until_the_cell_sets_it(notebook):
    notebook.setup = "df, expected = 'old', 2"
    cell = (
        "parts = [pd.read_csv(f) for f in ['rows.csv'] * 2]\nassert expected == 2\n"
        "df = pd.concat(parts)\ndel parts"
    )
    code = notebook.assert_exact(many_reads.propose, cell)
    notebook.setup = "df, expected = 'old', 3"
    assert after_failing(notebook, code, AssertionError)["df"] == "old"


@pytest.mark.parametrize(
    ("rewrite", "body"),
    [
        (chunked, f"{LOAD}a = df.a.sum()\nb = df.n.astype('int64').sum()\ndel df"),
        (
            many_reads,
            "df = None\nfor f in ['rows.csv'] * 2:\n    df = pd.concat([df, pd.read_csv(f)])",
        ),
    ],
)
def test_steps_whose_failure_the_cell_handles_keep_their_order(notebook, rewrite, body):
    assert notebook.proposals(rewrite.propose, body)
    indented = body.replace("\n", "\n    ")
    assert not notebook.proposals(
        rewrite.propose, f"try:\n    {indented}\nexcept OSError:\n    pass"
    )


def test_fix_does_not_free_a_variable_that_a_failed_load_would_leave(notebook):
    notebook.setup = "big = np.ones(5_000_000)"
    freeing = [f for f in notebook.fixes("big = np.ones(5_000_000)", 10**7) if "None" in f.code]
    assert freeing and not any(fix.exact for fix in freeing)
