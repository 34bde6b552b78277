"""LightGBM and XGBoost, whose memory is native: formulas size it, from a look at the sample."""

from __future__ import annotations

import sys
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from memguard.rehearsal import boosters
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_table
from memguard.rehearsal.boosters import Need, Table, setting
from memguard.rehearsal.calls import PASS, Call
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.rules import booster_runs as runs
from memguard.rehearsal.rules.booster_tables import (
    building_cause,
    some_rows,
    table_of,
    training_cause,
)
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Shown
from memguard.rehearsal.words import names
from memguard.sources import Cost

_TITLES = {"lightgbm": "LightGBM", "xgboost": "XGBoost"}
_BASIS = "the library's data structures, for this table and these parameters"
_STAND_IN_ROWS = 256
_MOST_RETAINED = 150e6
# These take and give nothing large.
_SMALL = names(
    "early_stopping log_evaluation record_evaluation reset_parameter EarlyStopping set_params "
    "EvaluationMonitor LearningRateScheduler get_params get_xgb_params get_booster get_score "
    "get_fscore feature_importance feature_name num_trees num_feature num_data num_row num_col "
    "current_iteration num_boosted_rounds evals_result get_label get_weight set_label set_weight "
    "Dataset create_valid __getattr__ __setattr__"
)


@dataclass
class _DataSet:
    """What is known of a LightGBM Dataset or an XGBoost DMatrix."""

    table: Table
    # One of few rows, to train on.
    small: Any
    built: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)


def perform(call: Call, stage: Stage) -> Any:
    if call.library not in _TITLES:
        return PASS
    name = call.name
    if name.startswith("plot_") or name in ("save_model", "save_binary", "create_tree_digraph"):
        return Shown()
    if name in ("Dataset", "create_valid"):
        return _lazy_data_set(call, stage)
    if name in _SMALL or name.endswith(("Classifier", "Regressor", "Ranker")):
        return stage.measure(call)
    return _RULES[name](call, stage) if name in _RULES else PASS


def is_lookup(call: Call) -> bool:
    """Whether it is a call that a custom objective or metric may make, as for the labels."""
    return call.library in _TITLES and call.name in _SMALL


def _need(library: str, table: Table, parameters: dict[str, Any], quantile: bool = True) -> Need:
    if library == "lightgbm":
        return boosters.lightgbm_need(table, parameters)
    return boosters.xgboost_need(table, parameters, quantile=quantile)


def _facts(table: Table, parameters: dict[str, Any], **more: object) -> dict[str, object]:
    """For the fixes, which work out the same formulas with other parameters."""
    simple = {k: v for k, v in parameters.items() if type(v) in (int, float, str, bool)}
    return {"booster": (table, simple), **more}


def _work(stage: Stage, working: Amount, in_pieces: float, cause: str, added: float) -> None:
    """Much of what is allocated column by column stays in the heap, for the next step to reuse."""
    retained = min(in_pieces / 2, _MOST_RETAINED)
    best, low, high, retained = map(round, (*astuple(working), retained))
    stage.read(Cost(best, low, high, retained, cause, reusable=True), _BASIS, added)


def _build(call: Call, stage: Stage, data: Any, table: Table, need: Need, holder: object) -> None:
    stage.ledger.add_unseen(Amount.within(need.data_set, 1.15), holder)
    doubt = getattr(stage.extents.of(data), "doubt", 1)
    # LightGBM's sample takes 12 to 17 bytes a value, by how its vectors happen to grow.
    least = 0.9 if call.library == "lightgbm" else 0.7
    binning = Amount(1, least / doubt, 1.25 * doubt).times(need.binning)
    working = Amount.within(need.copy, doubt) + binning
    cause = building_cause(_TITLES[call.library], table, need, data)
    _work(stage, working, need.binning, cause, need.data_set)


def _train(call: Call, stage: Stage, table: Table, need: Need, copies: float = 1) -> None:
    working = Amount.within(need.training, 1.25) + Amount.within(need.histograms, 1.4)
    cause = training_cause(_TITLES[call.library], table, need)
    _work(stage, working.times(copies), working.best * copies, cause, need.data_set)


def _keep_trees(stage: Stage, model: Any, table: Table, given: dict[str, Any], rounds: int) -> None:
    depth = setting(given, "max_depth", 6 if "xgboost" in type(model).__module__ else 0)
    leaves = setting(given, "leaves", 0) or (2 ** min(depth, 30) if depth > 0 else 31)
    size = boosters.model_bytes(rounds, min(leaves, table.rows / 20), setting(given, "classes", 1))
    model._memguard_rounds = rounds
    stage.ledger.drop_unseen(id(model))
    # Early stopping may end it long before.
    stage.ledger.add_unseen(Amount(size * 0.7, 0, size * 1.3), model)


def _for_evaluation(need: Need) -> Need:
    """A validation set takes its bins from the training set."""
    return replace(need, binning=0)


