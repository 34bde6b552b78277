"""Containment in a real kernel, beside its threads, sockets and the libraries people use."""

import importlib.util

import pytest
from kernels import Kernel

from memguard.sandbox import available

pytestmark = pytest.mark.skipif(not available(), reason="needs seccomp")

SETUP = """
import logging, os, sys, threading, time, warnings
import ipywidgets, numpy as np, pandas as pd, psutil, tqdm.notebook
from IPython.display import HTML, clear_output, display
from memguard.sandbox import run_contained, run_nested

logging.basicConfig(level=logging.INFO)
slider = ipywidgets.IntSlider()
held_write, held_stream = sys.stdout.write, sys.stderr

def rehearse(code, memory=600 * 10**6):
    caps = {"seconds": 110, "memory": memory}
    def work(send):
        exec(get_ipython().transform_cell(code), globals())
    def twice(send):
        nested = run_nested(work, **caps)
        send(nested.detail or nested.how)
        work(send)
    ending = run_contained(twice, **caps)
    return [*ending.messages, ending.detail or ending.how]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("contained")


@pytest.fixture(scope="module")
def kernel(folder):
    # With lxml, openpyxl would write from native code, which fails and isn't discarded.
    with Kernel(folder, env={"OPENPYXL_LXML": "False"}) as started:
        started.must(SETUP)
        yield started


def rehearse(kernel, code, *caps):
    """How the code ended in a grandchild and in a child, having sent the notebook nothing."""
    # The pause lets through whatever a child might have forwarded.
    result = kernel.must(f"endings = rehearse({code!r}, *{caps}); time.sleep(0.1)")
    assert {message["msg_type"] for message in result.messages} <= {"status", "execute_input"}
    nested, direct = kernel.value("endings")
    assert nested == direct
    return direct


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.mark.parametrize(
    "code",
    [
        "print('x', flush=True); print('y', file=sys.stderr); os.write(1, b'z'); os.write(2, b'z')",
        "held_write('x'); held_stream.write('y'); held_stream.flush()",
        "logging.error('x'); warnings.warn('y')",
        "display(HTML('x'), display_id=True).update(pd.DataFrame({'a': [1]})); clear_output()",
        "slider.value = 5; display(ipywidgets.Button()); slider.close()",
        "with ipywidgets.Output(): print('x')",
        "list(tqdm.notebook.tqdm(range(9))); list(tqdm.tqdm(range(9)))",
        "%time x = 1",
        "with open('new', 'w') as f: f.write('x')",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
        pytest.param(
            "import matplotlib.pyplot as plt; plt.plot([1]); plt.savefig('p.png'); plt.show()",
            marks=needs("matplotlib"),
        ),
        pytest.param("pd.DataFrame({'a': [1]}).to_excel('new.xlsx')", marks=needs("openpyxl")),
    ],
)
def test_output_goes_nowhere(kernel, folder, code):
    assert rehearse(kernel, code) == "finished"
    assert list(folder.iterdir()) == []
    assert kernel.must("print(slider.value)").stdout == "0\n"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("input()", "it asks for input"),
        ("import getpass; getpass.getpass()", "it asks for input"),
        ("!touch new", "it starts another program"),
        ("files = %sx ls", "it starts another program"),
    ],
)
def test_forbidden_acts_are_named(kernel, code, reason):
    assert rehearse(kernel, code) == reason


def test_locks_held_by_other_threads_do_not_hang_the_child(kernel):
    kernel.must("""
held, release = threading.Event(), threading.Event()
def hold():
    with sys.stdout._buffer_lock, logging.root.handlers[0].lock, tqdm.tqdm.get_lock():
        held.set()
        release.wait()
def while_held(code):
    threading.Thread(target=hold).start()
    held.wait()
    try:
        return rehearse(code)
    finally:
        release.set()
""")
    code = "print(1); held_write('x'); logging.error('x'); list(tqdm.tqdm(range(3)))"
    assert kernel.value(f"while_held({code!r})") == ["finished"] * 2


def test_an_interrupt_reaches_the_cell_and_leaves_no_child(kernel):
    children = "[child.pid for child in psutil.Process().children(recursive=True)]"
    before = kernel.value(children)
    code = "threading.Timer(0.3, held_write, ['go']).start(); rehearse('time.sleep(60)')"
    assert kernel.run(code, interrupt_on="go").error == "KeyboardInterrupt"
    assert kernel.value(children) == before


def test_arrow_and_blas_fit_in_a_small_room(kernel, tmp_path):
    path = str(tmp_path / "table.parquet")
    kernel.must(f"pd.DataFrame(np.ones((10**5, 8))).add_prefix('c').to_parquet({path!r})")
    code = f"x = pd.read_parquet({path!r}).to_numpy()[:500]; np.linalg.pinv(x @ x.T)"
    assert rehearse(kernel, code, 80 * 10**6) == "finished"


@needs("lightgbm", "sklearn")
def test_models_train_whether_or_not_the_kernel_has_used_their_threads(kernel):
    kernel.run("import lightgbm; from sklearn import cluster, ensemble", timeout=600)
    code = """
X = np.random.default_rng(0).random((2000, 5)); y = X[:, 0] > 0.5
lightgbm.LGBMClassifier(n_estimators=2, n_jobs=2, verbose=-1).fit(X, y)
ensemble.HistGradientBoostingClassifier(max_iter=2).fit(X, y)
ensemble.RandomForestClassifier(2, n_jobs=2).fit(X, y)
cluster.KMeans(2, n_init=1).fit(X)
"""
    assert rehearse(kernel, code) == "finished"
    kernel.must(code)
    assert rehearse(kernel, code) == "finished"
    workers = "import joblib; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(2))"
    assert rehearse(kernel, workers) == "it starts other processes"
