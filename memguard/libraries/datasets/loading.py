"""Sizes `load_dataset` and `load_from_disk`, without the network and without writing a cache."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from memguard.libraries.datasets import compat
from memguard.libraries.datasets.samples import MAPPED, Source, row_bytes, sample_of
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.rules.loads import refuse_if_written
from memguard.sources import Unsized
from memguard.sources.calls import bind

# The arguments of `load_dataset` that its builder doesn't take.
_AFTER_BUILDING = (
    "split", "keep_in_memory", "streaming", "num_proc", "verification_mode", "save_infos",
    "trust_remote_code",
)  # fmt: skip
_REUSING = (None, "reuse_dataset_if_exists")
_DOWNLOAD = "it would download the data set"
_SAMPLING_SECONDS = 2


def load_from_disk(call: Call, context: RunContext) -> Any:
    refuse_if_written(call, context)
    opened = call.with_argument("keep_in_memory", False).run()
    return _opened(opened, context, in_memory=bool(call.argument("keep_in_memory")))


def load_dataset(call: Call, context: RunContext) -> Any:
    given = bind(call.function, call.args, call.kwargs)
    split, in_memory = given.get("split"), bool(given.get("keep_in_memory"))
    if given.get("streaming"):
        raise CannotRehearse("a rehearsal doesn't follow a streamed data set")
    mode = given.get("download_mode")
    options = {name: value for name, value in given.items() if name not in _AFTER_BUILDING}
    with trials.apart(context), context.clock.stopped(_SAMPLING_SECONDS):
        builder = context.tracing.run(False, _builder, call, options, context)
        is_cached = os.path.isdir(builder.cache_dir) and getattr(mode, "value", mode) in _REUSING
        opened = builder.as_dataset(split) if is_cached else None
    if opened is not None:
        return _opened(opened, context, in_memory=in_memory)
    if (given.get("num_proc") or 1) > 1:
        raise CannotRehearse("it converts the files in processes of its own")
    return _converted(builder, split, context, in_memory=in_memory)


def _builder(call: Call, options: dict[str, Any], context: RunContext) -> Any:
    """The builder, which has found the files and looked in the cache."""
    files = [name for name in _leaves(options.get("data_files")) if name]
    if any("://" in str(name) for name in files):
        raise CannotRehearse(_DOWNLOAD)
    refuse_if_written(replace(call, args=(*files, options["path"]), kwargs=options), context)
    build = sys.modules["datasets"].load_dataset_builder
    try:
        with compat.offline():
            return replace(call, function=build, args=(), kwargs=options).run()
    except ConnectionError:
        raise CannotRehearse(_DOWNLOAD) from None
    except ValueError as error:
        # The cache has another configuration of it.
        if "Couldn't find cache" in str(error):
            raise CannotRehearse(_DOWNLOAD) from None
        raise


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return [value]


def _each(loaded: Any, change: Callable[[Any], Any]) -> Any:
    """The same form, be it one split or a list or dict of them, with each split changed."""
    if isinstance(loaded, dict):
        changed = {name: change(split) for name, split in loaded.items()}
        return sys.modules["datasets"].DatasetDict(changed)
    return list(map(change, loaded)) if isinstance(loaded, list | tuple) else change(loaded)


def _opened(opened: Any, context: RunContext, *, in_memory: bool) -> Any:
    context.add_working_memory(ByteRange(), "", MAPPED)
    if not in_memory:
        return opened
    return _each(opened, lambda split: _in_memory(split, len(split), split.data.nbytes, context))


def _in_memory(rows: Any, length: float, size: float, context: RunContext) -> Any:
    sample = sample_of(Source(rows, length, on_disk=False), context)
    context.ledger.add_unseen(ByteRange.within(size, 1.1), sample)
    context.add_working_memory(
        ByteRange(), "`keep_in_memory` reads every file", "the files' sizes", size
    )
    return sample


def _converted(builder: Any, split: Any, context: RunContext, *, in_memory: bool) -> Any:
    """Samples of the splits, where the files aren't in the cache yet."""
    # Only now, since it imports pandas' readers.
    from memguard.libraries.datasets import conversions

    if not builder.config.data_files:
        raise CannotRehearse(_DOWNLOAD)
    try:
        with trials.apart(context), context.clock.stopped(_SAMPLING_SECONDS):
            splits = {
                str(name): context.tracing.run(
                    False, conversions.convert, builder.name, builder.config, files
                )
                for name, files in builder.config.data_files.items()
            }
    except Unsized as reason:
        raise CannotRehearse(str(reason)) from None
    cost = conversions.cost_of(builder.name, list(splits.values()))
    context.read(cost, "the files' sizes and a sample of rows", 0)

    def sample(wanted: Any) -> Any:
        parts = compat.parts_of(wanted, {name: round(each.rows) for name, each in splits.items()})
        with trials.apart(context):
            table = pa.concat_tables(
                (splits[name].sample[:length] for name, length in parts),
                promote_options="permissive",
            )
            rows = compat.dataset_of(table, builder.info.features)
        length = sum(length for _, length in parts)
        if in_memory:
            return _in_memory(rows, length, row_bytes(rows) * length, context)
        return sample_of(Source(rows, length, on_disk=True), context)

    return _each({name: name for name in splits} if split is None else split, sample)
