"""Rules for files and folders that the cell opens itself, and for images."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import zipfile
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import Rounds, file_positions, share_read
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.rules import saved_files
from memguard.rehearsal.rules.loads import refuse_if_written
from memguard.sources import Unsized
from memguard.sources.text import open_text

_OPENERS = "io builtins pathlib gzip bz2 lzma codecs"
_HEAD_BYTES = 1_000_000
_LARGEST_SIDE = 512
_MOST_ENTRIES = 50_000
# For the length of a file's contents, going by its head.
_HEAD_ERROR = 1.05
_DECODING_ERROR = 1.5


def _open(call: Call, context: RunContext) -> Any:
    path = call.receiver if call.receiver is not None else call.first_argument()
    if saved_files.is_kept(path, context):
        return saved_files.Reopened(os.fspath(path))
    refuse_if_written(call, context)
    if isinstance(path, int) or (
        os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    ):
        # Reading a pipe or a device would take the data away from the real cell.
        raise CannotRehearse("it reads from a pipe or a device")
    if type(buffer := call.optional_argument("buffering")) is int and buffer > _HEAD_BYTES:
        # A large buffer is only reserved.
        call = call.with_argument("buffering", -1)
    return _followed(call, context)


def _followed(call: Call, context: RunContext) -> Any:
    """Open a file or a member of an archive, whose position will tell how far a loop has got."""
    file = call.run()
    if isinstance(file, io.IOBase) or hasattr(file, "readline"):
        context.open_files[:] = [*(other for other in context.open_files if not other.closed), file]
        # The size of a compressed file takes some unpacking, which is no part of a loop.
        file_positions([file])
    return file


def _read_all(call: Call, context: RunContext) -> Any:
    """Read only the head of a large file, which stands for all of it."""
    file = call.receiver
    if call.name in ("read_text", "read_bytes"):
        mode = "r" if call.name == "read_text" else "rb"
        file = context.call(call.site, file.open, mode, encoding=call.argument("encoding"))
    elif isinstance(file, zipfile.ZipFile):
        file = file.open(*call.args[:1], **call.kwargs)
    elif call.args or isinstance(file, io.StringIO | io.BytesIO):
        return PASS
    before = file_positions([file])
    wanted = round(_HEAD_BYTES * context.config.factor)
    if not before or before[id(file)][1] < 2 * max(_HEAD_BYTES, wanted):
        return PASS
    context.heads.clear()
    text = None
    with contextlib.suppress(Unsized):
        text = open_text(file, None)

    def read() -> Any:
        lines = file.readlines(wanted) if call.name == "readlines" else None
        head = lines or file.read(wanted) + file.readline(wanted)
        if text:
            context.heads[id(head)] = text
        return head

    def shape(head: Any) -> tuple[float]:
        return (len(head) / (share_read(before, file_positions([file])) or 1),)

    size = before[id(file)][1]
    # Text is read as bytes first, and then decoded.
    decoding = size if isinstance(file, io.TextIOBase) else 0
    return SizeOverride(
        read,
        shape,
        _HEAD_ERROR,
        None if call.name == "readlines" else ByteRange.within(decoding),
        basis="the file's size and its head",
        evidence=Evidence.FILE,
        cause="the whole file is read into memory",
    )


def _listing(call: Call, context: RunContext) -> Any:
    """Count a folder's entries, so that a loop over them has a known end."""
    paths = context.meter.unhooked(lambda: list(itertools.islice(call.run(), _MOST_ENTRIES + 1)))
    if len(paths) > _MOST_ENTRIES:
        return PASS
    return Rounds(paths, len(paths), len(paths))


def _pixels(call: Call, context: RunContext) -> Any:
    """Sample a large image's array, by taking every so many pixels of it."""
    image = call.args[0] if call.args else None
    if call.name != "imread" and not type(image).__module__.startswith("PIL."):
        return PASS
    if call.name == "imread" or min(image.size) > _LARGEST_SIDE:  # type: ignore[union-attr]
        whole = call.run()
        step = math.ceil(min(whole.shape[:2]) / _LARGEST_SIDE * 2)
        # Pillow's own copy, and the bytes that it hands over.
        working = ByteRange.within(whole.nbytes * (call.name != "imread") * 2, _DECODING_ERROR)
        return SizeOverride(lambda: whole[::step, ::step].copy(), whole.shape, working=working)
    return PASS


RULES: Rules = [
    ("numpy matplotlib skimage", "array asarray imread", _pixels),
    (_OPENERS, "open", _open),
    ("pathlib glob", "iterdir rglob iglob", _listing),
    ("pathlib", "glob", _listing),
    ("zipfile tarfile", "open extractfile", _followed),
    (f"{_OPENERS} zipfile tarfile", "read readlines read_text read_bytes", _read_all),
]
