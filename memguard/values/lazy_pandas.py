"""Gives pandas' names, and imports it only when they are used. Import this module as ``pd``.

In a notebook without pandas, importing it would be most of what each forecast costs. Mostly the
rehearsal only asks whether a value is a frame, which it can't be while pandas isn't loaded.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

_CLASSES = {
    **dict.fromkeys(("DataFrame", "Series", "Index", "MultiIndex", "RangeIndex"), "pandas"),
    **dict.fromkeys(("Categorical", "CategoricalDtype", "Grouper", "Timestamp"), "pandas"),
    "ExtensionArray": "pandas.api.extensions",
    "GroupBy": "pandas.core.groupby",
    "Resampler": "pandas.core.resample",
}


class _Placeholder(type):
    """Stands in for a class of pandas' that was named before pandas was loaded."""

    def __instancecheck__(cls, value: object) -> bool:
        return "pandas" in sys.modules and isinstance(value, _real(cls.__name__))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _real(cls.__name__)(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):  # `typing` and `|` probe for these.
            raise AttributeError(name)
        return getattr(_real(cls.__name__), name)


_PLACEHOLDERS = {name: _Placeholder(name, (), {}) for name in _CLASSES}


def major_version() -> int:
    return int(_real("__version__").partition(".")[0])


@functools.cache
def _real(name: str) -> Any:
    return getattr(importlib.import_module(_CLASSES.get(name, "pandas")), name)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _PLACEHOLDERS and "pandas" not in sys.modules:
        return _PLACEHOLDERS[name]
    value = globals()[name] = _real(name)
    return value
