"""``memguard.spill(value)`` in a real kernel."""

import pytest

FRAME = """
import pickle, pyarrow as pa
df = pd.DataFrame({f"c{n}": np.arange(1_000_000) + n for n in range(8)}, copy=False)
df["text"] = df.c0.astype("string[pyarrow]") + "x" * 30
df["kind"] = pd.Categorical(df.c1 % 3)
df["gaps"] = df.c2.astype("Int64").where(df.c2 % 5 > 0)
saved = pickle.dumps(df)
%memguard free
"""


def test_a_frame_leaves_ram_and_stays_the_same_object(kernel):
    kernel.must(FRAME)
    kernel.must("view, before = df.c3.to_numpy(), used()\nmemguard.spill(df)")
    assert kernel.value("before - used()") > 100
    kernel.must("pd.testing.assert_frame_equal(df, pickle.loads(saved))")
    kernel.must("assert np.shares_memory(view, df.c3.to_numpy())\ndf.loc[5, 'c4'] = -1")
    assert kernel.value("[int(df.c4[5]), df.text[7][:2]]") == [-1, "7x"]
    assert "maps 1" in kernel.must("%memguard vars").card


def test_containers_objects_and_views_are_followed(kernel):
    kernel.must(
        "import scipy.sparse, types\n"
        "parts = [np.full(200_000, n) for n in range(20)]\n"
        "model = types.SimpleNamespace(weights={'a': np.ones(5_000_000)[:10]})\n"
        "matrix = scipy.sparse.identity(2_000_000, format='csr')\n"
        "memguard.spill(parts, model, matrix)"
    )
    assert kernel.value("on_disk()") == pytest.approx(32 + 40 + 32, abs=2)
    assert kernel.value("[int(parts[7].sum()), matrix.sum()]") == [1_400_000, 2e6]
    kernel.must("memguard.spill(parts)")
    assert kernel.value("on_disk()") == pytest.approx(104, abs=2)


def test_what_stays_in_ram_is_said(kernel):
    result = kernel.must("texts = [str(n) for n in range(500_000)]\nmemguard.spill(texts)")
    assert "MB stays in RAM" in result.stdout


def test_a_name_in_quotes_is_an_error(kernel):
    assert "without quotes" in kernel.run("memguard.spill('df')").reply["evalue"]


def test_a_full_disk_loses_nothing(kernel):
    kernel.must("import resource\na = np.arange(10_000_000)")
    kernel.must("resource.setrlimit(resource.RLIMIT_FSIZE, (50_000_000, -1))")
    result = kernel.run("memguard.spill(a)")
    kernel.must("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert result.error == "MemoryLimitError" and "The disk is full" in result.reply["evalue"]
    assert kernel.value("int(a.sum())") == 49_999_995_000_000


def test_the_objects_of_an_array_are_still_released(kernel):
    kernel.must("import sys\nitem = object()\na = np.full(20_000, item)\nmemguard.spill(a)\ndel a")
    assert kernel.value("sys.getrefcount(item)") < 10


@pytest.mark.parametrize("task", ["lambda: lock.acquire()", "lock.acquire"])
def test_it_declines_while_another_thread_could_write(kernel, task):
    kernel.must(
        "import concurrent.futures, threading\na, lock = np.ones(10_000_000), threading.Lock()\n"
        "lock.acquire()\npool = concurrent.futures.ThreadPoolExecutor()\n"
        f"future = pool.submit({task})\nwhile not future.running(): time.sleep(0.01)"
    )
    result = kernel.run("memguard.spill(a)")
    kernel.must("lock.release()\npool.shutdown()")
    assert "another thread" in result.reply["evalue"]
