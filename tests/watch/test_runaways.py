"""Cells that are hard to stop, and cells that are easy to stop by mistake, in a real kernel."""

import threading

import pytest
from kernels import Kernel

from memguard.host import proc
from memguard.sizes import format_size

ROOM = 300_000_000
HEADER = f"%%memguard --force --rehearse 0 --limit +{ROOM}\n"
SETUP = """
import asyncio, json, mmap, multiprocessing as mp, os, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import numpy as np, pandas as pd, pyarrow as pa, pyarrow.parquet as pq

# Arrow's own allocator is in use, and has mapped its arena, before memguard is loaded.
block = pa.table({f"c{k}": np.arange(250_000) % 100 for k in range(10)})
for name, count in (("small", 4), ("large", 40)):
    with pq.ParquetWriter(f"{name}.parquet", block.schema) as writer:
        for _ in range(count):
            writer.write_table(block)
pd.read_parquet("small.parquet", columns=["c0"])

def hoard(_=None):
    kept = []
    while len(kept) < 120:
        kept.append(np.ones(10**6))
        time.sleep(0.002)

def array_of(size):
    return np.ones(size)

earlier_work = list(range(1000))
%load_ext memguard
import memguard
"""

# Each is some preparation and a cell. None would take more than about a gigabyte if let go.
RUNAWAYS = {
    "python loop": ("", "x = []\nfor i in range(6_000_000):\n    x.append(str(i) * 20)"),
    "one allocation": ("", "x = np.ones(100_000_000)"),
    "holds the GIL": ("", "x = list(range(20_000_000))"),
    "json": ("y = '[' + '\"ab\",' * 8_000_000 + '0]'", "x = json.loads(y)"),
    "reserved, then filled": (
        "",
        "x = np.empty(25_000_000); y = np.empty_like(x)\nx[:] = y[:] = 1",
    ),
    "reserved earlier": ("x = np.empty(80_000_000)", "y = 1\nx[:] = y"),
    "reserved earlier, by row": ("x = np.zeros((800, 10**5))", "for y in x:\n    y[:] = 1"),
    "zeros, filled in a function": (
        "def y(n):\n    z = np.zeros((n, 100))\n    z[:, 0] = 1\n    return z",
        "x = y(800_000)",
    ),
    "zeros, as an operand": ("", "x = np.zeros(100_000_000) + 1"),
    "numpy among other code": ("", "x = os.getpid(), np.ones((10_000, 1)) * np.ones(10_000)"),
    "numpy in pandas": ("y = pd.DataFrame({'k': [0] * 6000})", "x = y.merge(y, on='k')"),
    "many small frames, joined": (
        "y = pd.DataFrame({'v': np.ones(5000)})",
        "x = pd.concat([y.iloc[n % 2 :] for n in range(9000) if (y.v.iloc[:2] + n).any()])",
    ),
    "json among other code": (
        "y = '[' + '\"ab\",' * 8_000_000 + '0]'",
        "x = os.getpid(), json.loads(y)",
    ),
    "containers in a function": (
        "def y(n):\n    with open('t', 'w') as f:\n        return [0] * n",
        "x = y(100_000_000)",
    ),
    "zeros, filled after a loop": (
        "def y(n):\n    z = np.zeros(n)\n    for _ in range(9000):\n        n += 1\n    z[:] = n",
        "y(100_000_000)",
    ),
    "all pairs of many small arrays": (
        "def y(n):\n    v = np.array([np.random.rand(3) for _ in range(n)])\n    return v @ v.T",
        "x = y(12_000)",
    ),
    "after a progress bar is shown": (
        "from tqdm.auto import tqdm",
        "for _ in tqdm(range(2)):\n    x = [0] * 60_000_000",
    ),
    "swallowed by a context manager": (
        "class y:\n    def __enter__(self): pass\n    def __exit__(self, *_): return True",
        "with y():\n    x = [0] * 100_000_000",
    ),
    "swallowed by numpy's caller": (
        "",
        "x = []\nfor _ in range(4):\n    try: x.append(np.ones(15_000_000))\n"
        "    except Exception: pass",
    ),
    "swallowed plain MemoryError": ("", "try: x = b'1' * 10**9\nexcept MemoryError: x = None"),
    "tries for ever": (
        "",
        "while True:\n    try: x = bytearray(10**9); break\n    except Exception: time.sleep(0.01)",
    ),
    "bare except": (
        "x = []",
        "while len(x) < 120:\n    try: x += [np.ones(10**6)]; time.sleep(0.005)\n    except: pass",
    ),
    "thread": ("", "x = threading.Thread(target=hoard); x.start(); x.join()"),
    "thread pool": ("", "with ThreadPoolExecutor(2) as x:\n    list(x.map(hoard, range(50)))"),
    "older thread pool": ("x = ThreadPoolExecutor(1); x.submit(int)", "x.submit(hoard).result()"),
    "await": ("", "await asyncio.sleep(0)\nhoard()"),
    "awaits a thread": ("", "await asyncio.to_thread(hoard)"),
    "awaits tasks": (
        "x = []",
        "async def y():\n    while len(x) < 120:\n        x.append(np.ones(10**6))\n"
        "        await asyncio.sleep(0.002)\n"
        "await asyncio.gather(y(), y(), return_exceptions=True)",
    ),
    "process pool": ("", "with mp.get_context('fork').Pool(2) as x:\n    x.map(hoard, range(2))"),
    "process pool's results": (
        "",
        "with mp.get_context('fork').Pool(2) as x:\n    y = x.map(array_of, [10**6] * 100, 1)",
    ),
    "process executor": (
        "",
        "with ProcessPoolExecutor(2, mp.get_context('fork')) as x:\n    list(x.map(hoard, 'ab'))",
    ),
    "shell command": ("", "!head -c 900M /dev/zero | tail\nx = 'went on'"),
    "shared memory": ("", "x = mmap.mmap(-1, 10**9)\nfor _ in range(1000): x.write(b'1' * 10**6)"),
}

