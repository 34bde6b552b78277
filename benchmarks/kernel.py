"""A real kernel for the benchmarks, with its memory read from outside. Linux only."""

from __future__ import annotations

import json
import math
import os
import queue
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

# The names of the errors that stand for a kernel's end.
DIED, KILLED, HUNG = "Died", "Killed", "Hung"


class Watched(NamedTuple):
    peak: int
    error: str | None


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


class _HighWater:
    """A process's highest use from now on, by the system's own mark, which misses no spike."""

    def __init__(self, pid: int) -> None:
        self._status, self._most_file = Path(f"/proc/{pid}/status"), 0
        Path(f"/proc/{pid}/clear_refs").write_text("5")

    def read(self) -> int:
        """Read it often: the mark counts files' pages too, and is lost when the process ends."""
        with suppress(OSError):
            if found := re.search(
                r"(?s)VmHWM:\s*(\d+).*RssFile:\s*(\d+)", self._status.read_text()
            ):
                self._most_file = max(self._most_file, int(found[2]))
                return (int(found[1]) - self._most_file) * 1024
        return 0


class Kernel:
    def __init__(self, folder: Path) -> None:
        self._manager = _Manager(ip="127.0.0.1")
        self._records = tempfile.TemporaryDirectory()
        environment = {**os.environ, "MPLBACKEND": "Agg", "XDG_STATE_HOME": self._records.name}
        environment.setdefault("MEMGUARD_SPILL_FOLDER", self._records.name)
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

    def restart(self) -> None:
        self._manager.restart_kernel(now=True)
        self._client.wait_for_ready(120)
        self._process = psutil.Process(self._manager.provisioner.pid)

    def card(self, code: str) -> str:
        """The text of what the cell displayed."""
        shown: list[dict[str, str]] = []
        if error := self.execute(code, lambda content: shown.append(content.get("data", {}))):
            raise RuntimeError(f"{error}\n{code}")
        return "".join(data.get("text/plain", "") for data in shown)

    def execute(self, code: str, on_output: Callable[[dict[str, Any]], object]) -> str | None:
        """Hand on the content of each message. Gives the cell's error, as `Name: message`."""
        request = self._client.execute(code, stop_on_error=False)
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if self._manager.is_alive():
                    continue
                return f"{DIED}: the kernel ended"
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                break
            on_output(content)
        ended = self._reply(request)
        return None if ended["status"] == "ok" else f"{ended['ename']}: {ended['evalue']}"

    def run(self, code: str, *, may_fail: bool = False) -> str:
        """What the cell printed, or the name of its error."""
        printed: list[str] = []
        error = self.execute(code, lambda content: printed.append(content.get("text", "")))
        if error and not may_fail:
            raise RuntimeError(f"{error}\n{code}")
        return error.partition(":")[0] if error else "".join(printed)

    def value(self, expression: str) -> Any:
        return json.loads(self.run(f"print(__import__('json').dumps({expression}))"))

    def evaluate(self, expression: str) -> str:
        """An expression's repr, from a silent request, which no hook takes for a cell."""
        request = self._client.execute("", silent=True, user_expressions={"it": expression})
        result = self._reply(request)["user_expressions"]["it"]
        if result["status"] != "ok":
            raise RuntimeError(f"{result['ename']}: {result['evalue']}\n{expression}")
        return result["data"]["text/plain"]

    def used(self, *, with_children: bool = False) -> int:
        """Resident memory that isn't a file's. With children, shared pages count once."""
        if not with_children:
            return _kilobyte_fields(f"/proc/{self._process.pid}/status", "RssAnon", "RssShmem")
        paths = (f"/proc/{process.pid}/smaps_rollup" for process in self._family())
        return sum(_kilobyte_fields(path, "Pss_Anon", "Pss_Shmem") for path in paths)

    def watched(
        self,
        code: str,
        *,
        with_children: bool = False,
        with_spikes: bool = False,
        room: float = math.inf,
        seconds: float = math.inf,
    ) -> Watched:
        """Run a cell, and kill the kernel once it outgrows ``room`` or outlasts ``seconds``.

        ``with_spikes`` counts what the kernel itself used between two readings too.
        """
        mark = _HighWater(self._process.pid) if with_spikes else None
        start, peak, killed = self.used(with_children=with_children), 0, None
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(1) as pool:
            cell, running = pool.submit(self.execute, code, lambda _: None), True
            while running and not killed:
                time.sleep(0.02 if with_children or with_spikes else 0.001)
                running = not cell.done()
                used = max(self.used(with_children=with_children), mark.read() if mark else 0)
                peak = max(peak, used - start)
                if peak > room or time.monotonic() > deadline:
                    killed = f"{KILLED}: over the limit" if peak > room else f"{HUNG}: no end"
                    for process in self._family():
                        with suppress(psutil.Error):
                            process.kill()
        return Watched(peak, killed or cell.result())

    def peak(self, code: str, *, with_children: bool = False) -> int:
        """The highest growth while a cell runs."""
        peak, error = self.watched(code, with_children=with_children)
        if error:
            raise RuntimeError(f"{error}\n{code}")
        return peak

    def _reply(self, request: str) -> dict[str, Any]:
        while True:
            reply = self._client.get_shell_msg(timeout=120)
            if reply["parent_header"].get("msg_id") == request:
                return reply["content"]

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._process, *self._process.children(recursive=True)]
        return []
