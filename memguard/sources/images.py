"""The decoded size of images, from their headers."""

from __future__ import annotations

import math
import random
import struct
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from memguard.sources.arrays import read_npy_header
from memguard.sources.calls import local_path
from memguard.sources.load import Unsized

_HEADERS_READ = 200
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# The markers that start a JPEG frame. Three others in their range mean something else.
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def pixel_ratio(seen_paths: Sequence[Any], all_paths: Sequence[Any]) -> float | None:
    """The mean decoded size of all the images over that of those seen; None if it is unknown."""
    seen, every = _mean_size(seen_paths), _mean_size(all_paths)
    return every / seen if seen and every else None


def _mean_size(paths: Sequence[Any]) -> float | None:
    # At random, since an even step could pick only the masks among images and their masks.
    picks = random.Random(0).sample(range(len(paths)), min(len(paths), _HEADERS_READ))
    sizes = [size for at in picks if (size := _array_bytes(paths[at]))]
    return sum(sizes) / len(sizes) if sizes else None


def _array_bytes(path: Any) -> int | None:
    """The bytes of an image as an array; None for anything that isn't a readable image."""
    try:
        with open(local_path(path), "rb") as file:
            return _from_header(file)
    except (OSError, ValueError, KeyError, struct.error, Unsized):
        return None


def _from_header(file: BinaryIO) -> int | None:
    head = file.read(32)
    file.seek(0)
    if head.startswith(b"\x89PNG"):
        width, height, bits, kind = struct.unpack(">IIBB", head[16:26])
        return int(width * height * _PNG_CHANNELS[kind] * max(1, bits // 8))
    if head.startswith(b"\xff\xd8"):
        return _jpeg_bytes(file)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shape, _, dtype = read_npy_header(file)
        return int(math.prod(shape) * dtype.itemsize)
    pil = sys.modules.get("PIL.Image")
    if pil is None:
        return None
    with warnings.catch_warnings(), suppress(pil.DecompressionBombError):
        warnings.simplefilter("ignore")
        with pil.open(file) as image:
            return int(image.width * image.height * len(image.getbands()))
    return None


def _jpeg_bytes(file: BinaryIO) -> int:
    file.seek(2)
    while True:
        _, marker, length = struct.unpack(">BBH", file.read(4))
        if marker in _JPEG_FRAMES:
            _, height, width, channels = struct.unpack(">BHHB", file.read(6))
            return int(width * height * channels)
        if length < 2:
            raise ValueError("not a JPEG segment")
        file.seek(length - 2, 1)