def _fit(call: Call, stage: Stage) -> Any:
    model, given = call.receiver, runs.arguments_of(call)
    data = given["X"]
    table = table_of(data, stage)
    parameters = {k: v for k, v in model.get_params().items() if v is not None}
    if hasattr(model, "predict_proba") and np.ndim(given["y"]) == 1:
        classes = len(pd.unique(np.asarray(given["y"])))
        parameters["num_class"] = classes if classes > 2 else 1
    quantile = parameters.get("tree_method", "hist") in ("hist", "auto")
    need = _need(call.library, table, parameters, quantile)
    holder = Shown()
    _build(call, stage, data, table, need, holder)
    for other in runs.evaluation_tables(given):
        if other is not data:
            checked = table_of(other, stage)
            extra = _for_evaluation(_need(call.library, checked, parameters, quantile))
            _build(call, stage, other, checked, extra, holder)
    _keep_trees(stage, model, table, parameters, runs.rounds_of(parameters, 100))
    _train(call, stage, table, need)
    stage.ledger.drop_unseen(id(holder))
    forked = stage.direction.forked
    facts = _facts(table, parameters, may_rebin=True, frame=stage.log.glimpse(data))
    runs.uncounted(call, stage, lambda: runs.tiny_fit(call, given, forked=forked), facts=facts)
    return model


def _lazy_data_set(call: Call, stage: Stage) -> Any:
    """LightGBM does nothing until the data set is needed."""
    given = runs.arguments_of(call)
    table = table_of(given["data"], stage)
    facts = _facts(table, given.get("params") or {}, frame=stage.log.glimpse(given["data"]))
    made = runs.uncounted(call, stage, call.run, facts=facts)
    made._memguard = _DataSet(table, None, parameters=dict(made.params or {}))
    return made


def _matrix(call: Call, stage: Stage) -> Any:
    given = runs.arguments_of(call)
    data = given["data"]
    table = table_of(data, stage)
    need = _need("xgboost", table, given, quantile=call.name != "DMatrix")
    small = {**given, "nthread": 1}
    if given.get("ref") is not None:
        need, small["ref"] = _for_evaluation(need), _data_set(given["ref"], stage).small
    if given.get("group") is not None:
        small["group"] = [data.shape[0]]
    made = runs.uncounted(call, stage, lambda: call.function(**small), facts=_facts(table, given))
    made._memguard = _DataSet(table, None, built=True)
    _build(call, stage, data, table, need, made)
    return made


def _data_set(given: Any, stage: Stage) -> _DataSet:
    """One that the cell made holds a sample. One from an earlier cell holds all the rows."""
    if not hasattr(given, "_memguard"):
        earlier = _earlier_matrix if hasattr(given, "num_row") else _earlier_data_set
        given._memguard = earlier(given, stage)
    known: _DataSet = given._memguard
    return replace(known, small=given) if known.small is None else known


def _earlier_matrix(matrix: Any, stage: Stage) -> _DataSet:
    rows, columns = matrix.num_row(), matrix.num_col()
    present = matrix.num_nonmissing() / max(rows * columns, 1)
    # As long as the samples of its labels, so that predictions line up with those.
    length = stage.scale.rows(rows, 4 * columns)
    features, labels = runs.made_up(length, columns, matrix.get_label())
    names = {"feature_names": matrix.feature_names, "feature_types": matrix.feature_types}
    kind = type(matrix)
    small = kind(features, labels, nthread=1, enable_categorical=True, **names)
    return _DataSet(Table(rows, columns, layout="array", present=present), small, built=True)


def _earlier_data_set(data_set: Any, stage: Stage) -> _DataSet:
    make = sys.modules["lightgbm"].Dataset
    labels = None if data_set.label is None else np.asarray(data_set.label)
    if data_set._handle is None:
        table = table_of(data_set.data, stage)
        features = some_rows(data_set.data, _STAND_IN_ROWS)
        small = make(features, some_rows(labels, _STAND_IN_ROWS))
        small.set_categorical_feature(data_set.categorical_feature)
    else:
        table = Table(data_set.num_data(), data_set.num_feature(), layout="array")
        places = range(0, round(table.columns), max(round(table.columns / 100), 1))
        table = replace(table, distinct=[data_set.feature_num_bin(k) or 1 for k in places])
        small = make(*runs.made_up(_STAND_IN_ROWS, table.columns, labels))
    small.group = data_set.group
    return _DataSet(table, small, data_set._handle is not None, dict(data_set.params or {}))


def _construct(call: Call, stage: Stage, data_set: Any, parameters: dict[str, Any]) -> _DataSet:
    known = _data_set(data_set, stage)
    if not known.built:
        need = _need("lightgbm", known.table, {**known.parameters, **parameters})
        need = need if data_set.reference is None else _for_evaluation(need)
        _build(call, stage, data_set.data, known.table, need, data_set)
        data_set._memguard.built = True
        small = known.small
        if small.group is not None:
            small.group = [small.data.shape[0]]
        small.reference, small.params = None, {"verbosity": -1, "feature_pre_filter": False}
        # This lets go of the table, as the real call does.
        runs.uncounted(replace(call, args=(), kwargs={}), stage, small.construct)
    return known


