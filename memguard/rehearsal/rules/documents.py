"""Samples the tables and long containers in a pickle or a JSON document, as if each were a file."""

from __future__ import annotations

import functools
import io
import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from memguard import sandbox
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.filling import table_bytes
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.model.placeholders import Unopened
from memguard.rehearsal.rules.saved_files import path_of
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.rehearsal.sampling.variables import Whole, large_values, parts_of, rows_of
from memguard.rehearsal.variable_samples import adopt, with_samples
from memguard.sources import Load, Unsized
from memguard.sources.calls import position
from memguard.sources.documents import Document, Effort
from memguard.sources.runs import spread, stretched
from memguard.sources.whole import OpaqueLoad
from memguard.values import tables
from memguard.values.objects import deep_bytes

_ITEMS_READ = 8_192
_ITEMS_MEASURED = 400
# The share of the time to open a document that goes to finding where its long parts end.
_SURVEY_SHARE = 0.7
_MEMORY_SHARE = 0.5
_ITEMS_ERROR, _STATED_ERROR = 1.1, 1.02
_PLAIN = (*tables.CONTAINERS, *tables.TEXT, int, float, np.ndarray)


class _SomeKeys(dict[Any, Any]):
    """A sample of a long dict. It can't tell whether the real one has a key that it lacks."""

    def __missing__(self, key: Any) -> Any:
        return next(iter(self.values()))

    def __contains__(self, key: Any) -> bool:
        if not super().__contains__(key):
            raise CannotRehearse("it looks for a key in a dict of which only a sample was read")
        return True

    def get(self, key: Any, default: Any = None) -> Any:
        return key in self and self[key]


def load(call: Call, context: RunContext, source: Load, evidence: Evidence) -> Any:
    """A value without rows: with samples for its long parts, or else only with its size."""
    before, size = context.meter.settle(), source.result_bytes(None) or 0
    try:
        if not isinstance(source, OpaqueLoad) or source.read is None:
            raise Unsized("it is compressed, or can't be read in parts")
        value, samples = _sample_parts(_open(call, context, source), context)
    except Unsized as reason:
        value, samples = Unopened(f"it uses a file's contents, which weren't sampled: {reason}"), []
    else:
        if source.is_small and not samples and isinstance(value, _PLAIN):
            size = 0
        elif not all(map(tables.is_table, samples)):
            # Their items were measured. The estimate only tells of what else there must be.
            size = 0 if source.is_rough else round(size * (1 - source.rows_error))
    counted = (context.meter.settle() - before).best
    if size > counted:
        rest = ByteRange.within(size, _STATED_ERROR + source.rows_error) - ByteRange.within(counted)
        context.ledger.add_unseen(rest, [*samples, value][0])
    size = round(max(size, counted))
    context.read(source.cost(None, size), source.basis, size, evidence)
    return value


def _open(call: Call, context: RunContext, source: OpaqueLoad) -> Document:
    """Read a document in time of its own. Raises ``Unsized`` where it can't be, for any reason."""
    assert source.read
    file, clock = next(call.operands()), context.clock
    start = position(file) if isinstance(file, io.IOBase) else None
    name = "document", call.site, path_of(file), start, source.row_bytes
    known = context.config.passes.setdefault(name, {})
    if "failure" in known:
        raise Unsized(known["failure"])
    # A loop goes by the time that its rounds take.
    with clock.stopped(context.config.seconds) if not context.loop_lengths else nullcontext():
        read = functools.partial(source.read, _effort(context, known))
        try:
            document: Document = context.tracing.run(source.is_small, context.meter.unhooked, read)
            if document.cut.keys() - set(map(id, _long_parts(_content(document.value)))):
                raise Unsized("its long lists lie too deep")
        except Exception as error:
            known["failure"] = str(error) if isinstance(error, Unsized) else repr(error)[:80]
            raise Unsized(known["failure"]) from None
    if start is not None and document.end is not None:
        file.seek(document.end)
    return document


def _effort(context: RunContext, surveys: dict[Any, Any]) -> Effort:
    config, clock = context.config, context.clock
    began = clock.spent()
    # In a loop it is the run's own time, of which some must be left.
    seconds = (clock.deadline - clock.now()) / 2 if context.loop_lengths else config.seconds

    def check() -> None:
        if clock.spent() > began + seconds:
            raise Unsized("it takes too long to open; `--rehearse` allows more")
        if sandbox.has_taken(_MEMORY_SHARE):
            raise Unsized("it takes too much memory to open")

    return Effort(
        math.ceil(_ITEMS_READ * config.factor),
        int(config.memory * _MEMORY_SHARE),
        lambda: clock.spent() > began + seconds * _SURVEY_SHARE,
        check,
        surveys,
    )


