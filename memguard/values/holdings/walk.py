"""Walks from some values to all that they keep alive, as a graph of sizes.

Of a long container only a sample is walked. Each item in it stands for as many as were passed
over, divided by the references to it: so a string that a million rows share is counted once.
"""

from __future__ import annotations

import gc
import math
import sys
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memguard.host.pages import resident_share
from memguard.values.holdings import blocks, large_containers
from memguard.values.table_types import Buffer
from memguard.values.type_cache import per_type

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), bytearray})
_SHARED_BY_ALL = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
# From these, references lead to the whole kernel.
_KERNEL_PACKAGES = frozenset(
    "IPython ipykernel asyncio _asyncio comm jupyter_client logging tornado zmq".split()  # noqa: SIM905
)
_GC_FLAG, _GC_HEADER = 1 << 14, 16
# Since Python 3.11 an instance's attributes are in a block that its size leaves out.
_MANAGED_FLAG, _ATTRIBUTES = 1 << 4, 64 if sys.version_info >= (3, 13) else 48
_ARRAY_OBJECT = 112
_WORTH_PROBING = 2**20
_WALKED_WHOLE = 48
# A container of up to this many is walked whole too, if its items are arrays or tables.
_TABLES_WALKED_WHOLE = 2000
_DEEPEST_IN_A_SAMPLE = 12
# One value's walk goes by small samples after the first number of objects, and ends at the second.
_SMALL_SAMPLES_AFTER, _GIVE_UP_AFTER = 40, 100
_SMALL_SAMPLE = 6
# What `getrefcount` gives, as it is called below, for an object that nothing else holds.
_OWN_REFERENCES = next(iter(list(map(sys.getrefcount, [object()]))))


@dataclass(slots=True)
class ObjectNode:
    """One object, with the estimate for its items if it was sampled."""

    size: float = 0
    children: list[int] = field(default_factory=list)
    blocks: list[Buffer] = field(default_factory=list)

    def charge(self, item: object, size: float, copies: float) -> None:
        self.size += size * copies


class SampledObject(NamedTuple):
    """One object of a sample, and the number of ``copies`` that it stands for."""

    address: int
    size: float
    copies: float
    # A string or a number, which is one block and no more.
    is_atom: bool


@dataclass(slots=True)
class SampledItem:
    """A sampled item, or a part of one that has other references too, and its share of bytes."""

    item: int
    references: int
    container: int
    # Whether it is an item of the container, rather than a part of one.
    direct: bool
    copies: float
    size: float = 0
    objects: list[SampledObject] = field(default_factory=list)

    def charge(self, item: object, size: float, copies: float) -> None:
        self.size += size * copies
        self.objects.append(SampledObject(id(item), size, copies, type(item) in ATOMS))


class Bundle(list[object]):
    """Unlike values that count as one. However many they are, each is walked."""


