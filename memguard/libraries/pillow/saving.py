"""Saving images a strip at a time. Pillow's own pickling copies the pixels twice."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image

from memguard.cells.functions import package_of
from memguard.rescue.parts import PIECE_BYTES, Bytes, Reduction


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    kind = type(value)
    if not (issubclass(kind, Image.Image) and package_of(kind) == "PIL" and all(value.size)):
        return None
    row_bytes = len(_rows(value, 0, 1))
    strips = _strips(value, max(PIECE_BYTES // row_bytes, 1))
    pixels = Bytes(row_bytes * value.height, strips, is_writable=False)
    # Each format has a state of its own, and asks `tobytes` for the pixels in it.
    twin = object.__new__(kind)
    vars(twin).update(vars(value), tobytes=lambda: pixels)
    return Reduction(vars(copyreg)["__newobj__"], (kind,), twin.__getstate__())


def _strips(image: Any, rows: int) -> Iterator[bytes]:
    for top in range(0, image.height, rows):
        yield _rows(image, top, min(top + rows, image.height))


def _rows(image: Any, top: int, bottom: int) -> bytes:
    return bytes(image.crop((0, top, image.width, bottom)).tobytes())
