"""Files that the cell opens itself, and images."""

from __future__ import annotations

import io
import itertools
import math
import os
from typing import Any

from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Evidence, Halt
from memguard.rehearsal.repeats.rounds import Rounds, file_positions, share_read
from memguard.rehearsal.rules.loads import refuse_if_written
from memguard.rehearsal.stage import Stage

_OPENERS = "io builtins pathlib gzip bz2 lzma codecs"
_HEAD_BYTES = 1_000_000
_LARGEST_SIDE = 512
_MOST_ENTRIES = 50_000


def opens_for_reading(call: Call) -> bool:
    """Writing modes never get this far: they are given a sink."""
    reading = call.name in (
        "open",
        "read_text",
        "read_bytes",
        "read",
        "readline",
        "readlines",
        "close",
    )
    return (reading and call.library in _OPENERS.split()) or call.library == "tqdm"


def _open(call: Call, stage: Stage) -> Any:
    refuse_if_written(call, stage)
    path = call.receiver if call.receiver is not None else call.argument(0, "file")
    if isinstance(path, int) or (
        os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    ):
        # Reading a pipe or a device would take the data away from the real cell.
        raise Halt("it reads from a pipe or a device")
    position = 2 if call.receiver is None else 1
    if type(buffer := call.argument(position, "buffering")) is int and buffer > _HEAD_BYTES:
        # A large buffer is only reserved.
        call = call.with_argument(position, "buffering", -1)
    file = call.run()
    stage.open_files[:] = [*(other for other in stage.open_files if not other.closed), file]
    return file


def _read_all(call: Call, stage: Stage) -> Any:
    """The head of a large file stands for all of it."""
    file = call.receiver
    if call.name in ("read_text", "read_bytes"):
        mode = "r" if call.name == "read_text" else "rb"
        file = stage.call(call.site, file.open, mode, encoding=call.argument(0, "encoding"))
    elif call.args or isinstance(file, io.StringIO | io.BytesIO):
        return PASS
    before = file_positions([file])
    wanted = round(_HEAD_BYTES * stage.direction.factor)
    if not before or before[id(file)][1] < 2 * _HEAD_BYTES:
        return PASS

    def read() -> Any:
        lines = file.readlines(wanted) if call.name == "readlines" else None
        return lines or file.read(wanted) + file.readline(wanted)

    def shape(head: Any) -> tuple[float]:
        return (len(head) / (share_read(before, file_positions([file])) or 1),)

    size = before[id(file)][1]
    # Text is read as bytes first, and then decoded.
    decoding = size if isinstance(file, io.TextIOBase) else 0
    return Ruling(
        read,
        shape,
        1.05,
        None if call.name == "readlines" else Amount.within(decoding),
        basis="the file's size and its head",
        evidence=Evidence.FILE,
        cause="the whole file is read into memory",
    )


def _listing(call: Call, stage: Stage) -> Any:
    """A folder's entries are counted, so that a loop over them has a known end."""
    if "next" in stage.words:
        return PASS
    paths = stage.meter.unhooked(lambda: list(itertools.islice(call.run(), _MOST_ENTRIES + 1)))
    if len(paths) > _MOST_ENTRIES:
        return PASS
    return Rounds(paths, len(paths), len(paths))


def _image(call: Call, stage: Stage) -> Any:
    """Pillow keeps pixels outside Python's allocator, and decodes them on first use."""
    from memguard.sources.images import decoded_bytes

    result = stage.measure(call)
    for image in (call.receiver, result):
        pixels = getattr(image, "__dict__", {})
        loaded = pixels.get("_im") or pixels.get("im")
        if loaded is not None and not pixels.get("_memguard_counted"):
            pixels["_memguard_counted"] = True
            stage.ledger.add_unseen(Amount.within(decoded_bytes(image)), image)
            stage.use_briefly(Amount(), "the images are decoded", "the first images")
    return result


def _pixels(call: Call, stage: Stage) -> Any:
    """A large photograph stands as a smaller one, with every so many pixels of it."""
    image = call.args[0] if call.args else None
    if call.name != "imread" and not type(image).__module__.startswith("PIL."):
        return PASS
    if call.name == "imread" or min(image.size) > _LARGEST_SIDE:  # type: ignore[union-attr]
        whole = call.run()
        step = math.ceil(min(whole.shape[:2]) / _LARGEST_SIDE * 2)
        # Pillow's own copy, and the bytes that it hands over.
        working = Amount.within(whole.nbytes * (call.name != "imread") * 2, 1.5)
        return Ruling(lambda: whole[::step, ::step].copy(), whole.shape, working=working)
    return PASS


RULES: Rules = [
    ("numpy matplotlib skimage", "array asarray imread", _pixels),
    (_OPENERS, "open", _open),
    ("pathlib glob", "iterdir rglob iglob", _listing),
    ("pathlib", "glob", _listing),
    (_OPENERS, "read readlines read_text read_bytes", _read_all),
    (
        "PIL",
        "convert resize copy crop rotate transpose load filter new fromarray thumbnail",
        _image,
    ),
]
