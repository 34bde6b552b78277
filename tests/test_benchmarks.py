"""The runner behind `make bench` and the guard's matrix, on stand-in scripts and cells."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/benchmarks.md").read_text()


def test_every_section_has_its_script_and_its_place_on_the_page():
    for name, (script, *_) in runpy.run_path(str(ROOT / "benchmarks/run.py"))["SECTIONS"].items():
        assert (ROOT / "benchmarks" / script).exists()
        assert f"<!-- {name} -->" in PAGE


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_a_failed_section_is_reported_and_not_published_and_the_next_still_runs(tmp_path):
    scripts, page = tmp_path / "benchmarks", tmp_path / "docs/benchmarks.md"
    scripts.mkdir()
    page.parent.mkdir()
    page.write_text(PAGE)
    for name in ("run.py", "publish.py"):
        shutil.copy(ROOT / "benchmarks" / name, scripts)
    (scripts / "peers.py").write_text("print('| half a table |')\nimport no_such_library")
    (scripts / "guard.py").write_text("print('| a new figure |')")

    def python(script, *arguments):
        command = [sys.executable, scripts / script, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    ran = python("run.py", "peers", "guard")
    assert ran.returncode == 1
    assert "| peers | FAILED with status 1 |" in ran.stdout
    assert "no_such_library" in ran.stderr
    assert "| guard | ok |" in ran.stdout

    assert "peers is left as it was: it failed" in python("publish.py").stdout
    assert "<!-- guard -->\n\n| a new figure |\n\n<!-- end -->" in page.read_text()
    assert "half a table" not in page.read_text()


def test_every_cell_of_the_matrix_compiles_and_has_a_sound_header():
    cells = runpy.run_path(str(ROOT / "benchmarks/cell_files.py"))["cell_files"]("matrix", "")
    for cell in cells:
        for code in (cell.data, cell.setup, cell.code):
            compile(code, cell.name, "exec")
        assert set(cell.header) <= {"cause", "peak", "within", "added", "quick", "workers"}
        assert cell.header.get("within", "none") in ("any", "real", "none"), cell.name
        assert cell.says("added") == cell.name.startswith("more_"), cell.name
        peak = int(re.fullmatch(r"(\d+) MB", cell.header["peak"])[1])
        assert "safe_" in cell.name or 400 <= peak <= 1100, cell.name
    fitting = sum("safe_" in cell.name for cell in cells)
    assert fitting >= 20
    assert len(cells) - fitting >= 40


def run_matrix(folder: Path, cells: dict[str, tuple[str, str]], *options: str) -> tuple[int, str]:
    """Run the matrix's middle room on stand-in cells, each given as its header and its code."""
    for name in ("matrix", "matrix_trials", "cell_files", "kernel", "tables"):
        shutil.copy(ROOT / f"benchmarks/{name}.py", folder)
    (folder / "matrix").mkdir()
    for name, (header, code) in cells.items():
        text = f"{header}\n# %% data\n# %% setup\nimport os\n# %% cell\n{code}\n"
        (folder / f"matrix/{name}.cell").write_text(text)
    command = [sys.executable, folder / "matrix.py", "--rooms", "middle", *options]
    ran = subprocess.run(command, capture_output=True, text=True)
    return ran.returncode, ran.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_the_matrix_passes_a_runaway_that_is_stopped_and_a_cell_that_fits(tmp_path):
    cells = {
        "grows": ("# peak: 600 MB\n# within: any", "kept = [b'x' * 10**6 for _ in range(600)]"),
        "more_safe_small": ("# peak: 1 MB\n# added: yes", "kept = b'x' * 10**6"),
    }
    status, table = run_matrix(tmp_path, cells)
    assert "| grows | 600 | 270 | any | stopped | stopped |" in table
    assert "| more_safe_small | 1 | 201 |  | finished | finished |" in table
    assert "| **Runaways** | 1 | 1 | 0 | 0 |" in table
    assert "| finished | 1 | 1 | 1 | 1 |" in table
    assert status == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_the_matrix_fails_for_each_kind_of_fault(tmp_path):
    faults = {
        "crashed": "os._exit(1)",
        "finished": "os.getpid()",
        "unusable": "del earlier_work",
        "KeyError": "{}[0]",
    }
    cells = {name: ("# peak: 600 MB", code) for name, code in faults.items()}
    status, table = run_matrix(tmp_path, cells, "--limit", "user")
    for name in faults:
        assert f"| {name} | 600 | 270 |  | **{name}** |" in table
    assert "| **Faults in all** | 4 |" in table
    assert status == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_the_matrix_measures_a_peak_that_is_over_between_two_readings(tmp_path):
    spike = "len(b'x' * 60_000_000)"
    cells = {"right": ("# peak: 60 MB", spike), "wrong": ("# peak: 600 MB", spike)}
    status, table = run_matrix(tmp_path, cells, "--plain")
    assert re.search(r"\| right \| 60 \| (59|6\d) \| ok \|", table)
    assert re.search(r"\| wrong \| 600 \| \d+ \| \*\*differs\*\* \|", table)
    assert status == 1
