"""Sizes the calls of LightGBM and XGBoost by formulas, since their memory is native."""

from __future__ import annotations

import sys
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from memguard.libraries.boosters import compat, formulas, tiny_fits
from memguard.libraries.boosters.formulas import TrainingMemory, TrainingTable, setting
from memguard.libraries.boosters.training_tables import (
    building_cause,
    some_rows,
    table_of,
    training_cause,
)
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.placeholders import DisplayPlaceholder
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.adapter_failures import checked
from memguard.sources import Cost
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_table
from memguard.words import names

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

# These ranges and shares were tuned against real runs. The low end of what choosing the bins takes:
# LightGBM's sample has 12 to 17 bytes a value, by how its vectors happen to grow.
_BINNING_LOW, _BINNING_HIGH = {"lightgbm": 0.9, "xgboost": 0.7}, 1.25
_DATA_SET_ERROR, _TRAINING_ERROR, _HISTOGRAM_ERROR = 1.15, 1.25, 1.4
# The share of what is allocated column by column that stays in the heap.
_RETAINED_SHARE = 0.5
# A model against its formula. Early stopping may end its training long before the last round.
_MODEL_SHARE = ByteRange(0.7, 0, 1.3)
_ROWS_PER_LEAF = 20
# For each row: its number in a LightGBM fold, as a Python integer, and a prediction's buffers.
_FOLD_ROW_BYTES, _PREDICTION_ROW_BYTES = 45, 16


@dataclass(frozen=True)
class _DataSet:
    """What is known of a LightGBM Dataset or an XGBoost DMatrix."""

    table: TrainingTable
    # One of few rows, to train on; None where the data set itself holds a sample.
    small: Any
    built: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Trained:
    """The rounds that the real model will have. The rehearsal's has only a few."""

    rounds: int


@checked
def perform(call: Call, context: RunContext) -> Any:
    if call.library not in _TITLES:
        return PASS
    name = call.name
    if name.startswith("plot_") or name in ("save_model", "save_binary", "create_tree_digraph"):
        return DisplayPlaceholder()
    if name in ("Dataset", "create_valid"):
        return _lazy_data_set(call, context)
    if name in _SMALL or name.endswith(("Classifier", "Regressor", "Ranker")):
        return context.measure(call)
    return _RULES[name](call, context) if name in _RULES else PASS


def is_lookup(call: Call) -> bool:
    """Whether it is a call that a custom objective or metric may make, as for the labels."""
    return call.library in _TITLES and call.name in _SMALL


def _need(
    library: str, table: TrainingTable, parameters: dict[str, Any], quantile: bool = True
) -> TrainingMemory:
    if library == "lightgbm":
        return formulas.lightgbm_need(table, parameters)
    return formulas.xgboost_need(table, parameters, quantile=quantile)


def _details(table: TrainingTable, parameters: dict[str, Any], **more: Any) -> list[object]:
    simple = {k: v for k, v in parameters.items() if type(v) in (int, float, str, bool)}
    return [formulas.BoosterCall(table, simple, **more)]


def _add_working(
    context: RunContext, working: ByteRange, in_pieces: float, cause: str, added: float
) -> None:
    """Count a step's working memory.

    Much of what is allocated column by column stays in the heap, for the next step to reuse.
    """
    retained = min(in_pieces * _RETAINED_SHARE, _MOST_RETAINED)
    best, low, high, retained = map(round, (*astuple(working), retained))
    context.read(Cost(best, low, high, retained, cause, reusable=True), _BASIS, added)


def _build(
    call: Call,
    context: RunContext,
    data: Any,
    table: TrainingTable,
    need: TrainingMemory,
    holder: object,
) -> None:
    context.ledger.add_unseen(ByteRange.within(need.data_set, _DATA_SET_ERROR), holder)
    scaled_shape = context.scaled_shapes.of(data)
    error_factor = scaled_shape.error_factor if scaled_shape else 1
    low, high = _BINNING_LOW[call.library] / error_factor, _BINNING_HIGH * error_factor
    binning = ByteRange(1, low, high).times(need.binning)
    working = ByteRange.within(need.copy, error_factor) + binning
    cause = building_cause(_TITLES[call.library], table, need, data)
    _add_working(context, working, need.binning, cause, need.data_set)


