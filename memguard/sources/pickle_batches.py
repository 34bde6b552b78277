"""Finds the batches in which a pickle holds a long list or dict, without making their items."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

BATCH_ITEMS = 1000
# The width of the length that comes before a payload, by pickletools' codes.
LENGTH_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}
_MARK, _FRAME = pickle.MARK[0], pickle.FRAME[0]
# What stands for an opcode's length where that isn't all there is to know.
_MEMOIZES, _SHORT_TEXT, _OPENS, _CLOSES, _OTHER = 0, -1, -2, -3, -4


class Batch(NamedTuple):
    """Where a batch starts, and how many values have been memoized since the first one did."""

    offset: int
    memoized: int


def _length(opcode: Any) -> int:
    width = opcode.arg.n if opcode.arg else 0
    if pickletools.markobject in opcode.stack_before:
        return _CLOSES
    plain = width + 1 if width >= 0 else _SHORT_TEXT if width == -2 else _OTHER
    return {"MEMOIZE": _MEMOIZES, "MARK": _OPENS, "STOP": _OTHER}.get(opcode.name, plain)


OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTHS = [_length(OPCODES[code]) if code in OPCODES else _OTHER for code in range(256)]


def starts_batch(data: Any, offset: int) -> bool:
    return bool(data[offset + 9 * (data[offset] == _FRAME)] == _MARK)


def find_batches(
    data: Any, offset: int, closer: int, stops: Callable[[int], bool]
) -> tuple[list[Batch], bool]:
    """The batches from ``offset`` that end in ``closer``, and whether there are no more.

    One more entry gives the place after the last. ``stops`` is asked at the offset of each.
    """
    batches = [Batch(offset, 0)]
    while starts_batch(data, offset):
        if stops(offset):
            return batches, False
        offset, memoized = _skip_marked(data, offset)
        if data[offset - 1] != closer:
            break
        batches.append(Batch(offset, batches[-1].memoized + memoized))
    return batches, True


def _skip_marked(data: Any, at: int) -> tuple[int, int]:
    """The offset after the opcode that takes the next mark, and the values memoized up to it."""
    lengths, depth, memoized = _LENGTHS, 0, 0
    while True:
        length = lengths[data[at]]
        if length > 0:
            at += length
        elif not length:
            at, memoized = at + 1, memoized + 1
        elif length == _SHORT_TEXT:
            at += 2 + data[at + 1]
        elif length == _OTHER:
            at = _skip_long(data, at)
        else:
            at, depth = at + 1, depth + (1 if length == _OPENS else -1)
            if not depth:
                return at, memoized


def _skip_long(data: Any, at: int) -> int:
    if data[at] == pickle.GLOBAL[0]:
        return int(data.find(b"\n", data.find(b"\n", at) + 1) + 1)
    # Any other byte here is a KeyError or an AttributeError: the items can't be stepped over.
    start = at + 1 + LENGTH_BYTES[OPCODES[data[at]].arg.n]  # type: ignore[union-attr]
    return start + int.from_bytes(data[at + 1 : start], "little")
