"""The tripwire tells of a MemoryError that is made, and of nothing else."""

import gc

import pytest

from memguard.watch.refusals import Tripwire


@pytest.fixture
def collect_after():
    """``collect_after(n)`` has the collector run once n more objects have been made."""
    usual = gc.get_threshold()
    yield lambda count: gc.set_threshold(gc.get_count()[0] + count)
    gc.set_threshold(*usual)


def leave_as_garbage(error):
    error.itself = error


@pytest.mark.parametrize("old_errors", [1, 3, 20])
def test_an_old_error_may_be_collected_at_any_moment(collect_after, old_errors):
    wire = Tripwire()
    for objects in range(1, 60):
        collect_after(10_000)
        gc.collect(0)
        for _ in range(old_errors):
            leave_as_garbage(MemoryError("from an earlier cell"))
        collect_after(objects)
        wire.set()
        # These are of a MemoryError's size, and take up any block that was given back.
        others = [ValueError() for _ in range(2000)]
        assert not wire.tripped(), objects
        del others
        MemoryError()
        assert wire.tripped(), objects