def _train(
    call: Call, context: RunContext, table: TrainingTable, need: TrainingMemory, copies: float = 1
) -> None:
    working = ByteRange.within(need.training, _TRAINING_ERROR)
    working += ByteRange.within(need.histograms, _HISTOGRAM_ERROR)
    cause = training_cause(_TITLES[call.library], table, need)
    _add_working(context, working.times(copies), working.best * copies, cause, need.data_set)


def _keep_trees(
    context: RunContext, model: Any, table: TrainingTable, given: dict[str, Any], rounds: int
) -> None:
    depth = setting(given, "max_depth", 6 if "xgboost" in type(model).__module__ else 0)
    leaves = setting(given, "leaves", 0) or (2 ** min(depth, 30) if depth > 0 else 31)
    size = formulas.model_bytes(
        rounds, min(leaves, table.rows / _ROWS_PER_LEAF), setting(given, "classes", 1)
    )
    context.attach(model, _Trained(rounds))
    context.ledger.drop_unseen(id(model))
    context.ledger.add_unseen(_MODEL_SHARE.times(size), model)


def _for_evaluation(need: TrainingMemory) -> TrainingMemory:
    """The need of a validation set. A validation set takes its bins from the training set."""
    return replace(need, binning=0)


def _fit(call: Call, context: RunContext) -> Any:
    model, given = call.receiver, tiny_fits.arguments_of(call)
    data = given["X"]
    table = table_of(data, context)
    parameters = {k: v for k, v in model.get_params().items() if v is not None}
    if hasattr(model, "predict_proba") and np.ndim(given["y"]) == 1:
        classes = len(pd.unique(np.asarray(given["y"])))
        parameters["num_class"] = classes if classes > 2 else 1
    quantile = parameters.get("tree_method", "hist") in ("hist", "auto")
    need = _need(call.library, table, parameters, quantile)
    holder = DisplayPlaceholder()
    _build(call, context, data, table, need, holder)
    for other in tiny_fits.evaluation_tables(given):
        if other is not data:
            checked = table_of(other, context)
            extra = _for_evaluation(_need(call.library, checked, parameters, quantile))
            _build(call, context, other, checked, extra, holder)
    _keep_trees(context, model, table, parameters, tiny_fits.rounds_of(parameters, 100))
    _train(call, context, table, need)
    context.ledger.drop_unseen(id(holder))
    details = _details(table, parameters, may_rebin=True, frame=context.log.summarise_table(data))
    tiny_fits.uncounted(call, context, lambda: tiny_fits.tiny_fit(call, given), details=details)
    return model


def _lazy_data_set(call: Call, context: RunContext) -> Any:
    """Make a LightGBM `Dataset`. LightGBM does nothing until the data set is needed."""
    given = tiny_fits.arguments_of(call)
    table = table_of(given["data"], context)
    details = _details(
        table, given.get("params") or {}, frame=context.log.summarise_table(given["data"])
    )
    made = tiny_fits.uncounted(call, context, call.run, details=details)
    context.attach(made, _DataSet(table, None, parameters=dict(made.params or {})))
    return made


def _matrix(call: Call, context: RunContext) -> Any:
    given = tiny_fits.arguments_of(call)
    data = given["data"]
    table = table_of(data, context)
    need = _need("xgboost", table, given, quantile=call.name != "DMatrix")
    small = {**given, "nthread": 1}
    if given.get("ref") is not None:
        need, small["ref"] = _for_evaluation(need), _data_set(given["ref"], context).small
    if given.get("group") is not None:
        small["group"] = [data.shape[0]]
    made = tiny_fits.uncounted(
        call, context, lambda: call.function(**small), details=_details(table, given)
    )
    context.attach(made, _DataSet(table, None, built=True))
    _build(call, context, data, table, need, made)
    return made


