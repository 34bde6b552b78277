"""What the forecaster needs to know about one call that reads a file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


class Unsized(Exception):
    """A read can't be sized. The message is the reason, in words for the card."""


MAPPED_BLOCK = 2**20
# The error in the rows of a file of which a buffer holds only some.
_SAMPLE_ROWS_ERROR = 0.1


@dataclass(frozen=True)
class Cost:
    """What a read needs at full size beyond its result, in resident bytes."""

    # The read's peak less its result: the best estimate, and the ends of its range.
    working: int
    low: int
    high: int
    # What the allocators still hold once the read has returned.
    retained: int = 0
    # In the user's terms: "47,127,338 rows x 92 columns, held as Arrow and as pandas at once".
    cause: str = ""
    # Whether any later step can reuse `retained`. What lies in the heaps of a reader's threads,
    # or in Arrow's own allocator, serves only later reads.
    reusable: bool = True
    # The cost instead, where malloc still gives each block of MAPPED_BLOCK its own mapping.
    if_mapped: Cost | None = None


class Load(ABC):
    """One call of a reader, described without making it.

    A constructor reads metadata only. For a missing or corrupt file it raises what the library
    would, or any other exception; for a read that can't be sized it raises ``Unsized``.
    """

    # The rows that the real call returns (all chunks together), after `nrows` and filters.
    rows: int
    # How far off `rows` may be, as a share of it; 0 where it is exact.
    rows_error: float = 0.0
    # Roughly the bytes of a row in memory. Only the size of the sample depends on it.
    row_bytes: int
    # Set where the call returns an iterator of chunks with this many rows.
    chunk_rows: int | None = None
    # How the figures were obtained: "Parquet metadata and a sample of rows".
    basis: str
    # Whether the size rests on the file's metadata or length, firmly enough to refuse a cell.
    from_metadata: bool = True
    # Things to tell the user, such as an option that a CSV plainly needs.
    notes: tuple[str, ...] = ()
    # False where the value has no rows, as with a pickle: see `OpaqueLoad`.
    # Then `sample` raises Unsized, and `result_bytes` and `cost` take None for the sample.
    has_sample: bool = True
    # Whether ``pick`` can reach any rows, in about the time of a pass over one column.
    can_pick: bool = False

    @property
    def result_rows(self) -> int:
        """The rows of the result, or of one chunk."""
        return min(self.rows, self.chunk_rows or self.rows)

    def stand_for(self, rows: int) -> None:
        """Take what was read for a sample of a file with that many rows."""
        self.prepare(self.rows)
        self.rows, self.rows_error = rows, _SAMPLE_ROWS_ERROR

    def prepare(self, count: int) -> None:  # noqa: B027 (not every format keeps anything)
        """Read and keep what samples of up to ``count`` rows need.

        ``sample`` does this itself. Call it first to keep the cache out of a measurement.
        """

    @abstractmethod
    def sample(self, count: int) -> Any:
        """What the call would return if the file had only ``count`` of its rows.

        The rows are runs of neighbours from all over the file, in file order, and are the same
        each time. The result has the type, columns and dtypes of the real one, has exactly
        ``count`` rows where the format allows, and pins nothing larger than itself. Its Arrow
        buffers come from pyarrow's current default pool, where the tracer sees them. With
        ``count >= rows`` it is the real result. For a chunked read it is one frame.
        Time and memory depend on ``count``, not on the size of the file.
        """

    @abstractmethod
    def cost(self, sample: Any, result_bytes: int) -> Cost:
        """The cost of the real call, whose result (or one chunk) takes ``result_bytes``.

        The chunk before, which a loop's variable still holds, is not part of it.
        """

    def result_bytes(self, sample: Any) -> int | None:
        """The size of the real result, where it is known better than by scaling the sample."""
        return None

    def varying_categories(self) -> list[Any]:
        """The categorical columns whose categories differ from one chunk to the next."""
        return []

    def pick(self, positions: Any) -> Callable[[], Any]:
        """Read the rows at these sorted positions. The function makes a ``sample`` of them."""
        raise NotImplementedError

    def column(self, name: Any) -> Iterator[Any] | None:
        """One whole column of the result, as ``pyarrow.Array`` batches of bounded size.

        They come in file order, after filters. None where the format or the call can't give it.
        """
        return None
