"""Forecast peaks against real ones, in a fresh process. benchmarks/loads.py has the wide spread."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "loads.py"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the high-water mark")
@pytest.mark.parametrize(
    "read",
    ["pd.read_parquet('narrow.parquet')", "pd.read_csv('trips.csv', low_memory=False)"],
)
def test_the_forecast_peak_is_near_the_real_one(read):
    command = [sys.executable, BENCHMARK, "--scale", "0.4", re.escape(read)]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    real, forecast = map(int, table.partition(f"`{read}`")[2].split("|")[1:3])
    assert forecast == pytest.approx(real, rel=0.25)
