"""Replace functions in the child. Nothing is ever put back: the child is thrown away."""

from __future__ import annotations

import sys
from typing import Any

# What was replaced stays alive, so that no finalizer runs.
_replaced: list[object] = []


def nothing(*_: object, **__: object) -> None:
    return None


def loaded(module: str, name: str) -> Any:
    """An attribute of a module that is already imported, else None."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def replace(owner: object, **attributes: object) -> None:
    """Set attributes of a module, class or object, unless it is None because it isn't loaded."""
    if owner is not None:
        for name, value in attributes.items():
            _replaced.append(getattr(owner, name, None))
            setattr(owner, name, value)
