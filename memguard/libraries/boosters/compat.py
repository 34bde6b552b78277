"""The parts of LightGBM's private API that memguard uses. It uses none of XGBoost's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from memguard.rehearsal.model.findings import CannotRehearse


def use_one_thread() -> None:
    """Cap LightGBM's threads for the whole process. Without this call, its parameters must do."""
    library = getattr(sys.modules.get("lightgbm.basic"), "_LIB", None)
    if limit := getattr(library, "LGBM_SetMaxThreads", None):
        limit(1)


def is_constructed(data_set: Any) -> bool:
    """Whether a `Dataset` has chosen its bins."""
    # The name had no underscore before LightGBM 4.
    for name in ("_handle", "handle"):
        if hasattr(data_set, name):
            return getattr(data_set, name) is not None
    raise CannotRehearse("memguard can't tell whether this LightGBM has built the data set")


@contextlib.contextmanager
def extra_parameters(
    model: Any, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[None]:
    """Change, for a while, the parameters that an estimator's signature doesn't name."""
    saved = getattr(model, "_other_params", None)
    if not isinstance(saved, dict):
        raise CannotRehearse("memguard can't make this LightGBM's fit small")
    model._other_params = change(saved)
    try:
        yield
    finally:
        model._other_params = saved
