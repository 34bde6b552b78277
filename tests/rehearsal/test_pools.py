"""Pools of processes and threads, whose tasks are rehearsed one by one."""

import multiprocessing

import pytest
from forecasts import MB, assert_peak, forecast, notebook, unknown_steps

SETUP = """
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import partial
from multiprocessing.pool import ThreadPool
from tqdm.contrib.concurrent import process_map

fork = mp.get_context("fork")
panel = pd.DataFrame(np.ones((500_000, 20))).rename(columns=str)
words = [f"w{n}" for n in range(300_000)]
memo = {}

def simulate(seed):
    return float(np.ones(12_500_000).sum())

def total(frame, column):
    return frame[str(column)].sum()

def remember(word):
    memo[word] = bytes(1000)

def load():
    global model
    model = np.ones(12_500_000)
"""


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.mark.parametrize(
    "cell",
    [
        "with fork.Pool(3) as pool:\n    sums = pool.map(simulate, range(9))",
        "with fork.Pool(8) as pool:\n    sums = pool.map_async(simulate, range(3)).get()",
        "with ThreadPool(3) as pool:\n    for _ in pool.imap(simulate, range(900)):\n        pass",
        "with ThreadPoolExecutor(3) as pool:\n    sums = list(pool.map(simulate, range(9)))",
        "with ProcessPoolExecutor(3, fork) as pool:\n"
        "    futures = {pool.submit(simulate, n): n for n in range(9)}\n"
        "    sums = [future.result() for future in as_completed(futures)]",
        "pool = fork.Pool(3, initializer=load)\npool.close()\npool.join()",
    ],
)
def test_each_busy_worker_has_its_own_working_memory(namespace, cell):
    result = forecast(cell, namespace)
    assert_peak(result, 310)
    assert result.kept < 20 * MB
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("method", "megabytes"), [("fork", 310), ("spawn", 355)])
def test_a_pool_without_a_context_goes_by_the_default(namespace, monkeypatch, method, megabytes):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    result = forecast("sums = process_map(simulate, range(9), max_workers=3)", namespace)
    assert_peak(result, megabytes, within=0.06)


def test_joblib_workers_start_anew_and_stay(namespace):
    pytest.importorskip("joblib")
    cell = "from joblib import *\nParallel(JOBS)(delayed(simulate)(n) for n in range(9))"
    assert_peak(forecast(cell.replace("JOBS", "1"), namespace), 100)
    result = forecast(cell.replace("JOBS", "3"), namespace)
    assert_peak(result, 365)
    assert result.kept > 40 * MB


def test_arguments_are_copied_but_inherited_variables_are_not(namespace):
    sent = forecast("fork.Pool(2).map(partial(total, panel), range(8))", namespace)
    assert 240 * MB < sent.peak < 420 * MB and "80 MB of arguments" in sent.steps[0].cause
    cell = "def task(column):\n    return total(panel, column)\nfork.Pool(2).map(task, range(8))"
    assert forecast(cell, namespace).peak < 40 * MB


def test_what_workers_keep_goes_with_them(namespace):
    result = forecast("with fork.Pool(2) as pool:\n    pool.map(remember, words)", namespace)
    assert_peak(result, 370, within=0.2)
    assert result.kept < 60 * MB
    assert "`memo` keeps" in result.steps[-1].cause and "2 workers" in result.steps[-1].cause


def test_a_pool_from_an_earlier_cell_is_given_no_task(namespace):
    with namespace["ThreadPoolExecutor"](2) as running:
        cell = "sums = list(running.map(simulate, range(9)))"
        assert_peak(forecast(cell, {**namespace, "running": running}), 195)
        assert not running._threads


def test_pools_are_sized_without_seccomp(namespace):
    cell = "with ThreadPoolExecutor(3) as pool:\n    sums = list(pool.map(simulate, range(9)))"
    assert_peak(forecast(cell, namespace, sealed=False), 295)


def test_a_task_that_is_out_of_reach_is_unknown(namespace):
    cell = "import socket\nfork.Pool(2).map(lambda n: socket.socket(), range(9))"
    (step,) = unknown_steps(forecast(cell, namespace))
    assert "network" in step.basis
