"""Forecasts that don't depend on how busy the machine is."""

import pytest


@pytest.fixture(autouse=True)
def only_processor_time_counts(monkeypatch):
    """A rehearsal that waits for a core would otherwise try fewer items, or give up."""
    monkeypatch.setattr("memguard.rehearsal.clock.PATIENCE", 20)
    monkeypatch.setattr("memguard.sources.sqlite_query._SECONDS", 30)
