"""``--spill`` and ``with memguard.spill():`` in a real kernel."""

import os
import signal
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from kernels import Kernel

import memguard
from memguard.spilling import placement

MB = 10**6
SPILL = "%%memguard --spill --limit +100MB --rehearse 0\n"


def spilled(kernel, code):
    result = kernel.must(SPILL + textwrap.dedent(code))
    assert kernel.report()["peak"] < 100 * MB
    return result


def test_a_frame_larger_than_the_limit_is_an_ordinary_frame(kernel):
    kernel.must("import pyarrow as pa")
    cell = """
    {0} = pd.DataFrame({{"key": np.arange(2_000_000) % 977, "x": np.arange(2_000_000) / 7}})
    {0} = {0}.merge({0}.groupby("key").x.sum().reset_index(), on="key").sort_values("x_y")
    {0}["text"] = pd.arrays.ArrowExtensionArray(pa.array({0}.key).cast(pa.string()))
    """
    assert "was on disk, in" in spilled(kernel, cell.format("lean")).card
    assert kernel.value("on_disk()") > 50
    kernel.must(textwrap.dedent(cell.format("plain")))
    kernel.must("pd.testing.assert_frame_equal(lean, plain, check_exact=True)")
    kernel.must("import pickle\nassert pickle.loads(pickle.dumps(lean, 5)).equals(plain)")


def test_nothing_is_spilled_while_there_is_room(kernel):
    result = kernel.must("%%memguard --spill --limit +200MB --rehearse 30\na = np.ones(10_000_000)")
    assert kernel.value("on_disk()") == 0 and "disk" not in result.card


def test_a_block_needs_no_magic_and_ends_with_its_last_line(kernel):
    kernel.must(
        'with memguard.guard("+100MB", rehearse=0), memguard.spill():\n a = np.ones(20_000_000)\n'
        "b = np.ones(20_000_000)"
    )
    assert kernel.value("[a.sum(), type(a) is np.ndarray, a.flags.owndata]") == [2e7, True, True]
    assert kernel.value("on_disk()") == pytest.approx(160, abs=1)


def test_the_always_on_mode_spills(kernel):
    kernel.must("%memguard on --spill --limit +100MB")
    kernel.must("a = np.ones(20_000_000)")
    assert kernel.value("on_disk()") == pytest.approx(160, abs=1)


def test_arrows_buffers_are_spilled(kernel):
    kernel.must("import pyarrow as pa, pyarrow.compute as pc")
    spilled(kernel, "a = pc.add(pa.repeat(1.5, 20_000_000), 1)")
    assert kernel.value("pc.sum(a).as_py()") == 5e7


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickles_arrays_are_spilled(kernel, protocol):
    kernel.must(f"pd.to_pickle(np.arange(15_000_000), 'a.pkl', protocol={protocol})")
    spilled(kernel, "a = pd.read_pickle('a.pkl')")
    assert kernel.value("int(a.sum())") == 112_499_992_500_000


def test_torch_is_spilled_even_if_the_cell_imports_it(kernel):
    pytest.importorskip("torch")
    kernel.must(
        "%%memguard --spill --limit +400MB --rehearse 0\nimport torch\n"
        "t = torch.ones(100_000_000)\nt *= 3"
    )
    assert kernel.value("[t[-1].item(), on_disk() >= 399]") == [3, True]


def test_zeros_on_disk_can_be_filled_by_a_later_cell(kernel):
    spilled(kernel, "a = np.zeros(25_000_000)")
    kernel.must("%%memguard --limit +100MB --rehearse 0\na[:] = 1")
    assert kernel.value("a.sum()") == 25e6


def test_a_fork_and_its_parent_do_not_see_each_others_writes(kernel):
    spilled(kernel, "a = np.ones(20_000_000)")
    kernel.must(
        textwrap.dedent("""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        here, there = context.Pipe()
        def work():
            a[10_000_000] = 5
            there.recv()
            there.send([a[10_000_000], a[5_000_000]])
        worker = context.Process(target=work)
        worker.start()
        a[5_000_000] = 7
        here.send("go")
        seen = here.recv()
        worker.join()
        """)
    )
    assert kernel.value("[seen, a[10_000_000], a[5_000_000]]") == [[5, 1], 1, 7]
    # Writes now take RAM, and the guard knows it. Spilling it again gives it a file of its own.
    assert kernel.run("%%memguard --limit +100MB --rehearse 0\na[:] = 2").error
    kernel.must("memguard.spill(a)")
    kernel.must("%%memguard --limit +100MB --rehearse 0\na[:] = 2")


def test_a_forecast_or_a_shell_command_leaves_an_array_as_it_was(kernel):
    spilled(kernel, "a = np.ones(20_000_000)\nheld = type('Holder', (), {'a': a})")
    kernel.must("%%memguard --dry-run\nheld.a[5_000_000] = 9\nb = a + 1")
    kernel.must("!true")
    assert kernel.value("a[5_000_000]") == 1
    kernel.must("%%memguard --limit +100MB --rehearse 0\na += 1")