class ObjectWalk:
    """Follows references, and records the size of each object that it meets.

    ``effort`` is the largest sample. The walk stops at objects whose ids are in ``stop_at``.
    """

    def __init__(self, effort: int, stop_at: Iterable[int] = ()) -> None:
        self.effort = effort
        self.nodes: dict[int, ObjectNode] = {}
        self.sampled_items: list[SampledItem] = []
        # The containers that may hold the sampled items, by their ids.
        self.containers: dict[int, Any] = {}
        self._stop_at = set(stop_at)
        self._array_type: Any = blocks.numpy_array_type()
        self._pending: deque[Any] = deque()
        self._steps = 0

    def add(self, value: object) -> bool:
        """Walk a value, which must outlive the walk. False if it was too intricate to finish."""
        self._steps = 0
        self._link(ObjectNode(), value)
        while self._pending and self._steps < self.effort * _GIVE_UP_AFTER:
            item = self._pending.popleft()
            node = self.nodes[id(item)]
            # A half-built or closed object, or a container that another thread is changing.
            with suppress(Exception):
                self._visit(item, node, node, id(item), 1, 0)
        complete = not self._pending
        self._pending.clear()
        return complete

    def _link(self, parent: ObjectNode, item: object) -> None:
        if id(item) not in self.nodes:
            if not self._may_enter(item):
                return
            self.nodes[id(item)] = ObjectNode()
            self._pending.append(item)
        parent.children.append(id(item))

    def _may_enter(self, item: object) -> bool:
        kind = type(item)
        if kind is dict and "__loader__" in item:  # type: ignore[operator]
            return False  # A module's variables.
        return is_data(kind) and id(item) not in self._stop_at

    def _visit(
        self,
        item: Any,
        node: ObjectNode,
        account: ObjectNode | SampledItem,
        home: int,
        weight: float,
        depth: int,
    ) -> None:
        """Charge ``weight`` such objects to ``account``. What is counted once goes to ``node``."""
        self._steps += 1
        kind = type(item)
        if self._array_type and issubclass(kind, self._array_type):
            account.charge(item, _ARRAY_OBJECT, weight)
            parts, share = self._array(item, node, account, weight)
        elif (hidden := blocks.hidden_buffers(item)) is not None:
            self._add_blocks(hidden, node, account, weight)
            return
        else:
            account.charge(item, _own_size(item), weight)
            if kind in ATOMS:
                return
            parts, share = self._parts(item, weight)
        references = list(map(sys.getrefcount, parts)) if weight * share > 1 else None
        for index, part in enumerate(parts):
            count = max(references[index] - _OWN_REFERENCES, 1) if references else 1
            stands_for = weight * share / count
            if stands_for <= 1:
                self._link(node, part)
            elif depth < _DEEPEST_IN_A_SAMPLE and self._may_enter(part):
                payer = account
                if count > 1 or depth == 0:
                    self.sampled_items.append(
                        payer := SampledItem(id(part), count, home, depth == 0, stands_for)
                    )
                self._visit(part, node, payer, home, stands_for, depth + 1)

    def _array(
        self, item: Any, node: ObjectNode, account: ObjectNode | SampledItem, weight: float
    ) -> tuple[list[Any], float]:
        plain = self._array_type
        # A subclass, such as a masked array, may have more arrays as attributes.
        parts = [] if type(item) is plain else gc.get_referents(item)
        array = item if type(item) is plain else plain.view(item, plain)
        base = plain.base.__get__(item)
        if base is not None:
            parts.append(base)
            # What lends the memory may not show it, as with a capsule or a mapping.
            if weight == 1 and not issubclass(type(base), plain | bytes | bytearray):
                self._add_blocks([blocks.numpy_block(array)], node, account, 1)
            del base
            return parts, 1
        self._add_blocks([blocks.numpy_block(array)], node, account, weight)
        if array.dtype.kind == "O" and array.size:
            if array.size <= _WALKED_WHOLE:
                return list(array.flat), 1
            return self._sample(array, weight, id(item))
        return parts, 1

    def _add_blocks(
        self,
        found: Iterable[Buffer],
        node: ObjectNode,
        account: ObjectNode | SampledItem,
        weight: float,
    ) -> None:
        for block in found:
            self._steps += 1
            node.blocks.append(block)
            account.size += (weight - 1) * block.size

    def _parts(self, item: Any, weight: float) -> tuple[list[Any], float]:
        """What an object refers to, or a sample of it, and how many each of those stands for."""
        kind = None if type(item) is Bundle else large_containers.container_kind(type(item))
        if kind and kind.__len__(item) > (_WALKED_WHOLE // 2 if weight > 1 else self._most_whole()):
            return self._sample(item, weight, id(item))
        # `isinstance` would ask for `__class__`, which makes a lazy proxy load its value.
        if type(item) is types.FunctionType:
            return [item.__closure__, item.__defaults__, item.__kwdefaults__], 1
        return gc.get_referents(item), 1

    def _most_whole(self) -> int:
        return (
            _WALKED_WHOLE if self._steps < self.effort * _SMALL_SAMPLES_AFTER else 2 * _SMALL_SAMPLE
        )

    def _sample(self, container: Any, weight: float, key: int) -> tuple[list[Any], float]:
        length = large_containers.length_of(container)
        count = min(length, _SMALL_SAMPLE)
        if weight == 1:
            self.containers[key] = container
            if self._steps < self.effort * _SMALL_SAMPLES_AFTER:
                count = min(
                    length, self._sample_size(large_containers.sample(container, count), length)
                )
        return large_containers.sample(container, count), length / count

    def _sample_size(self, first: list[Any], length: int) -> int:
        kinds = set(map(type, first))
        if length <= min(_TABLES_WALKED_WHOLE, 2 * self.effort) and any(map(_is_table, kinds)):
            return length
        most = self.effort if kinds <= ATOMS else self.effort // 3
        return max(min(math.isqrt(length * 4), length // 40, most), 2 * _SMALL_SAMPLE)


@per_type
def is_data(kind: type) -> bool:
    """Whether it is a kind of object that a variable can hold alone, unlike a module."""
    library = str(kind.__module__).partition(".")[0]
    return not issubclass(kind, _SHARED_BY_ALL) and library not in _KERNEL_PACKAGES


def _is_table(kind: type) -> bool:
    return any("shape" in vars(base) for base in kind.__mro__) and "numpy.generic" not in str(
        kind.__mro__
    )


def _own_size(item: Any) -> float:
    kind = type(item)
    size = blocks.measure_for(kind)(item) + _GC_HEADER * bool(kind.__flags__ & _GC_FLAG)
    size += _ATTRIBUTES * bool(kind.__flags__ & _MANAGED_FLAG)
    if kind is bytes and size > _WORTH_PROBING:  # `bytes(n)` is not written to.
        return size * resident_share(id(item), size)
    return size + -size % 16
