"""The parts of scikit-learn's private API that memguard uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from memguard.rehearsal.model.findings import CannotRehearse


def indexer() -> Callable[..., Any]:
    """scikit-learn's own function for taking rows or columns of any kind of table."""
    try:
        from sklearn.utils import _safe_indexing
    except ImportError:
        raise CannotRehearse("memguard can't take rows as this scikit-learn does") from None
    return _safe_indexing  # type: ignore[no-any-return]


def fitted_rows(imputer: Any) -> int | None:
    """The rows that a `KNNImputer` holds. None if it isn't fitted, or keeps them elsewhere."""
    rows = getattr(imputer, "_fit_X", None)
    return None if rows is None else len(rows)


def gives_frames(transformer: Any) -> bool:
    """Whether `set_output`, or else the global setting, asks for pandas' frames."""
    own = getattr(transformer, "_sklearn_output_config", {}).get("transform")
    return bool((own or sys.modules["sklearn"].get_config()["transform_output"]) == "pandas")


def builds_trees(estimator: Any) -> bool:
    """Whether it is a decision tree or a forest, which have no public base class in common."""
    module = type(estimator).__module__
    return "tree" in module or "_forest" in module
