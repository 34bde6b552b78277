"""Real kernels die, or restart, and the next one says what happened."""

import json
import os
import signal
import stat
import sys
import time

import pytest
from kernels import PATIENCE, Kernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the watcher process needs Linux")

CLIMB = """
import time
held = []
for _ in range(6):
    held.append(b'x' * 30_000_000)
    time.sleep(0.06)
open('there', 'w').close(); time.sleep(600)"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Desk:
    """A folder of notebooks, and the folder of their kernels' records."""

    def __init__(self, folder):
        self.folder, self.records = folder, folder / "state" / "memguard"

    def kernel(self, name="a.ipynb", **env):
        env = {"MEMGUARD_RECORD_FOLDER": "state", "JPY_SESSION_NAME": name, **env}
        return Kernel(self.folder, env)

    def read(self):
        found = []
        for path in self.records.glob("*.json"):
            try:
                found.append(json.loads(path.read_text()))
            except FileNotFoundError:
                continue
        return found

    def climb(self, kernel, code=CLIMB):
        """Start a cell that never ends, and wait until its record shows the top of its climb."""
        kernel.client.execute(code)
        until((self.folder / "there").exists)
        (self.folder / "there").unlink()
        until(lambda: any(r["pid"] == kernel.pid and r["kernel"] > 200e6 for r in self.read()))

    def await_death(self, kernel):
        pid = kernel.pid
        until(lambda: any(r["pid"] == pid and r["ending"] for r in self.read()))

    def kill(self, kernel, code=CLIMB, number=signal.SIGKILL):
        self.climb(kernel, code)
        os.kill(kernel.pid, number)
        self.await_death(kernel)


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def load(kernel):
    return kernel.must("%load_ext memguard").card


def why(kernel):
    return kernel.must("%memguard why").card


def restart(kernel, *, now=False):
    kernel.manager.restart_kernel(now=now)
    kernel.client.wait_for_ready(PATIENCE)


def children(kernel):
    return kernel.value(
        "list(__import__('memguard').host.proc.descendants(__import__('os').getpid()))"
    )


def test_the_next_kernel_of_that_notebook_and_no_other_explains_a_kill(desk):
    with desk.kernel() as first, desk.kernel("b.ipynb") as neighbour:
        load(first)
        desk.kill(first)
        assert load(neighbour) == ""
        assert "no kernel of this notebook" in why(neighbour)
    [path] = desk.records.iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (desk.records, path)] == [0o700, 0o600]
    with desk.kernel() as second:
        line = load(second)
        assert line.startswith("memguard: the last kernel was killed from outside in cell [2] (")
        assert "\n" not in line
        account = why(second)
        assert "not to memory" in account
        [running] = [row for row in account.splitlines() if "was running" in row]
        assert "line 7  open('there', 'w').close(); time.sleep(600)" in running
        assert "MB at the start" in account
        assert second.must("%reload_ext memguard").card == ""
        restart(second)
        assert load(second) == ""
        assert why(second).startswith("An earlier kernel was killed")


def test_a_kill_at_the_limit_of_a_nameless_kernel_and_its_watcher(desk):
    """As in a container that loses all its processes at once."""
    with desk.kernel("") as kernel:
        used = kernel.value("__import__('memguard').budget().used")
        kernel.must(f"import os\nos.environ['MEM_LIMIT'] = '{used + 205_000_000}'")
        load(kernel)
        [watcher] = children(kernel)
        desk.climb(kernel)
        until(lambda: desk.read()[0]["kernel"] > used + 175e6)
        os.kill(kernel.pid, signal.SIGSTOP)
        os.kill(watcher, signal.SIGKILL)
        restart(kernel, now=True)
        assert "the last kernel probably ran out of memory" in load(kernel)
        assert "the record just stops" in why(kernel)
        assert "The limit came from MEM_LIMIT" in why(kernel)
    with desk.kernel("") as stranger:
        assert load(stranger) == ""
        assert "may have been another notebook's" in why(stranger)


def test_a_crash_at_once_in_the_cell_that_loads_the_extension(desk):
    with desk.kernel() as kernel:
        kernel.must("import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
        kernel.client.execute("%load_ext memguard\nimport ctypes\nctypes.string_at(0)")
        desk.await_death(kernel)
        restart(kernel, now=True)
        assert "crashed in cell [2] (`ctypes.string_at(0)`)" in load(kernel)
        assert "SIGSEGV" in why(kernel)


def test_a_guarded_cell_in_vs_code(desk):
    name = "__vsc_ipynb_file__ = '/notebooks/c.ipynb'"
    with desk.kernel("") as first:
        first.must(name)
        load(first)
        desk.kill(first, "%%memguard --limit 1GB --rehearse 0" + CLIMB)
    with desk.kernel("") as second:
        second.must(name)
        assert "(`open('there', 'w')" in load(second)
        assert "guarded, with a limit of 1 GB" in why(second)


@pytest.mark.slow
def test_restarts_are_not_deaths(desk):
    stubborn = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)" + CLIMB
    with desk.kernel() as kernel:
        kernel.manager.shutdown_wait_time = 3
        for cell, now in [(None, False), (None, True), (CLIMB, False), (stubborn, False)]:
            assert load(kernel) == ""
            if cell:
                desk.climb(kernel, cell)
            restart(kernel, now=now)
        assert load(kernel) == ""
        assert "no kernel of this notebook" in why(kernel)
    until(lambda: not desk.read())


def test_a_live_kernel_is_not_dead_and_a_finished_cell_leaves_nothing(desk):
    with desk.kernel() as busy, desk.kernel() as other:
        load(busy)
        desk.climb(busy)
        assert load(other) == ""
        busy.manager.interrupt_kernel()
        until(lambda: not desk.read())


def test_recording_can_be_turned_off_and_a_folder_that_cannot_be_written_harms_nothing(desk):
    slow = "import time\ntime.sleep(0.8)\n6 * 7"
    with desk.kernel(MEMGUARD_RECORD="0", MEMGUARD_RESCUE="0") as kernel:
        load(kernel)
        assert children(kernel) == []
        assert "Recording is off" in why(kernel)
        assert not desk.records.parent.exists()

        desk.records.parent.write_text("not a folder")
        kernel.must("%config MemGuard.record = True")
        result = kernel.must(slow)
        assert (result.shown, result.stderr) == ("42", "")
        assert "No record can be kept" in why(kernel)
        assert len(children(kernel)) == 1
        assert (
            "takes the path of a folder" in kernel.run("%config MemGuard.record_folder = 3").stderr
        )
        assert kernel.must("6 * 7").shown == "42"


def test_without_a_watcher_process_a_thread_keeps_the_record(desk):
    with desk.kernel() as kernel:
        kernel.must(
            "from memguard.host import facilities as f\n"
            "f.available = lambda: f.Facilities(False, False, False, True)\n"
            "import sys; sys.frozen = True"
        )
        load(kernel)
        desk.climb(kernel)
        os.kill(kernel.pid, signal.SIGKILL)
        restart(kernel, now=True)
        assert "ended for an unknown reason in cell [3]" in load(kernel)

        [path] = desk.records.iterdir()
        path.write_text(path.read_text()[:100])
        assert "can't be read: it is cut short" in why(kernel)
