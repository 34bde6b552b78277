"""Reading a class's or a module's attributes without running any of its code.

The ordinary way runs a metaclass, or loads a lazy module.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

_HEAP_TYPE = 1 << 9


def _own(attribute: str, kind: type) -> Any:
    return vars(type)[attribute].__get__(kind)


def bases(kind: type) -> tuple[type, ...]:
    """The class itself and all that it derives from."""
    return tuple(_own("__mro__", kind))


def name(kind: type) -> str:
    return str(_own("__name__", kind))


def module(kind: type) -> object:
    try:
        return _own("__module__", kind)
    except AttributeError:
        return None


def members(owner: Any) -> Mapping[str, Any]:
    """The attributes of a class or a module."""
    if issubclass(type(owner), type):
        return _own("__dict__", owner)  # type: ignore[no-any-return]
    is_module = issubclass(type(owner), ModuleType)
    return ModuleType.__getattribute__(owner, "__dict__") if is_module else {}


def is_pythons_own(kind: type) -> bool:
    """Whether a class that claims to be built in is, and wasn't made by a library as it loaded."""
    return not _own("__flags__", kind) & _HEAP_TYPE
