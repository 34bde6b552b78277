"""PyTorch's tensors, with the gradients and the autograd graphs that they keep alive."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from memguard.libraries.torch import compat
from memguard.values.table_types import Buffer, TableType

if TYPE_CHECKING:
    from memguard.values.tables import Array

_MOST_NODES = 50_000


class Tensor(TableType):
    # A rehearsal uses it whole, and doesn't compute with a large one.
    can_be_sampled = False

    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        return value[positions]

    def nbytes(self, value: Any) -> int:
        return int(value.nbytes)

    def hidden_buffers(self, value: Any) -> Iterator[Buffer]:
        kept = (value.grad,) if value.is_leaf else _saved_in_graph(value.grad_fn)
        for tensor in (value, *kept):
            if has_storage(tensor):
                storage = tensor.untyped_storage()
                yield Buffer(storage.data_ptr(), storage.nbytes())


def has_storage(value: Any) -> bool:
    """Whether it is a dense tensor in RAM."""
    torch = sys.modules["torch"]
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided


def _saved_in_graph(last: Any) -> Iterator[Any]:
    """The tensors that a graph keeps, apart from the weights, which are their model's."""
    seen, pending = {last}, [last]
    while pending and len(seen) < _MOST_NODES:
        node = pending.pop()
        saved = filter(has_storage, compat.saved_by(node))
        yield from (tensor for tensor in saved if not compat.is_weight(tensor))
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        pending += earlier


def table_type(kind: type) -> TableType | None:
    return Tensor() if issubclass(kind, sys.modules["torch"].Tensor) else None
