"""Forecasts that don't depend on how busy the machine is."""

import pytest


@pytest.fixture(autouse=True)
def a_query_has_time_to_count_its_rows(monkeypatch):
    monkeypatch.setattr("memguard.sources.sqlite_query._SECONDS", 30)
