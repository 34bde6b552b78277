"""Batches for PyTorch's ``DataLoader``. Imported only when a user asks for that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

_MOST_WORKERS = 1024


class TorchDataset(IterableDataset):  # type: ignore[type-arg]
    def __init__(self, share: Callable[[int, int, int], Iterator[Any]], steps: int) -> None:
        self._share, self._steps = share, steps
        # Each epoch's workers get a new copy of this object, so their counts are in shared memory.
        self._epochs_begun = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self._epochs_begun[worker])
        self._epochs_begun[worker] = epoch + 1
        return self._share(epoch, worker, workers)
