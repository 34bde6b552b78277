"""Sees every operator that PyTorch runs. It computes the cheap ones, and only sizes the others."""

from __future__ import annotations

import math
from typing import Any

import torch

from memguard.libraries.torch import compat, kernels
from memguard.libraries.torch.shapes import Output, Shapes, all_in, mapped
from memguard.libraries.torch.storages import Layout, Storages, owns_memory, resident
from memguard.libraries.torch.values import has_storage
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.words import names

ON_A_GPU = "it uses a GPU, which a rehearsal can't reach"
_BY_VALUES = "its size depends on the values of a large tensor, which a rehearsal doesn't compute"
# The most elements, in and out, of an operator that is computed.
_CHEAP = 65_536
# The same for labels, masks and positions, whose values may decide later sizes.
_CHEAP_FOR_LABELS = 8_000_000
_RESERVING = names("empty empty_like empty_strided new_empty new_empty_strided")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Operators:
    """Stands between the cell and PyTorch's kernels until the run ends."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.storages = Storages(context)
        self._shapes = Shapes(context.ledger)
        context.cleanup.enter_context(compat.dispatch_mode(self._untraced))
        context.cleanup.enter_context(compat.storages_cloned_by_operator())

    @classmethod
    def of(cls, context: RunContext) -> Operators:
        if not (found := context.attached(context, cls)):
            context.attach(context, found := cls(context))
        return found

    def _untraced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._context.tracing.run_unseen(self._perform, function, args, kwargs)

    def _perform(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator, storages = compat.describe(function), self.storages
        tensors = all_in((args, *kwargs.values()))
        devices = {tensor.device.type for tensor in tensors if not tensor.is_cpu}
        if device := kwargs.get("device"):
            devices |= {device.type} - {"cpu"}
        if devices - {"meta"}:
            raise CannotRehearse(ON_A_GPU)
        if operator.name == "lift_fresh" and not devices and owns_memory(args[0]):
            storages.count(args[0])
        if operator.is_view or devices:
            return function(*args, **kwargs)
        if operator.name == "_local_scalar_dense" and storages.is_blank(args[0]):
            # A loss or a count may be divided by. A condition is mostly a check for trouble.
            return (
                False if args[0].dtype is torch.bool else torch.ones((), dtype=args[0].dtype).item()
            )
        if operator.name == "index":
            args = args[0], [each for key in args[1] for each in self._positions(key)]
            tensors = all_in(args)
        dense = list(filter(has_storage, tensors))
        is_plain = len(dense) == len(tensors) and all(type(each) in _PLAIN for each in tensors)
        outputs = self._shapes.outputs(function, args, kwargs) if is_plain else NotImplemented
        written = all_in(
            [args[at] if at < len(args) else kwargs.get(n) for at, n in operator.writes]
        )
        any_blank = any(map(storages.is_blank, dense))
        if outputs is NotImplemented:
            if any_blank and operator.is_sized_by_values and _elements(dense) > _CHEAP:
                raise CannotRehearse(_BY_VALUES)
            skipped = any_blank and bool(written)
            result = written[0] if skipped else self._computed(function, args, kwargs)
        elif skipped := any_blank or not self._is_cheap(tensors, all_in(outputs, Output)):
            outputs = kernels.as_on_cpu(operator, args, outputs)
            result = mapped(lambda output: self._blank(output, tensors), Output, outputs)
        else:
            result = self._computed(function, args, kwargs)
        made = list(filter(has_storage, all_in(result)))
        for tensor in filter(has_storage, (*made, *written)):
            if any_blank or skipped:
                storages.mark_blank(tensor)
            # What is only reserved counts from its first write.
            if operator.name not in _RESERVING:
                storages.count(tensor, is_first_write=bool(written))
        if working := kernels.working_bytes(operator, args, made):
            self._context.ledger.reported.add_briefly(resident(working))
        return result

    def _is_cheap(self, tensors: list[torch.Tensor], outputs: list[Output]) -> bool:
        layouts = [output.layout for output in outputs]
        labels = all(len(each.shape) == 1 or not each.dtype.is_floating_point for each in layouts)
        elements = _elements(tensors) + _elements(layouts)
        fits = self.storages.has_room(sum(layout.nbytes for layout in layouts))
        return fits and elements <= (_CHEAP_FOR_LABELS if labels else _CHEAP)

    def _computed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" in str(error):
                raise MemoryError from None
            raise
        for tensor in () if compat.describe(function).writes else all_in(result):
            if has_storage(tensor):
                self.storages.take_room(tensor)
        return result

    def _blank(self, output: Output, tensors: list[torch.Tensor]) -> torch.Tensor:
        if output.operand is None:
            return self.storages.blank(output.layout)
        tensor = tensors[output.operand]
        # An `out=` of another shape is resized.
        if tensor.shape != output.layout.shape:
            storage = self.storages.blank(output.layout).untyped_storage()
            tensor.set_(storage, 0, output.layout.shape, output.layout.strides)
        return tensor

    def _positions(self, key: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The positions that a mask picks, which the meta device can size, or any other key."""
        if key is None or key.dtype is not torch.bool:
            return (key,)
        if not self.storages.is_blank(key):
            picked = int(key.count_nonzero())
            if picked * key.dim() <= _CHEAP_FOR_LABELS / 8:
                return tuple(key.nonzero(as_tuple=True))
        elif (picked := key.numel()) > _CHEAP:
            raise CannotRehearse(_BY_VALUES)
        positions = self.storages.blank(Layout((key.dim(), picked), (picked, 1), torch.int64))
        self.storages.count(positions)
        return tuple(positions.unbind())


def _elements(tensors: list[Any]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
