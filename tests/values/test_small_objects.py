"""What comes back of small objects, each case in a process with a heap of its own."""

import ctypes
import json
import mmap
import os
import subprocess
import sys

import pytest

from memguard.host import arenas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 10**6
PROGRAM = """
import gc, math, os
from memguard.values.holdings import shares, small_objects
from memguard.host import native, proc

shares._HURRY_SECONDS = shares._SEARCH_SECONDS = small_objects._READING_SECONDS = math.inf

def texts(count):
    return [f"a customer of the northern region, {n:09}" for n in range(count)]

def used():
    gc.collect()
    native.release_unused()
    return proc.status(os.getpid()).used

%s
values = {name: globals().pop(name) for name in ("x", "other") if name in globals()}
said, before = shares.shares_of(values).holdings["x"].own, used()
del values["x"]
print([said, before - used()])
"""
CASES = {
    "holes come back too": ("x = texts(500_000)[::4]", 49),
    "strings between another's": ("x = texts(500_000); other = x[::2]", 4),
    "floats in the holes of what no variable holds": (
        "kept = texts(400_000)[::2000]; x = [n * 0.5 for n in range(1_000_000)]",
        8,
    ),
    "texts of many lengths": ("x = ['x' * (n * n % 211) + str(n) for n in range(900_000)]", 152),
}


def said_and_freed(code, allocator="pymalloc"):
    command = [sys.executable, "-c", PROGRAM % code]
    return json.loads(
        subprocess.check_output(command, env={**os.environ, "PYTHONMALLOC": allocator})
    )


@pytest.mark.parametrize("case", CASES)
def test_own_is_what_the_system_gets_back(case):
    code, megabytes = CASES[case]
    said, freed = said_and_freed(code)
    assert freed == pytest.approx(megabytes * MB, rel=0.2, abs=4 * MB)
    assert said == pytest.approx(freed, rel=0.1, abs=4 * MB)


def test_under_another_allocator_the_objects_themselves_count():
    said, _ = said_and_freed("x = texts(400_000)[::2]", "malloc")
    assert said == pytest.approx(200_000 * 104, rel=0.05)


def test_an_address_outside_any_arena_is_left_out():
    with mmap.mmap(-1, 2**16) as plain:
        plain.write(b"\1" * 2**16)
        inside = ctypes.addressof(ctypes.c_char.from_buffer(plain)) + 2**15
        assert arenas.locate([0, 8, inside, 2**47, 2**64 - 1], float("inf")) == {}
