"""Real kernels crash or run out of memory, and the next one restores their variables."""

import json
import queue
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest
from kernels import PATIENCE, Kernel

from memguard.notebook import rescues

pytestmark = pytest.mark.skipif(not rescues.is_possible(), reason="a rescue needs Linux on x86-64")

NO_CORE = "import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\ndel resource"
SEGFAULT = "__import__('ctypes').string_at(0)"
MB = 10**6


class Notebook(Kernel):
    def __init__(self, folder, before="", **env):
        self.saved = folder / "saved"
        folders = {"MEMGUARD_SPILL_FOLDER": str(self.saved), "MEMGUARD_RECORD_FOLDER": str(folder)}
        super().__init__(folder, {**folders, "JPY_SESSION_NAME": "a.ipynb", **env})
        self.must(f"{NO_CORE}\n{before}")
        self.must("%load_ext memguard")

    def die(self, code):
        """Run a cell that ends the kernel, and restart. Gives the line on loading the extension."""
        watchers = self.value("[p.pid for p in __import__('psutil').Process().children()]")
        self.client.execute(code)
        deadline, self.last_words = time.monotonic() + PATIENCE, ""
        while True:
            assert time.monotonic() < deadline, "the kernel lives"
            try:
                content = self.client.get_iopub_msg(timeout=0.05)["content"]
                assert "ename" not in content, content["evalue"]
                self.last_words += content.get("text", "")
            except queue.Empty:
                if not self.manager.is_alive() and not any(map(is_running, watchers)):
                    break
        self.signal = -self.manager.provisioner.process.returncode
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(PATIENCE)
        return self.must(f"{NO_CORE}\n%load_ext memguard").card

    def limit(self, room):
        used = self.value("__import__('memguard').budget().used")
        self.must(f"__import__('os').environ['MEM_LIMIT'] = '{used + room}'")
        return used + room

    def restore(self, names=""):
        return self.must(f"%memguard restore {names}").card

    def files(self):
        return [path for path in self.saved.rglob("*") if path.is_file()]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_a_segfault_and_all_that_restoring_does(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "helpers.py").write_text("def double(n): return 2 * n")
    with Notebook(tmp_path) as notebook:
        notebook.must("""
import sys, threading, xml.etree.ElementTree
import numpy as np, pandas as pd
sys.path.append("lib")
from helpers import double
df = same = pd.DataFrame({"a": np.arange(100_000), "b": "text"})
rate, lock, log = 3, threading.Lock(), []
both = [log]
def scaled(n): return n * rate
class Loud:
    def __reduce__(self): return open, ("unpickled", "w")
loud = Loud()
def step(n):
    log.append(n)
    if n == 2: __import__('ctypes').string_at(0)
""")
        line = notebook.die("for n in range(5):\n    step(n * rate // 3)")
        assert notebook.signal == signal.SIGSEGV
        assert "Saving its variables" in notebook.last_words or not notebook.last_words
        assert line.startswith("memguard: the last kernel crashed in cell") and "\n" not in line
        assert "`df`, `same`," in line and "back. 1 could not be saved." in line
        assert "not to memory" in notebook.must("%memguard why").card
        assert not (tmp_path / "unpickled").exists()
        modes = {stat.S_IMODE(path.stat().st_mode) for path in notebook.saved.rglob("*")}
        assert modes == {0o700, 0o600}

        assert "No saved variable is called 'fd'" in notebook.run("%memguard restore fd").stderr
        notebook.must("import numpy as np\nrate = 10")
        card = notebook.restore()
        assert "Not saved: `lock` (cannot pickle '_thread.lock' object)" in card
        assert "May be half changed: `both`, `log` and `n`." in card, card
        assert "these names are in use: `rate`." in card and "is on `sys.path` again" in card
        notebook.must("assert df is same and df.a.sum() == 4_999_950_000 and both[0] is log")
        assert notebook.value("[log, scaled(2), double(2)]") == [[0, 1, 2], 20, 4]
        notebook.must("xml.etree.ElementTree")
        assert sum(path.stat().st_size for path in notebook.files()) < 10_000

        assert "Restored 1 variable" in notebook.restore("rate")
        assert notebook.value("rate") == 3 and not notebook.files()
        assert "no kernel of this notebook has left variables" in notebook.restore()


