"""Forecasts and fixes on Windows, against the commit charge as psutil reads it from outside."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

MB = 10**6


@contextmanager
def measured(kernel):
    """Gives the ``peak`` by which the kernel grew during the block."""
    process, over = psutil.Process(kernel.value("os.getpid()")), threading.Event()
    start, seen = process.memory_info().vms, SimpleNamespace(peak=0)

    def follow():
        while True:
            is_last = over.wait(0.002)
            seen.peak = max(seen.peak, process.memory_info().vms - start)
            if is_last:
                return

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield seen
    finally:
        over.set()
        thread.join()


def forecast(kernel, code):
    kernel.must(f"%%memguard --dry-run\n{code}")
    return kernel.report()["forecast"]


def test_a_load_is_refused_and_its_fix_runs_with_a_true_peak(kernel):
    kernel.must(
        "numbers = np.random.default_rng(0).random((3_000_000, 10))\n"
        "pd.DataFrame(numbers).add_prefix('c').to_parquet('wide.parquet', row_group_size=100_000)\n"
        "total = numbers.sum(); del numbers\n"
        "%memguard free"
    )
    refused = kernel.run("%%memguard --limit +400MB\ndf = pd.read_parquet('wide.parquet')")
    assert refused.error == "MemoryLimitError", refused
    report = kernel.report()
    assert report["outcome"] == "refused" and not kernel.value("'df' in globals()")
    fix = next(fix for fix in report["forecast"]["fixes"] if fix["exact"] and fix["fits"])

    with measured(kernel) as outside:
        kernel.must(f"%%memguard --limit +400MB --rehearse 0\n{fix['code']}")
    report = kernel.report()
    assert 230 * MB < outside.peak < 400 * MB
    assert report["peak"] == pytest.approx(outside.peak, rel=0.2)
    assert kernel.value("[df.shape, bool(np.isclose(df.sum().sum(), total))]") == [
        [3_000_000, 10],
        True,
    ]


@pytest.mark.parametrize(
    ("setup", "code", "megabytes"),
    [
        pytest.param(
            "def widen(values):\n    return np.outer(values, np.ones(10))\n"
            "column = np.arange(3_000_000, dtype=float)",
            "result = widen(column)",
            240,
            id="a helper function",
        ),
        pytest.param(
            "import polars as pl\nframe = pl.DataFrame({'a': np.arange(8_000_000, dtype=float)})",
            "result = frame.with_columns(b=pl.col('a') * 2, c=pl.col('a') + 1, d=-pl.col('a'))",
            192,
            id="polars",
        ),
    ],
)
def test_a_cell_is_forecast(kernel, setup, code, megabytes):
    kernel.must(setup)
    found = forecast(kernel, code)
    assert found["verdict"] == "fits", found
    with measured(kernel) as outside:
        kernel.must(code)
    assert outside.peak == pytest.approx(megabytes * MB, rel=0.3)
    assert found["peak"] == pytest.approx(outside.peak, rel=0.35)


def test_an_array_counts_before_it_is_written_to(kernel):
    assert forecast(kernel, "a = np.zeros(10**8)")["peak"] == pytest.approx(800 * MB, rel=0.1)


def test_a_forecast_writes_nothing_and_leaves_no_file_open_or_mapped(kernel):
    kinds = ["csv", "feather", "parquet", "pickle"]
    kernel.must(
        "small = pd.DataFrame({'a': np.arange(200_000.0)}); np.save('f.npy', small.a)\n"
        + "".join(f"small.to_{kind}('f.{kind}')\n" for kind in kinds)
        + "import gc; gc.disable()"
    )
    reads = [f"{kind} = pd.read_{kind}('f.{kind}')" for kind in kinds]
    found = forecast(kernel, "\n".join([*reads, "a = np.load('f.npy')", "csv.to_csv('new.csv')"]))
    assert found["verdict"] == "fits", found
    # Windows lets nobody empty a file that is mapped, or delete one that is open.
    kernel.must(
        f"for name in {[*kinds, 'npy']}:\n"
        "    open(f'f.{name}', 'w').close(); os.remove(f'f.{name}')\n"
        "gc.enable()"
    )
    assert not kernel.value("os.path.exists('new.csv')")


def test_a_readers_buffers_are_charged_to_the_kernel_and_given_back(kernel):
    kernel.must(
        "from memguard.readers.buffers import Shelf, join_block\n"
        "shelf, piece = Shelf(), np.arange(250_000.0)"
    )
    with measured(kernel) as outside:
        kernel.must("pieces = [shelf.put(piece) for _ in range(100)]")
    assert outside.peak == pytest.approx(200 * MB, rel=0.15)
    with measured(kernel) as outside:
        kernel.must(
            "block = join_block((pieces.pop() for _ in range(100)), (100, 250_000), piece.dtype)"
        )
    assert outside.peak < 60 * MB
    assert kernel.value("bool((block == piece).all())")
