"""Hugging Face datasets: what only rearranges mapped rows, and what takes them into memory."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import shape_of
from memguard.rehearsal.calls import PASS, Call, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.numbers import at_full_size, scaled
from memguard.rehearsal.repeats.rounds import Rounds, lengths_of
from memguard.rehearsal.rules.dataset_maps import map_or_filter
from memguard.rehearsal.rules.loads import refuse_if_written
from memguard.rehearsal.samples.dataset_models import (
    Source,
    kind_of,
    model_of,
    modelled,
    row_bytes,
    some_rows,
    source_of,
    stand_for,
)
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, names

_RELABELLING = names(
    "remove_columns rename_column rename_columns select_columns with_format with_transform flatten"
)
_FORMATTING = names("set_format reset_format set_transform")
_SAVING = names("save_to_disk to_parquet to_csv to_json")
_TAKING = names("to_pandas to_dict to_list __getitem__")
_MAKING = names("from_pandas from_dict from_list")
_DESCRIBING = names(
    "Features Value Sequence List LargeList ClassLabel Array2D Array3D DatasetDict disable_caching "
    "enable_caching disable_progress_bar disable_progress_bars int2str str2int"
)
_MAPPED = "its rows stay in mapped files"
# An index for each row, as a NumPy array and as Arrow.
_INDEX_BYTES = 8


def perform(call: Call, stage: Stage) -> Any:
    if call.library != "datasets" and not any(map(kind_of, call.operands())):
        return PASS
    kind = kind_of(call.receiver)
    if kind == "DatasetDict":
        return _for_each_split(call, stage)
    given = [modelled(value, stage) for value in call.args]
    if call.library != "datasets":
        changed = any(new is not old for new, old in zip(given, call.args, strict=True))
        return stage.call(call.site, call.function, *given, **call.kwargs) if changed else PASS
    if kind in ("Dataset", "Column"):
        model = modelled(call.receiver, stage)
        is_operator = bool(call.args) and call.args[0] is call.receiver
        on_model = replace(call, receiver=model) if is_operator else call.on(model)
        return _on_dataset(replace(on_model, args=tuple(given)), stage, call.receiver)
    if call.name in _DESCRIBING or call.module.startswith("datasets.features"):
        return call.run()
    if call.name in _MAKING:
        return _made(call, stage)
    if call.name == "load_from_disk":
        return _opened(call, stage)
    if call.name == "concatenate_datasets" and not call.kwargs.get("axis"):
        return _concatenated(call, stage)
    if call.name == "load_dataset":
        raise Halt("it may download or convert the data set")
    return PASS


def _for_each_split(call: Call, stage: Stage) -> Any:
    splits = call.receiver
    if call.name in ("keys", "values", "items", "get", "pop", "__getattr__"):
        return call.run()
    results = {
        name: stage.call(call.site, getattr(split, call.name), *call.args, **call.kwargs)
        for name, split in splits.items()
    }
    place = stage.sites[call.site]
    if seen := stage.log.findings.sightings.get((place.home, place.span)):
        seen.facts.update(splits=True, state_by_shards=None)
    return type(splits)(results) if all(map(kind_of, results.values())) else None


def _on_dataset(call: Call, stage: Stage, original: Any) -> Any:
    model, name = call.receiver, call.name
    if name in _TAKING:
        return _taken(call, stage)
    if kind_of(model) != "Dataset":
        return PASS
    source = source_of(model)
    if name in ("map", "filter"):
        return map_or_filter(call, stage)
    if name == "__getattr__":
        length = scaled(len(model), source.length)
        known = {"num_rows": length, "shape": (length, model.num_columns)}
        if call.args[1] in ("data", "_data"):
            raise Halt("it works on the data set's own Arrow table")
        return known.get(call.args[1]) or call.run()
    if name in _RELABELLING:
        return stand_for(call.run(), replace(source, rows=call.on(source.rows).run()), stage)
    if name in _FORMATTING:
        for dataset in {id(each): each for each in (original, model, source.rows)}.values():
            call.on(dataset).run()
        return None
    if name in _SAVING:
        return _saved(call, stage)
    if name == "iter":
        size = call.argument(0, "batch_size")
        batches = (stage.call(call.site, _head, model, size) for _ in range(len(model)))
        return Rounds(batches, None, source.length / at_full_size(size))
    return _rearranged(call, stage, source)


def _head(model: Any, size: int) -> Any:
    return model[:size]


def _rearranged(call: Call, stage: Stage, source: Source) -> Any:
    """Other rows, or another order, which are kept as an index into the same table."""
    rows, first = source.length, at_full_size(call.args[0]) if call.args else None

    def part(length: float, *, indexed: bool) -> Any:
        model = model_of(replace(source, length=max(1, round(length))), stage)
        if indexed and not source.on_disk:
            stage.ledger.add_unseen(Amount.within(length * _INDEX_BYTES, 1.5), model)
        passing = Amount.within(length * indexed * _INDEX_BYTES * 3, 2)
        stage.use_briefly(passing, f"an index of {count(length)} rows", _MAPPED)
        return model

    match call.name:
        case "shuffle":
            return part(rows, indexed=True)
        case "select":
            chosen = call.argument(0, "indices")
            length = lengths_of(chosen, stage.extents)[1]
            return part(length, indexed=type(chosen) is not range) if length else PASS
        case "shard":
            return part(rows / (first or at_full_size(call.kwargs["num_shards"])), indexed=False)
        case "take" | "skip" if first is not None:
            return part(min(first, rows) if call.name == "take" else rows - first, indexed=False)
        case "train_test_split":
            test, train = call.argument(0, "test_size"), call.argument(1, "train_size")
            size = at_full_size(test or train or 0.25)
            size = size * rows if size < 1 else size
            sizes = (size, rows - size) if train and not test else (rows - size, size)
            parts = (part(length, indexed=True) for length in sizes)
            return sys.modules["datasets"].DatasetDict(zip(("train", "test"), parts, strict=True))
    return PASS


def _taken(call: Call, stage: Stage) -> Any:
    """Rows or columns as Python objects, arrays or a frame."""
    model, key = call.receiver, call.args[-1] if call.name == "__getitem__" else slice(None)
    extent = stage.extents.of(model)
    rows = extent.full[0] if extent else len(model)
    if call.kwargs.get("batched"):
        return PASS
    if isinstance(key, int | np.integer):
        return model[int(key) % max(len(model), 1)]
    if isinstance(key, str) and kind_of(column := model[key]) == "Column":
        return modelled(column, stage)
    wanted: float = rows
    if isinstance(key, slice):
        wanted = len(range(round(rows))[slice(*map(at_full_size, (key.start, key.stop, key.step)))])
    elif not isinstance(key, str):
        wanted = lengths_of(key, stage.extents)[1] or 0
    taken = len(model) if wanted == rows else min(round(wanted), len(model))
    if call.name == "__getitem__" and not isinstance(key, str):
        call = replace(call, args=(model, slice(taken)))
    cause = f"{count(wanted)} mapped rows are taken into memory"
    ratio = wanted / max(taken, 1)
    result = stage.measure(call, Ruling(shape=(wanted,), ratio=ratio, cause=cause))
    for column in result.values() if isinstance(result, dict) else ():
        if shape := shape_of(column):
            stage.extents.remember(column, Extent(shape, (wanted, *shape[1:])))
    return result


def _made(call: Call, stage: Stage) -> Any:
    result = stage.measure(call)
    ratio = stage.extents.row_ratio(result)
    if isinstance(columns := call.args[0], dict):
        ratio = max(map(stage.extents.row_ratio, columns.values()), default=1)
    rows = some_rows(result, np.arange(len(result)))
    return stand_for(result, Source(rows, len(result) * ratio, on_disk=False), stage)


def _opened(call: Call, stage: Stage) -> Any:
    refuse_if_written(call, stage)
    opened = call.with_argument(1, "keep_in_memory", False).run()
    stage.use_briefly(Amount(), "", _MAPPED)
    if not call.argument(1, "keep_in_memory"):
        return opened

    def in_memory(dataset: Any) -> Any:
        model = model_of(Source(dataset, len(dataset), on_disk=False), stage)
        size = dataset.data.nbytes
        stage.ledger.add_unseen(Amount.within(size, 1.1), model)
        stage.use_briefly(Amount(), "`keep_in_memory` reads every file", "the files' sizes", size)
        return model

    if kind_of(opened) == "Dataset":
        return in_memory(opened)
    return type(opened)({name: in_memory(split) for name, split in opened.items()})


def _concatenated(call: Call, stage: Stage) -> Any:
    parts = call.argument(0, "dsets")
    models = [modelled(part, stage) for part in parts]
    sources = [source_of(model) for model in models]
    length = sum(source.length for source in sources) * stage.extents.row_ratio(parts)
    rows = call.with_argument(0, "dsets", models[:8]).run()
    joined = model_of(Source(rows, length, all(source.on_disk for source in sources)), stage)
    # It holds the parts' tables, and copies nothing.
    for holder in (parts, *models):
        stage.ledger.hand_on_unseen(holder, joined)
    stage.use_briefly(Amount(), "", _MAPPED)
    return joined


def _saved(call: Call, stage: Stage) -> None:
    if call.args and isinstance(call.args[0], str | os.PathLike):
        stage.written.add(os.path.abspath(call.args[0]))
    batch = row_bytes(call.receiver) * min(1000, source_of(call.receiver).length)
    need = Amount.within(10e6 + 3 * batch, 2)
    stage.use_briefly(need, "the rows are saved in batches", "a save, which is not made")
