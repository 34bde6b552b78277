import numpy as np
import pytest

from memguard.errors import OptionError
from memguard.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GB", 8 * 10**9),
        ("1.5 GiB", 3 * 2**29),
        ("512Mi", 512 * 2**20),
        ("4g", 4 * 2**30),
        ("4G", 4 * 2**30),
        ("1024", 1024),
        (1024, 1024),
        (np.int64(7), 7),
        ("80%", 8_000),
        ("+500MB", 500 * 10**6 + 300),
    ],
)
def test_each_form_gives_its_bytes(size, expected):
    assert parse_size(size).resolve(detected=10_000, used=300) == expected


@pytest.mark.parametrize(
    "size",
    ["", "lots", "8 GBs", "-1GB", "0", 0, -5, True, 1.5, "1.5", "120%", "+10%", "1e9", "9" * 99],
)
def test_anything_else_shows_the_forms(size):
    with pytest.raises(OptionError, match=r"8GB, 1\.5 GiB, 512Mi"):
        parse_size(size)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1_500, "1.5 kB"),
        (640_400_000, "640 MB"),
        (999_900_000, "1 GB"),
        (16_300_000_000, "16.3 GB"),
        (49 * 10**9, "49 GB"),
        (-20 * 10**6, "-20 MB"),
    ],
)
def test_sizes_read_in_decimal_units(size, text):
    assert format_size(size) == text
