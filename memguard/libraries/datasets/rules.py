"""Sizes the calls on Hugging Face datasets: some only rearrange mapped rows, some load them."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.libraries.arrow.rules import with_full_columns
from memguard.libraries.datasets import compat, loading
from memguard.libraries.datasets.maps import map_or_filter
from memguard.libraries.datasets.samples import (
    MAPPED,
    Source,
    arrow_source,
    kind_of,
    row_bytes,
    sample_of,
    sampled,
    some_rows,
    source_of,
    stand_for,
    texts_of,
)
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds, lengths_of
from memguard.rehearsal.loops.trials import TrialItems
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, SizeOverride
from memguard.rehearsal.model.details import BatchedMap
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.rule_sets import RuleSet, WorkerCosts
from memguard.rehearsal.model.scaled_numbers import at_full_size, scaled
from memguard.rehearsal.rules.adapter_failures import checked
from memguard.words import count, names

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
# An index for each row, as a NumPy array and as Arrow.
_INDEX_BYTES, _INDEX_COPIES = 8, 3
# A save takes a fixed part, and some copies of a batch of rows.
_SAVE_BYTES, _SAVE_COPIES, _SAVE_ROWS = 10e6, 3, 1000
_IMPORT_BYTES = 85e6


@checked
def perform(call: Call, context: RunContext) -> Any:
    if call.library != "datasets" and not any(map(kind_of, call.operands())):
        return PASS
    kind = kind_of(call.receiver)
    if kind == "DatasetDict":
        return _for_each_split(call, context)
    given = [sampled(value, context) for value in call.args]
    if call.library != "datasets":
        changed = any(new is not old for new, old in zip(given, call.args, strict=True))
        return context.call(call.site, call.function, *given, **call.kwargs) if changed else PASS
    if kind in ("Dataset", "Column"):
        sample = sampled(call.receiver, context)
        is_operator = bool(call.args) and call.args[0] is call.receiver
        on_sample = replace(call, receiver=sample) if is_operator else call.on(sample)
        return _on_dataset(replace(on_sample, args=tuple(given)), context, call.receiver)
    if call.name in _DESCRIBING or call.module.startswith("datasets.features"):
        return call.run()
    if call.name in _MAKING:
        return _made(call, context)
    if call.name == "load_from_disk":
        return loading.load_from_disk(call, context)
    if call.name == "concatenate_datasets" and not call.kwargs.get("axis"):
        return _concatenated(call, context)
    if call.name == "load_dataset":
        return loading.load_dataset(call, context)
    return PASS


def _converted(call: Call, context: RunContext) -> Any:
    """Note that a frame or an array is made by going through a dataset's rows."""
    details = arrow_source(call.args[0]) if call.args else []
    return SizeOverride(details=details) if details else PASS


def _for_each_split(call: Call, context: RunContext) -> Any:
    splits = call.receiver
    if call.name == "__getattr__" or call.name in vars(dict):
        return call.run()
    options = dict(call.kwargs)
    cache_files = options.pop("cache_file_names", None) or {}
    results = {}
    for name, split in splits.items():
        if not hasattr(split, call.name):
            raise CannotTell
        own = {"cache_file_name": cache_files[name]} if name in cache_files else {}
        method = getattr(split, call.name)
        results[name] = context.call(call.site, method, *call.args, **options, **own)
    place = context.sites[call.site]
    seen = context.log.findings.observations.get((place.home, place.span))
    if seen and (mapped := seen.detail(BatchedMap)):
        mapped.over_splits, mapped.state_by_shards = True, {}
    return type(splits)(results) if all(map(kind_of, results.values())) else None


def _on_dataset(call: Call, context: RunContext, original: Any) -> Any:
    sample, name = call.receiver, call.name
    if name in _TAKING:
        return _taken(call, context)
    if kind_of(sample) != "Dataset":
        return PASS
    source = source_of(sample)
    if name in ("map", "filter"):
        return map_or_filter(call, context)
    if name == "__getattr__":
        length = scaled(len(sample), source.length)
        known = {"num_rows": length, "shape": (length, sample.num_columns)}
        if call.args[1] in compat.TABLE_ATTRIBUTES:
            raise CannotRehearse("it works on the data set's own Arrow table")
        return known.get(call.args[1]) or call.run()
    if name in _RELABELLING:
        return stand_for(call.run(), replace(source, rows=call.on(source.rows).run()), context)
    if name in _FORMATTING:
        for dataset in {id(each): each for each in (original, sample, source.rows)}.values():
            call.on(dataset).run()
        return None
    if name in _SAVING:
        return _saved(call, context)
    if name == "iter":
        size = call.argument("batch_size")
        batches = (context.call(call.site, _head, sample, size) for _ in range(len(sample)))
        return Rounds(batches, None, source.length / at_full_size(size))
    return _rearranged(call, context, source)


def _head(sample: Any, size: int) -> Any:
    return sample[:size]


