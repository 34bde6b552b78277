"""Keeping room under the address-space limit for the messages that a kernel's threads send.

jupyter_client packs them with orjson if that is installed, and orjson crashes when it is refused.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from memguard.watch.data_limit import DataLimit
from memguard.watch.patches import Patches

# orjson reserves eight bytes for each byte of a text, in a buffer that doubles.
_BYTES_A_CHARACTER, _LEAST = 32, 2**20


def keep_room(patches: Patches, limit: DataLimit) -> None:
    def wrapper(serialize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(serialize)
        def call(session: Any, msg: Any, *args: Any, **kwargs: Any) -> Any:
            limit.ensure_room_for(_LEAST + _BYTES_A_CHARACTER * _characters(msg))
            return serialize(session, msg, *args, **kwargs)

        return call

    if module := sys.modules.get("jupyter_client.session"):
        patches.wrap(module.Session, "serialize", wrapper)


def _characters(value: object, depth: int = 4) -> int:
    if isinstance(value, dict) and depth:
        return sum(_characters(item, depth - 1) for item in list(value.values()))
    return len(value) if isinstance(value, str) else 0
