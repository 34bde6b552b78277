"""Turns samples into tensors of their full shape, and tensors into samples for other libraries."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from memguard.libraries.torch import compat
from memguard.libraries.torch.operators import Operators
from memguard.libraries.torch.storages import Layout, owns_memory
from memguard.libraries.torch.values import has_storage
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.rules.constructors import scale_shape
from memguard.rehearsal.sampling.scale import spread_positions
from memguard.rehearsal.sampling.shapes import ScaledShape

# Up to this size, a sample's values are repeated to fill a tensor. A larger one is a blank.
_FILLED_BYTES = 16_000_000


def stretched(sample: torch.Tensor, full: tuple[float, ...], context: RunContext) -> torch.Tensor:
    """A tensor like the sample, with that shape. It is not yet counted."""
    storages, shape = Operators.of(context).storages, tuple(map(round, full))
    with compat.unobserved():
        layout = Layout.of(torch.empty(shape, dtype=sample.dtype, device="meta"))
        fits = layout.nbytes <= _FILLED_BYTES and storages.has_room(layout.nbytes)
        if fits and sample.numel() and not storages.is_blank(sample):
            whole = sample.detach()
            for axis, (have, wanted) in enumerate(zip(sample.shape, shape, strict=True)):
                if have != wanted or not axis:
                    whole = whole.index_select(axis, torch.arange(wanted) % have)
            storages.take_room(whole)
        else:
            whole = storages.blank(layout)
        return _Attached.apply(sample, [whole]) if sample.requires_grad else whole  # type: ignore[no-any-return,no-untyped-call]


class _Attached(torch.autograd.Function):
    """Puts a stretched tensor in its sample's graph, for a backward pass to go on there."""

    @staticmethod
    def forward(context: Any, sample: torch.Tensor, whole: list[torch.Tensor]) -> torch.Tensor:
        context.shape = sample.shape
        return whole[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0].new_zeros(context.shape), None


def from_table(
    make: Callable[[], Any], full: tuple[float, ...], context: RunContext
) -> torch.Tensor:
    """What ``make`` would give for a whole table, which it copies or shares, from its sample."""
    storages = Operators.of(context).storages
    with compat.unobserved():
        sample = make()
    if not has_storage(sample) or sample.dim() != len(full):
        raise CannotRehearse("it hands a sample to PyTorch in a way that can't be followed")
    # What is later taken of as many rows then lines up with the table.
    context.scale.settle(round(full[0]), len(sample))
    whole = stretched(sample.detach(), full, context).requires_grad_(sample.requires_grad)
    if owns_memory(sample):
        storages.count(whole)
    else:
        storages.never_count(whole)
        _keep_alive(sample, whole.untyped_storage())
    return whole


def from_all_items(
    make: Callable[[Any], Any], items: Any, total: float, context: RunContext
) -> Any:
    """What ``make`` would give for a list of ``total`` items, as `stack` and `cat` join them."""
    storages = Operators.of(context).storages
    # The axes that two items lengthen, and one doesn't, are those that go by the items.
    one, two = make(items[:1]), make(items[:1] * 2)
    if not isinstance(one, torch.Tensor):
        return make(items)
    grows = [a != b for a, b in zip(one.shape, two.shape, strict=True)]
    del one, two
    sample, ratio = make(items), total / len(items)
    full = tuple(
        storages.length_near(n * ratio, n / len(items)) if grown else n
        for n, grown in zip(sample.shape, grows, strict=True)
    )
    whole = stretched(sample, full, context)
    del sample
    storages.count(whole)
    return whole


def sample_of(tensor: torch.Tensor, context: RunContext) -> Any:
    """A sample for `tensor.numpy()`. Like that, it takes nothing and keeps the tensor alive."""
    shape = scale_shape(tensor.shape, tensor.itemsize, context)
    full = tuple(map(at_full_size, shape))
    with compat.unobserved():
        if Operators.of(context).storages.is_blank(tensor):
            sample = torch.zeros(tuple(map(int, shape)), dtype=tensor.dtype)
            if tensor.is_floating_point():
                sample.uniform_()
        else:
            grid = (spread_positions(real, int(n)) for n, real in zip(shape, full, strict=True))
            sample = torch.tensor(tensor.detach().numpy()[np.ix_(*grid)])
        array = sample.numpy()
    _keep_alive(tensor.untyped_storage(), array)
    if shape:
        context.scaled_shapes.remember(array, ScaledShape(array.shape, full))
    return array


def _keep_alive(value: object, holder: object) -> None:
    weakref.finalize(holder, id, value)
