"""Code that catches `MemoryError`: it gets one in the rehearsal where the system would raise it."""

from __future__ import annotations

import ast
import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memguard import host
from memguard.host.ceilings import RAM
from memguard.rehearsal.words import names
from memguard.sizes import format_size

if sys.platform != "win32":
    import resource
if TYPE_CHECKING:
    from memguard.rehearsal.calls import Call
    from memguard.rehearsal.stage import Stage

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


def perform_or_refuse(call: Call, stage: Stage, perform: Callable[[Call, Stage], Any]) -> Any:
    """The call's value, unless it asks for a block that is larger than the system would give."""
    if call.library not in _RAISING_LIBRARIES:
        return perform(call, stage)
    log = stage.log
    before, earlier_peak, take_back = stage.ledger.live(), log.recent_peak, stage.bookmark()
    log.recent_peak = before
    try:
        result = perform(call, stage)
        block = max((log.recent_peak - before).best / _BLOCKS, _own_bytes(result, stage))
    except MemoryError as error:
        if (block := refused_bytes(error)) <= _largest_block():
            raise
        stage.tracing.forget_refused_array()
    finally:
        log.recent_peak = log.recent_peak.at_least(earlier_peak)
    if block <= _largest_block():
        return result
    result = None
    stage.ledger.drop_unseen(id(call.receiver))
    take_back()
    log.forget_sighting(call)
    log.sizing().unknown = (
        f"the system would refuse it {format_size(block)}, which the cell catches"
    )
    raise SystemRefusal


def refused_bytes(error: BaseException) -> int:
    """The size of the array that NumPy couldn't allocate; 0 for any other error."""
    shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
    return math.prod(shape) * dtype.itemsize if shape and dtype else 0


def _own_bytes(result: Any, stage: Stage) -> float:
    if type(result).__name__ == "ndarray":
        return stage.full_bytes(result) if result.base is None else 0
    if isinstance(result, bytes | bytearray | str | list):
        return stage.extents.rows_of(result) * (8 if isinstance(result, list) else 1)
    return 0


@functools.cache
def _largest_block() -> int:
    """A cgroup's limit refuses nothing: it kills whoever fills it."""
    most = next(ceiling.total for ceiling in host.enforced_ceilings() if ceiling.source == RAM)
    if sys.platform != "win32" and (space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        return min(most, space)
    return most
