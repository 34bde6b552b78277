"""Saving a column straight from its buffers, through Arrow's C data interface.

None of its library's threads has to work for that, and pyarrow needn't be imported until the
column is restored.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from memguard.rescue.parts import Bytes

# A type is (format, name, metadata, flags, children, dictionary), as in the interface. An array
# is (length, null count, offset, buffers, children, dictionary).
Layout = tuple[Any, ...]

_WIDTHS = {"[cC]": 1, "[sSe]": 2, "[iIf]|tdD": 4, "[lLg]|ts.:.*|tD.|tt[un]": 8, r"d:\d+,\d+": 16}
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Getter = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)

# By address and size, so that columns which share a buffer still do. These are never released.
_buffers: dict[tuple[int, int], Bytes] = {}


class UnknownLayout(Exception):
    """Raised for a type whose buffers' sizes aren't known here."""


class _Schema(ctypes.Structure):
    """The interface's ``ArrowSchema``."""


class _Array(ctypes.Structure):
    """The interface's ``ArrowArray``."""


class _Stream(ctypes.Structure):
    """The start of the interface's ``ArrowArrayStream``."""

    _fields_ = (("get_schema", _Getter), ("get_next", _Getter))


def _last_fields(kind: Any) -> list[tuple[str, Any]]:
    one = ctypes.POINTER(kind)
    links = [("children", ctypes.POINTER(one)), ("dictionary", one)]
    return [*links, ("release", _Callback), ("private_data", ctypes.c_void_p)]


_Schema._fields_ = [
    *((name, ctypes.c_char_p) for name in ("format", "name")),
    ("metadata", ctypes.c_void_p),
    *((name, ctypes.c_int64) for name in ("flags", "n_children")),
    *_last_fields(_Schema),
]
_Array._fields_ = [
    *((n, ctypes.c_int64) for n in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_size_t)),
    *_last_fields(_Array),
]


def type_of(column: Any) -> Layout:
    capsule = column.__arrow_c_stream__()
    stream, schema = _stream_in(capsule), _Schema()
    if stream.get_schema(ctypes.byref(stream), ctypes.byref(schema)):
        raise UnknownLayout
    found = _read_type(schema)
    schema.release(ctypes.byref(schema))
    return found


def chunks_of(column: Any, kind: Layout, *, copy: bool) -> Iterator[Layout]:
    """``copy`` is for a small column whose export makes buffers, which are then released."""
    capsule = column.__arrow_c_stream__()
    stream = _stream_in(capsule)
    while True:
        if stream.get_next(ctypes.byref(stream), ctypes.byref(array := _Array())):
            raise UnknownLayout
        if not array.release:
            return
        yield _read_array(array, kind, copy=copy)
        if copy:
            array.release(ctypes.byref(array))


def table(kind: Layout, chunks: list[Layout]) -> Any:
    """A pyarrow table with that one column."""
    import pyarrow as pa

    kept: list[Any] = []
    field = pa.Field._import_from_c(ctypes.addressof(_write_type(kind, kept)))
    arrays = [pa.lib._restore_array(_with_types(chunk, field.type)) for chunk in chunks]
    column = pa.chunked_array(arrays, field.type)
    return pa.Table.from_arrays([column], schema=pa.schema([field]))


def _stream_in(capsule: object) -> Any:
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"arrow_array_stream")
    return _Stream.from_address(address)


def _read_type(schema: Any) -> Layout:
    end = start = schema.metadata or 0
    if start:
        # A count of pairs, and then each key and value after its length.
        end += 4
        for _ in range(2 * ctypes.c_int32.from_address(start).value):
            end += 4 + ctypes.c_int32.from_address(end).value
    form, metadata = schema.format.decode(), ctypes.string_at(start, end - start)
    if not re.fullmatch(rf"[nb]|v[uz]|\+[Ls]|\+w:\d+|{'|'.join(_WIDTHS)}", form):
        raise UnknownLayout
    children = [_read_type(child.contents) for child in schema.children[: schema.n_children]]
    dictionary = _read_type(schema.dictionary.contents) if schema.dictionary else None
    return form, schema.name, metadata, schema.flags, children, dictionary


def _read_array(array: Any, kind: Layout, *, copy: bool) -> Layout:
    addresses = array.buffers[: array.n_buffers]
    sizes = _buffer_sizes(kind[0], array.offset + array.length, addresses)
    buffers = [_buffer(*pair, copy=copy) for pair in zip(addresses, sizes, strict=False)]
    parts = zip(array.children[: array.n_children], kind[4], strict=True)
    children = [_read_array(child.contents, its_kind, copy=copy) for child, its_kind in parts]
    dictionary = kind[5] and _read_array(array.dictionary.contents, kind[5], copy=copy)
    return array.length, array.null_count, array.offset, buffers or [None], children, dictionary


def _buffer_sizes(form: str, rows: int, addresses: list[int]) -> list[int]:
    bits = -(-rows // 8)
    if form in ("vu", "vz"):
        lengths = (ctypes.c_int64 * (len(addresses) - 3)).from_address(addresses[-1])
        return [bits, 16 * rows, *lengths]
    width = next((width for forms, width in _WIDTHS.items() if re.fullmatch(forms, form)), 0)
    return [bits, {"b": bits, "+L": 8 * (rows + 1)}.get(form, width * rows)]


def _buffer(address: int, size: int, *, copy: bool) -> Bytes | bytes | None:
    if not address or copy:
        return ctypes.string_at(address, size) if address else None
    memory = (ctypes.c_ubyte * size).from_address(address)
    return _buffers.setdefault((address, size), Bytes(size, [memory], is_writable=False))


def _write_type(kind: Layout, kept: list[Any]) -> Any:
    form, name, metadata, flags, children, dictionary = kind
    pointers = [ctypes.pointer(_write_type(child, kept)) for child in children]
    schema = _Schema(
        form.encode(),
        name,
        ctypes.cast(metadata or 0, ctypes.c_void_p),
        flags,
        len(children),
        (ctypes.POINTER(_Schema) * len(children))(*pointers),
        dictionary and ctypes.pointer(_write_type(dictionary, kept)),
        _mark_released,
    )
    kept.append(schema)
    return schema


@_Callback
def _mark_released(address: int) -> None:
    _Schema.from_address(address).release = _Callback()


def _with_types(array: Layout, kind: Any) -> Layout:
    """An array in the form that pyarrow's own pickles have."""
    import pyarrow as pa

    length, nulls, offset, buffers, children, dictionary = array
    buffers = [None if data is None else pa.py_buffer(data) for data in buffers]
    children = [_with_types(child, kind.field(n).type) for n, child in enumerate(children)]
    dictionary = dictionary and _with_types(dictionary, kind.value_type)
    return kind, length, nulls, offset, buffers, children, dictionary
