"""Everyday xarray cells, against their measured peaks."""

import pytest
from forecasts import assert_peak, forecast, notebook
from traced import traced_peak

pytest.importorskip("xarray")

SETUP = """
import xarray as xr
times = pd.date_range("2000", periods=4000)
rain = xr.DataArray(np.ones((4000, 60, 100)), {"time": times}, ("time", "lat", "lon"), "rain")
weather = xr.Dataset({"rain": rain, "wind": rain.astype("float32")})
"""


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.mark.parametrize(
    ("expression", "megabytes"),
    [
        ("weather * 2", 288),
        ("xr.concat([rain, rain], 'time')", 384),
        ("rain.isel(time=slice(0, 2000)) + 1", 96),
        ("weather.rain.rolling(time=5).mean()", 1008),
    ],
)
def test_a_step_is_sized(namespace, expression, megabytes):
    assert_peak(forecast(f"result = {expression}", namespace), megabytes, within=0.2)


def test_a_frame_is_sized(namespace):
    # Measured on a hundredth, since older versions take four times as much for its index.
    peak = traced_peak("rain[:40].to_dataframe()", dict(namespace))
    assert_peak(forecast("result = rain.to_dataframe()", namespace), 100 * peak, within=0.2)
