"""A file that holds one value of any form, such as a pickle, with its long parts read in part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# A list or dict that takes less of its file than this is read whole.
WHOLE_BYTES = 2**20


@dataclass(frozen=True)
class Effort:
    """What opening a document may take."""

    # About how many items to read of a long list or dict, and the most bytes for any one thing.
    items: int
    memory: int
    # Whether the time for finding where long parts end is up.
    is_late: Callable[[], bool]
    # Raises ``Unsized`` once the document has taken too much time or memory.
    check: Callable[[], None]
    # What earlier runs have found out about this document, by offset.
    surveys: dict[int, Any]


@dataclass
class Document:
    """A file's value. Its large arrays may be read-only maps of the file."""

    value: Any = None
    # The lists and dicts that lack items, by id: each with how many, and their error as a share.
    cut: dict[int, tuple[Any, int, float]] = field(default_factory=dict)
    # False where the values in its arrays repeat in place of some that weren't read.
    has_real_columns: bool = True
    # The offset after it, where another may follow.
    end: int | None = None
