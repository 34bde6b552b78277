"""A pickler that needs almost no memory, however large the value.

Python's own keeps a note of every object that it has written, and a second copy of all text that
isn't ASCII. This one notes only objects that more than one other refers to, and writes numbers
and text in batches. What it writes is an ordinary pickle, whose persistent ids name ``builders``.
"""

from __future__ import annotations

import itertools
import marshal
import operator
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from memguard.cells.functions import package_of
from memguard.rescue import builders
from memguard.rescue.memo import ATOMS, Memo, Place, has_identity
from memguard.rescue.parts import PIECE_BYTES, Bytes, Call, Reduction
from memguard.rescue.reductions import PROTOCOL, Reducer, Unsavable, by_name

# It is even, so that a batch of keys and values ends with a value.
_BATCH = 1024
# An object that is not shared has one owner, the batch, and the call that counts.
_UNSHARED = 3
_slot, _size = struct.Struct("<I").pack, struct.Struct("<Q").pack
# Slot 0 holds an object while a builder is put under it on the stack.
_SET_ASIDE, _TAKE_BACK = pickle.BINPUT + b"\0" + pickle.POP, pickle.BINGET + b"\0"


def _persistent(name: str) -> bytes:
    return pickle.SHORT_BINUNICODE + bytes([len(name)]) + name.encode() + pickle.BINPERSID


_NAMED = {id(function): _persistent(name) for name, function in builders.BUILDERS.items()}
_NAMED[id(pickle.loads)] = pickle.GLOBAL + b"pickle\nloads\n"


