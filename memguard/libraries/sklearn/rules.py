"""scikit-learn's rules, in the order in which they are tried."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from memguard.libraries.sklearn import (
    estimators,
    made_tables,
    pairwise_models,
    pipelines,
    validation,
    vocabulary,
    wrappers,
)
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.payloads import Payload
from memguard.rehearsal.model.rule_sets import RuleSet, WorkerCosts
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_table, library_of

_MODULES = (made_tables, vocabulary, pipelines, validation, pairwise_models, wrappers, estimators)
_IMPORT_BYTES = 75e6


def _makes_no_objects(call: Call) -> bool:
    """Whether it works on plain numbers, which scikit-learn keeps in arrays."""
    tables = [operand for operand in call.args if operand is not None]
    if call.library != "sklearn" or not tables or not all(map(is_table, tables)):
        return False
    dtypes = [_dtypes_of(table) for table in tables]
    if not all(isinstance(one, np.dtype) and one.kind in "iufb" for each in dtypes for one in each):
        return False
    # To see whether its copy shares memory, it turns a frame of flags and numbers into objects.
    mixed = any(len({dtype.kind == "b" for dtype in each}) > 1 for each in dtypes)
    return not (mixed and "transform" in call.name)


def _dtypes_of(table: Any) -> list[Any]:
    return (
        list(set(table.dtypes))
        if isinstance(table, pd.DataFrame)
        else [getattr(table, "dtype", None)]
    )


def _payload(value: Any) -> Payload | None:
    return Payload(len(pickle.dumps(value))) if library_of(value) == "sklearn" else None


RULE_SET = RuleSet(
    [rule for module in _MODULES for rule in module.RULES],
    makes_no_objects=_makes_no_objects,
    in_workers=WorkerCosts("sklearn", _IMPORT_BYTES, _payload),
)