def _content(value: Any) -> Any:
    """`np.save` wraps anything but an array in one without axes."""
    return value[()] if type(value) is np.ndarray and not value.shape else value


def _long_parts(value: Any, depth: int = 0) -> Iterator[Any]:
    if parts := parts_of(value, depth):
        for part in parts.values():
            yield from _long_parts(part, depth + 1)
    elif isinstance(value, dict | list):
        yield from [value] * bool(value)
    else:
        yield from large_values(value, depth)


def _sample_parts(document: Document, context: RunContext) -> tuple[Any, list[Any]]:
    """The value with samples in place of its long parts, and those, each counted as its whole."""
    value, content = document.value, _content(document.value)
    parts = list({id(part): part for part in _long_parts(content)}.values())
    lengths = {id(part): _full_length(part, document) for part in parts}
    sharing = len({*lengths.values()}) // 6 + 1 + len(parts) // 16 + len(context.loop_lengths)
    samples = {}
    # The widest of each length decides how many rows the samples have.
    for part in sorted(parts, key=lambda part: (-lengths[id(part)], -tables.shallow_bytes(part))):
        take = _of_table if tables.is_table(part) else _of_items
        if (sample := take(part, lengths[id(part)], document, sharing, context)) is not part:
            samples[id(part)] = sample
    taken = list(samples.values())
    if content is value:
        return with_samples(value, samples), taken
    value[()] = with_samples(content, samples)
    return value, taken


def _full_length(part: Any, document: Document) -> int:
    length = (tables.shape_of(part) or (0,))[tables.long_axis(part)]
    return length + document.cut.get(id(part), (None, 0))[1]


def _positions(present: int, length: int, context: RunContext) -> tables.Array:
    """The rows to take of those that are present, which may be only some of the real ones."""
    positions = context.scale.positions(length)
    return positions if present == length else stretched(present, len(positions))


def _of_table(
    table: Any, length: int, document: Document, sharing: int, context: RunContext
) -> Any:
    axis, shape = tables.long_axis(table), list(tables.shape_of(table) or ())
    row_bytes = tables.shallow_bytes(table) / max(shape[axis], 1)
    if context.scale.rows(length, row_bytes, sharing=sharing) == length == shape[axis]:
        is_mapped = any(not part.flags.writeable for part in tables.arrays_in(table))
        return tables.take_rows(table, tables.all_rows(table)) if is_mapped else table
    positions = _positions(shape[axis], length, context)
    context.ledger.close_pool()
    if axis:
        sample = tables.take_along(table, {axis: positions})
    else:
        sample = tables.take_rows(table, positions)
    shape[axis] = length
    read = functools.partial(_rows, table) if document.has_real_columns else None
    adopt(sample, Whole(tuple(shape), 1, pinned=False), read, context)
    return sample


def _rows(table: Any, rows: slice, labels: Any) -> list[Any]:
    return [rows_of(table, rows, labels)]


def _of_items(
    items: Any, length: int, document: Document, sharing: int, context: RunContext
) -> Any:
    is_cut, is_dict = length > len(items), isinstance(items, dict)
    if is_dict and not is_cut:
        return items
    each = _item_bytes(items)
    rows = context.scale.rows(length, each, sharing=sharing)
    if rows == length and not is_cut:
        return items
    if is_dict:
        kind = type(items)
        bases = (_SomeKeys,) if kind is dict else (_SomeKeys, kind)
        sample = type(kind.__name__, bases, {"__module__": kind.__module__})()
        for key, item in itertools.islice(items.items(), rows):
            sample[key] = item
    else:
        sample = tables.take_rows(items, _positions(len(items), length, context))
    error_factor = 1 + document.cut.get(id(items), (None, 0, 0))[2]
    context.scaled_shapes.remember(sample, ScaledShape((len(sample),), (length,), error_factor))
    size = each * length + (table_bytes(items, length) or 8 * length)
    context.ledger.add_unseen(ByteRange.within(size, error_factor * _ITEMS_ERROR), sample)
    return sample


def _item_bytes(items: Any) -> float:
    """The mean size of the items of a list or dict, but for what they share."""
    pairs = list(items.items()) if isinstance(items, dict) else None
    some = spread(pairs or items, _ITEMS_MEASURED)
    seen: set[int] = set()
    sizes = [sum(_bytes_of(part, seen) for part in (item if pairs else [item])) for item in some]
    # The first items pay for what is shared.
    later = sizes[len(sizes) // 4 :]
    return sum(later) / len(later)


def _bytes_of(item: Any, seen: set[int]) -> int:
    attributes = None if isinstance(item, _PLAIN) else getattr(item, "__dict__", None)
    return deep_bytes(item, seen) + (deep_bytes(attributes, seen) if attributes else 0)
