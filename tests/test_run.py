"""From forecast to report, and how guard() finds the text that it forecasts."""

import json
import mmap
import pickle
import sys

import pytest

import memguard
from memguard import Fix, Forecast, MemoryLimitError, forecasting, guard, watch
from memguard.errors import OptionError
from memguard.run import Options, Run

LOSSY = Fix("lossy", "x = 1", 1, exact=False, caveat="changes x")
TOO_LARGE = Fix("too large", "x = 2", 10**15, exact=True, fits=False)
EXACT = Fix("exact", "x = 3", 1, exact=True)


@pytest.fixture(autouse=True)
def no_watcher_left():
    yield
    watch.shut_down()


@pytest.fixture
def forecaster(monkeypatch):
    """Stands in for the forecaster: gives a chosen verdict, and keeps what it was asked."""

    def forecast(code, namespace, budget, **options):
        forecast.code, forecast.namespace, forecast.options = code, dict(namespace), options
        return Forecast(1, 1, 1, 1, forecast.verdict, (), forecast.fixes, budget, code=code)

    forecast.verdict, forecast.fixes, forecast.code = "fits", (), None
    monkeypatch.setattr(forecasting, "forecast_cell", forecast)
    return forecast


@pytest.mark.parametrize(
    ("verdict", "options", "fixes", "expected"),
    [
        ("fits", Options(fix=True), (EXACT,), None),
        ("unknown", Options(), (), None),
        ("tight", Options(fix=True), (LOSSY, TOO_LARGE, EXACT), EXACT),
        ("exceeds", Options(fix=True), (EXACT,), EXACT),
        ("exceeds", Options(force=True), (EXACT,), None),
        ("exceeds", Options(watch_only=True), (), None),
        ("exceeds", Options(), (EXACT,), "refused"),
        ("exceeds", Options(fix=True), (LOSSY, TOO_LARGE), "refused"),
    ],
)
def test_the_verdict_decides(forecaster, verdict, options, fixes, expected):
    forecaster.verdict, forecaster.fixes, run = verdict, fixes, Run(options)
    if expected == "refused":
        with pytest.raises(MemoryLimitError) as refusal:
            run.prepare("x = 0", {})
        assert refusal.value.report is memguard.last_report()
        assert pickle.loads(pickle.dumps(refusal.value)).report.outcome == "refused"
    else:
        assert run.prepare("x = 0", {})
        assert run.applied == expected


def test_a_dry_run_asks_for_fixes_and_refuses_nothing(forecaster):
    forecaster.verdict, run = "exceeds", Run(Options(dry_run=True))
    assert not run.prepare("x = 0", {})
    assert (run.report.outcome, forecaster.options["always_fixes"]) == ("forecast-only", True)


@pytest.mark.parametrize(("module", "name"), [(forecasting, "forecast_cell"), (watch, "begin")])
def test_if_memguard_fails_it_says_so_and_the_block_runs(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *args, **kwargs: 1 / 0)
    with guard() as run:
        ran = True
    assert ran and run.report.outcome == "finished"
    assert sum("ZeroDivisionError" in note for note in run.report.notes) == 1


@pytest.mark.parametrize("error", [ValueError("x"), MemoryError("mine"), KeyboardInterrupt()])
def test_the_blocks_own_error_passes_through(forecaster, error):
    with pytest.raises(type(error)) as caught, guard() as run:
        raise error
    assert caught.value is error
    assert json.loads(json.dumps(run.report.to_dict()))["outcome"] == "failed"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: guard("lots"), "8GB"),
        (lambda: guard(rehearse=-1), "seconds"),
        (lambda: guard(print), r"@guard\(\)"),
        (lambda: guard()(lambda: (yield)), "generator"),
    ],
)
def test_a_slip_is_named(use, message):
    with pytest.raises(OptionError, match=message):
        use()


def test_a_with_block_is_forecast_with_its_locals(forecaster):
    size = 5
    with guard():
        first_line = sys._getframe().f_lineno
        text = """a
        b"""
        if size:
            text += "é"
    assert forecaster.code == (
        'first_line = sys._getframe().f_lineno\ntext = """a\n        b"""\n'
        'if size:\n    text += "é"\n'
    )
    assert forecaster.options["first_line"] == first_line
    assert (forecaster.namespace["size"], forecaster.namespace["pytest"]) == (5, pytest)


def test_items_after_the_guard_are_part_of_the_block(forecaster):
    with guard(), open(__file__) as file:
        file.read()
    assert forecaster.code == "with open(__file__) as file:\n    file.read()\n"


def test_a_function_is_forecast_with_its_arguments(forecaster):
    factor = 3

    @guard()
    def scale(value, offset=1, *rest):
        return value * factor + offset

    assert (scale(2), scale.__name__) == (7, "scale")
    assert forecaster.code == "return value * factor + offset\n"
    assert forecaster.namespace.items() >= {"value": 2, "offset": 1, "factor": 3}.items()
    with pytest.raises(TypeError, match="value"):
        scale()


def test_a_block_without_source_is_only_guarded(forecaster):
    names = {"guard": guard}
    exec("with guard() as run: x = 1", names)
    assert (names["run"].report.forecast, forecaster.code) == (None, None)


def test_a_local_that_the_block_deletes_is_freed(forecaster):
    def work():
        # A mapping of its own, since a used heap might keep a block that is freed.
        block = mmap.mmap(-1, 50_000_000, access=mmap.ACCESS_COPY)
        block.write(b"1" * 50_000_000)
        with guard() as run:
            forecaster.namespace = None
            del block
        return run.report.kept

    assert work() < -40_000_000


def test_a_block_in_a_notebook_is_refused_before_it_runs(kernel):
    kernel.must("import memguard, numpy as np\nrows = 100_000_000")
    result = kernel.run(
        "%xmode Plain\nwith memguard.guard('+200MB', rehearse=60):\n"
        "    print('ran')\n    x = np.ones(rows)"
    )
    report = kernel.report()
    assert (result.error, report["outcome"]) == ("MemoryLimitError", "refused")
    assert "ran" not in result.stdout
    assert max(report["forecast"]["steps"], key=lambda step: step["peak"])["line"] == 4
