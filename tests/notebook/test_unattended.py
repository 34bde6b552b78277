"""Runs that nobody watches: under papermill, and with the mode turned on from outside."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from kernels import PATIENCE, Kernel, ThisPythonManager

DOCS = Path(__file__).parents[2] / "docs"
# Time to spare, since the machine may be busy.
SETTINGS = {"MEMGUARD_LIMIT": "+400MB", "MEMGUARD_REHEARSE": "30"}
HUGE = "import numpy as np\nx = np.ones((20_000, 20_000))"


def test_a_refusal_fails_a_papermill_run_readably(tmp_path):
    pytest.importorskip("papermill")
    spec = tmp_path / "kernels/here/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps(ThisPythonManager().kernel_spec.to_dict()))
    sources = ["%load_ext memguard\n%memguard on", HUGE, "print('later')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbformat.write(notebook, tmp_path / "in.ipynb")

    ran = subprocess.run(
        [sys.executable, "-m", "papermill", "-k", "here", "-l", "python", "in.ipynb", "out.ipynb"],
        cwd=tmp_path,
        env={**os.environ, **SETTINGS, "JUPYTER_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )

    assert ran.returncode == 1
    ending = ran.stderr.strip().splitlines()[-1]
    assert re.fullmatch(r"MemoryLimitError: line 2 needs about .* GB more than is free\.", ending)
    cells = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells
    _, refused, later = [cell.outputs for cell in cells if cell.cell_type == "code"]
    assert refused[0].data["text/plain"].startswith("Not run")
    assert later == []


def test_the_documented_config_guards_from_the_first_cell(tmp_path):
    page = (DOCS / "guide.md").read_text()
    [recipe] = re.findall(r"```python\n(c\..*?)```", page, re.DOTALL)
    config = tmp_path / "profile_default/ipython_config.py"
    config.parent.mkdir()
    config.write_text(recipe)
    with Kernel(tmp_path, {**SETTINGS, "IPYTHONDIR": str(tmp_path)}) as kernel:
        first = kernel.run(HUGE)
        assert (first.error, first.reply["execution_count"]) == ("MemoryLimitError", 1)
        assert first.card.startswith("Not run")
        fine = kernel.must("6 * 7")
        assert (fine.shown, fine.displays, fine.stderr) == ("42", [], "")
