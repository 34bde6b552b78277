"""Loading, reloading and unloading, in kernels and in a terminal."""

import subprocess
import sys

import pytest
from kernels import Kernel

SHELL_STATE = """
def shell_state():
    import os, threading
    shell = get_ipython()
    return repr([
        sorted(name for name, value in vars(shell).items() if callable(value)),
        shell.input_transformers_cleanup, shell.input_transformers_post, shell.ast_transformers,
        shell.events.callbacks, [type(each).__name__ for each in shell.configurables],
        {kind: sorted(table) for kind, table in shell.magics_manager.magics.items()},
        sorted(os.environ.items()),
        [thread.name for thread in threading.enumerate() if 'gauge' in thread.name],
    ])
"""
POOL = "__import__('pyarrow').default_memory_pool().backend_name"


def test_unloading_leaves_nothing_behind(tmp_path):
    (tmp_path / "idle.py").write_text("load_ipython_extension = unload_ipython_extension = id")
    with Kernel(tmp_path) as kernel:
        kernel.must(SHELL_STATE)
        kernel.must("%load_ext idle\n%unload_ext idle")
        before = kernel.value("shell_state()")
        assert kernel.must("%load_ext memguard").stdout == ""
        unneeded = {"numpy", "pandas", "pyarrow", "memguard.forecasting", "memguard.views"}
        assert unneeded.isdisjoint(kernel.value("list(__import__('sys').modules)"))

        kernel.must("%reload_ext memguard\n%reload_ext memguard")
        assert kernel.must("%%memguard\npass").card.count("memguard:") == 1
        assert kernel.must("%%memguard\n%unload_ext memguard\n1").shown == "1"
        assert kernel.value("shell_state()") == before
        assert "not found" in kernel.run("%%memguard\npass").stderr


def test_a_thread_guards_where_the_watcher_fails_as_it_starts(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.must("import shutil, sys, time\nsys.executable = shutil.which('false')")
        kernel.must("%load_ext memguard\nkept = []")
        result = kernel.run(
            "%%memguard --limit +100MB --rehearse 0\n"
            "for _ in range(600): kept.append(b'1' * 10**6); time.sleep(0.005)"
        )
        assert "Stopped" in result.card and "No watcher process" in result.card


def test_another_extensions_hook_outlives_ours(kernel):
    kernel.must(
        "%%memguard\nshell = get_ipython()\ninner = shell.showtraceback\n"
        "shell.showtraceback = lambda *a, **k: (print('theirs'), inner(*a, **k))"
    )
    result = kernel.run("1 / 0")
    assert (result.stdout, "ZeroDivisionError" in result.traceback) == ("theirs\n", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "first", "chosen"),
    [
        ({}, "pass", "system"),
        ({}, "import pyarrow", None),
        ({}, "%config MemGuard.arrow_system_pool = False", None),
        ({"MEMGUARD_ARROW_SYSTEM_POOL": "0"}, "pass", None),
        ({"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"}, "pass", "mimalloc"),
    ],
)
def test_arrows_pool_is_chosen_only_where_nobody_has(tmp_path, env, first, chosen):
    with Kernel(tmp_path, env) as kernel:
        kernel.must(f"{first}\n%load_ext memguard")
        assert kernel.value("__import__('os').getenv('ARROW_DEFAULT_MEMORY_POOL')") == chosen
        if chosen:
            assert kernel.value(POOL) == chosen


def test_terminal(tmp_path):
    cells = [
        "%load_ext memguard",
        "%%memguard\nimport asyncio\nawait asyncio.sleep(0)\n6 * 7\n\n",
        "%%memguard --limit +200MB --force --rehearse 60\nlen(b'x' * 4 * 10**8)\n\n",
        "%memguard",
    ]
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--colors=nocolor"]
    shown = subprocess.run(
        [*command, f"--ipython-dir={tmp_path}"],
        input="\n".join(cells) + "\n",
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    for expected in ("Out[2]: 42", "memguard: peak", "Stopped: ", "MemoryLimitError: ", "Memory: "):
        assert shown.count(expected) == 1, shown
    assert "<div" not in shown
    # Only a cell that may not fit is announced before it runs.
    assert shown.count("Running") == shown.count("Running anyway") == 1
