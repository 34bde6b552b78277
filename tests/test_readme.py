"""The README's example runs, and `import memguard` stays light."""

import re
import subprocess
import sys
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()


def run(code, folder):
    script = folder / "example.py"
    script.write_text(code)
    return subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout


def test_the_example_outside_a_notebook(tmp_path):
    (example,) = re.findall(r"```python\n(import memguard\n.*?)```", README, re.DOTALL)
    printed = run(example, tmp_path)
    assert "100,000 x 1,000 float64 array" in printed
    assert re.search(r"peak 8\d MB", printed)


def test_importing_memguard_loads_no_data_library(tmp_path):
    code = "import sys, memguard\nprint({'numpy', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert run(code, tmp_path) == "set()\n"
