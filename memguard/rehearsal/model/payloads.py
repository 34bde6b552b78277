"""``Payload``: the size of a value that is pickled for another process."""

from __future__ import annotations

from dataclasses import dataclass

# While a value is pickled: the copies of its buffers, and the share of its objects' size.
_BUFFER_COPIES, _OBJECTS_SHARE = 2, 0.8


@dataclass(frozen=True)
class Payload:
    """A value's bytes at full size, in arrays and in Python objects."""

    buffers: float = 0
    objects: float = 0

    def __add__(self, other: Payload) -> Payload:
        return Payload(self.buffers + other.buffers, self.objects + other.objects)

    def times(self, factor: float) -> Payload:
        return Payload(self.buffers * factor, self.objects * factor)

    @property
    def rebuilt(self) -> float:
        return self.buffers + self.objects

    @property
    def in_transit(self) -> float:
        """The pickle and the pickler's own copies, beside the value."""
        return _BUFFER_COPIES * self.buffers + _OBJECTS_SHARE * self.objects
