"""Run demo notebooks in a real kernel, print each card, and fail if a story doesn't go as told.

    python demo_notebooks/run_demo.py [NOTEBOOK ...]

With no argument it runs the first notebook. A cell's metadata says what to expect of it:
``{"memguard": {"outcome": "refused"}}``, and ``"is_a_fix": true`` for a cell that must be one
of the fixes that the notebook was offered. The outcome ``"rescued"`` is for a cell that ends the
kernel. Any other cell must simply succeed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

HERE = Path(__file__).parent
ASK_FOR_REPORT = "print(__import__('json').dumps(__import__('memguard').last_report().to_dict()))"


class Story:
    """One notebook, run a cell at a time."""

    def __init__(self, path: Path) -> None:
        self.notebook = nbformat.read(path, as_version=4)
        # With no kernel folders to search, the kernel is this interpreter.
        manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self.client = NotebookClient(self.notebook, manager, allow_errors=True, timeout=600)
        self.client.coalesce_streams = True
        self.client.extra_arguments = ["--IPKernelApp.log_level=ERROR"]
        self.folder = path.parent
        self.offered: list[str] = []
        self.has_died = False

    def tell(self) -> str | None:
        """Print the story, and return how it went wrong if it did."""
        with self.client.setup_kernel(cwd=str(self.folder), cleanup_kc=True):
            for index, cell in enumerate(list(self.notebook.cells)):
                if cell.cell_type != "code":
                    print(f"{wrapped(cell.source)}\n")
                    continue
                print(textwrap.indent(cell.source, "  | ", lambda _: True), end="\n\n", flush=True)
                self.run(cell, index)
                for text in filter(None, map(text_of, cell.outputs)):
                    print(f"{text}\n", flush=True)
                if fault := self.fault_in(cell):
                    return f"cell {index + 1} {fault}"
        return None

    def run(self, cell: Any, index: int) -> None:
        """Run a cell. If it ends the kernel, restart that as Jupyter would."""
        self.has_died = False
        try:
            self.client.execute_cell(cell, index)
        except DeadKernelError:
            self.has_died = True
            run_sync(self.client.km.restart_kernel)(now=True)
            run_sync(self.client.kc.wait_for_ready)()

    def fault_in(self, cell: Any) -> str | None:
        expected = cell.metadata.get("memguard", {})
        outcome = expected.get("outcome")
        if self.has_died or outcome == "rescued":
            is_as_told = self.has_died and outcome == "rescued"
            return None if is_as_told else f"{'ended' if self.has_died else 'spared'} the kernel"
        errors = [output.ename for output in cell.outputs if output.output_type == "error"]
        if errors != (["MemoryLimitError"] if outcome in ("refused", "stopped") else []):
            return f"ended in {', '.join(errors) or 'no error'}"
        if errors and "raises-exception" not in cell.metadata.get("tags", ()):
            return "would halt Run All, since it lacks the tag raises-exception"
        if outcome is None:
            return None
        report = self.last_report()
        if report["outcome"] != outcome:
            return f"was {report['outcome']}, not {outcome}"
        fixes = report["forecast"]["fixes"] if report["forecast"] else []
        if outcome == "refused" and not fixes:
            return "was offered no fix"
        self.offered += [fix["code"] for fix in fixes]
        body = cell.source.partition("\n")[2]
        if expected.get("is_a_fix") and body.split() not in map(str.split, self.offered):
            return "is not a fix that was offered"
        return None

    def last_report(self) -> Any:
        cells = self.notebook.cells
        cells.append(nbformat.v4.new_code_cell(ASK_FOR_REPORT))
        self.client.execute_cell(cells[-1], len(cells) - 1, store_history=False)
        return json.loads("".join(output.text for output in cells.pop().outputs))


def wrapped(markdown: str) -> str:
    return "\n".join(textwrap.fill(line, 100) for line in markdown.splitlines())


def text_of(output: Any) -> str:
    if output.output_type == "error":
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(output.traceback))
    if output.output_type == "stream":
        # Of a progress bar, only its last state.
        return "\n".join(line.rpartition("\r")[2] for line in output.text.split("\n")).strip()
    is_widget = any("widget-view" in kind for kind in output.data)
    return "" if is_widget else str(output.data.get("text/plain", ""))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb"))[:1])
    # The story shouldn't depend on how busy the machine is.
    os.environ.setdefault("MEMGUARD_REHEARSE", "30")
    records = tempfile.TemporaryDirectory()
    os.environ["XDG_STATE_HOME"] = records.name
    for path in parser.parse_args().notebooks:
        if not path.is_file():
            parser.error(f"there is no notebook at {path}")
        if fault := Story(path).tell():
            print(f"{path.name} did not go as told: {fault}.", file=sys.stderr)
            return 1
        print(f"{path.name} went as told.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
