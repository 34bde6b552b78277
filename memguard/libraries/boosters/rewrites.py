"""Leaner ways to train LightGBM and XGBoost, each offered only where its term is a large one."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memguard.cells.editing import Edit, argument, keyword, literal
from memguard.fixes.proposal import Proposal, Ranked, joined, listed
from memguard.fixes.script import Script
from memguard.fixes.variables import value_given
from memguard.libraries.boosters import formulas
from memguard.libraries.boosters.formulas import (
    TrainingMemory,
    TrainingTable,
    lightgbm_float_bytes,
    needs_doubles,
)
from memguard.rehearsal.model.findings import CallObservation, TableSummary
from memguard.words import count

_LEAST_SAVING = 0.1
_SAMPLES = (100_000, 50_000, 20_000, 10_000, 5_000)
_FEWER_BINS = 63
_SHARE_OF_FREE = 0.12
_MOST_NAMED_COLUMNS = 12
_MAY_CHANGE = "so the model can change"


@dataclass(frozen=True)
class _TableUse:
    """A call that takes a table or a data set, and what the forecast knew of it."""

    call: ast.Call
    seen: CallObservation
    table: TrainingTable
    parameters: dict[str, Any]
    may_rebin: bool
    frame: object

    def need(self, **changes: Any) -> TrainingMemory:
        parameters = {**self.parameters, **changes}
        if self.seen.library == "lightgbm":
            return formulas.lightgbm_need(self.table, parameters)
        return formulas.xgboost_need(self.table, parameters)

    def name_for(self, *aliases: str) -> str:
        """The name under which the user gave a parameter, or else the first."""
        return next((name for name in reversed(aliases) if name in self.parameters), aliases[0])


def _uses(script: Script, names: str, libraries: str = "lightgbm xgboost") -> Iterator[_TableUse]:
    for call, seen in script.calls(libraries, names):
        if found := seen.detail(formulas.BoosterCall):
            yield _TableUse(call, seen, found.table, found.parameters, found.may_rebin, found.frame)


def _matters(script: Script, saving: float) -> bool:
    return saving >= script.forecast.peak * _LEAST_SAVING


def _with_parameter(script: Script, use: _TableUse, name: str, value: object) -> list[Edit]:
    if use.seen.name != "fit":
        given = argument(use.call, 0, "params")
        return [_with_item(script, given, name, literal(value))] if given else []
    if not isinstance(use.call.func, ast.Attribute):
        return []
    model = use.call.func.value
    if made := _constructor(script, model):
        return [script.with_keyword(made, name, literal(value))]
    return [script.append(model, f".set_params({name}={literal(value)})")]


def _with_item(script: Script, mapping: ast.expr, name: str, value: str) -> Edit:
    item = f"{literal(name)}: {value}"
    if not isinstance(mapping, ast.Dict):
        return script.replace(mapping, f"{{**{script.atom(mapping)}, {item}}}")
    for key, old in zip(reversed(mapping.keys), reversed(mapping.values), strict=True):
        if key is None:
            break
        if script.constant(key) == name:
            return script.replace(old, value)
    place = script.end(mapping.values[-1]) if mapping.keys else script.end(mapping) - 1
    return Edit(place, place, ", " * bool(mapping.keys) + item)


def _constructor(script: Script, model: ast.expr) -> ast.Call | None:
    made: ast.expr | None = model
    if isinstance(model, ast.Name):
        earlier = script.flow.neighbours(script.flow.statement_of(model))[0]
        last = next((s for s in reversed(earlier) if script.flow.mentions([s], model.id)), None)
        made = value_given(last, model.id) if last else None
    if not isinstance(made, ast.Call) or any(given.arg is None for given in made.keywords):
        return None
    return made if script.function(made.func).startswith(("lightgbm.LGBM", "xgboost.XGB")) else None


def _setting(
    script: Script, title: str, changes: list[tuple[_TableUse, str, object]], what: str
) -> Proposal:
    edits = (edit for change in changes for edit in _with_parameter(script, *change))
    lasting = (
        f"{listed([script.of(use.call.func.value)])} keeps this `{name}` for its later fits"
        for use, name, _ in changes
        if use.seen.name == "fit"
        and isinstance(use.call.func, ast.Attribute)
        and not _constructor(script, use.call.func.value)
    )
    return Proposal(title, list(dict.fromkeys(edits)), joined(what, *lasting))


def binning_sample(script: Script) -> Iterator[Proposal]:
    changes: list[tuple[_TableUse, str, object]] = []
    room = script.forecast.budget.free * _SHARE_OF_FREE
    for use in _uses(script, "fit train cv", "lightgbm"):
        name = use.name_for("subsample_for_bin", "bin_construct_sample_cnt")
        sizes = {rows: use.need(**{name: rows}).binning for rows in _SAMPLES}
        rows = next((rows for rows, size in sizes.items() if size <= room), _SAMPLES[-1])
        if use.may_rebin and _matters(script, use.need().binning - sizes[rows]):
            changes.append((use, name, rows))
    if changes:
        what = f"the bins' edges come from {changes[0][2]:,} rows, {_MAY_CHANGE}"
        yield _setting(script, "Choose the bins from fewer rows", changes, what)


def histogram_pool(script: Script) -> Iterator[Proposal]:
    changes: list[tuple[_TableUse, str, object]] = []
    room = script.forecast.budget.free * _SHARE_OF_FREE
    for use in _uses(script, "fit train cv"):
        if use.seen.library == "lightgbm":
            name, value = use.name_for("histogram_pool_size"), max(round(room / 2**20), 16)
        else:
            one = use.table.total_bins(use.parameters.get("max_bin", 256)) * 16
            name, value = "max_cached_hist_node", max(int(room / one), 16)
        if _matters(script, use.need().histograms - use.need(**{name: value}).histograms):
            changes.append((use, name, value))
    what = (
        "histograms that don't fit are built again, which is slower, and rounding can change the "
        "model"
    )
    yield _setting(script, "Keep fewer histograms", changes, what)


def fewer_bins(script: Script) -> Iterator[Proposal]:
    changes: list[tuple[_TableUse, str, object]] = [
        (use, "max_bin", _FEWER_BINS)
        for use in _uses(script, "fit train cv")
        if use.may_rebin and _matters(script, use.need().peak - use.need(max_bin=_FEWER_BINS).peak)
    ]
    what = f"each column has at most {_FEWER_BINS} places to split, {_MAY_CHANGE}"
    yield _setting(script, "Use fewer bins", changes, what)


def narrower_types(script: Script) -> Iterator[Proposal]:
    """Cast the wide columns to float32.

    One wide column makes LightGBM copy every column to float64.
    """
    edits = []
    labels: list[object] = []
    renamed = ""
    for use in _uses(script, "fit Dataset", "lightgbm"):
        given = argument(use.call, 0, "X" if use.seen.name == "fit" else "data")
        frame = use.frame
        if given is None or not isinstance(frame, TableSummary) or not frame.columns:
            continue
        if lightgbm_float_bytes(use.table) < 8 or not _matters(script, use.need().copy / 2):
            continue
        columns = zip(frame.columns, frame.dtypes, use.table.dtypes, strict=True)
        wide = {label: dtype for label, dtype, stored in columns if needs_doubles(stored)}
        if "category" in wide.values():
            continue
        if len(wide) <= min(_MOST_NAMED_COLUMNS, len(frame.columns) / 4):
            edits.append(
                script.append(given, f".astype({literal(dict.fromkeys(wide, 'float32'))})")
            )
        elif "category" not in frame.dtypes:
            # One block of floats is used where it is, and keeps the columns' names.
            pandas = script.module("pandas")
            matrix = 'rows.to_numpy("float32"), columns=rows.columns, copy=False'
            as_block = f"{pandas}.DataFrame({matrix})"
            edits.append(
                script.replace(given, as_block.replace("rows", given.id))
                if isinstance(given, ast.Name)
                else script.append(given, f".pipe(lambda rows: {as_block})")
            )
        else:
            continue
        labels += wide
        # LightGBM tells its training table among the validation sets by identity.
        checked = keyword(use.call, "eval_set")
        if checked and ast.dump(given) in map(ast.dump, ast.walk(checked)):
            renamed = "its scores in `eval_set` are no longer named `training`"
    names = listed(dict.fromkeys(labels)) if len(labels) < 50 else f"{count(len(labels))} columns"
    what = (
        f"LightGBM sees {names} as float32: values that differ only past the seventh digit become "
        f"equal, {_MAY_CHANGE}"
    )
    yield Proposal("Train on float32", edits, joined(what, renamed))


def quantile_matrix(script: Script) -> Iterator[Proposal]:
    """Replace a DMatrix with a QuantileDMatrix.

    A QuantileDMatrix keeps only the bins, and not a copy of every value beside them.
    """
    trainings = list(_uses(script, "train cv", "xgboost"))
    if len(trainings) != 1 or trainings[0].seen.name != "train":
        return
    training = trainings[0]
    given, parameters = argument(training.call, 1, "dtrain"), training.parameters
    by_bins = parameters.get("tree_method", "hist") in ("hist", "auto")
    if not isinstance(given, ast.Name) or not by_bins or parameters.get("booster") == "gblinear":
        return
    edits: list[Edit] = []
    for use in _uses(script, "DMatrix", "xgboost"):
        statement = script.flow.statement_of(use.call)
        is_training = value_given(statement, given.id) is use.call
        if not isinstance(use.call.func, ast.Attribute) or not (edits or is_training):
            continue
        options = [] if is_training else [f"ref={given.id}"]
        options += [f"max_bin={parameters['max_bin']}"] if "max_bin" in parameters else []
        arguments = [*map(script.of, use.call.args), *map(script.of, use.call.keywords), *options]
        if keyword(use.call, "data_split_mode") is None:
            module = script.of(use.call.func.value)
            edits.append(
                script.replace(use.call, f"{module}.QuantileDMatrix({', '.join(arguments)})")
            )
    what = (
        f"`{given.id}` holds only bins, so it can't be sliced, saved or given to `cv`, and "
        f"the bins' edges may move a little, {_MAY_CHANGE}"
    )
    yield Proposal("Use a QuantileDMatrix", edits, what)


LEARNERS = ("lightgbm", "xgboost")
OTHER_RESULT = (
    Ranked(110, histogram_pool),
    Ranked(120, quantile_matrix),
    Ranked(130, binning_sample),
    Ranked(140, narrower_types),
    Ranked(160, fewer_bins),
)
