"""Cells of many lines, whose small steps are no longer measured one by one."""

import os

from forecasts import MB, assert_peak, forecast, notebook

LONG = "a = np.ones((3000, 3000))\n" + "".join(f"v{i} = a[{i * 20}].sum()\n" for i in range(120))


def test_a_late_row_still_stands_for_its_full_length():
    result = forecast(LONG + "b = np.outer(a[2999], a[-1])")
    assert_peak(result, 144)
    assert len(result.steps) == 122


def test_the_lines_before_a_crash_keep_their_figures():
    result = forecast("a = np.ones(10**7)\nb = a + 1\nleave(1)", notebook(leave=os._exit))
    assert [step.kept and round(step.kept / MB, -1) for step in result.steps] == [80, 160, None]
