"""The runner behind `make bench`, on stand-in scripts."""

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