def test_a_call_that_cannot_be_stopped_under_a_real_limit(tmp_path):
    """It holds the GIL, and a table fills most of the limit. Restoring that is guarded too."""
    pytest.importorskip("orjson")
    with Notebook(tmp_path) as notebook:
        notebook.must("import numpy as np, orjson\n%memguard on --force --rehearse 0")
        notebook.limit(400 * MB)
        notebook.must("table = np.arange(35_000_000)\nrows = [['x' * 1000] * 1000] * 600")
        line = notebook.die("text = orjson.dumps(rows)")
        assert notebook.signal == signal.SIGKILL
        assert "the last kernel ran out of memory in cell" in line
        account = notebook.must("%memguard why").card
        assert "ended the kernel a moment early" in account and "came from MEM_LIMIT" in account

        notebook.must("%config MemGuard.limit = '+150MB'")
        assert "Not restored: `table` (it doesn't fit" in notebook.restore()
        assert notebook.value("['table' in globals(), len(rows)]") == [False, 600]
        notebook.must("%config MemGuard.limit = None")
        notebook.restore()
        notebook.must("assert table.sum() == 35_000_000 * 34_999_999 // 2")
        assert not notebook.files()


def test_a_kernel_that_would_live_is_not_ended(tmp_path):
    pytest.importorskip("orjson")
    with Notebook(tmp_path) as notebook:
        notebook.must("import orjson\nrows = [['x' * 1000] * 1000] * 150")
        cell = "%%memguard --force --rehearse 0 {}\norjson.dumps(rows);"
        assert notebook.run(cell.format("--limit +60MB")).error == "MemoryLimitError"
        notebook.limit(60 * MB)
        assert notebook.run(cell.format("--watch-only")).ok
        # It is past this limit already, so nothing enforces it.
        notebook.limit(-MB)
        assert notebook.run(cell.format("")).error == "MemoryLimitError"
        assert not notebook.files()


def test_no_variable_keeps_the_others_from_being_saved(tmp_path):
    quick = (
        "from memguard.rescue import handlers as _h\n_h.WAITING_SECONDS = 1\n_h.SILENT_SECONDS = 3"
    )
    with Notebook(tmp_path, quick) as notebook:
        notebook.must("""
import ctypes, os, resource, signal, time
def does(action): return type("Odd", (), {"__reduce__": lambda self: action()})()
waits = does(lambda: time.sleep(600))
spins = does(lambda: all(iter(lambda: True, False)))
crashes = does(lambda: ctypes.string_at(0))
aborts = does(os.abort)
greedy = does(lambda: bytes(2**44))
large = [b"x" * 3_000_000]
last = does(lambda: (int, (str(len(b"x" * 42_000_000) // 10**6),)))
tries = iter([2**44, 1])
second_try = [does(lambda: (len, (bytes(next(tries)),)))]
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
""")
        notebook.die("__import__('threading').Thread(target=os.abort).start(); time.sleep(600)")
        assert notebook.signal == signal.SIGABRT
        card = notebook.restore()
        for expected in (
            "`waits` and `spins` (saving it took too long)",
            "`crashes` and `aborts` (saving it crashed)",
            "`greedy` (saving it needed more memory",
            "`large` (the disk had no room for it)",
        ):
            assert f"Not saved: {expected}" in card
        assert notebook.value("[last, second_try]") == [42, [1]] and not notebook.files()


def test_a_last_message_that_hangs_leaves_the_kernel_its_own_end(tmp_path):
    quick = "from memguard.rescue import handlers as _h, saver as _s\n_h.WAITING_SECONDS = 1"
    with Notebook(tmp_path, quick) as notebook:
        notebook.must("_s.Saver._conclude = lambda self: __import__('time').sleep(600)\nx = 7")
        notebook.die(SEGFAULT)
        assert notebook.signal == signal.SIGSEGV
        notebook.restore()
        assert notebook.value("x") == 7


