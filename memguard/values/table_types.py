"""``TableType``: what an adapter tells memguard about its arrays, frames and matrices."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from memguard import adapters
from memguard.values.type_cache import per_type

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]


class Buffer(NamedTuple):
    """A range of addresses, by which views and zero-copy conversions are seen to share memory."""

    address: int
    size: int
    # Many buffers as one: ``address`` is only one of theirs.
    lumped: bool = False


class Unsendable(Exception):
    """A value can't be sent to another process. The text says what it is or holds."""


class TableType(abc.ABC):
    """How to measure and sample one kind of value. No method may change it or load its data."""

    # False for a value that is only measured, which a rehearsal uses whole.
    can_be_sampled = True
    # It stores only some of its cells, and has their number as ``nnz``.
    is_sparse = False

    @abc.abstractmethod
    def shape(self, value: Any) -> tuple[int, ...]:
        """Its length along each axis, rows first."""

    @abc.abstractmethod
    def take_rows(self, value: Any, positions: Array) -> Any:
        """A value of the same type with those rows, which shares no buffer with this one."""

    def arrays(self, value: Any) -> Iterator[Array]:
        """The NumPy arrays that hold its rows."""
        return iter(())

    def nbytes(self, value: Any) -> int:
        """The bytes of its buffers, without the Python objects that they point to."""
        return sum(array.nbytes for array in self.arrays(value))

    def copies_all_to_take(self, value: Any) -> bool:
        """Whether ``take_rows`` first converts the whole value."""
        return False

    def as_frame(self, value: Any) -> Any:
        """Its columns as a pandas frame, for counting keys. None if it has no columns."""
        return None

    def part(self, value: Any, rows: slice, labels: Sequence[Any]) -> Any:
        """Neighbouring rows, with at least those of the columns that ``as_frame`` gives."""
        return value[rows]

    def for_pickling(self, value: Any) -> Any:
        """An equal value whose pickle has only its own rows. May raise ``Unsendable``."""
        return value

    def replaceable_column(self, value: Any) -> Any:
        """The Arrow column that holds its rows, if ``replace_column`` can put another there."""
        return None

    def replace_column(self, value: Any, column: Any) -> None:
        """Give it an equal column in place of its own. This is the one method that changes it."""
        raise NotImplementedError

    def hidden_buffers(self, value: Any) -> Iterator[Buffer] | None:
        """Its memory, if following its references wouldn't find that."""
        return None


@per_type
def table_type_of(kind: type) -> TableType | None:
    """From the adapter of the library that defines this class or one of its bases."""
    for package in dict.fromkeys(str(base.__module__).partition(".")[0] for base in kind.__mro__):
        if (values := adapters.of_package(package, "values")) and (
            found := values.table_type(kind)
        ):
            assert isinstance(found, TableType)
            return found
    return None


@per_type
def sampled_type_of(kind: type) -> TableType | None:
    """The same, for a kind of table that a rehearsal can sample."""
    found = table_type_of(kind)
    return found if found and found.can_be_sampled else None
