"""Replaces the read of a file with a sample of its rows, and counts the real read's cost."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from memguard import sources
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import ReadInChunks
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.model.rule_sets import rule_sets
from memguard.rehearsal.rules import documents, saved_files
from memguard.rehearsal.rules.file_keys import whole_columns, whole_groups
from memguard.sources import Cost, Load, Unsized
from memguard.sources.zip_files import unzipped_whole
from memguard.values import lazy_pandas as pd
from memguard.values import tables

_CHUNKS_TRIED = 6
# Error factors, on top of that of the rows: of a size from a sample, and of an Arrow table's in
# pandas.
_SAMPLED_ERROR, _TO_PANDAS_ERROR = 1.05, 1.1
# The samples of a loop's files share their room with at most this many others.
_MOST_SHARING = 16
# An array with longer rows than this may be sampled along another axis.
_LONG_ROW_BYTES = 64_000
_MESSAGE_LENGTH = 160


def load(call: Call, context: RunContext) -> Any:
    if call.name == "__getitem__" and type(call.receiver).__name__ == "NpzFile":
        call = replace(call, function=type(call.receiver).__getitem__)
    if call.function is json.loads and call.args and context.head_of(call.args[0]):
        return _parsed_head(call, context)
    if not sources.is_reader(call.function):
        return PASS
    source = describe(call, context)
    unzipped = _unzip(call, context)
    value = read(call, context, source)
    if isinstance(value, Rounds):
        context.attach(value, unzipped)
    return value


class _Unzipped:
    """Stands for the contents of a ZIP file, for as long as pandas holds them."""


def _unzip(call: Call, context: RunContext) -> _Unzipped:
    held = _Unzipped()
    if call.library == "pandas" and (sizes := unzipped_whole(call.first_argument(), call.kwargs)):
        packed, size = sizes
        context.ledger.add_unseen(ByteRange.within(size), held)
        # It is unpacked in pieces, which are then joined.
        working = ByteRange.within(packed + size, _SAMPLED_ERROR)
        cause = "pandas unpacks all of a ZIP file before it reads any"
        context.add_working_memory(working, cause, "the archive's directory", size, Evidence.FILE)
    return held


def _parsed_head(call: Call, context: RunContext) -> Any:
    """`json.loads(file.read())` is `json.load(file)`, whose text is counted already."""
    text = context.heads.pop(id(call.args[0]))
    held = context.ledger.drop_unseen(id(call.args[0]))
    loading = replace(call, function=json.load, args=(text,))
    value = read(loading, context, describe(loading, context))
    context.ledger.add_unseen(held, call.args[0])
    return value


def refuse_if_written(call: Call, context: RunContext) -> None:
    """Stop at a read of a file that the cell writes, since the rehearsal hasn't written it."""
    for path in filter(None, map(saved_files.path_of, call.operands() if context.written else ())):
        for written in context.written:
            inside = written.startswith(path + os.sep)
            if inside or path in (written, f"{written}.npy", f"{written}.npz"):
                raise CannotRehearse(saved_files.READS_OWN_WRITE)


def describe(call: Call, context: RunContext) -> Load:
    before = context.meter.settle()
    if isinstance(saved := saved_files.read_back(call, context), Load):
        return saved
    refuse_if_written(call := saved, context)
    loose_before = context.ledger.loose()
    try:
        source: Load = replace(call, function=functools.partial(_source_of, call.function)).run()
        # A buffer that holds only the head of a file.
        buffers = (operand for operand in call.operands() if isinstance(operand, io.IOBase))
        ratio = max(map(context.scaled_shapes.row_ratio, buffers), default=1)
        if ratio > 1:
            source.stand_for(
                min(round(source.rows * ratio), call.kwargs.get("nrows") or sys.maxsize)
            )
        if source.has_sample:
            source.prepare(_sample_rows(source, context))
    except Unsized as reason:
        raise CannotRehearse(str(reason)) from None
    except MemoryError:
        raise
    except Exception as error:
        _note_missing_options(call, context)
        cause = (
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:_MESSAGE_LENGTH]}"
        )
        # The cell may have a handler for it.
        vars(error)["halt"] = CannotRehearse(
            f"the file can't be read ({cause})", final=not context.written
        )
        raise
    # What the source keeps for its samples is no part of the cell.
    context.ledger.add_unseen(before - context.meter.settle(), source)
    context.ledger.set_aside(context.ledger.loose() - loose_before, source)
    for note in source.notes:
        context.log.note(note)
    return source


