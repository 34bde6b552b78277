"""The size of Python objects, as a reader made them and in a sample."""

import numpy as np
import pandas as pd
import pytest

from memguard.values.objects import deep_bytes, object_bytes


def test_an_object_that_is_held_twice_counts_once():
    text = "a" * 10_000
    for value in ([text, {"key": (text,)}], pd.Series([text] * 5, dtype=object)):
        assert object_bytes(value) == pytest.approx(10_000, rel=0.1)
        assert deep_bytes(value, set()) == pytest.approx(10_000, rel=0.1)


def test_small_numbers_count_only_in_a_sample():
    small, large = list(range(100)), list(range(1000, 1100))
    assert object_bytes(small) == pytest.approx(object_bytes(large), rel=0.01)
    assert deep_bytes(large, set()) - deep_bytes(small, set()) == 100 * 32


def test_a_view_counts_its_own_rows():
    assert deep_bytes([np.ones(10**5)[:1000]], set()) == pytest.approx(8000, rel=0.05)


def test_a_sample_is_not_followed_down_a_chain():
    chain = None
    for number in range(5000):
        chain = (float(number), chain)
    assert object_bytes([chain]) < 1000 < 5000 * 64 < deep_bytes(chain, set())
