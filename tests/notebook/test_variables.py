"""`%memguard vars` and `free`, in a real kernel."""

import re

import pytest


@pytest.fixture
def kernel(module_kernel):
    module_kernel.must("%reset -f")
    module_kernel.must("import numpy as np, pandas as pd, weakref\n%memguard free")
    return module_kernel


def megabytes(pattern, text):
    return float(re.search(pattern + r" *([\d.]+) MB", text)[1])


def test_vars_names_who_shares_what(kernel):
    kernel.must("whole = np.ones(5_000_000); part = whole[:5]; a = b = np.ones(2_000_000)")
    kernel.must("globals()['<i>x'] = np.ones(10**6)")
    result = kernel.must("%memguard vars")
    assert re.search(r"part .* shares 40 MB with whole", result.card)
    assert re.search(r"a, b +float64 array, 2,000,000 +16 MB", result.card)
    assert megabytes("Variables hold", result.card) == pytest.approx(64, abs=1)
    assert "&lt;i&gt;x" in result.displays[0]["text/html"]


def test_free_releases_what_only_out_and_a_traceback_hold(kernel):
    kernel.must("np.ones(10_000_000)[:3]")
    kernel.must("mine = np.ones(5_000_000)\nmine")
    kernel.run("def fail():\n    local = np.ones(7_500_000)\n    1 / 0\nfail()")
    card = kernel.must("%memguard vars").card
    assert megabytes("Only in Out", card) == pytest.approx(80, abs=1)
    assert megabytes("Only in a traceback", card) == pytest.approx(60, abs=2)
    assert "shares 40 MB with Out" in card

    assert megabytes("memguard:", kernel.must("%memguard free").card) == pytest.approx(140, abs=15)
    assert kernel.value("[len(mine), len(Out)]") == [5_000_000, 0]
    kernel.must("6 * 7")
    assert kernel.value("[_, len(Out)]") == [42, 1]


def test_free_leaves_the_users_own_underscores_and_errors(kernel):
    number = kernel.must("'shown'").reply["execution_count"]
    kernel.run(
        f"_ = 'mine'; _{number} = 'also mine'\ndef fail(local):\n    1 / 0\n"
        "try:\n    fail(5)\nexcept Exception as e:\n    error = e\n    raise"
    )
    kernel.must("%memguard free")
    kept = f"[_, _{number}, error.__traceback__.tb_next.tb_next.tb_frame.f_locals['local']]"
    assert kernel.value(kept) == ["mine", "also mine", 5]


def test_what_the_allocator_holds_is_told_and_comes_back(kernel):
    kernel.must("pieces = [b'x' * 50_000 + b'%d' % n for n in range(2000)]\ndel pieces[:-1]")
    said = megabytes("Allocators", kernel.must("%memguard vars").card)
    assert said == pytest.approx(100, rel=0.15)
    assert megabytes("memguard:", kernel.must("%memguard free").card) == pytest.approx(
        said, rel=0.1
    )


def test_vars_keeps_nothing_alive(kernel):
    kernel.must(
        "x = np.array(['a'] * 1000, object); alive = weakref.ref(x)\nimport gc; gc.disable()"
    )
    assert kernel.value("[get_ipython().run_line_magic('memguard', 'vars')]") == [None]
    kernel.must("del x; gone = alive() is None; gc.enable()")
    assert kernel.value("gone")


@pytest.mark.parametrize("flag", ["", "--dry-run"])
def test_a_refusal_says_when_free_alone_would_do(kernel, flag):
    limit = kernel.value("__import__('memguard').budget().used") + 500_000_000
    cell = f"%%memguard --limit {limit} --rehearse 30 {flag}\nx = np.ones({{}})"
    kernel.must("np.ones(40_000_000)")
    assert "%memguard free" not in kernel.run(cell.format(60_000_000)).card
    assert "`%memguard free` would make it fit" in kernel.run(cell.format(35_000_000)).card
    kernel.must("%memguard free")
    kernel.must(cell.format(35_000_000))
    assert kernel.report()["forecast"]["verdict"] == "fits"


@pytest.mark.parametrize("always_on", [False, True])
def test_what_only_the_allocator_holds_is_no_reason_to_refuse(kernel, always_on):
    limit = kernel.value("__import__('memguard').budget().used") + 400_000_000
    flags = f"--limit {limit} --rehearse 30"
    # The last piece keeps the heap from shrinking.
    kernel.must("pieces = [b'x' * 50_000 + b'%d' % n for n in range(6000)]\ndel pieces[:-1]")
    cell = "x = np.ones(25_000_000)"
    kernel.must(f"%%memguard {flags} --dry-run\n{cell}")
    assert kernel.report()["forecast"]["verdict"] != "fits"
    if always_on:
        kernel.must(f"%memguard on {flags}")
    result = kernel.run(cell if always_on else f"%%memguard {flags}\n{cell}")
    verdict = kernel.report()["forecast"]["verdict"]
    kernel.must("%memguard off")
    assert (result.error, verdict) == (None, "fits")


ODD_VALUES = """
class Unhashable(type):
    def __eq__(cls, other):
        raise RuntimeError
class Proxy:
    @property
    def __class__(self):
        print("loaded")
        return Proxy
odd, proxy, namesake = Unhashable("Odd", (), {})(), Proxy(), type("ndarray", (), {})()
big = np.ones(10**6)
"""


def test_vars_takes_odd_values_and_runs_none_of_their_code(kernel):
    kernel.must(ODD_VALUES)
    result = kernel.must("%memguard vars")
    assert "big" in result.card and not result.stdout


def test_vars_keeps_no_class_alive(kernel):
    kernel.must("class Cache:\n    data = np.ones(10**6)\nc = Cache(); w = weakref.ref(c.data)")
    kernel.must("%memguard vars")
    kernel.must("del Cache, c\n%memguard free")
    assert kernel.value("w() is None")


def test_vars_lists_what_a_class_holds_and_not_pythons_own_names(kernel):
    assert "__name__" not in kernel.must("%memguard vars").card
    kernel.must("class Cfg:\n    data = np.ones(2 * 10**6)\n    rate = 3\n    def fit(self): ...")
    card = kernel.must("%memguard vars").card
    assert re.search(r"Cfg.data +float64 array, 2,000,000 +16 MB", card)
    assert "Cfg.rate" not in card and "more" not in card


def test_colabs_copy_of_the_last_frame_counts_like_out(kernel):
    kernel.must(
        "import sys, types\n"
        "hint = types.ModuleType('google.colab._interactive_table_hint_button')\n"
        "frame = pd.DataFrame({'n': np.ones(10**7)})\nsys.modules[hint.__name__] = hint\n"
        "hint._last_noninteractive_df = {'df-1': frame.copy(deep=False)}"
    )
    assert "shares 80 MB with Out" in kernel.must("%memguard vars").card
    kernel.must("del frame")
    assert megabytes("Only in Out", kernel.must("%memguard vars").card) == pytest.approx(80, abs=1)
    assert megabytes("memguard:", kernel.must("%memguard free").card) > 70