class Pickler:
    """Writes each variable to a file. A later one refers to what an earlier one has."""

    def __init__(self, namespace: dict[str, Any], memo: Memo) -> None:
        self._memo = memo
        self._named = {**_NAMED, id(namespace): _persistent(builders.NAMESPACE)}
        self.reducer = Reducer(namespace, self._is_written)
        self._slots = itertools.count(1)
        # The variable that each whole file has.
        self._whole: dict[int, int] = {}
        self._file = 0
        self._begin(len)

    def dump(self, value: object, write: Callable[[Any], object]) -> None:
        """Write a value as a file. Sets ``needs`` and ``has_code``."""
        self._begin(write)
        self._top = id(value)
        self._out += pickle.PROTO + bytes([PROTOCOL])
        self._save(value, is_shared=True)
        write(self._out + pickle.STOP)

    def keep(self, variable: int) -> None:
        """Let later variables refer to the last one, which is safely on disk under this number."""
        self._whole[self._file] = variable

    def _begin(self, write: Callable[[Any], object]) -> None:
        self._file, self._write, self._out, self._top = self._file + 1, write, bytearray(), 0
        # The earlier variables that it refers to, and whether it has Python's bytecode.
        self.needs: set[int] = set()
        self.has_code = False
        # Shared objects that can't be noted yet, since what they are made from is being written.
        self._unmade: set[int] = set()
        self._is_in_cycle = False
        self._unshared_packages: tuple[str, ...] = ()

    def _save(self, value: Any, *, is_shared: bool) -> None:
        kind = type(value)
        if len(self._out) > PIECE_BYTES:
            self._flush()
        if kind in ATOMS and operator.length_hint(value) < PIECE_BYTES:
            return self._save_atom(value, is_shared)
        if code := self._named.get(id(value)):
            self._out += code
            return None
        if issubclass(kind, Reduction):
            return self._save_reduced(value, value.parts, is_shared=False)
        is_shared = (is_shared or self._is_in_cycle) and self._may_share(value)
        if is_shared and self._refer_to(value):
            return None
        if kind is list or kind is dict:
            self._out += pickle.EMPTY_LIST if kind is list else pickle.EMPTY_DICT
            if is_shared:
                self._note(value)
            return self._extend(iter(value)) if kind is list else self._update(value.items())
        if kind in (str, bytes, bytearray, pickle.PickleBuffer, Bytes):
            self._save_buffer(value)
            return self._note(value) if is_shared else None
        if kind is tuple and len(value) <= _BATCH:
            return self._save_tuple(value, is_shared)
        return self._save_object(value, is_shared)

    def _save_atom(self, value: Any, is_shared: bool) -> None:
        kind = type(value)
        if kind is str:
            data = value.encode("utf-8", "surrogatepass")
            code = pickle.BINUNICODE + _slot(len(data)) + data
        elif kind is bytes:
            code = pickle.BINBYTES + _slot(len(value)) + value
        elif kind is complex:
            return self._save(Call(complex, value.real, value.imag), is_shared=False)
        else:
            # Protocol 3 has no frames and notes no number, so all but its two ends stands alone.
            code = pickle.dumps(value, 3)[2:-1]
        if is_shared and kind in (str, bytes):
            code = _NAMED[id(builders.shared)] + code + pickle.TUPLE1 + pickle.REDUCE
        self._out += code
        return None

    def _save_atoms(self, batch: list[Any], shared: bytes) -> None:
        data = marshal.dumps(batch, builders.MARSHAL_VERSION)
        self._out += b"".join(
            [
                _NAMED[id(builders.atoms)],
                *(pickle.BINBYTES, _slot(len(data)), data),
                *(pickle.BINBYTES, _slot(len(shared)), shared),
                pickle.TUPLE2 + pickle.REDUCE,
            ]
        )

    def _save_buffer(self, value: Any) -> None:
        if type(value) is str:
            size = sum(map(len, _encoded(value)))
            opcode, pieces = pickle.BINUNICODE8, _encoded(value)
        else:
            if type(value) is not Bytes:
                view = pickle.PickleBuffer(value).raw()
                value = Bytes(len(view), [view], is_writable=not view.readonly)
            opcode = pickle.BYTEARRAY8 if value.is_writable else pickle.BINBYTES8
            size, pieces = value.size, value.pieces
        self._out += opcode + _size(size)
        for piece in pieces:
            view = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
            size -= len(view)
            if len(self._out) + len(view) < PIECE_BYTES:
                self._out += view
            else:
                self._flush()
                self._write(view)
        if size:
            raise Unsavable("its size changed while it was written")

    def _save_tuple(self, value: tuple[Any, ...], is_shared: bool) -> None:
        was_in_cycle = self._before_making(value) if is_shared else self._is_in_cycle
        self._out += pickle.MARK
        batch = list(value)
        self._save_each(batch, _sharing(batch))
        self._out += pickle.TUPLE
        if is_shared:
            self._after_making(value, was_in_cycle)

    def _save_object(self, value: Any, is_shared: bool) -> None:
        self.has_code |= type(value) is types.CodeType
        parts = self.reducer.reduce(value)
        if parts is None:
            # Another variable is better off importing it than loading this one.
            self._save(by_name(value), is_shared=False)
            return self._memo.add(value, self._new_place(for_all=False)) if is_shared else None
        outer = self._unshared_packages
        if unshared := getattr(self.reducer.adapter_for(type(value)), "unshared_in", None):
            self._unshared_packages = unshared(value) or outer
        self._save_reduced(value, parts, is_shared=is_shared)
        self._unshared_packages = outer
        return None

    def _save_reduced(self, value: Any, parts: tuple[Any, ...], *, is_shared: bool) -> None:
        has_shared_state = any(_sharing(list(parts[2:3])))
        function, arguments, state, items, pairs, setter = parts + (None,) * (6 - len(parts))
        was_in_cycle = self._before_making(value) if is_shared else self._is_in_cycle
        self._save(function, is_shared=True)
        self._save_tuple(arguments, is_shared=False)
        self._out += pickle.REDUCE
        if is_shared and not self._after_making(value, was_in_cycle):
            return
        if items is not None:
            self._extend(items)
        if pairs is not None:
            self._update(pairs)
        if state is None:
            return
        if setter is not None:
            self._out += _SET_ASIDE + _NAMED[id(builders.set_state)] + _TAKE_BACK
            self._save(setter, is_shared=True)
        # Noting every object's own attributes would take as much memory as they do.
        is_own = type(state) is dict and state is getattr(value, "__dict__", None)
        self._save(state, is_shared=has_shared_state and not (is_own and state is not value))
        self._out += pickle.BUILD if setter is None else pickle.TUPLE3 + pickle.REDUCE

    def _extend(self, items: Iterator[Any]) -> None:
        self._add_batches(items, builders.extend, pickle.APPENDS)

    def _update(self, pairs: Any) -> None:
        self._add_batches(itertools.chain.from_iterable(pairs), builders.update, pickle.SETITEMS)

    def _add_batches(self, items: Iterator[Any], builder: object, opcode: bytes) -> None:
        # A generator makes its items, so that a batch of them could be large.
        size = 2 if type(items) is types.GeneratorType else _BATCH
        while batch := list(itertools.islice(items, size)):
            shared = _sharing(batch)
            is_plain = ATOMS.issuperset(map(type, batch))
            if is_plain and sum(map(operator.length_hint, batch)) < PIECE_BYTES:
                self._out += _SET_ASIDE + _NAMED[id(builder)] + _TAKE_BACK
                self._save_atoms(batch, shared)
                self._out += pickle.TUPLE2 + pickle.REDUCE
                if len(self._out) > PIECE_BYTES:
                    self._flush()
            else:
                self._out += pickle.MARK
                self._save_each(batch, shared)
                self._out += opcode
            batch.clear()

    def _save_each(self, batch: list[Any], shared: bytes) -> None:
        for item, is_shared in zip(batch, shared, strict=True):
            self._save(item, is_shared=bool(is_shared or weakref.getweakrefcount(item)))

    def _may_share(self, value: object) -> bool:
        packages = self._unshared_packages
        if not packages or package_of(type(value)) not in packages:
            return True
        unshared = getattr(self.reducer.adapter_for(type(value)), "unshared_in", None)
        return bool(unshared and unshared(value))

    def _before_making(self, value: object) -> bool:
        """Begin an object that is made from others. If they lead back to it, note all of them."""
        was_in_cycle = self._is_in_cycle
        self._is_in_cycle |= id(value) in self._unmade
        self._unmade.add(id(value))
        return was_in_cycle

    def _after_making(self, value: object, was_in_cycle: bool) -> bool:
        """Note the object on the stack. False if its parts have made it, and that is used."""
        self._is_in_cycle = was_in_cycle
        is_first = id(value) in self._unmade
        self._unmade.discard(id(value))
        if is_first:
            self._note(value)
        else:
            self._out += pickle.POP
            self._refer_to(value)
        return is_first

    def _note(self, value: object) -> None:
        is_top = id(value) == self._top
        self._memo.add(value, self._new_place(for_all=has_identity(value)), in_memory=is_top)

    def _new_place(self, *, for_all: bool) -> Place:
        slot = next(self._slots)
        self._out += pickle.LONG_BINPUT + _slot(slot)
        return Place(slot, self._file, for_all)

    def _is_written(self, value: object) -> bool:
        return self._may_share(value) and self._place_of(value) is not None

    def _place_of(self, value: object) -> Place | None:
        place = self._memo.get(value)
        if place is None or place.file == self._file:
            return place
        return place if place.for_all and place.file in self._whole else None

    def _refer_to(self, value: object) -> bool:
        place = self._place_of(value)
        if place is not None:
            self._out += pickle.LONG_BINGET + _slot(place.slot)
            if place.file != self._file:
                self.needs.add(self._whole[place.file])
        return place is not None

    def _flush(self) -> None:
        self._write(self._out)
        self._out = bytearray()


def _sharing(batch: list[Any]) -> bytes:
    """For each item, whether anything but its container refers to it."""
    return bytes(map(_UNSHARED.__lt__, map(sys.getrefcount, batch)))


def _encoded(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), PIECE_BYTES // 4):
        yield text[start : start + PIECE_BYTES // 4].encode("utf-8", "surrogatepass")
