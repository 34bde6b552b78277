"""A real JupyterLab on loopback, open in Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

PATIENCE = 180


class Lab:
    def __init__(self, page, folder: Path, url: str, token: str) -> None:
        self.page, self._folder, self._url, self._token = page, folder, url, token

    def open(self, name: str, notebook) -> None:
        nbformat.write(notebook, self._folder / name)
        self.page.goto(f"{self._url}lab/tree/{name}?reset&token={self._token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " === 'idle'"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name: str, **arguments) -> None:
        """Start one of Lab's commands, without waiting for it to end."""
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def run(self, index: int):
        """Start a cell, and return its element."""
        self.page.evaluate(
            "n => { jupyterapp.shell.currentWidget.content.activeCellIndex = n }", index
        )
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def sources(self) -> list[str]:
        cells = self.page.evaluate("jupyterapp.shell.currentWidget.content.model.toJSON().cells")
        return [cell["source"] for cell in cells]


@contextmanager
def jupyterlab(folder: Path, width: int = 1200, height: int = 1600, scale: float = 1):
    token, home = secrets.token_hex(8), folder / ".jupyter"
    places = ("CONFIG", "DATA", "RUNTIME")
    env = {**os.environ, **{f"JUPYTER_{place}_DIR": str(home / place) for place in places}}
    # The kernel's `python` is this one.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        f"--IdentityProvider.token={token}",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with open(folder / "lab.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        url = _wait_for_url(server, home / "RUNTIME" / f"jpserver-{server.pid}.json")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            viewport = {"width": width, "height": height}
            page = browser.new_page(viewport=viewport, device_scale_factor=scale)
            page.set_default_timeout(PATIENCE * 1000)
            yield Lab(page, folder, url, token)
    finally:
        server.terminate()
        server.wait(PATIENCE)


def _wait_for_url(server: subprocess.Popen, info: Path) -> str:
    deadline = time.monotonic() + PATIENCE
    while not (info.exists() and info.read_text().endswith("}")):
        assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
        time.sleep(0.1)
    return json.loads(info.read_text())["url"]
