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
WIDTHS, HEIGHT = (380, 1280), 1600
_FAULTS = (Path(__file__).parent / "layout_faults.js").read_text()
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    # So that cells out of sight are in the page too.
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_NOTEBOOK = "jupyterapp.shell.currentWidget"
# Commands go to the notebook that has the focus.
_ACTIVATE = """name => {
    const shell = jupyterapp.shell;
    const panel = Array.from(shell.widgets("main")).find(each => each.context?.path === name);
    if (!panel?.isRevealed) return false;
    shell.collapseLeft();
    shell.activateById(panel.id);
    panel.content.node.focus();
    return shell.currentWidget === panel;
}"""


def faults_in(element) -> list[str]:
    """What makes memguard's text in this element hard to read."""
    return element.evaluate(_FAULTS)


class Lab:
    def __init__(self, page, folder: Path, url: str, token: str) -> None:
        self.page, self.folder, self._url, self._token = page, folder, url, token
        self._is_dark = False

    @property
    def cells(self):
        return self.page.locator(f"#{self.page.evaluate(f'{_NOTEBOOK}.id')} .jp-Cell")

    def load(self, name: str = "") -> None:
        """Load the page afresh, with the notebook that is saved under that name."""
        place = f"lab/tree/{name}" if name else "lab"
        self.page.goto(f"{self._url}{place}?reset&token={self._token}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        if name:
            self._wait_for_notebook(name)

    def open(self, name: str, notebook) -> None:
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
        nbformat.write(notebook, self.folder / name)
        self.command("docmanager:open", path=name)
        self._wait_for_notebook(name)

    def _wait_for_notebook(self, name: str) -> None:
        self.page.wait_for_function(_ACTIVATE, arg=name, polling=100)

    def wait_until_idle(self) -> None:
        self.page.wait_for_function(
            f"{_NOTEBOOK}.sessionContext.session?.kernel?.status === 'idle'"
        )

    def kernel(self, call: str) -> None:
        """Have the kernel `interrupt`, `restart` or `shutdown`."""
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.session.kernel.{call}()")

    def command(self, name: str, **arguments) -> None:
        """Start one of Lab's commands, without waiting for it to end."""
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def run(self, index: int):
        """Start a cell, and return its output area."""
        self.page.evaluate(f"n => {{ {_NOTEBOOK}.content.activeCellIndex = n }}", index)
        self.command("notebook:run-cell")
        return self.output(index)

    def start(self, source: str):
        """Start a new last cell, and return its output area."""
        add = f"source => {_NOTEBOOK}.model.sharedModel.addCell({{cell_type: 'code', source}}) && 0"
        self.page.evaluate(add, source)
        return self.run(len(self.sources()) - 1)

    def finish(self, source: str):
        """As ``start``, but wait for the cell's end."""
        # Counted first, since the cell may add another.
        index, output = len(self.sources()), self.start(source)
        self.wait_for_cell(index)
        return output

    def wait_for_cell(self, index: int) -> None:
        self.page.wait_for_function(
            f"n => {_NOTEBOOK}.model.cells.get(n).executionCount", arg=index
        )
        self.wait_until_idle()

    def output(self, index: int):
        return self.cells.nth(index).locator(".jp-Cell-outputArea")

    def sources(self) -> list[str]:
        return [cell["source"] for cell in self.page.evaluate(f"{_NOTEBOOK}.model.toJSON().cells")]

    def save(self) -> None:
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")

    def switch_theme(self) -> None:
        self._is_dark = not self._is_dark
        self.command("apputils:change-theme", theme=f"JupyterLab {self._theme.title()}")
        is_light = str(not self._is_dark).lower()
        self.page.locator(f"body[data-jp-theme-light={is_light}]").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def resize(self, width: int) -> None:
        self.page.set_viewport_size({"width": width, "height": HEIGHT})
        fits = f"width => Math.abs({_NOTEBOOK}.node.offsetWidth - width) < 120"
        self.page.wait_for_function(fits, arg=width)

    def check_everywhere(self, name: str, *elements) -> None:
        """Assert that these read well at each width in both themes, and leave screenshots."""
        for is_second in (False, True):
            if is_second:
                self.switch_theme()
            for width in WIDTHS:
                self.resize(width)
                elements[0].evaluate("element => element.scrollIntoView()")
                self.page.screenshot(path=self.folder / f"{name}-{width}-{self._theme}.png")
                faults = [fault for element in elements for fault in faults_in(element)]
                assert not faults, f"{name}, at {width} px in the {self._theme} theme: {faults}"

    @property
    def _theme(self) -> str:
        return "dark" if self._is_dark else "light"


@contextmanager
def jupyterlab(folder: Path, scale: float = 1):
    token, home = secrets.token_hex(8), folder / ".jupyter"
    places = ("CONFIG", "DATA", "RUNTIME")
    env = {**os.environ, **{f"JUPYTER_{place}_DIR": str(home / place) for place in places}}
    # The kernel's `python` is this one.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    for name, values in _SETTINGS.items():
        path = home / f"CONFIG/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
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
            viewport = {"width": WIDTHS[-1], "height": HEIGHT}
            page = browser.new_page(viewport=viewport, device_scale_factor=scale)
            page.set_default_timeout(PATIENCE * 1000)
            page.on("dialog", lambda leaving: leaving.accept())
            lab = Lab(page, folder, url, token)
            lab.load()
            yield lab
    finally:
        server.terminate()
        server.wait(PATIENCE)


def _wait_for_url(server: subprocess.Popen, info: Path) -> str:
    deadline = time.monotonic() + PATIENCE
    while not (info.exists() and info.read_text().endswith("}")):
        assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
        time.sleep(0.1)
    return json.loads(info.read_text())["url"]
