"""Forecasts for tests: against a roomy budget, and with time to spare on a busy machine."""

import linecache
import textwrap
import uuid
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from memguard import forecasting
from memguard.records import Budget
from memguard.settings import DefaultSeconds

MB = 10**6
ROOMY = Budget(10**15, 0, 10**15, "a test")


def notebook(setup="", **variables):
    """A namespace in which ``setup`` has run as an earlier cell would, its source on record."""
    namespace = {"__name__": "__main__", "np": np, "pd": pd, **variables}
    source, name = textwrap.dedent(setup), f"<cell {uuid.uuid4()}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace


def without_seccomp():
    """As on macOS and Windows: the rehearsal is in a spawned child that can't be sealed."""
    return mock.patch("memguard.sandbox.available", return_value=False)


def forecast(code, namespace=None, *, sealed=True, budget=ROOMY, seconds=6):
    """Unless it is ``sealed``, the time is given as a setting, which allows no more native code."""
    code = textwrap.dedent(code).strip("\n")
    namespace = notebook() if namespace is None else namespace
    # What earlier tests left in the heap would otherwise be taken off each figure.
    with mock.patch("memguard.host.pages.resident_spare", return_value=0):
        if sealed:
            return forecasting.forecast_cell(code, namespace, budget, rehearse=seconds)
        with without_seccomp():
            setting = DefaultSeconds(seconds)
            return forecasting.forecast_cell(code, namespace, budget, rehearse=setting)


def assert_peak(result, megabytes, within=0.12):
    assert result.verdict == "fits", result
    assert result.peak / MB == pytest.approx(megabytes, rel=within, abs=15), result
    assert result.low <= result.peak <= result.high


def assert_kept(result, megabytes, within=0.12):
    assert result.verdict == "fits", result
    assert result.kept / MB == pytest.approx(megabytes, rel=within, abs=15), result


def unknown_steps(result):
    return [step for step in result.steps if step.kept is None]
