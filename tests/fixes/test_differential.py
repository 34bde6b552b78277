"""Every exact rewrite of a generated cell against pandas itself, errors included.

`FIX_SEEDS=2000 pytest tests/fixes/test_differential.py` tries more cells than the usual few.
"""

import os
import random
from pathlib import Path

import pandas as pd
import pytest
from fixes.awkward_cells import case_of
from fixes.notebook import assert_equal, run

from memguard.fixes.rewrites import SAME_RESULT
from memguard.fixes.script import Script

OLD_FILES = {"out.csv": b"old rows", "out.parquet": b"old rows"}
OLD_VARIABLES = ("df", "out", "limit")


def exact_rewrites(notebook, cell):
    namespace = notebook.variables()
    forecast, findings = notebook.forecast(cell, namespace, 10**8)
    for _, rewrite, *_ in SAME_RESULT:
        script = Script(forecast, findings, namespace)
        proposals = [p for p in rewrite(script) if p.edits and not p.changes]
        yield from (script.rewritten(proposal.edits) for proposal in proposals)


def outcome(notebook, code):
    """The error if there is one, and what the old variables and files have become."""
    for name, content in OLD_FILES.items():
        Path(name).write_bytes(content)
    namespace, error = notebook.variables(), None
    try:
        run(code, namespace)
    except Exception as raised:
        error = raised
    state = {name: namespace.get(name) for name in OLD_VARIABLES}
    state |= {name: Path(name).read_bytes() for name in OLD_FILES}
    if error is None and state["out.parquet"] != OLD_FILES["out.parquet"]:
        state["out.parquet"] = pd.read_parquet("out.parquet")
    return error, state


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FIX_SEEDS", 16))))
def test_an_exact_fix_does_what_pandas_does(notebook, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(seed)
    case = case_of(rng)
    notebook.setup = case.setup
    # A small file is sampled whole. In a large one the forecast misses a rare row.
    case.write(rng.choice([case.plain, case.plain, case.awkward]))
    fixes = list(exact_rewrites(notebook, case.cell))
    case.write(case.awkward)
    _, before = outcome(notebook, "")
    as_pandas = case.cell.replace(
        "memguard.read_many(['0.csv', '1.csv'], pd.read_csv,",
        "pd.concat(map(pd.read_csv, ['0.csv', '1.csv']),",
    )
    error, wanted = outcome(notebook, as_pandas)
    for code in fixes:
        print(f"{case.cell}\n-> {error!r}\n\n{code}\n")
        raised, got = outcome(notebook, code)
        assert (raised is None) == (error is None), raised
        for name, value in wanted.items():
            if error is None and isinstance(value, bytes | None):
                assert got[name] == value, name
            elif error is None:
                assert_equal(value, got[name], name)
            elif type(value) is type(before[name]) and value == before[name]:
                assert got[name] == value, f"the fix changed {name}, and the cell didn't"
