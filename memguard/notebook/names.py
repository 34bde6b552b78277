"""The names of the user's data: variables, and attributes of their own classes, as ``Cfg.data``."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from memguard.notebook import history
from memguard.watch import classes

_CODE = (types.ModuleType, type)
MISSING = object()


def named_values(shell: Any) -> Iterator[tuple[str, object]]:
    for name, value in list(shell.user_ns.items()):
        if type(name) is not str or _is_pythons(name) or history.is_ipythons(shell, name):
            continue
        if not issubclass(type(value), _CODE):
            yield name, value
        elif issubclass(type(value), type) and classes.module(value) == "__main__":
            for attribute, member in list(classes.members(value).items()):
                if not (_is_pythons(attribute) or issubclass(type(member), _CODE)):
                    yield f"{name}.{attribute}", member


def value_of(shell: Any, name: str) -> object:
    """``MISSING`` if there is none."""
    if name in shell.user_ns:
        return shell.user_ns[name]
    owner, _, attribute = name.rpartition(".")
    return classes.members(shell.user_ns.get(owner)).get(attribute, MISSING)


def unbind(shell: Any, name: str) -> None:
    if name in shell.user_ns:
        del shell.user_ns[name]
    elif value_of(shell, name) is not MISSING:  # A class may have two names.
        owner, _, attribute = name.rpartition(".")
        delattr(shell.user_ns[owner], attribute)


def _is_pythons(name: object) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")
