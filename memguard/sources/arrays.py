"""NumPy's binary files: .npy, the members of an .npz, and raw data."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from typing import Any

import numpy as np

from memguard.sizes import MB
from memguard.sources import pickles
from memguard.sources.calls import bind, local_path
from memguard.sources.load import Cost, Load, Unsized
from memguard.sources.runs import stretched
from memguard.sources.text import TextFile, open_text, zip_member
from memguard.sources.whole import SmallLoad

# An array with fewer rows than this, and long ones, is sampled along its longest axis.
_FEW_ROWS = 64
_LARGEST_ROW = 16 * MB
_SMALL_FILE = 2**20
_ZIP_HEADER = struct.Struct("<26xHH")


class ArrayLoad(Load):
    """A read of one array whose shape and dtype are known, at ``offset`` in a file."""

    basis = "the array's header"

    def __init__(
        self,
        text: TextFile,
        offset: int,
        shape: tuple[int, ...],
        dtype: Any,
        fortran: bool = False,
        mapped: bool = False,
    ) -> None:
        self.text, self.offset, self.shape, self.dtype = text, offset, shape, dtype
        self.fortran, self.mapped = fortran, mapped
        self.bytes = math.prod(shape) * dtype.itemsize
        if offset + self.bytes > text.size and not text.size_error:
            raise ValueError("The file is shorter than its header says.")
        long_rows = shape[0] < _FEW_ROWS and self.bytes > shape[0] * _SMALL_FILE
        # The axis that `rows` counts and a sample shortens.
        self.axis = int(np.argmax(shape)) if long_rows else 0
        self.rows = shape[self.axis]
        self.row_bytes = max(1, self.bytes // max(self.rows, 1))
        self.has_sample = self.row_bytes <= _LARGEST_ROW

    def sample(self, count: int) -> Any:
        if not self.has_sample:
            raise Unsized("one row of the array is too large to try")
        count = min(count, self.rows)
        order: Any = "F" if self.fortran else "C"
        shape = (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])
        if not self.bytes:
            values = np.empty(shape, self.dtype)
        elif self.text.path:
            start = self.text.start + self.offset
            whole = np.memmap(self.text.path, self.dtype, "r", start, self.shape, order)
            # np.take would first copy all of an array that is in Fortran's order.
            rows = np.asarray(whole)[(slice(None),) * self.axis + (stretched(self.rows, count),)]
            values = np.array(rows, order=order)
        else:
            # Only the start of a compressed array can be reached.
            size = self.dtype.itemsize
            data = self.text.read(self.offset, max(size, count * self.row_bytes))
            flat = np.frombuffer(data[: len(data) // size * size], self.dtype)
            values = np.resize(flat, math.prod(shape)).reshape(shape, order=order).copy(order)
        return values.view(np.memmap) if self.mapped else values

    def result_bytes(self, sample: Any) -> int:
        return 0 if self.mapped else int(self.bytes)

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        shape = " x ".join(f"{length:,}" for length in self.shape)
        return Cost(
            0,
            0,
            min(MB, result_bytes),
            cause=f"{shape} {self.dtype}" + ", mapped from disk" * self.mapped,
        )


def read_npy_header(file: Any) -> Any:
    """The shape, whether the order is Fortran's, and the dtype."""
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
    return read_header(file)


def _npy(text: TextFile, mapped: bool, allow_pickle: bool) -> Load:
    head = io.BytesIO(text.read(0, 2**14))
    shape, fortran, dtype = read_npy_header(head)
    if dtype.hasobject:
        if not allow_pickle:
            raise ValueError("Object arrays cannot be loaded when allow_pickle=False")
        rest = text.part(head.tell(), text.size - head.tell())
        return pickles.of_text(rest, lambda: pickle.loads(rest.read(0, rest.size)))
    if not shape:
        return SmallLoad(lambda: np.load(io.BytesIO(text.read(0, text.size))))
    return ArrayLoad(text, head.tell(), shape, dtype, fortran, mapped)


def load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    source, allow_pickle = options["file"], bool(options.get("allow_pickle"))
    text = open_text(source, None)
    head = text.read(0, 6)
    if head.startswith(b"PK"):
        # Opening an archive reads only its list of members.
        if isinstance(source, io.BytesIO):
            return SmallLoad(lambda: np.load(io.BytesIO(source.getvalue()), None, allow_pickle))
        path = local_path(source)
        return SmallLoad(lambda: np.load(path, None, allow_pickle))
    if head == np.lib.format.MAGIC_PREFIX:
        return _npy(text, bool(options.get("mmap_mode")), allow_pickle)
    if not allow_pickle:
        raise ValueError("Cannot load file containing pickled data when allow_pickle=False")
    return pickles.of_text(text, lambda: function(*args, **kwargs))


def npz_member(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    archive, key = args
    names = archive.zip.namelist()
    entry = archive.zip.getinfo(key if key in names else f"{key}.npy")
    source = archive.zip.fp
    if entry.compress_type == zipfile.ZIP_STORED and not isinstance(source, io.BytesIO):
        whole = open_text(local_path(source), None)
        header = _ZIP_HEADER.unpack(whole.read(entry.header_offset, _ZIP_HEADER.size))
        text = whole.part(entry.header_offset + _ZIP_HEADER.size + sum(header), entry.file_size)
    else:
        text = zip_member(source, entry.filename)
    return _npy(text, False, archive.allow_pickle)


def fromfile(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = dict(zip(("file", "dtype", "count", "sep", "offset"), args, strict=False)) | kwargs
    if options.get("sep"):
        raise Unsized("np.fromfile of text can't be sized")
    text, dtype = open_text(options["file"], None), np.dtype(options.get("dtype", float))
    offset, count = options.get("offset", 0), options.get("count", -1)
    rows = max(0, text.size - offset) // dtype.itemsize
    rows = rows if count < 0 else min(rows, count)
    load = ArrayLoad(text, offset, (rows, *dtype.shape), dtype.base)
    load.basis = "the file's size"
    return load
