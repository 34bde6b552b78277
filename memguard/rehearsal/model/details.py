"""What a rule has learned about a call, for the rewrites to go by.

A rule adds one of these to its call's observation, and a rewrite asks for it by its class. An
adapter may define more, for its own rules and rewrites.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

# A library's ``WordStore``, an `lru_cache`, a dict or set, and a list or deque.
HolderKind = Literal["words", "cache", "keys", "items"]
StartMethod = Literal["fork", "spawn", "loky", "thread", "running"]


@dataclass(frozen=True)
class ReadInChunks:
    """A read gives its rows a part at a time."""


@dataclass(frozen=True)
class Broadcast:
    """Two arrays make a result that is larger than either."""

    shapes: list[tuple[int, ...]]


@dataclass(frozen=True)
class AllPairs:
    """The result has a cell for each pair of rows."""


@dataclass(frozen=True)
class MadeDense:
    """A sparse matrix becomes an array."""


@dataclass(frozen=True)
class WorksInBlocks:
    """The library compares rows in blocks, whose size is a setting."""


@dataclass(frozen=True)
class JoinKeys:
    """The keys of a join."""

    # Whether a key repeats on both sides.
    multiplies: bool
    # None unless the keys are given as the names of columns.
    on: str | list[str] | None
    # Whether most of its rows come from missing keys, which match each other.
    by_nulls: bool = False


@dataclass(frozen=True)
class LostCategories:
    """Columns that are categorical in every part of a concat, but not in its result."""

    labels: list[str]


@dataclass(frozen=True)
class UnobservedGroups:
    """A groupby has a row for each combination of categories, most of which never occur."""


@dataclass(frozen=True)
class EncodedWidths:
    """The number of columns that one-hot encoding makes of each column."""

    widths: dict[str, int]


@dataclass(frozen=True)
class TimeBins:
    """The bins that a resample makes of that many rows, whose times have that dtype."""

    bins: int
    rows: int
    dtype: str


@dataclass(frozen=True)
class Incremental:
    """A fit of an estimator that has ``partial_fit``."""

    classifies: bool
    has_max_iter: bool


@dataclass(frozen=True)
class SeriesPerRow:
    """An `apply` holds a Series for each of its rows."""

    rows: float
    # Whether they are all numbers, with none missing.
    all_numbers: bool


@dataclass(frozen=True)
class ArrowSource:
    """A call makes Python objects of Arrow's columns."""

    # Whether it is a table, and not one column.
    is_table: bool
    # The columns that pandas would give another type if it took them straight from Arrow.
    retyped: tuple[str, ...]
    # Whether the schema tells pandas of an index and of types.
    describes_frame: bool
    # For one column of numbers or of lists of them: their NumPy dtype, and how deep the lists are.
    dtype: str = ""
    depth: int = 0


@dataclass(frozen=True)
class KeptState:
    """What a mapped function keeps as it goes: its name, its kind and its bytes in all."""

    holder: str
    # A ``HolderKind``, or empty where it can't be told.
    kind: str
    size: float
    # Whether the function's results are plain values, which refer to nothing that it keeps.
    plain_results: bool


@dataclass(frozen=True)
class MapBehaviour:
    """What a mapped function did on the rows that were tried."""

    ignores_batches: bool
    # The user's variables that it changed.
    changed: list[str]
    draws_random: bool


@dataclass
class BatchedMap:
    """A map over a dataset's rows, in batches and perhaps in workers."""

    # What takes the most memory.
    cause: str
    state: KeptState
    behaviour: MapBehaviour
    # The bytes of all the workers' batches, and of starting the workers.
    batch_bytes: float
    start_bytes: float
    workers: int
    rows: float
    # The rows that are held at once, and the option that sets them.
    at_once: float
    batch_option: str
    on_disk: bool
    # Whether the library starts a process when it is asked for one worker.
    starts_one_worker: bool
    # What the function would keep, by the number of shards that each get fresh workers.
    state_by_shards: dict[int, float]
    # The call goes over several splits of a dataset.
    over_splits: bool = False


@dataclass
class PoolUse:
    """A pool of workers, filled in as its tasks are tried."""

    start: StartMethod
    # The workers that have a task at once; 0 until a task has been weighed.
    busy: int = 0
    # The bytes that they add in all, and the part of that which threads wouldn't need.
    taken: float = 0
    overhead: float = 0
    # The bytes that go to a worker with each chunk of tasks.
    sent: float = 0
    # The places of the large arguments that every task gets.
    sent_to_all: list[int] = field(default_factory=list)
    changes_arguments: bool = False
    changes_shared: bool = False
