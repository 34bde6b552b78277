"""Rules for XML: a tree of a file's first records stands for the tree of all of them."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.rules import loads
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sources import Unsized
from memguard.sources.calls import is_path
from memguard.sources.text import SmallReads, open_text

_HEAD_BYTES, _FED_BYTES = 600_000, 256
# How far a file's first records are taken to be from the rest.
_HEAD_ERROR = 1.15
# A search that finds less than this share of the records has found something that doesn't repeat.
_LEAST_SHARE = 0.02


def _parse(call: Call, context: RunContext) -> Any:
    from memguard.sources import xml_text

    is_frame, is_text = call.name == "read_xml", call.name in ("XML", "fromstring")
    if not call.args or call.receiver is not None:
        return PASS
    loads.refuse_if_written(call, context)
    try:
        text = context.head_of(call.args[0]) if is_text else None
        if not is_text:
            compression = call.kwargs.get("compression", "infer") if is_frame else None
            text = open_text(call.args[0], compression)
        if text is None or text.size < 2 * _HEAD_BYTES:
            return PASS
        data, records = xml_text.first_records(text, round(_HEAD_BYTES * context.config.factor))
    except Unsized as reason:
        raise CannotRehearse(str(reason)) from None
    ratio = text.size / len(data)
    short = replace(call, args=(data if is_text else io.BytesIO(data), *call.args[1:]))
    override = SizeOverride(short.run, error_factor=_HEAD_ERROR, ratio=ratio)
    override.basis = "the file's size and its first records"
    override.cause = "the whole file becomes a tree of elements"
    if is_frame:
        short.kwargs.pop("compression", None)
        override.shape = lambda frame: (len(frame) * ratio,)
        if call.kwargs.get("parser", "lxml") == "lxml":
            tree = xml_text.lxml_tree_bytes(data) * ratio
            override.extra_working = ByteRange.within(tree, _HEAD_ERROR)
        return override
    if call.library == "lxml":
        # A sample of its tree is too small to show in resident memory.
        with context.ledger.untraced.left_out():
            tree = short.run()
        size = ByteRange.within(xml_text.lxml_tree_bytes(data) * ratio, _HEAD_ERROR)
        # Any element keeps the whole tree alive. A loop is taken to let go of each round's.
        context.ledger.add_unseen(size, tree if context.loop_lengths else None)
        context.add_working_memory(ByteRange(), override.cause, override.basis, size.best)
    else:
        # The parser's own buffers don't grow.
        override.working = ByteRange.within(len(data))
        tree = context.measure(call, override)
    shape = ScaledShape((records,), (records * ratio,), _HEAD_ERROR, carried=True)
    context.scaled_shapes.remember(tree, shape)
    return tree


def _descend(call: Call, context: RunContext) -> Any:
    """Pass a tree's shape on to an element that holds its records, and to what a search finds."""
    shape = context.scaled_shapes.of(call.receiver)
    if shape is None:
        return PASS
    found = call.run()
    if call.name in ("getroot", "find", "__getitem__") and not isinstance(found, list):
        if found is not None and sum(1 for _ in found.iter()) > shape.sample[0] / 2:
            if len(found) > shape.sample[0] / 2:
                shape = replace(shape, sample=(len(found),), full=(len(found) * shape.row_ratio,))
            context.scaled_shapes.remember(found, shape)
        return found
    items = list(found)
    ratio = shape.row_ratio if len(items) > max(1, shape.sample[0] * _LEAST_SHARE) else 1
    if not isinstance(found, list):
        return Rounds(items, len(items), len(items) * ratio)
    context.scaled_shapes.remember(found, ScaledShape((len(found),), (len(found) * ratio,)))
    return found


def _iterparse(call: Call, context: RunContext) -> Any:
    """Feed the parser in small pieces, so that the file's position follows a loop's rounds."""
    file = call.first_argument()
    if is_path(file):
        file = context.call(call.site, open, file, "rb")
    if not call.args or isinstance(file, io.TextIOBase):
        return PASS
    return replace(call, args=(SmallReads(file, _FED_BYTES), *call.args[1:])).run()


RULES: Rules = [
    ("xml lxml", "parse XML fromstring", _parse),
    ("pandas", "read_xml", _parse),
    ("xml lxml", "getroot find __getitem__ iter findall iterfind", _descend),
    ("xml lxml", "iterparse", _iterparse),
]