def _construct_now(call: Call, stage: Stage) -> Any:
    _construct(call, stage, call.receiver, {})
    return call.receiver


def _native(call: Call, stage: Stage) -> Any:
    """`train` and `cv` of either library."""
    library, given = call.library, runs.arguments_of(call)
    key, others_key = ("train_set", "valid_sets") if library == "lightgbm" else ("dtrain", "evals")
    data_set, parameters = given[key], dict(given["params"])
    others = given.get(others_key) or []
    others = others if isinstance(others, list | tuple) else [others]
    may_rebin = type(data_set).__name__ == "DMatrix"
    if library == "lightgbm":
        may_rebin = not _data_set(data_set, stage).built
        known = _construct(call, stage, data_set, parameters)
        parameters = {**known.parameters, **parameters}
        for other in others:
            if other is not data_set:
                other.reference = data_set
                _construct(call, stage, other, parameters)
        checks = [known.small] * len(others)
    else:
        known = _data_set(data_set, stage)
        checks = [(known.small, name) for _, name in others]
    table = known.table
    need = _need(library, table, parameters, quantile=type(data_set).__name__ != "DMatrix")
    # The bins are the data set's own by now.
    binned = ("max_bin", "max_bins", "bin_construct_sample_cnt", "subsample_for_bin")
    small = {
        **given,
        key: known.small,
        "params": runs.tiny_parameters(library, parameters),
        "num_boost_round": runs.ROUNDS,
    }
    if library == "lightgbm":
        small["params"] = {k: v for k, v in small["params"].items() if k not in binned}
    else:
        small["verbose_eval"] = False
    small |= {others_key: checks} if others else {}
    for name in ("init_model", "xgb_model", "folds", *["callbacks"] * (not stage.direction.forked)):
        small.pop(name, None)
    facts = _facts(table, parameters, may_rebin=may_rebin)
    result = runs.uncounted(call, stage, lambda: call.function(**small), facts=facts)
    if call.name == "cv":
        _cross_validate(call, stage, given, table, need)
        return result
    if hasattr(data_set, "pandas_categorical") and data_set.pandas_categorical:
        result.pandas_categorical = data_set.pandas_categorical
    rounds = given.get("num_boost_round", 100 if library == "lightgbm" else 10)
    _keep_trees(stage, result, table, parameters, runs.rounds_of(parameters, rounds))
    _train(call, stage, table, need)
    return result


def _cross_validate(
    call: Call, stage: Stage, given: dict[str, Any], table: Table, need: Need
) -> None:
    """Every fold has its own copy of the data set, and they all train at once."""
    folds = given.get("nfold", 5 if call.library == "lightgbm" else 3)
    if (chosen := given.get("folds")) is not None:
        folds = getattr(chosen, "n_splits", None) or (
            len(chosen) if type(chosen) is list else folds
        )
    # LightGBM's folds keep their row numbers as a list of Python integers.
    numbers = 45 * table.rows * (call.library == "lightgbm")
    each = need.data_set + numbers + need.training * (1 - 1 / folds)
    _train(call, stage, table, replace(need, training=each), folds)


def _predict(call: Call, stage: Stage) -> Any:
    given = runs.arguments_of(call)
    key = next(iter(given))
    data, copy, cause = given[key], 0.0, ""
    if is_table(data):
        table = table_of(data, stage)
        need = replace(_need(call.library, table, {}), binning=0)
        copy = need.copy
        cause = building_cause(_TITLES[call.library], table, need, data) if copy else ""
    elif hasattr(data, "num_row"):
        known = _data_set(data, stage)
        given[key], table = known.small, known.table
    else:
        raise Halt("what it predicts for isn't a table in memory")
    # The model that was trained here has fewer rounds than the real one will.
    given.pop("iteration_range", None)
    if stage.direction.forked and call.library == "xgboost":
        model = call.receiver
        (model.get_booster() if hasattr(model, "get_booster") else model).set_param("nthread", 1)
    working = Amount.within(copy + 16 * table.rows, 1.1)
    shape: Any = (table.rows,)
    if given.get("pred_leaf"):
        # A column for each of the real model's trees. LightGBM makes doubles of them first.
        rounds = getattr(call.receiver, "_memguard_rounds", 0)
        working += Amount.within(8 * table.rows * rounds * (call.library == "lightgbm"))
        shape = partial(_for_all_trees, table.rows, rounds / runs.ROUNDS or 1)
    ruled = {"working": working, "shape": shape, "cause": cause, "basis": _BASIS}
    return runs.uncounted(call, stage, lambda: call.function(**given), **ruled)


def _for_all_trees(rows: float, ratio: float, leaves: Any) -> tuple[float, ...]:
    return (rows, *(width * ratio for width in leaves.shape[1:2]))


_RULES = {
    "fit": _fit,
    "DMatrix": _matrix,
    "QuantileDMatrix": _matrix,
    "construct": _construct_now,
    "train": _native,
    "cv": _native,
    **dict.fromkeys(("predict", "predict_proba", "inplace_predict", "score"), _predict),
}