def _source_of(function: Any, /, *args: Any, **kwargs: Any) -> Load:
    return sources.describe(function, args, kwargs)


def _note_missing_options(call: Call, context: RunContext) -> None:
    from memguard.sources.dialect import missing_options

    is_csv = call.library == "pandas" and call.name in ("read_csv", "read_table") and call.args
    if is_csv and (advice := missing_options(call.args[0], call.kwargs)):
        context.log.note(advice)


def evidence_of(source: Load) -> Evidence:
    return Evidence.FILE if source.from_metadata else Evidence.SAMPLE


def _rows_at_once(source: Load) -> int:
    return min(source.chunk_rows or source.rows, source.rows)


def _sample_rows(source: Load, context: RunContext) -> int:
    sharing = math.prod(min(round(length), _MOST_SHARING) for length in context.loop_lengths)
    return context.scale.rows(_rows_at_once(source), source.row_bytes, sharing=max(sharing, 1))


def read(call: Call, context: RunContext, source: Load, cost: Cost | None = None) -> Any:
    """What the call returns in the rehearsal. ``cost`` replaces the source's own."""
    if not source.has_sample:
        return documents.load(call, context, source, evidence_of(source))
    if (call.library, call.name) == ("numpy", "load") and source.row_bytes > _LONG_ROW_BYTES:
        wide = _wide_array(call, context, source)
        if wide is not None:
            return wide
    if source.chunk_rows is None:
        return sample_of(call, context, source, cost, source.rows)
    return in_chunks(call, context, [source], source.chunk_rows, cost)


def _wide_array(call: Call, context: RunContext, source: Load) -> Any:
    """Sample a few long signals, one to a row, along their length; None for any other array."""
    path = call.argument("file")
    if not isinstance(path, str | os.PathLike) or call.argument("mmap_mode"):
        return None
    mapped = np.load(path, mmap_mode="r")
    if not (axis := tables.long_axis(mapped)):
        return None
    length = mapped.shape[axis]
    context.scale.rows(length, mapped.nbytes / length)
    positions = context.scale.positions(length)
    override = SizeOverride(lambda: tables.take_along(mapped, {axis: positions}), mapped.shape)
    override.working, override.basis = ByteRange(), source.basis
    override.evidence = evidence_of(source)
    return context.measure(call, override)


def in_chunks(
    call: Call, context: RunContext, parts: list[Load], rows: int, cost: Cost | None
) -> Rounds:
    sizes = (
        (source, min(rows, source.rows - start))
        for source in parts
        for start in range(0, max(source.rows, 1), rows)
    )
    varying = _varying_categories(call, context, parts[0])

    def chunk(number: int, source: Load, length: int) -> Any:
        return _with_own_categories(sample_of(call, context, source, cost, length), number, varying)

    chunks = (context.tracing.run(False, chunk, n, *size) for n, size in enumerate(sizes))
    total = sum(max(1, math.ceil(source.rows / rows)) for source in parts)
    return Rounds(chunks, total, total, limit=_CHUNKS_TRIED if total > 2 * _CHUNKS_TRIED else None)


