"""Makes the cell's calls that involve PyTorch, with samples and tensors turned into each other."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from memguard.libraries.torch import checkpoints, compat, conversions, graphs, loaders
from memguard.libraries.torch.operators import ON_A_GPU, Operators
from memguard.libraries.torch.values import has_storage
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.rules import dispatch
from memguard.values.tables import is_table
from memguard.words import count, names

# These take a tensor as an array.
_ARRAY_LIBRARIES = names("numpy pandas scipy sklearn lightgbm xgboost")
_GPUS = ("cuda", "mps", "xpu")
_MOST_ITEMS = 300
# What importing PyTorch's compiler takes. The first optimizer does that.
_COMPILER = ByteRange.within(75e6, 1.3)


def perform(call: Call, context: RunContext) -> Any:
    operands = list(call.operands())
    if call.name == "len" and isinstance(operands[0], Dataset):
        return len(loaders.at_full_length(operands[0], context))
    if _is_torchs(call):
        return _make(call, context)
    if call.library in _ARRAY_LIBRARIES:
        args, kwargs = _converted(call, functools.partial(_as_sample, context=context))
        if call.args and call.args[0] is call.receiver:
            args[0] = call.receiver
        if not _same((*args, *kwargs.values()), (*call.args, *call.kwargs.values())):
            return dispatch.perform(replace(call, args=tuple(args), kwargs=kwargs), context)
    return PASS


def _same(values: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(map(operator.is_, values, others))


def iterate(iterable: Any, context: RunContext) -> Any:
    if isinstance(iterable, DataLoader):
        return loaders.batches_of(iterable, context)
    if isinstance(iterable, torch.Tensor) and iterable.dim():
        return Rounds(map(iterable.__getitem__, range(len(iterable))), len(iterable), len(iterable))
    return PASS


def _is_torchs(call: Call) -> bool:
    if call.library == "torch" or isinstance(call.receiver, torch.nn.Module):
        return True
    if call.name == "__getitem__" or call.name == "__setitem__":
        return isinstance(call.receiver, Dataset)
    is_operator = call.function.__class__ is type(len) and call.name.startswith("__")
    return is_operator and any(isinstance(operand, torch.Tensor) for operand in call.args)


def _make(call: Call, context: RunContext) -> Any:
    storages = Operators.of(context).storages
    if call.name in _GPUS or any(map(_is_gpu, _devices_of(call))):
        raise CannotRehearse(ON_A_GPU)
    if call.name == "compile":
        raise CannotRehearse("it runs PyTorch's compiler")
    if isinstance(call.receiver, torch.Tensor) and call.name in ("numpy", "tolist"):
        array = conversions.sample_of(call.receiver, context)
        return array if call.name == "numpy" else context.call(call.site, array.tolist)
    run: Callable[[], Any]
    if own := _INSTEAD.get((call.module, call.name)):
        run = functools.partial(own, call, context)
    else:
        run = _at_full_size(call, context)
    optimizes = call.module.startswith("torch.optim") or any(
        isinstance(operand, torch.optim.Optimizer) for operand in call.operands()
    )
    if optimizes and not compat.has_compiler():
        context.ledger.drop_unseen(id(torch))
        context.ledger.add_unseen(_COMPILER, torch)
        run = compat.without_compiler()(run)

    def explained() -> Any:
        storages.largest = (0, None)
        result = run()
        if layout := storages.largest[1]:
            dtype = str(layout.dtype).removeprefix("torch.")
            what = f"{' x '.join(map(count, layout.shape))} {dtype}"
            override.cause = f"its largest tensor is {what}"
        override.details = graphs.details_of(call, result)
        return result

    basis = "the real shapes of its tensors"
    override = SizeOverride(explained, basis=basis, evidence=Evidence.RULE)
    try:
        # Nothing in it is a sample any more, so nothing is to be extended.
        return context.measure(replace(call, receiver=None, args=(), kwargs={}), override)
    finally:
        # The cycle would keep the operands alive.
        override.run = None


def _devices_of(call: Call) -> tuple[Any, ...]:
    moves = call.name in ("to", "set_default_device")
    return call.kwargs.get("device"), *(call.args if moves else ())


def _is_gpu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(_GPUS)


def _at_full_size(call: Call, context: RunContext) -> Callable[[], Any]:
    """A function that makes the call as the real cell would."""
    first = call.args[0] if call.args else None
    shape = (
        context.scaled_shapes.of(first) if is_table(first) or type(first) in (list, range) else None
    )
    if call.name in ("DataLoader", "Subset", "random_split") and call.args:
        call = replace(call, args=(loaders.at_full_length(first, context), *call.args[1:]))
    elif shape and shape.scaled and call.receiver is None and is_table(first):
        return functools.partial(conversions.from_table, call.run, shape.full, context)
    args, kwargs = _converted(call, functools.partial(_as_whole, context=context))
    if shape and shape.scaled and type(args[0]) in (list, range) and first:
        return lambda: conversions.from_all_items(
            lambda items: call.function(items, *args[1:], **kwargs),
            list(first),
            shape.full[0],
            context,
        )
    return lambda: call.function(*args, **kwargs)


def _converted(call: Call, convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    return list(map(convert, call.args)), {name: convert(v) for name, v in call.kwargs.items()}


def _as_whole(value: Any, context: RunContext) -> Any:
    shape = context.scaled_shapes.of(value)
    if isinstance(value, slice):
        return slice(*map(at_full_size, (value.start, value.stop, value.step)))
    if isinstance(value, Dataset):
        return loaders.at_full_length(value, context)
    if shape and shape.scaled and is_table(value) and np.asarray(value).dtype != object:
        return conversions.from_table(
            lambda: torch.from_numpy(np.asarray(value)), shape.full, context
        )
    if shape and has_storage(value) and value.shape[:1] == shape.sample[:1] != shape.full[:1]:
        # Another library has made it of a sample.
        whole = conversions.stretched(value, (shape.full[0], *value.shape[1:]), context)
        Operators.of(context).storages.count(whole)
        return whole
    if type(value) in (tuple, list) and len(value) <= _MOST_ITEMS and not (shape and shape.scaled):
        return type(value)(_as_whole(item, context) for item in value)
    return at_full_size(value)


def _as_sample(value: Any, context: RunContext) -> Any:
    """The value with samples in place of its tensors; the value itself if nothing changes."""
    if has_storage(value):
        return conversions.sample_of(value, context)
    if type(value) is dict and len(value) <= _MOST_ITEMS:
        columns = {key: _as_sample(item, context) for key, item in value.items()}
        return value if _same(columns.values(), value.values()) else columns
    if type(value) in (list, tuple) and any(map(has_storage, value[:_MOST_ITEMS])):
        items = type(value)(_as_sample(item, context) for item in value)
        if shape := context.scaled_shapes.of(value):
            context.scaled_shapes.remember(items, shape)
        value = items
    return loaders.lined_up(value, context)


def _has_gpu(call: Call, context: RunContext) -> bool:
    """What the kernel would answer. The child has no GPU, and would go on with the CPU."""
    return torch.backends.cuda.is_built() and os.path.exists("/dev/nvidiactl")  # type: ignore[no-untyped-call]


_INSTEAD: dict[tuple[str, str], Callable[[Call, RunContext], Any]] = {
    ("torch.serialization", "save"): checkpoints.save,
    ("torch.serialization", "load"): checkpoints.load,
    ("torch.cuda", "is_available"): _has_gpu,
    # The kernel's threads didn't survive the fork.
    ("torch", "set_num_threads"): lambda call, context: None,
}
