"""Moves the memory of existing arrays and tables to disk, in place."""

from __future__ import annotations

import bisect
import functools
import gc
import os
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from memguard import watch
from memguard.adapters import SMALLEST_SPILLED
from memguard.host import mappings, native
from memguard.sandbox.forking import signals_deferred
from memguard.spilling import blocks, files, own_mappings
from memguard.values.holdings import large_containers
from memguard.values.holdings.blocks import hidden_buffers, numpy_array_type, numpy_block
from memguard.values.holdings.walk import ATOMS, is_data
from memguard.values.table_types import Buffer, table_type_of
from memguard.watch import frames

_LONG, _SAMPLED = 1000, 16
_CODE = (types.FunctionType, types.FrameType)
# Arrow's file has this much at most beside a column's buffers, for each chunk and in all.
_BESIDE_A_CHUNK, _BESIDE_A_COLUMN = 4096, 2**16


class _Movable(NamedTuple):
    """Some of a value's memory, and the function that moves it to a folder."""

    size: int
    move: Callable[[str], None]


def movable_bytes(values: Iterable[object]) -> int:
    """How much of these values ``move`` would take out of RAM."""
    return sum(part.size for part in _parts(values))


def move(values: Iterable[object]) -> None:
    """Move the large buffers of these values and of all in them.

    Raises ``CannotSpill``, which leaves each buffer whole, in RAM or on disk.
    """
    if not frames.runs_alone():
        raise RuntimeError(
            "Nothing was spilled: another thread is at work, and what it writes to an"
            " array while that is moved would be lost."
        )
    place = files.folder()
    with watch.unguarded():
        for part in _parts(values):
            with signals_deferred():
                part.move(place)
        native.release_unused()


def _parts(values: Iterable[object]) -> Iterator[_Movable]:
    on_disk = [each for each in mappings.of_files() if each.is_shared or not each.is_writable]
    starts, seen = [each.start for each in on_disk], set()

    def is_wanted(block: Buffer) -> bool:
        middle, is_new = block.address + block.size // 2, block.address not in seen
        seen.add(block.address)
        place = bisect.bisect(starts, middle) - 1
        is_on_disk = place >= 0 and middle < on_disk[place].end
        return is_new and block.size >= SMALLEST_SPILLED and not (block.lumped or is_on_disk)

    for item in _reached(values):
        table = table_type_of(type(item))
        if table and (column := table.replaceable_column(item)) is not None:
            if column.nbytes >= SMALLEST_SPILLED and any(map(is_wanted, _buffers(column))):
                yield _Movable(column.nbytes, functools.partial(_move_column, item))
            # It must not be kept here once it has been replaced.
            del column
        elif _is_array(item) and item.flags.owndata:
            block = numpy_block(item)
            # NumPy lets go of an array's objects only after `_move_block`'s finalizer has run.
            is_safe = not item.dtype.hasobject or own_mappings.has_own_mapping(*block[:2])
            if is_safe and is_wanted(block):
                yield _Movable(block.size, functools.partial(_move_block, block, item))
        else:
            for block in [numpy_block(item)] if _is_array(item) else _buffers(item):
                # Only then is the end of another library's block seen.
                if is_wanted(block) and own_mappings.has_own_mapping(block.address, block.size):
                    yield _Movable(block.size, functools.partial(_move_block, block, None))


def _reached(values: Iterable[object]) -> Iterator[Any]:
    """Each object that the values hold, but for numbers and text. A view's base replaces it."""
    seen, pending = set(), list(values)
    while pending:
        item = pending.pop()
        kind = type(item)
        is_module = kind is dict and "__loader__" in item  # type: ignore[operator]
        if id(item) in seen or not is_data(kind) or issubclass(kind, _CODE) or is_module:
            continue
        seen.add(id(item))
        table = table_type_of(kind)
        if _is_array(item) and _is_array(base := item.base):  # type: ignore[attr-defined]
            pending.append(base)
            continue
        yield item
        if _may_hold_tables(item) and not (table and table.replaceable_column(item) is not None):
            pending += [part for part in gc.get_referents(item) if type(part) not in ATOMS]


def _may_hold_tables(item: object) -> bool:
    """False for a long container in whose sample there is none."""
    if not large_containers.container_kind(type(item)) or large_containers.length_of(item) < _LONG:
        return True
    sample = large_containers.sample(item, _SAMPLED)
    inner = (part for each in sample for part in (each, *gc.get_referents(each)[:_LONG]))
    return any(table_type_of(type(part)) for part in inner)


def _is_array(item: object) -> bool:
    return issubclass(type(item), numpy_array_type() or ())


def _buffers(item: object) -> list[Buffer]:
    return list(hidden_buffers(item) or ())


def _move_block(block: Buffer, owner: object, place: str) -> None:
    is_from_heap = not own_mappings.has_own_mapping(block.address, block.size)
    try:
        blocks.cover(block.address, block.size, place, keep_contents=True)
    finally:
        if is_from_heap:
            # Freeing it unmaps nothing, so the file would stay under whatever came next.
            weakref.finalize(owner, blocks.uncover, block.address, block.size).atexit = False


def _move_column(holder: object, place: str) -> None:
    """Replace an Arrow column, which never changes, by a mapped copy."""
    import pyarrow as pa

    table: Any = table_type_of(type(holder))
    column = pa.table({"column": table.replaceable_column(holder)})
    size = column.nbytes * 2 + column["column"].num_chunks * _BESIDE_A_CHUNK + _BESIDE_A_COLUMN
    with files.new_file(place, size) as descriptor:
        path = f"/proc/self/fd/{descriptor}"
        with open(descriptor, "wb", closefd=False) as file:
            with pa.ipc.new_stream(file, column.schema) as writer:
                writer.write_table(column)
            file.flush()
            os.truncate(descriptor, file.tell())
        with pa.memory_map(path) as mapped:
            copy = pa.ipc.open_stream(mapped).read_all()["column"]
    if copy.type == column["column"].type:
        table.replace_column(holder, copy)
