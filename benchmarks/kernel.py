"""A real kernel for the benchmarks, with its memory read from outside. Linux only."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager


class _Manager(KernelManager):
    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


def _kilobyte_fields(path: str, *names: str) -> int:
    with suppress(OSError):
        lines = Path(path).read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(names))
    return 0


class Kernel:
    def __init__(self, folder: Path) -> None:
        self._manager = _Manager(ip="127.0.0.1")
        self._records = tempfile.TemporaryDirectory()
        environment = {**os.environ, "MPLBACKEND": "Agg", "XDG_STATE_HOME": self._records.name}
        self._manager.start_kernel(cwd=str(folder), env=environment, stderr=subprocess.DEVNULL)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        self._process = psutil.Process(self._manager.provisioner.pid)

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        self._records.cleanup()

    def run(self, code: str, *, may_fail: bool = False) -> str:
        """What the cell printed, or the name of its error."""
        printed: list[str] = []
        reply = self._client.execute_interactive(
            code, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )["content"]
        if reply["status"] != "ok" and not may_fail:
            raise RuntimeError(f"{reply['ename']}: {reply['evalue']}\n{code}")
        return reply.get("ename") or "".join(printed)

    def value(self, expression: str) -> Any:
        return json.loads(self.run(f"print(__import__('json').dumps({expression}))"))

    def used(self, *, with_children: bool = False) -> int:
        """Resident memory that isn't a file's. With children, shared pages count once."""
        if not with_children:
            return _kilobyte_fields(f"/proc/{self._process.pid}/status", "RssAnon", "RssShmem")
        family = [self._process, *self._process.children(recursive=True)]
        paths = (f"/proc/{process.pid}/smaps_rollup" for process in family)
        return sum(_kilobyte_fields(path, "Pss_Anon", "Pss_Shmem") for path in paths)

    def peak(self, code: str, *, with_children: bool = False) -> int:
        """The highest growth while a cell runs."""
        start = highest = self.used(with_children=with_children)
        cell = threading.Thread(target=self.run, args=(code,))
        cell.start()
        while cell.is_alive():
            highest = max(highest, self.used(with_children=with_children))
            time.sleep(0.02 if with_children else 0.001)
        return max(highest, self.used(with_children=with_children)) - start
