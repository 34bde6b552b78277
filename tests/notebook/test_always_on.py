"""`%memguard on`, in real kernels."""

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from kernels import Kernel
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

# Time to spare, since the machine may be busy.
ON = "%memguard on --limit +400MB --rehearse 30"
HUGE = "made = True\nx = np.ones((20_000, 20_000))"
RUNAWAY = "kept = []\nwhile True:\n    kept.append(bytearray(10**6))"


@pytest.fixture
def on(module_kernel):
    module_kernel.must("%memguard off")
    module_kernel.must("import numpy as np, pandas as pd\nkept = made = x = None\n%memguard free")
    module_kernel.must(ON)
    return module_kernel


def test_a_cell_that_is_fine_is_measured_in_silence(on):
    result = on.must("x = np.ones(15_000_000)\nint(x.sum())")
    assert (result.shown, result.displays, result.stderr) == ("15000000", [], "")
    report = on.report()
    assert (report["outcome"], report["forecast"]["verdict"]) == ("finished", "fits")
    assert report["peak"] == pytest.approx(120e6, rel=0.15)


def test_a_refusal_runs_nothing(on):
    result = on.run(f"\n\n{HUGE}")
    assert result.error == "MemoryLimitError"
    assert "Not run" in result.card and "line 2" in result.card
    assert on.value("made") is None


def test_a_fix_can_be_asked_for_some_cells_later(on):
    on.must("x = pd.DataFrame({'id': np.arange(30_000).astype(str)})")
    assert on.run("pd.get_dummies(x['id'])").error == "MemoryLimitError"
    on.must("1 + 1")
    inserted = [on.must(f"%memguard fix {n}").reply["payload"][0]["text"] for n in (1, 2)]
    assert any("sparse=True" in text for text in inserted)


@pytest.mark.parametrize("above", ["", "%%time\n", "%%capture\n"])
def test_a_runaway_is_stopped(on, above):
    result = on.run(above + RUNAWAY)
    assert result.error == "MemoryLimitError"
    assert result.card.count("Stopped") == 1
    assert on.value("len(kept)") > 200


def test_a_forecast_from_samples_warns_and_guards(on):
    code = "kept = []\nfor n in range(100):\n    kept.append(np.ones(10**6))"
    result = on.run(code)
    assert result.error == "MemoryLimitError"
    assert "Stopped" in result.card and "1. Run it on disk" in result.card
    assert on.report()["forecast"]["verdict"] == "tight"


@pytest.mark.parametrize("above", ["", "%%time\n", "%%capture\n"])
def test_a_cells_own_flags_win(on, above):
    assert on.run(f"{above}%%memguard --limit +900MB\nlen(np.ones(60_000_000))").ok


def test_a_cell_without_a_limit_of_its_own_has_the_modes(on):
    assert "Not run" in on.run("%%memguard --rehearse 30\nlen(np.ones(60_000_000))").card


def test_off(on):
    on.must("%memguard off")
    assert on.must("len(np.ones(60_000_000))").displays == []


def test_watch_only_says_when_the_limit_was_passed(on):
    on.must("%memguard on --watch-only --limit +100MB --rehearse 0")
    assert "over the limit" in on.must("len(np.ones(30_000_000))").card


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("on --dry-run", "no cell would run"),
        ("on --limit lots", "is not a size"),
        ("on 8GB", "%memguard on doesn't take '8GB'"),
        ("off now", "takes nothing more"),
    ],
)
def test_a_wrong_line_changes_nothing(on, line, complaint):
    assert complaint in on.run(f"%memguard {line}").stderr
    assert on.run(HUGE).error == "MemoryLimitError"


def test_a_bad_setting_can_still_be_mended(kernel):
    kernel.must("%memguard on")
    kernel.run("%config MemGuard.limit = 'lots'")
    assert "not guarding" in kernel.must("%config MemGuard.limit = None").stderr
    assert kernel.must("1").stderr == ""


def test_a_failure_of_memguards_is_said_once(kernel):
    kernel.must("%memguard on")
    kernel.must("import memguard.forecasting\nmemguard.forecasting.could_reach = None")
    first, second = kernel.must("sum([1])"), kernel.must("sum([2])")
    assert ("memguard failed" in first.card, first.shown, second.card) == (True, "1", "")


def test_a_refusal_fails_an_unattended_run(tmp_path):
    sources = [f"%load_ext memguard\n{ON}", f"import numpy as np\n{HUGE}", "print('later')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    with pytest.raises(CellExecutionError, match=r"line 3 needs about [\d.]+ GB more than is free"):
        NotebookClient(notebook, manager).execute(cwd=str(tmp_path), cleanup_kc=True)
    assert notebook.cells[2].outputs == []


def test_a_value_that_cannot_be_looked_at_fails_no_cell(on):
    on.must("odd = type('Meta', (type,), {'__eq__': lambda *_: 1 / 0})('Odd', (), {})()")
    assert on.must("odd is None").shown == "False"
    on.must("del odd")


def test_a_front_ends_background_request_is_not_a_cell(on):
    on.must("x = np.ones(10_000_000)")
    code = "import memguard\npeaks = [memguard.last_report().peak]"
    for request in (code, "peaks.append(memguard.last_report().peak)"):
        on.client.execute(request, silent=False, store_history=False)
    assert on.value("peaks") == pytest.approx([80e6, 80e6], rel=0.15)


def test_cells_are_guarded_where_none_has_a_history(tmp_path):
    """As under Voilà."""
    with Kernel(tmp_path) as kernel:
        for code in ("%load_ext memguard", "%memguard on --limit +100MB", "b'x' * 300_000_000;"):
            reply = kernel.client.execute(code, store_history=False, reply=True, timeout=120)
        assert reply["content"]["ename"] == "MemoryLimitError"
