"""The order of the rows in each epoch, and each worker's share of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from memguard import adapters
from memguard.readers.batch_forms import Frames, Pairs
from memguard.readers.parts import Array
from memguard.readers.spool import Rows, Spool, joined, taken

# What a row's place in the order takes while the buffer is shuffled.
_PLACE_BYTES = 8


class Batches:
    """What ``memguard.batches`` returns. Each loop over it is the next epoch."""

    def __init__(
        self, spool: Spool, form: Frames | Pairs, batch_size: int, seed: int | None, buffer: int
    ) -> None:
        self._spool, self._form, self._batch_size = spool, form, batch_size
        self._seed, self._buffer = seed, buffer
        self._rows = sum(spool.lengths)
        self._epochs_begun = 0

    @property
    def rows(self) -> int:
        """The number of rows in an epoch."""
        return self._rows

    @property
    def columns(self) -> list[Hashable]:
        """The names of the columns of ``X``, or of the frames."""
        return list(self._form.columns)

    @functools.cached_property
    def classes(self) -> Array:
        """The target's distinct values, sorted, for ``partial_fit``."""
        if not isinstance(self._form, Pairs):
            raise ValueError("There are classes only where batches was given a target=.")
        blocks = map(self._spool.block, range(len(self._spool.lengths)))
        found = [pd.unique(self._form.unpack(block)[1].ravel()) for block in blocks]
        return pd.Series(pd.unique(np.concatenate(found))).sort_values().to_numpy(found[0].dtype)

    def __len__(self) -> int:
        return -(-self._rows // self._batch_size)

    def __repr__(self) -> str:
        shape = f"{self._rows:,} rows x {len(self._form.columns):,} columns"
        return f"<{len(self):,} batches of {self._batch_size:,} from {shape}>"

    def __iter__(self) -> Iterator[Any]:
        self._epochs_begun += 1
        return self.epoch(self._epochs_begun - 1)

    def epoch(self, number: int) -> Iterator[Any]:
        """The batches of one epoch, counted from 0, whichever came before."""
        if not (pd.api.types.is_integer(number) and number >= 0):
            raise ValueError(f"An epoch's number is a whole number, 0 or more, not {number!r}.")
        return self._share(number, 0, 1)

    def repeat(self) -> Iterator[Any]:
        """Epoch after epoch without end, for Keras' ``fit`` with ``steps_per_epoch=len(...)``."""
        while True:
            yield from self

    def torch(self) -> Any:
        """A dataset for ``DataLoader(..., batch_size=None)``, whose workers share each epoch."""
        return adapters.of_package("torch", "feed").TorchDataset(self._share, len(self))

    def _share(self, epoch: int, worker: int, workers: int) -> Iterator[Any]:
        if self._seed is None:
            every = self._mixed(
                self._spans(np.arange(len(self._spool.lengths)), 0, len(self)), None
            )
            return itertools.islice(every, worker, None, workers)
        # A share has the same rows in every epoch, so workers needn't agree on which one it is.
        dealt = np.random.default_rng(self._seed).permutation(len(self._spool.lengths))
        steps = (len(self) * worker // workers, len(self) * (worker + 1) // workers)
        random = np.random.default_rng([self._seed, epoch + 1, worker])
        return self._mixed(random.permutation(self._spans(dealt, *steps)), random)

    def _spans(self, blocks: Array, first_step: int, last_step: int) -> Array:
        """Block, start and stop for the rows of those steps, with the blocks laid end to end."""
        lengths = np.asarray(self._spool.lengths)[blocks]
        before = np.cumsum(lengths) - lengths
        starts = np.clip(first_step * self._batch_size - before, 0, lengths)
        stops = np.clip(min(last_step * self._batch_size, self._rows) - before, 0, lengths)
        return np.column_stack([blocks, starts, stops])[starts < stops]

    def _mixed(self, spans: Array, random: np.random.Generator | None) -> Iterator[Any]:
        size = self._batch_size
        held: list[Rows] = []
        filled = count = 0
        for done, (number, start, stop) in enumerate(spans, start=1):
            block = self._spool.block(number)
            whole = stop - start == len(block[0])
            held.append(block if whole else taken(block, np.arange(start, stop)))
            count += stop - start
            filled += self._spool.sizes[number] + _PLACE_BYTES * (stop - start)
            last = done == len(spans)
            # The blocks and the copy that joins them are each half of the buffer.
            if not last and (2 * filled < self._buffer or count < size):
                continue
            rows, held = joined(held), []
            order = np.arange(count) if random is None else random.permutation(count)
            left = 0 if last else count % size
            for first in range(0, count - left, size):
                yield self._form.unpack(taken(rows, order[first : first + size]))
            if left:
                held.append(taken(rows, order[-left:]))
            filled, count = 0, left
            del rows, order