def test_a_lock_that_a_halted_thread_holds_is_released(tmp_path):
    with Notebook(tmp_path) as notebook:
        notebook.must("""
import ctypes, threading, time
class Locked:
    def __reduce__(self):
        libc.pthread_mutex_lock(mutex)
        return int, ("42",)
libc, mutex, value = ctypes.CDLL(None), ctypes.create_string_buffer(64), Locked()
def hold():
    libc.pthread_mutex_lock(mutex)
    held.set()
    libc.pause()
    libc.pthread_mutex_unlock(mutex)
    time.sleep(600)
held = threading.Event()
threading.Thread(target=hold, daemon=True).start(); held.wait(); time.sleep(0.2)
""")
        notebook.die(SEGFAULT)
        notebook.restore("value")
        assert notebook.value("value") == 42


def test_a_crash_after_a_refused_allocation_is_put_down_to_memory(tmp_path):
    with Notebook(
        tmp_path, "import faulthandler\nfaulthandler.enable(open('trace', 'w'))"
    ) as notebook:
        notebook.must("import ctypes\nkept = 1")
        line = notebook.die("ctypes.memset(ctypes.CDLL(None).malloc(ctypes.c_size_t(2**60)), 1, 8)")
        assert "the last kernel ran out of memory" in line and "`kept`" in line
        assert "refused an allocation, and then crashed" in notebook.must("%memguard why").card
        assert "Segmentation fault" in (tmp_path / "trace").read_text()

        # Kernels that didn't load memguard may have come and gone.
        [path] = (tmp_path / "memguard").iterdir()
        record = json.loads(path.read_text())
        path.write_text(json.dumps({**record, "time": record["time"] - 3600}))
        assert notebook.must("%memguard why").card.startswith("An earlier kernel ran out")


def test_the_two_settings_are_separate(tmp_path):
    with Notebook(tmp_path, MEMGUARD_RECORD="0") as notebook:
        notebook.must("secret = 1\n%config MemGuard.rescue = False")
        assert notebook.die(SEGFAULT) == "" and not notebook.files()
        # An overflow leaves no stack for a handler.
        notebook.must("kept = 1")
        line = notebook.die("m = map(int, '1')\nfor _ in range(10**6): m = map(int, m)\nnext(m)")
        assert "a kernel of this notebook died. " in line and "`kept`" in line
        assert not (tmp_path / "memguard").exists()
        assert notebook.must("%reload_ext memguard").card == ""


RECOVERING = """
#include <setjmp.h>
#include <signal.h>
static struct sigaction previous;
static sigjmp_buf back;
static volatile int is_probing;
static void on_fault(int number, siginfo_t *info, void *context) {
    if (is_probing) siglongjmp(back, 1);
    if (previous.sa_handler == SIG_DFL) __builtin_abort();
    previous.sa_handler(number);
}
void install(void) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigfillset(&action.sa_mask);
    sigaction(SIGSEGV, &action, &previous);
}
int probe(volatile int *address) {
    is_probing = 1;
    int result = sigsetjmp(back, 1) ? -1 : *address;
    is_probing = 0;
    return result;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("is_first", [True, False])
def test_a_handler_that_recovers_from_faults_keeps_working(tmp_path, is_first):
    """As a JVM's does. It passes on a fault that isn't its own, or else aborts."""
    (tmp_path / "vm.c").write_text(RECOVERING)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "vm.so", "vm.c"], cwd=tmp_path, check=True)
    install = "_vm = __import__('ctypes').CDLL('./vm.so')\n_vm.install()"
    with Notebook(tmp_path, install * is_first) as notebook:
        notebook.must(f"{install * (not is_first)}\nkept = 1")
        notebook.must("%reload_ext memguard")
        assert notebook.value("[_vm.probe(0), _vm.probe(0)]") == [-1, -1]
        assert "`kept`" in notebook.die(SEGFAULT)


def test_a_fork_that_crashes_just_dies(tmp_path):
    with Notebook(tmp_path) as notebook:
        notebook.must(f"import os\nif not (pid := os.fork()): {SEGFAULT}")
        assert notebook.value("os.waitpid(pid, 0)[1] & 0x7F") == signal.SIGSEGV
        assert not notebook.files()
