"""Line magics in a cell that is forecast."""

import pytest
from forecasts import assert_kept, assert_peak, forecast, notebook


@pytest.mark.parametrize("options", ["", "-n2 -r 3 -q "])
def test_what_timeit_repeats_is_sized_once(options):
    result = forecast(f"%timeit {options}np.ones(50_000_000).sum()")
    assert_peak(result, 400)
    assert_kept(result, 0)


def test_what_timeit_would_pile_up_is_unknown():
    result = forecast("%timeit rows.append(np.ones(50_000_000))", notebook(rows=[]))
    assert result.verdict == "unknown"
