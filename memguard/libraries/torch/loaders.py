"""Goes over a `DataLoader` in the rehearsal's own process, and adds what its workers would hold."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from memguard.libraries.torch.operators import Operators
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.pools import workers
from memguard.values.tables import take_rows

# Later batches are like these.
_BATCHES = 8
# A batch is filled up with repeats of the items that this time gives, and at least of these few.
_FETCH_SECONDS, _FEWEST_ITEMS = 0.005, 8
# A shuffled order is a tensor, and then a list of Python's integers.
_ORDER_BYTES = 48
# What a worker copies of the kernel, and sets up for itself.
_WORKER = ByteRange(12e6, 5e6, 30e6)
# How much of the batches that may be made ahead is there at the worst moment.
_AHEAD = ByteRange(0.5, 0.25, 1)


class FullLength(Dataset[Any]):
    """A dataset over samples, with the real number of items."""

    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset, self._length = dataset, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index % len(self._dataset) if isinstance(index, int) else index]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dataset"), name)


def at_full_length(dataset: Any, context: RunContext) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__len__"):
        return dataset
    shape = context.scaled_shapes.of(dataset)
    if shape and shape.sample[0] == len(dataset):
        length = shape.full[0]
    else:
        length = at_full_size(context.call(0, dataset.__len__))
    return dataset if length == len(dataset) else FullLength(dataset, round(length))


def batches_of(loader: DataLoader[Any], context: RunContext) -> Rounds:
    total = len(loader) if hasattr(type(loader.dataset), "__len__") else None
    if total and loader.batch_size and not loader.drop_last:
        items: Any = (
            loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler
        )
        rows = len(items)
        context.state_of(_Rows).update({rows: rows, total * loader.batch_size: rows})
        Operators.of(context).storages.lengths.add(rows)
    return Rounds(_batches(loader, context), total, total, _BATCHES if total else None)


class _Rows(dict[int, int]):
    """Each loader's rows, by the number that its first batches are extended to."""


def lined_up(value: Any, context: RunContext) -> Any:
    """Results that were gathered from some batches, with the length of their dataset's sample."""
    shape = context.scaled_shapes.of(value) if type(value) in (list, np.ndarray) else None
    rows = context.state_of(_Rows).get(round(shape.full[0])) if shape and len(value) else None
    wanted = rows and context.scale.known_rows(rows)
    if not (shape and rows and wanted) or wanted == len(value):
        return value
    lined = take_rows(value, np.arange(wanted) % len(value))
    sample, full = (wanted, *shape.sample[1:]), (rows, *shape.full[1:])
    context.scaled_shapes.remember(lined, replace(shape, sample=sample, full=full))
    return lined


def _batches(loader: DataLoader[Any], context: RunContext) -> Iterator[Any]:
    # What an epoch holds goes with this, when the loop ends.
    epoch = _Epoch()
    if isinstance(loader.sampler, RandomSampler):
        context.ledger.add_unseen(ByteRange.within(len(loader.sampler) * _ORDER_BYTES), epoch)
    for source, size in _fetches(loader):
        yield _batch(loader, source, size, epoch, context)


class _Epoch:
    has_workers = False


def _batch(
    loader: DataLoader[Any], source: Iterator[Any], size: int, epoch: _Epoch, context: RunContext
) -> Any:
    call, start = Call(0, next, "torch", "next", None, (), {}), context.meter.settle()
    items = context.measure(call, SizeOverride(lambda: _first_items(source)))
    fetched = (context.meter.settle() - start).at_least(ByteRange())
    all_items = fetched.times(size / len(items))
    filled = list(itertools.islice(itertools.cycle(items), size))
    collate = functools.partial(loader.collate_fn, filled if loader.batch_sampler else filled[0])
    rest = ByteRange() if loader.num_workers else all_items - fetched
    batch = context.measure(call, SizeOverride(collate, extra_working=rest))
    if loader.num_workers and not epoch.has_workers:
        epoch.has_workers = True
        _add_workers(loader, all_items, context.meter.settle() - start - fetched, epoch, context)
    return batch


def _fetches(loader: DataLoader[Any]) -> Iterator[tuple[Iterator[Any], int]]:
    """For each batch, its items and their number. A shuffled order isn't made."""
    dataset, size = loader.dataset, loader.batch_size or 1
    if isinstance(dataset, IterableDataset):
        stream = iter(dataset)
        while items := list(itertools.islice(stream, size)):
            yield iter(items), len(items)
    elif isinstance(loader.sampler, RandomSampler) and loader.batch_size:
        length = len(loader.sampler)
        for start in range(0, length, size)[: len(loader)]:
            count = min(size, length - start)
            yield (dataset[random.randrange(length)] for _ in range(count)), count
    else:
        for indices in loader.batch_sampler or ([index] for index in loader.sampler):
            yield (dataset[index] for index in indices), len(indices)


def _first_items(source: Iterator[Any]) -> list[Any]:
    deadline, items = Clock.now() + _FETCH_SECONDS, []
    for item in source:
        items.append(item)
        if len(items) >= _FEWEST_ITEMS and Clock.now() > deadline:
            break
    return items


def _add_workers(
    loader: DataLoader[Any], items: ByteRange, batch: ByteRange, epoch: object, context: RunContext
) -> None:
    """Each worker has one batch's items, the batches made ahead, and the objects that it reads."""
    objects = workers.payload_of(loader.dataset, context).objects
    ahead = workers.product(batch, _AHEAD).times(loader.prefetch_factor or 0)
    each = _WORKER + items + ahead + ByteRange(objects, objects / 2, objects * 1.2)
    held = each.times(loader.num_workers)
    holder = loader if loader.persistent_workers else epoch
    context.ledger.drop_unseen(id(loader))
    context.ledger.add_unseen(held, holder)
    cause = f"each of {loader.num_workers} workers makes batches ahead"
    context.add_working_memory(ByteRange(), cause, "the first batch", held.best)
