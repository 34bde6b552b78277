"""A real Jupyter kernel for tests, running the interpreter that runs the tests.

Use the ``kernel`` fixture for a fresh one in ``tmp_path`` with memguard loaded, ``module_kernel``
for one shared by a file, or ``with Kernel(folder, env={...}) as kernel`` for a bare one.
"""

from __future__ import annotations

import json
import os
import queue
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

PATIENCE = 120


class ThisPythonManager(KernelManager):
    """Starts ``sys.executable``, whichever kernels are installed."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


@dataclass
class Result:
    """What one cell sent back."""

    reply: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)

    def contents(self, *kinds: str) -> list[dict[str, Any]]:
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def ok(self) -> bool:
        return self.reply["status"] == "ok"

    @property
    def error(self) -> str | None:
        """The name of the exception in which the cell ended."""
        return self.reply.get("ename")

    @property
    def traceback(self) -> str:
        """Every traceback that was shown, without colours."""
        lines = [line for error in self.contents("error") for line in error["traceback"]]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))

    @property
    def stdout(self) -> str:
        return "".join(part["text"] for part in self.contents("stream") if part["name"] == "stdout")

    @property
    def stderr(self) -> str:
        return "".join(part["text"] for part in self.contents("stream") if part["name"] == "stderr")

    @property
    def shown(self) -> str | None:
        """The text of the cell's last expression."""
        results = self.contents("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def displays(self) -> list[dict[str, Any]]:
        """The MIME bundles that are left on screen, after their updates."""
        latest = {}
        for index, content in enumerate(self.contents("display_data", "update_display_data")):
            latest[content.get("transient", {}).get("display_id", index)] = content["data"]
        return [bundle for bundle in latest.values() if any(bundle.values())]

    @property
    def card(self) -> str:
        """memguard's card as plain text."""
        ours = [bundle for bundle in self.displays if "memguard" in bundle.get("text/html", "")]
        return "\n".join(bundle["text/plain"] for bundle in ours)

    def __repr__(self) -> str:
        return "\n".join([str(self.error), self.stdout, self.stderr, self.card, self.traceback])


class Kernel:
    def __init__(self, folder: Path | str, env: dict[str, str] | None = None) -> None:
        ours = ("MEMGUARD_", "ARROW_DEFAULT_MEMORY_POOL")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        inherited["MEMGUARD_RAISE_FAILURES"] = "1"
        # A kernel that a test makes crash must leave nothing in the machine's own folder.
        inherited["MEMGUARD_SPILL_FOLDER"] = os.environ.get("XDG_STATE_HOME", "")
        # ipykernel handles output differently when it sees this.
        inherited.pop("PYTEST_CURRENT_TEST", None)
        self.manager = ThisPythonManager(ip="127.0.0.1")
        self.manager.start_kernel(
            cwd=str(folder),
            env={**inherited, **(env or {})},
            extra_arguments=["--HistoryManager.hist_file=:memory:"],
            stderr=subprocess.DEVNULL,
        )
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    @property
    def pid(self) -> int:
        return self.manager.provisioner.pid

    def run(self, code: str, *, interrupt_on: str | None = None, timeout=PATIENCE) -> Result:
        """Run a cell. With ``interrupt_on``, interrupt it as a user would once it shows that."""
        request, result = self.client.execute(code, stop_on_error=False), Result()
        deadline = time.monotonic() + timeout
        while True:
            message = self._next(self.client.get_iopub_msg, request, deadline)
            result.messages.append(message)
            if message["content"].get("execution_state") == "idle":
                break
            if interrupt_on and interrupt_on in result.stdout + result.card:
                interrupt_on = None
                self.manager.interrupt_kernel()
        result.reply = self._next(self.client.get_shell_msg, request, deadline)["content"]
        return result

    def must(self, code: str) -> Result:
        """Run a cell that has to succeed."""
        result = self.run(code)
        assert result.ok, result
        return result

    def value(self, expression: str) -> Any:
        """The value of an expression, by way of JSON."""
        printed = self.must(f"print('\\n' + __import__('json').dumps({expression}))").stdout
        return json.loads(printed.splitlines()[-1])

    def report(self) -> dict[str, Any]:
        """``memguard.last_report()`` as a dict."""
        return self.value("__import__('memguard').last_report().to_dict()")

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self, receive, request: str, deadline: float) -> dict[str, Any]:
        while time.monotonic() < deadline:
            try:
                message = receive(timeout=0.2)
            except queue.Empty:
                assert self.manager.is_alive(), "the kernel died"
                continue
            if message["parent_header"].get("msg_id") == request:
                return message
        raise TimeoutError("the kernel did not answer")
