"""The part of PyTorch's private API that memguard uses."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memguard.values.type_cache import per_type

_COMPILER = "torch._dynamo"


class OperatorSchema(NamedTuple):
    """What PyTorch declares about one of its operators."""

    name: str
    # It changes or shares a tensor's description, and touches no value.
    is_view: bool
    # It is written in terms of other operators.
    is_composite: bool
    is_pointwise: bool
    is_sized_by_values: bool
    takes_device: bool
    # The positions and names of the arguments that it writes to.
    writes: tuple[tuple[int, str], ...]


@functools.cache
def describe(function: Any) -> OperatorSchema:
    torch, arguments = sys.modules["torch"], function._schema.arguments
    name, tags = function.overloadpacket.__name__, {tag.name for tag in function.tags}
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    return OperatorSchema(
        name,
        function.is_view or "inplace_view" in tags or name.lstrip("_").startswith("unsafe_"),
        function.namespace == "aten"
        and has_kernel("CompositeImplicitAutograd")
        and not has_kernel("CPU"),
        "pointwise" in tags,
        "dynamic_output_shape" in tags,
        any(each.name == "device" and each.kwarg_only for each in arguments),
        tuple(
            (position, each.name)
            for position, each in enumerate(arguments)
            if each.alias_info and each.alias_info.is_write
        ),
    )


def dispatch_mode(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which ``handle`` is called in place of every operator that isn't composite."""
    from torch._C import DispatchKey
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        def __torch_dispatch__(
            self, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            if not describe(function).is_composite:
                return handle(function, args, kwargs or {})
            # Autograd takes these apart, except in inference mode.
            with self:
                return function._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})

    return Mode()


def unobserved() -> Any:
    """A context in which operators pass by the dispatch mode."""
    return sys.modules["torch"]._C._DisableTorchDispatch()


def has_compiler() -> bool:
    return _COMPILER in sys.modules


@contextlib.contextmanager
def without_compiler() -> Iterator[None]:
    """Keep PyTorch from importing its compiler, which takes seconds, only to turn it off."""
    if has_compiler():
        yield
        return
    torch: Any = sys.modules["torch"]
    stub: Any = types.ModuleType(_COMPILER)
    stub.disable = lambda function, *_, **__: function
    stub.graph_break = lambda: None
    sys.modules[_COMPILER] = torch._dynamo = stub
    try:
        yield
    finally:
        del sys.modules[_COMPILER], torch._dynamo


@contextlib.contextmanager
def storages_cloned_by_operator() -> Iterator[None]:
    """Make `deepcopy` use an operator. It would allocate where no dispatch mode can see."""
    torch: Any = sys.modules["torch"]

    def clone(storage: Any) -> Any:
        return torch.empty(0, dtype=torch.uint8).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.clone = clone
    try:
        yield
    finally:
        del torch.UntypedStorage.clone


def saved_by(node: Any) -> Iterator[Any]:
    """What a node of an autograd graph keeps for the backward pass. No hook is run to get it."""
    for name in _saved_names(type(node)):
        # Those that a backward pass has freed raise, or are None.
        with contextlib.suppress(RuntimeError, AttributeError):
            saved = getattr(node, name)
            yield from (each.data for each in (saved if type(saved) is tuple else (saved,)))


@per_type
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_weight(tensor: Any) -> bool:
    """Whether gradients are gathered for this tensor, or for the one that it is a view of."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.is_leaf and base.requires_grad)
