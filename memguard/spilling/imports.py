"""Redirects a loaded library's calls of C functions, through its global offset table."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from memguard.host import mappings, native

# Tags of the ELF dynamic section.
_CALLS_SIZE, _NAMES, _SYMBOLS, _DATA, _DATA_SIZE, _CALLS = 2, 5, 6, 7, 8, 23
_RELATIVE_COUNT = 0x6FFFFFF9
# A relocation is a place, a kind, a symbol and an addend. These kinds import a function.
_RELOCATION = struct.Struct("<QIIq")
_IMPORTS = (6, 7)
_SYMBOL_SIZE = 24


class _LinkMap(ctypes.Structure):
    """The loader's ``struct link_map``."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("dynamic", ctypes.c_size_t),
        ("next", ctypes.c_size_t),
    )


class _SharedObject(NamedTuple):
    path: str
    base: int
    dynamic: int


class Redirections:
    """Points some libraries' imports at other functions, and back."""

    def __init__(self, targets: Mapping[bytes, int]) -> None:
        """``targets`` has the new address for each function's name."""
        self._targets = targets
        self._seen: set[_SharedObject] = set()
        self._originals: dict[int, int] = {}

    def extend(self, is_wanted: Callable[[str], bool]) -> None:
        """Redirect each loaded library whose path is wanted, if that isn't done yet."""
        new = [each for each in _libraries() if each not in self._seen and is_wanted(each.path)]
        self._seen.update(new)
        slots = [pair for each in new for pair in _slots(each, tuple(self._targets))]
        self._originals |= {slot: ctypes.c_size_t.from_address(slot).value for slot, _ in slots}
        _write({slot: self._targets[name] for slot, name in slots})

    def undo(self) -> None:
        _write(self._originals)
        self._originals, self._seen = {}, set()


def _libraries() -> Iterator[_SharedObject]:
    # In glibc, the program's handle is the first entry of the loader's list.
    address = ctypes.CDLL(None)._handle
    while address:
        entry = _LinkMap.from_address(address)
        yield _SharedObject(os.fsdecode(entry.path or b""), entry.base, entry.dynamic)
        address = entry.next


@functools.cache
def _slots(library: _SharedObject, names: tuple[bytes, ...]) -> list[tuple[int, bytes]]:
    """The addresses at which a library keeps pointers to these functions."""
    tags, address = {}, library.dynamic
    while (entry := (ctypes.c_size_t * 2).from_address(address))[0]:
        tags[entry[0]], address = entry[1], address + ctypes.sizeof(entry)

    def table(tag: int) -> int:
        # The loader adds the base only where the section is writable.
        return int(tags[tag] + (library.base if tags[tag] < library.base else 0))

    found = []
    without_symbols = tags.get(_RELATIVE_COUNT, 0) * _RELOCATION.size
    for tag, size, skipped in ((_CALLS, _CALLS_SIZE, 0), (_DATA, _DATA_SIZE, without_symbols)):
        if tag in tags:
            relocations = ctypes.string_at(table(tag) + skipped, tags[size] - skipped)
            for place, kind, symbol, _ in _RELOCATION.iter_unpack(relocations):
                if kind in _IMPORTS:
                    offset = ctypes.c_uint32.from_address(table(_SYMBOLS) + symbol * _SYMBOL_SIZE)
                    if (name := ctypes.string_at(table(_NAMES) + offset.value)) in names:
                        found.append((library.base + place, name))
    return found


def _write(values: Mapping[int, int]) -> None:
    fixed = [each for each in mappings.of_files() if not each.is_writable] if values else []
    for slot, value in values.items():
        page = slot - slot % mmap.PAGESIZE
        if is_fixed := any(each.start <= slot < each.end for each in fixed):
            native.protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.c_size_t.from_address(slot).value = value
        if is_fixed:
            native.protect(page, mmap.PAGESIZE, mmap.PROT_READ)
