"""A forecaster that says what a test tells it to, so that each verdict can be had on demand."""

import pytest

SCRIPTED_FORECASTER = """
def _script_forecasts():
    import memguard.forecasting
    from memguard.records import Fix, Forecast, Step

    def forecast_cell(code, namespace, budget, *, first_line=1, rehearse=None, **options):
        namespace["_asked"] = dict(code=code, first_line=first_line, rehearse=rehearse)
        verdict, fixes = namespace.get("_script", ("fits", []))
        peak = {"tight": budget.free, "exceeds": 2 * budget.free}.get(verdict, 0)
        size = None if verdict == "unknown" else peak
        step = Step(first_line, code.strip(), size, size, "as scripted")
        fixes = tuple(Fix("Scripted", text, 1000, exact, "" if exact else "it differs")
                      for text, exact in fixes)
        return Forecast(peak, peak * 9 // 10, peak * 11 // 10, peak, verdict, (step,), fixes,
                        budget, code=code)

    memguard.forecasting.forecast_cell = memguard.forecasting.forecast_if_near = forecast_cell
_script_forecasts()
"""


@pytest.fixture
def script(module_kernel):
    """``script(verdict, (code, exact), ...)`` sets every forecast in ``module_kernel``."""

    def set_forecast(verdict, *fixes):
        module_kernel.must(f"_script = {(verdict, fixes)!r}")
        return module_kernel

    module_kernel.must(SCRIPTED_FORECASTER)
    set_forecast("fits")
    return set_forecast