def _varying_categories(call: Call, context: RunContext, source: Load) -> list[Any]:
    key, passes = ("categories", call.site), context.config.passes
    if key not in passes:
        passes[key] = []
        with context.clock.stopped(context.config.seconds), contextlib.suppress(ValueError):
            passes[key] = context.tracing.run_unseen(source.varying_categories)
    return list(passes[key])


def _with_own_categories(chunk: Any, number: int, names: list[Any]) -> Any:
    """Every chunk has the same sample. Where the real ones' categories differ, so must these."""
    for name in names:
        chunk[name] = chunk[name].cat.add_categories([f"only in chunk {number}"])
    return chunk


def sample_of(call: Call, context: RunContext, source: Load, cost: Cost | None, rows: int) -> Any:
    """A sample of ``rows`` of the source's rows."""
    whole = _rows_at_once(source)
    wanted = _sample_rows(source, context)
    if rows < whole:
        wanted = max(1, round(wanted * rows / whole))
    for make in filter(None, (rules.sample_of_file for rules in rule_sets())):
        if (table := make(call, context, source, wanted)) is not PASS:
            return table
    take: Callable[[], Any] = functools.partial(source.sample, wanted)
    if wanted < rows == source.rows and (picked := whole_groups(call, source, context)):
        take, wanted = picked, _sample_rows(source, context)
    error_factor = 1 + source.rows_error
    before, loose_before = context.meter.settle(), context.ledger.loose()
    override = SizeOverride(take, error_factor=error_factor, ratio=1, working=ByteRange())
    override.shape = (rows,) if wanted < rows else ()
    try:
        measured = context.meter.measure(replace(call, args=(), kwargs={}), override)
    except Unsized as reason:
        raise CannotRehearse(str(reason)) from None
    sample, grown = measured.result, measured.after - before
    objects = max(0, context.ledger.loose() - loose_before) if _has_objects(sample) else 0
    if (known := source.result_bytes(sample)) is not None:
        size = known * rows / max(whole, 1)
    else:
        size = grown.best + objects * (rows / max(wanted, 1) - 1)
    rest = ByteRange.within(size - grown.best, error_factor * _SAMPLED_ERROR)
    if objects and rest.best > 0 and rows == source.rows:
        context.ledger.scale_loose(objects, rest + ByteRange.within(objects), rounded=True)
    else:
        _hold(rest, sample, context)
    context.read(cost or source.cost(sample, round(size)), source.basis, size, evidence_of(source))
    context.log.observe(call, sample, *[ReadInChunks()] * (rows < source.rows))
    if isinstance(sample, pd.DataFrame) and wanted < rows == source.rows:
        context.keys.add_origin(sample, source.rows, functools.partial(whole_columns, source))
    return sample


def _has_objects(sample: Any) -> bool:
    return not tables.is_table(sample) or any(p.dtype == object for p in tables.arrays_in(sample))


def _hold(amount: ByteRange, sample: Any, context: RunContext) -> None:
    """Count a correction for as long as the sample's largest buffer lives."""
    owners = [tables.owner_of(part) for part in tables.arrays_in(sample)]
    context.ledger.add_unseen(amount, max(owners, key=lambda owner: owner.nbytes, default=sample))


def _to_pandas(call: Call, context: RunContext) -> Any:
    from memguard.sources.tables import to_pandas

    table, rows = call.receiver, round(context.scaled_shapes.rows_of(call.receiver))
    if not isinstance(table, pa.Table) or rows == len(table) or call.kwargs.get("self_destruct"):
        return PASS
    before = context.meter.settle()
    measured = context.meter.measure(call, SizeOverride(ratio=1, working=ByteRange()))
    size, cost = to_pandas(table, measured.result, rows)
    _hold(
        ByteRange.within(size - (measured.after - before).best, _TO_PANDAS_ERROR),
        measured.result,
        context,
    )
    context.read(cost, "tried on a sample and extended", size)
    context.log.observe(call, measured.result)
    return measured.result


RULES: Rules = [("pyarrow", "to_pandas", _to_pandas)]