def _data_set(given: Any, context: RunContext) -> _DataSet:
    """What is known of a data set, with one of few rows to train on.

    One that the cell made holds a sample. One from an earlier cell holds all the rows.
    """
    if (known := context.attached(given, _DataSet)) is None:
        earlier = _earlier_matrix if hasattr(given, "num_row") else _earlier_data_set
        context.attach(given, known := earlier(given, context))
    return replace(known, small=given) if known.small is None else known


def _earlier_matrix(matrix: Any, context: RunContext) -> _DataSet:
    rows, columns = matrix.num_row(), matrix.num_col()
    present = matrix.num_nonmissing() / max(rows * columns, 1)
    # As long as the samples of its labels, so that predictions line up with those.
    length = context.scale.rows(rows, 4 * columns)
    features, labels = tiny_fits.made_up(length, columns, matrix.get_label())
    names = {"feature_names": matrix.feature_names, "feature_types": matrix.feature_types}
    kind = type(matrix)
    small = kind(features, labels, nthread=1, enable_categorical=True, **names)
    return _DataSet(
        TrainingTable(rows, columns, layout="array", present=present), small, built=True
    )


def _earlier_data_set(data_set: Any, context: RunContext) -> _DataSet:
    make = sys.modules["lightgbm"].Dataset
    labels = None if data_set.label is None else np.asarray(data_set.label)
    built = compat.is_constructed(data_set)
    if not built:
        table = table_of(data_set.data, context)
        features = some_rows(data_set.data, _STAND_IN_ROWS)
        small = make(features, some_rows(labels, _STAND_IN_ROWS))
        small.set_categorical_feature(data_set.categorical_feature)
    else:
        table = TrainingTable(data_set.num_data(), data_set.num_feature(), layout="array")
        places = range(0, round(table.columns), max(round(table.columns / 100), 1))
        table = replace(table, distinct=[data_set.feature_num_bin(k) or 1 for k in places])
        small = make(*tiny_fits.made_up(_STAND_IN_ROWS, table.columns, labels))
    small.group = data_set.group
    return _DataSet(table, small, built, dict(data_set.params or {}))


def _construct(
    call: Call, context: RunContext, data_set: Any, parameters: dict[str, Any]
) -> _DataSet:
    known = _data_set(data_set, context)
    if not known.built:
        need = _need("lightgbm", known.table, {**known.parameters, **parameters})
        need = need if data_set.reference is None else _for_evaluation(need)
        _build(call, context, data_set.data, known.table, need, data_set)
        small = known.small
        # A record that referred to its own data set would keep that alive.
        stand_in = None if small is data_set else small
        context.attach(data_set, replace(known, small=stand_in, built=True))
        if small.group is not None:
            small.group = [small.data.shape[0]]
        small.reference, small.params = None, {"verbosity": -1, "feature_pre_filter": False}
        # This lets go of the table, as the real call does.
        tiny_fits.uncounted(replace(call, args=(), kwargs={}), context, small.construct)
    return known


def _construct_now(call: Call, context: RunContext) -> Any:
    _construct(call, context, call.receiver, {})
    return call.receiver