# These may pass a limit of the user's own, but not a real one.
NATIVE_RUNAWAYS = {
    "parquet": ("", "x = pd.read_parquet('large.parquet').groupby('c0').sum()"),
    "csv": (
        "open('t.csv', 'w').write(('7,' * 39 + '7\\n') * 1_500_000)",
        "x = pd.read_csv('t.csv')",
    ),
    "text in a join": (
        "y = pd.DataFrame({'k': 0, 't': pd.array(['t' * 300] * 1200, 'string[pyarrow]')})",
        "x = y.merge(y, on='k')",
    ),
    "text from numbers": ("y = pd.Series(np.arange(6_000_000))", "x = y.astype(str).tolist()"),
    "lists in parquet": (
        "pq.write_table(pa.table({'tags': [['x', 'y']] * 3_000_000}), 'lists.parquet')",
        "x = pd.read_parquet('lists.parquet')",
    ),
    "arrow": ("", "x = pa.repeat(1, 100_000_000)"),
}

HARMLESS = {
    "70% of the room": "x = np.ones(26_000_000)",
    "churn": "for _ in range(8):\n    x = np.ones(25_000_000); del x",
    "parquet": "x = pd.read_parquet('small.parquet')",
    "page cache": "with open('f', 'wb') as x:\n    for _ in range(40): x.write(bytes(10**7))",
    "mapped file": "open('f', 'wb').truncate(6 * 10**8)\nnp.memmap('f', mode='r')[::4096].sum()",
    "privately mapped file": (
        "open('f', 'wb').truncate(10**9)\nx = np.memmap('f', mode='c')\ny = np.ones(20_000_000)\n"
        "assert isinstance(x.base, mmap.mmap)"
    ),
    "thread stacks": (
        "with ThreadPoolExecutor(60) as x:\n    x.map(time.sleep, [0.3] * 60)\n"
        "    y = np.ones(24_000_000)"
    ),
    "a child's reservation": (
        "subprocess.check_call([sys.executable, '-c', 'import mmap; mmap.mmap(-1, 2 << 30, 2)'])"
    ),
    "forks that share": (
        "y = np.ones(20_000_000)\nwith mp.get_context('fork').Pool(3) as x:\n"
        "    x.map(time.sleep, [0.3] * 3)"
    ),
    "untouched zeros": "x = np.zeros(10**9, bool); x[:5000] = True; y = bytes(10**9)",
    "a mostly empty array": "x = np.empty(10**8)\nx[:1000] = 1\nx[-1000:].fill(2)",
    "zeros beside arithmetic": "y = 10**8\nx = np.zeros(y), np.empty(y + 1 if y else 1)",
    "a write that doesn't run": "x = np.zeros(10**8)\nif not x.size: x[:] = 1\nlambda: x.fill(1)",
    "a deleted local beside zeros": (
        "x = np.zeros(10**8)\ndef y():\n    z = np.ones(20_000_000)\n    x[0:1] = z[0]\n    del z\n"
        "    return np.ones(20_000_000)\ny = y()"
    ),
    # Where orjson is installed, the kernel's own thread reserves several times this to send it.
    "a long message": "print('x' * 36_000_000, flush=True)\nx = time.sleep(0.3)",
    "a matrix product": "x = np.ones((5000, 20)) @ np.ones((20, 5500))",
    "a read buffer": "open('f', 'w').write('short')\nx = open('f', 'rb').read(2**30)",
    "a compressor's workspace": "import lzma\nx = lzma.compress(b'short', preset=9)",
    "an array that the system refuses": "try: np.ones((10**7, 10**7))\nexcept MemoryError: pass",
    "a list that the system refuses": "y = 1e13\ntry: [0] * int(y)\nexcept MemoryError: pass",
    "its own MemoryError": "try: raise MemoryError('mine')\nexcept MemoryError: pass",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("runaways")) as kernel:
        kernel.must(SETUP)
        # Since Python 3.14, tqdm's lock starts this helper, which lasts for the session.
        kernel.must(
            "from multiprocessing import resource_tracker\nresource_tracker.ensure_running()"
        )
        kernel.must(HEADER + "pass")
        yield kernel


