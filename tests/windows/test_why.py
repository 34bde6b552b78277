"""`%memguard why` on Windows."""

import json
import time

import psutil
from kernels import PATIENCE, Kernel

CLIMB = """\
import time
held = b'x' * 250_000_000
time.sleep(600)"""


def await_record(folder, condition):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        for path in folder.glob("state/memguard/*.json"):
            try:
                if condition(json.loads(path.read_text())):
                    return
            except OSError:  # It is being replaced.
                continue
        time.sleep(0.05)
    raise TimeoutError


def test_a_killed_kernel_is_explained(tmp_path):
    env = {"MEMGUARD_RECORD_FOLDER": "state", "JPY_SESSION_NAME": "a.ipynb"}
    with Kernel(tmp_path, env) as kernel:
        kernel.must("%load_ext memguard")
        pid = kernel.value("__import__('os').getpid()")
        watchers = psutil.Process(pid).children()
        kernel.client.execute(CLIMB)
        await_record(tmp_path, lambda r: r["kernel"] > 250e6 and r["cell"]["line"] == 3)
        psutil.Process(pid).kill()
        assert watchers and not psutil.wait_procs(watchers, PATIENCE)[1]

    with Kernel(tmp_path, env) as kernel:
        line = " ".join(kernel.must("%load_ext memguard").card.split())
        assert "the last kernel was killed from outside in cell [3] (`time.sleep(600)`)" in line
        card = " ".join(kernel.must("%memguard why").card.split())
        assert "It got exit code 15 with memory well below the limit" in card
        assert "The limit came from this machine's RAM" in card