def _train_or_cv(call: Call, context: RunContext) -> Any:
    """Size `train` or `cv`, of either library."""
    library, given = call.library, tiny_fits.arguments_of(call)
    key, others_key = ("train_set", "valid_sets") if library == "lightgbm" else ("dtrain", "evals")
    data_set, parameters = given[key], dict(given["params"])
    others = given.get(others_key) or []
    others = others if isinstance(others, list | tuple) else [others]
    may_rebin = type(data_set).__name__ == "DMatrix"
    if library == "lightgbm":
        may_rebin = not _data_set(data_set, context).built
        known = _construct(call, context, data_set, parameters)
        parameters = {**known.parameters, **parameters}
        for other in others:
            if other is not data_set:
                other.reference = data_set
                _construct(call, context, other, parameters)
        checks = [known.small] * len(others)
    else:
        known = _data_set(data_set, context)
        checks = [(known.small, name) for _, name in others]
    table = known.table
    need = _need(library, table, parameters, quantile=type(data_set).__name__ != "DMatrix")
    # The bins are the data set's own by now.
    binned = ("max_bin", "max_bins", "bin_construct_sample_cnt", "subsample_for_bin")
    small = {
        **given,
        key: known.small,
        "params": tiny_fits.tiny_parameters(library, parameters),
        "num_boost_round": tiny_fits.ROUNDS,
    }
    if library == "lightgbm":
        small["params"] = {k: v for k, v in small["params"].items() if k not in binned}
    else:
        small["verbose_eval"] = False
    small |= {others_key: checks} if others else {}
    for name in ("init_model", "xgb_model", "folds"):
        small.pop(name, None)
    details = _details(table, parameters, may_rebin=may_rebin)
    result = tiny_fits.uncounted(call, context, lambda: call.function(**small), details=details)
    if call.name == "cv":
        _cross_validate(call, context, given, table, need)
        return result
    if hasattr(data_set, "pandas_categorical") and data_set.pandas_categorical:
        result.pandas_categorical = data_set.pandas_categorical
    rounds = given.get("num_boost_round", 100 if library == "lightgbm" else 10)
    _keep_trees(context, result, table, parameters, tiny_fits.rounds_of(parameters, rounds))
    _train(call, context, table, need)
    return result


def _cross_validate(
    call: Call,
    context: RunContext,
    given: dict[str, Any],
    table: TrainingTable,
    need: TrainingMemory,
) -> None:
    """Count the memory of `cv`.

    Every fold has its own copy of the data set, and they all train at once.
    """
    folds = given.get("nfold", 5 if call.library == "lightgbm" else 3)
    if (chosen := given.get("folds")) is not None:
        folds = getattr(chosen, "n_splits", None) or (
            len(chosen) if type(chosen) is list else folds
        )
    numbers = _FOLD_ROW_BYTES * table.rows * (call.library == "lightgbm")
    each = need.data_set + numbers + need.training * (1 - 1 / folds)
    _train(call, context, table, replace(need, training=each), folds)


def _predict(call: Call, context: RunContext) -> Any:
    given = tiny_fits.arguments_of(call)
    key = next(iter(given))
    data, copy, cause = given[key], 0.0, ""
    if is_table(data):
        table = table_of(data, context)
        need = replace(_need(call.library, table, {}), binning=0)
        copy = need.copy
        cause = building_cause(_TITLES[call.library], table, need, data) if copy else ""
    elif hasattr(data, "num_row"):
        known = _data_set(data, context)
        given[key], table = known.small, known.table
    else:
        raise CannotRehearse("what it predicts for isn't a table in memory")
    # The model that was trained here has fewer rounds than the real one will.
    given.pop("iteration_range", None)

    def run() -> Any:
        if call.library == "xgboost":
            model = call.receiver
            booster = model.get_booster() if hasattr(model, "get_booster") else model
            booster.set_param("nthread", 1)
        return call.function(**given)

    working = ByteRange.within(copy + _PREDICTION_ROW_BYTES * table.rows, 1.1)
    shape: Any = (table.rows,)
    if given.get("pred_leaf"):
        # A column for each of the real model's trees. LightGBM makes doubles of them first.
        rounds = (context.attached(call.receiver, _Trained) or _Trained(0)).rounds
        working += ByteRange.within(8 * table.rows * rounds * (call.library == "lightgbm"))
        shape = partial(_for_all_trees, table.rows, rounds / tiny_fits.ROUNDS or 1)
    overrides = {"working": working, "shape": shape, "cause": cause, "basis": _BASIS}
    return tiny_fits.uncounted(call, context, run, **overrides)


def _for_all_trees(rows: float, ratio: float, leaves: Any) -> tuple[float, ...]:
    return (rows, *(width * ratio for width in leaves.shape[1:2]))


_RULES = {
    "fit": _fit,
    "DMatrix": _matrix,
    "QuantileDMatrix": _matrix,
    "construct": _construct_now,
    "train": _train_or_cv,
    "cv": _train_or_cv,
    **dict.fromkeys(("predict", "predict_proba", "inplace_predict", "score"), _predict),
}
RULE_SET = RuleSet(perform=perform, allows_in_callback=is_lookup)
