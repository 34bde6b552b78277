"""Raises `MemoryError` in code that catches it, where the system would in the real cell."""

from __future__ import annotations

import ast
import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memguard import host
from memguard.host.ceilings import RAM
from memguard.sizes import format_size
from memguard.words import names

if sys.platform != "win32":
    import resource
if TYPE_CHECKING:
    from memguard.rehearsal.context import RunContext
    from memguard.rehearsal.model.calls import Call

_CATCHING = names("MemoryError Exception BaseException")
# These raise when they are refused a block. Boosters and polars ask in pieces, or abort.
_RAISING_LIBRARIES = names("builtins numpy pandas scipy sklearn")
# What one of their calls takes is mostly in this many blocks or fewer.
_BLOCKS = 2


class SystemRefusal(MemoryError):
    """What the system would raise in the real cell."""


def catches_memory_errors(node: ast.Try | ast.With) -> bool:
    """Whether a `try`, or a `with suppress(...)`, goes on after a `MemoryError`."""
    caught: list[ast.expr | None] = []
    if isinstance(node, ast.Try):
        caught = [each.type for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
    else:
        for item in node.items:
            match item.context_expr:
                case ast.Call(ast.Name("suppress") | ast.Attribute(_, "suppress"), kinds):
                    caught += kinds
    return any(
        kind is None or any(getattr(part, "id", "") in _CATCHING for part in ast.walk(kind))
        for kind in caught
    )


def perform_or_refuse(
    call: Call, context: RunContext, perform: Callable[[Call, RunContext], Any]
) -> Any:
    """The call's value, unless it asks for a block that is larger than the system would give."""
    if call.library not in _RAISING_LIBRARIES:
        return perform(call, context)
    log = context.log
    before, earlier_peak, take_back = context.ledger.live(), log.recent_peak, context.bookmark()
    log.recent_peak = before
    try:
        result = perform(call, context)
        block = max((log.recent_peak - before).best / _BLOCKS, _own_bytes(result, context))
    except MemoryError as error:
        if (block := refused_bytes(error)) <= _largest_block():
            raise
        context.tracing.forget_refused_array()
    finally:
        log.recent_peak = log.recent_peak.at_least(earlier_peak)
    if block <= _largest_block():
        return result
    result = None
    context.ledger.drop_unseen(id(call.receiver))
    take_back()
    log.forget_observation(call)
    log.sizing().unknown = (
        f"the system would refuse it {format_size(block)}, which the cell catches"
    )
    raise SystemRefusal


def refused_bytes(error: BaseException) -> int:
    """The size of the array that NumPy couldn't allocate; 0 for any other error."""
    shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
    return math.prod(shape) * dtype.itemsize if shape and dtype else 0


def _own_bytes(result: Any, context: RunContext) -> float:
    if type(result).__name__ == "ndarray":
        return context.full_bytes(result) if result.base is None else 0
    if isinstance(result, bytes | bytearray | str | list):
        return context.scaled_shapes.rows_of(result) * (8 if isinstance(result, list) else 1)
    return 0


@functools.cache
def _largest_block() -> int:
    """The largest block that the system would grant. A cgroup's limit refuses none: it kills."""
    most = next(ceiling.total for ceiling in host.enforced_ceilings() if ceiling.source == RAM)
    if sys.platform != "win32" and (space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        return min(most, space)
    return most
