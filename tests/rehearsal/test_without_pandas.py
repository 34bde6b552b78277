"""Forecasts in a process that hasn't loaded pandas."""

import json
import subprocess
import sys

import pytest

FORBID_PANDAS = """
class Forbidder:
    def find_spec(self, name, *_):
        assert name != "pandas", "the rehearsal imported pandas"
sys.meta_path.insert(0, Forbidder())
"""
SCRIPT = """
import json, os, sys, numpy as np, memguard
os.environ["MEMGUARD_REHEARSE"] = "20"
values = np.random.default_rng(0).random((200_000, 10))
{prelude}
print(json.dumps(memguard.forecast({cell!r}).to_dict()))
assert "pandas" not in sys.modules
"""


def forecast(cell, prelude=""):
    script = SCRIPT.format(cell=cell, prelude=prelude)
    result = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert result["verdict"] == "fits", result
    return result


def test_an_array_cell_is_forecast_without_it():
    cell = "wide = np.tile(values, 10)\nscaled = wide[wide[:, 0] > 0.5] * 2.0"
    assert forecast(cell, FORBID_PANDAS)["kept"] == pytest.approx(240e6, rel=0.1)


def test_a_cell_may_import_it_late():
    cell = """
def widen(values):
    import pandas as pd
    frame = pd.DataFrame(values).assign(key=(values[:, 0] * 50).astype(int))
    return frame.merge(pd.DataFrame({"key": np.arange(2000) % 50}), on="key")
wide = widen(values)
"""
    assert forecast(cell)["kept"] == pytest.approx(200_000 * 40 * 88, rel=0.2)


def test_a_whole_column_is_still_read_for_its_longest_string():
    prelude = "names = ['ab'] * 200_000\nnames[123_457] = 'x' * 300"
    assert forecast("fixed = np.array(names)", prelude)["kept"] == pytest.approx(240e6, rel=0.1)
