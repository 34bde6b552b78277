"""Simulates ``memguard.batches``, which would parse every file and write one."""

from __future__ import annotations

import inspect
import itertools
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from memguard.host import scratch
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import plain
from memguard.words import count

if TYPE_CHECKING:
    from memguard.readers.batch_preview import Preview

_BASIS = "the heads of the files, and the size of the buffer"
_LARGEST_BATCH_MADE = 32_000_000
_BUFFER_ERROR = 1.4
_SPOOL_ERROR = 1.3


class _Parsing:
    """What parsing has left in the heap, which a second call of ``batches`` can use."""

    most: float = 0


class _BatchesStandIn:
    """Stands for the batches, with the head of the first file for each of them."""

    def __init__(self, preview: Preview, batch_size: int) -> None:
        self._preview, self._batch_size = preview, batch_size
        self.rows, self.columns = round(preview.rows), list(preview.form.columns)

    def __len__(self) -> int:
        return math.ceil(self.rows / self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.repeat(), len(self))

    def epoch(self, _: int) -> _BatchesStandIn:
        return self

    def repeat(self) -> Iterator[Any]:
        places = np.arange(min(self._batch_size, self.rows)) % len(self._preview.head[0])
        while True:
            yield self._preview.batch(places)

    def torch(self) -> Any:
        raise CannotRehearse("it hands work to other threads or processes")

    @property
    def classes(self) -> Any:
        found = np.unique(self._preview.form.unpack(self._preview.head)[1])
        # The head of a sorted file has one class, and a classifier wants two.
        return found if len(found) > 1 else np.append(found, _another(found[0]))


def _another(label: Any) -> Any:
    return f"{label}?" if isinstance(label, str) else type(label)(label == 0)


def perform(call: Call, context: RunContext) -> Any:
    if isinstance(call.receiver, _BatchesStandIn) and not call.name.startswith("__"):
        return call.run()
    if (call.module, call.name) != ("memguard.readers.batching", "batches"):
        return PASS
    # Only now, since it imports the readers.
    from memguard.readers.batch_preview import preview_of

    given = {name: plain(value) for name, value in call.kwargs.items()}
    bound = inspect.signature(call.function).bind(*call.args, **given)
    bound.apply_defaults()
    options = bound.arguments
    if isinstance(options["source"], Iterator):
        options["source"] = sorted(options["source"])
    listed = options["source"] if isinstance(options["source"], list) else [options["source"]]
    paths = (os.path.abspath(path) for path in listed if isinstance(path, str | os.PathLike))
    if context.written.intersection(paths):
        raise CannotRehearse("it reads a file that the cell writes")
    preview = context.meter.unhooked(lambda: preview_of(**options))
    batch_size = options["batch_size"]
    if min(batch_size, preview.rows) * preview.row_bytes > _LARGEST_BATCH_MADE:
        raise CannotRehearse("its batches are too large to try")
    feed = context.measure(
        call,
        SizeOverride(lambda: _BatchesStandIn(preview, batch_size), working=ByteRange(), ratio=1),
    )
    # What parsing leaves in the heap is what the epochs' blocks then use.
    mixing = min(preview.buffer, 2 * preview.rows * preview.row_bytes)
    earlier = context.state_of(_Parsing)
    parsing, earlier.most = preview.parsing - earlier.most, max(preview.parsing, earlier.most)
    held = ByteRange.within(max(parsing, mixing / 2) + mixing / 2, _BUFFER_ERROR)
    cause = f"about {count(preview.rows)} rows are mixed in a buffer, a part at a time"
    if scratch.folder_on_disk() is None:
        held += ByteRange.within(preview.rows * preview.row_bytes, _SPOOL_ERROR)
        cause = f"about {count(preview.rows)} rows go to the temporary folder, which is in RAM"
    context.ledger.add_unseen(held, feed)
    context.add_working_memory(ByteRange(), cause, _BASIS, held.best)
    return feed