def _rearranged(call: Call, context: RunContext, source: Source) -> Any:
    """Size a choice or an order of rows, which is kept as an index into the same table."""
    rows = source.length
    first = at_full_size(call.optional_argument(("num_shards", "n")))

    def part(length: float, *, indexed: bool) -> Any:
        sample = sample_of(replace(source, length=max(1, round(length))), context)
        if indexed and not source.on_disk:
            context.ledger.add_unseen(ByteRange.within(length * _INDEX_BYTES, 1.5), sample)
        passing = ByteRange.within(length * indexed * _INDEX_BYTES * _INDEX_COPIES, 2)
        context.add_working_memory(passing, f"an index of {count(length)} rows", MAPPED)
        return sample

    match call.name:
        case "shuffle":
            return part(rows, indexed=True)
        case "select":
            chosen = call.argument("indices")
            length = lengths_of(chosen, context.scaled_shapes)[1]
            return part(length, indexed=type(chosen) is not range) if length else PASS
        case "shard" if first:
            return part(rows / first, indexed=False)
        case "take" | "skip" if first is not None:
            return part(min(first, rows) if call.name == "take" else rows - first, indexed=False)
        case "train_test_split":
            test, train = call.argument("test_size"), call.argument("train_size")
            size = at_full_size(test or train or 0.25)
            size = size * rows if size < 1 else size
            sizes = (size, rows - size) if train and not test else (rows - size, size)
            parts = (part(length, indexed=True) for length in sizes)
            return sys.modules["datasets"].DatasetDict(zip(("train", "test"), parts, strict=True))
    return PASS


def _taken(call: Call, context: RunContext) -> Any:
    """Size the taking of rows or columns as Python objects, arrays or a frame."""
    sample, key = call.receiver, call.args[-1] if call.name == "__getitem__" else slice(None)
    scaled_shape = context.scaled_shapes.of(sample)
    rows = scaled_shape.full[0] if scaled_shape else len(sample)
    if call.kwargs.get("batched"):
        return PASS
    if isinstance(key, int | np.integer):
        return sample[int(key) % max(len(sample), 1)]
    if isinstance(key, str) and kind_of(column := call.run()) == "Column":
        return sampled(column, context)
    wanted: float = rows
    if isinstance(key, slice):
        wanted = len(range(round(rows))[slice(*map(at_full_size, (key.start, key.stop, key.step)))])
    elif not isinstance(key, str):
        wanted = lengths_of(key, context.scaled_shapes)[1] or 0
    taken = len(sample) if wanted == rows else min(round(wanted), len(sample))
    if call.name == "__getitem__" and not isinstance(key, str):
        call = replace(call, args=(sample, slice(taken)))
    cause = f"{count(wanted)} mapped rows are taken into memory"
    ratio = wanted / max(taken, 1)
    details = arrow_source(sample, key if isinstance(key, str) else None) if wanted == rows else []
    override = SizeOverride(shape=(wanted,), ratio=ratio, cause=cause, details=details)
    return with_full_columns(context.measure(call, override), wanted, context)


def _made(call: Call, context: RunContext) -> Any:
    result = context.measure(call)
    ratio = context.scaled_shapes.row_ratio(result)
    if isinstance(columns := call.optional_argument("mapping"), dict):
        ratio = max(map(context.scaled_shapes.row_ratio, columns.values()), default=1)
    rows = some_rows(result, np.arange(len(result)))
    return stand_for(result, Source(rows, len(result) * ratio, on_disk=False), context)


def _concatenated(call: Call, context: RunContext) -> Any:
    parts = call.argument("dsets")
    samples = [sampled(part, context) for part in parts]
    sources = [source_of(sample) for sample in samples]
    length = sum(source.length for source in sources) * context.scaled_shapes.row_ratio(parts)
    rows = call.with_argument("dsets", samples[:8]).run()
    joined = sample_of(Source(rows, length, all(source.on_disk for source in sources)), context)
    # It holds the parts' tables, and copies nothing.
    for holder in (parts, *samples):
        context.ledger.hand_on_unseen(holder, joined)
    context.add_working_memory(ByteRange(), "", MAPPED)
    return joined


def _saved(call: Call, context: RunContext) -> None:
    if call.args and isinstance(call.args[0], str | os.PathLike):
        context.written.add(os.path.abspath(call.args[0]))
    batch = row_bytes(call.receiver) * min(_SAVE_ROWS, source_of(call.receiver).length)
    need = ByteRange.within(_SAVE_BYTES + _SAVE_COPIES * batch, 2)
    context.add_working_memory(need, "the rows are saved in batches", "a save, which is not made")


def _real_items(iterable: Any) -> Any:
    iterable = iterable.source if kind_of(iterable) == "Column" else iterable
    if kind_of(iterable) != "Dataset":
        return PASS
    rows = source_of(iterable).rows
    return TrialItems(len(rows), math.inf, repr, lambda at: texts_of(rows, at)).batches


RULE_SET = RuleSet(
    [("pandas", "DataFrame", _converted), ("numpy", "array asarray", _converted)],
    perform=perform,
    real_items=_real_items,
    in_workers=WorkerCosts("datasets", _IMPORT_BYTES),
)