@pytest.fixture
def kernel(shared):
    helpers = set(proc.descendants(shared.pid))
    yield shared
    shared.must("x = y = None; __import__('gc').collect(); assert sum(earlier_work) == 499500")
    assert {pid for pid in proc.descendants(shared.pid) if proc.status(pid)} == helpers


def declare_real_limit(kernel):
    """Give the kernel ``ROOM`` under a real limit, and return the header that leaves it at that."""
    kernel.must("%memguard free")
    kernel.must(f"os.environ['MEM_LIMIT'] = str(memguard.budget().used + {ROOM})")
    return HEADER.partition(" --limit")[0] + "\n"


def run_measured(kernel, cell, header=HEADER):
    """The cell's result, and the kernel's own peak growth as seen from outside."""
    before, peak, done = proc.status(kernel.pid).used, [0], threading.Event()

    def measure():
        while not done.wait(0.002):
            peak[0] = max(peak[0], proc.status(kernel.pid).used - before)

    threading.Thread(target=measure).start()
    try:
        return kernel.run(header + cell), peak[0]
    finally:
        done.set()


@pytest.mark.parametrize(("preparation", "cell"), RUNAWAYS.values(), ids=RUNAWAYS)
def test_a_runaway_ends_in_one_error_within_the_limit(kernel, preparation, cell):
    kernel.must(preparation)
    result, peak = run_measured(kernel, cell)
    assert result.error == "MemoryLimitError", result
    assert (len(result.contents("error")), result.stderr) == (1, "")
    assert peak <= ROOM
    assert kernel.report()["outcome"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(("preparation", "cell"), NATIVE_RUNAWAYS.values(), ids=NATIVE_RUNAWAYS)
def test_pandas_and_arrow_stay_within_a_real_limit(tmp_path, preparation, cell):
    """Each has a new kernel, since what malloc's threads have kept is reused without asking."""
    with Kernel(tmp_path) as kernel:
        kernel.must(f"{SETUP}\n{preparation}")
        result, peak = run_measured(kernel, cell, declare_real_limit(kernel))
    assert result.error == "MemoryLimitError", result
    assert peak <= ROOM


@pytest.mark.parametrize("cell", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_cell_finishes_under_either_kind_of_limit(kernel, cell):
    kernel.must(HEADER + cell)
    kernel.must("x = y = None")
    try:
        kernel.must(declare_real_limit(kernel) + cell)
    finally:
        kernel.must("del os.environ['MEM_LIMIT']")


def test_unlisted_code_passes_the_limit_and_the_card_says_by_how_much(kernel):
    kernel.must("import zlib\ny = zlib.compress(bytes(220_000_000), 1)")
    result = kernel.run(HEADER + "x = zlib.decompress(y, bufsize=2**30) * 2\nlater = 1")
    assert result.error == "MemoryLimitError", result
    over = kernel.report()["peak"] - ROOM
    assert over > 10**8 and f"passed the limit by {format_size(over)}" in " ".join(
        result.card.split()
    )
    assert not kernel.value("'later' in globals()")


def test_the_users_interrupt_stays_an_interrupt(kernel):
    result = kernel.run(HEADER + "print('go', flush=True); time.sleep(60)", interrupt_on="go")
    assert result.error == "KeyboardInterrupt"
    assert kernel.report()["outcome"] == "failed"


def test_polars_is_interrupted_although_the_kernel_took_its_handler(kernel):
    pytest.importorskip("polars")
    kernel.must("import polars as pl\ny = pl.LazyFrame({'k': [0] * 7000, 'v': range(7000)})")
    cell = "x = y.join(y, on='k').collect(engine='streaming')"
    result, peak = run_measured(kernel, cell)
    assert result.error == "MemoryLimitError", result
    # The whole result is 1.2 GB. How soon polars gives way depends on the machine's load.
    assert peak < 2 * ROOM
    assert kernel.run(HEADER + "y.collect()\nx = np.ones(10**8)").error == "MemoryLimitError"
    assert kernel.value("y.collect().height") == 7000


def test_polars_is_interrupted_if_it_was_imported_before_memguard(tmp_path):
    pytest.importorskip("polars")
    with Kernel(tmp_path) as kernel:
        kernel.must("import polars as pl\ny = pl.LazyFrame({'k': [0] * 7000, 'v': range(7000)})")
        kernel.must("%load_ext memguard")
        result, peak = run_measured(kernel, "x = y.join(y, on='k').collect(engine='streaming')")
        assert result.error == "MemoryLimitError" and peak < 2 * ROOM, result
        result = kernel.run(HEADER + "print('go', flush=True)\nwhile True: 0", interrupt_on="go")
        assert result.error == "KeyboardInterrupt"
