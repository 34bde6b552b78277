"""The README's examples do what it says, and `import memguard` stays light."""

import re
import subprocess
import sys
from pathlib import Path

from kernels import Kernel

README = (Path(__file__).parents[1] / "README.md").read_text()
# Unpacked, so that an example can't be added without a test.
LOADING, REFUSED, SCRIPT = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
# Time to spare, since the machine may be busy.
PATIENT = {"MEMGUARD_REHEARSE": "30"}


def run(code, folder):
    script = folder / "example.py"
    script.write_text(code)
    return subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout


def test_the_examples_in_a_notebook(tmp_path):
    table = "\n".join(re.findall(r"^\| (`%.*?) \|", README, re.MULTILINE))
    with Kernel(tmp_path, PATIENT) as kernel:
        kernel.must(LOADING)
        refusal = kernel.run(REFUSED)
        assert refusal.error == "MemoryLimitError"
        assert refusal.card.startswith("Not run") and "300.0 million" in refusal.card

        said = {line: kernel.must(line) for line in re.findall(r"`(%memguard \w+)`", table)}
        [inserted] = said.pop("%memguard fix").reply["payload"]
        assert said and all(result.displays for result in said.values())
        kernel.must(inserted["text"])
        assert kernel.value("len(joined)") == 30_000


def test_the_example_outside_a_notebook(tmp_path, monkeypatch):
    for name, value in PATIENT.items():
        monkeypatch.setenv(name, value)
    printed = run(SCRIPT, tmp_path)
    assert "100,000 x 1,000 float64 array" in printed
    assert re.search(r"peak 8\d(\.\d)? MB", printed)


def test_importing_memguard_loads_no_data_library(tmp_path):
    code = "import sys, memguard\nprint({'numpy', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert run(code, tmp_path) == "set()\n"