def test_resize_keeps_the_values_in_the_block_and_after_it(kernel):
    spilled(kernel, "a = np.arange(10_000_000)\na.resize(20_000_000, refcheck=False)")
    check = "[int(a[:10_000_000].sum()), bool(a[10_000_000:].any())]"
    assert kernel.value(check) == [49_999_995_000_000, False]
    for length in (15_000_000, 30_000_000):
        kernel.must(f"a.resize({length}, refcheck=False)")
        assert kernel.value(check) == [49_999_995_000_000, False]


def test_threads_spill_too(kernel):
    spilled(
        kernel,
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            parts = list(pool.map(lambda n: np.full(500_000, n) * 2, range(50)))
        """,
    )
    assert kernel.value("[int(part.sum()) for part in parts]") == [n * 10**6 for n in range(50)]


def test_an_interrupt_is_raised_and_leaves_malloc_as_it_was(kernel):
    cell = f"{SPILL}print('ready', flush=True)\nfor _ in range(20_000): a = np.empty(20_000_000)"
    assert kernel.run(cell, interrupt_on="ready").error == "KeyboardInterrupt"
    kernel.must("a = np.ones(20_000_000)\n%memguard free")
    assert kernel.value("on_disk(patience=20)") == 0


def test_a_signal_handlers_error_is_not_lost(kernel):
    spilled(
        kernel,
        """
        import signal
        def time_out(*_):
            raise TimeoutError
        earlier, caught = signal.signal(signal.SIGALRM, time_out), 0
        for _ in range(10):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                for _ in range(2000):
                    a = np.empty(5_000_000)
            except TimeoutError:
                caught += 1
        signal.signal(signal.SIGALRM, earlier)
        """,
    )
    assert kernel.value("caught") == 10


def test_an_interrupt_on_entry_leaves_no_guard(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("memguard.spilling.begin", interrupted)
    with pytest.raises(KeyboardInterrupt), memguard.spill():
        pass
    assert not memguard.watch._supervisor.sessions


@pytest.mark.parametrize("header", [SPILL, "%%memguard --limit +100MB --rehearse 0\n"])
def test_a_full_disk_is_a_stop_that_says_so(kernel, header):
    kernel.must("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000_000, -1))")
    result = kernel.run(f"{header}with memguard.spill():\n    a = np.ones(30_000_000)")
    kernel.must("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert result.error == "MemoryLimitError"
    assert "The disk is full" in result.reply["evalue"] and "The disk is full" in result.card


def test_the_gauge_shows_what_is_on_disk(kernel):
    result = spilled(kernel, "a = np.ones(20_000_000)\ntime.sleep(2.5)")
    assert "on disk <b>160 MB" in str(result.messages)


@pytest.mark.parametrize(
    ("busy", "read", "thrashes"), [(1, 9e9, True), (9, 9e9, False), (1, 1e8, False)]
)
def test_a_run_thrashes_if_it_waits_for_much_rereading(monkeypatch, tmp_path, busy, read, thrashes):
    readings = iter([placement._Activity(0, 0, 0), placement._Activity(10, busy, read)])
    monkeypatch.setattr(placement, "_activity", lambda: next(readings))
    assert placement.Placement(str(tmp_path), 0).is_thrashing() == thrashes


@pytest.mark.parametrize(
    ("folder", "reason"), [("/dev/shm", "is in RAM"), ("/proc/none", "can't be made")]
)
def test_a_folder_that_will_not_do_is_named(kernel, folder, reason):
    kernel.must(f"%config MemGuard.spill_folder = {folder!r}")
    result = kernel.run(SPILL + "ran = True")
    kernel.must("%config MemGuard.spill_folder = None")
    assert folder in result.stderr and reason in result.stderr
    assert not kernel.value("'ran' in globals()")


def test_a_killed_kernel_leaves_no_file(tmp_path):
    with Kernel(tmp_path, {"MEMGUARD_SPILL_FOLDER": str(tmp_path / "disk")}) as kernel:
        kernel.must("%load_ext memguard\nimport numpy as np")
        kernel.must(SPILL + "a = np.ones(20_000_000)")
        assert str(tmp_path / "disk") in Path(f"/proc/{kernel.pid}/maps").read_text()
        os.kill(kernel.pid, signal.SIGKILL)
        while kernel.manager.is_alive():
            time.sleep(0.02)
    assert os.listdir(tmp_path / "disk") == []
    assert (tmp_path / "disk").stat().st_mode & 0o077 == 0
    children = psutil.Process().children(recursive=True)
    assert not any(str(tmp_path) in each.path for child in children for each in child.open_files())
