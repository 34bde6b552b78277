"""Pickles, sized from their opcodes. Unpickling runs the file's code, so it waits for ``read``."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from memguard.sources.arrow_cost import ranged
from memguard.sources.calls import bind
from memguard.sources.documents import Document
from memguard.sources.load import Load
from memguard.sources.pickle_batches import LENGTH_BYTES, OPCODES
from memguard.sources.text import TextFile, open_text
from memguard.sources.unpickling import unpickle
from memguard.sources.whole import OpaqueLoad
from memguard.values.objects import allocated

# A pickle that makes no more than this is loaded as the cell would load it.
_SMALL_BYTES = 8 * 2**20
_LINE = -1
_FRAMES_READ = 12
_OPCODES_A_FRAME = 2_500
_LOOSE_OPCODES = 30_000
_MOST_FRAMES = 20_000
_LARGE_PAYLOAD = 2**15
# The error in the objects that were counted, in the part not reached, and in a file of joblib's.
_OBJECTS_ERROR, _UNREAD_ERROR, _JOBLIB_ERROR = 0.25, 0.1, 0.15
_MEMO_ENTRY = 12
# NumPy copies an array of up to this size out of its payload, which the memo keeps.
_COPIED_BYTES = 1000
# For each value that goes into a set or a dict; and the table of one with few values.
_SET_VALUE, _DICT_VALUE = 40, 14
_FEW_VALUES, _SMALLEST_TABLE = 12, 120

_OBJECT_BYTES = {
    **dict.fromkeys(["BININT", "BININT2", "INT", "LONG", "LONG1", "BINFLOAT", "FLOAT"], 32),
    **dict.fromkeys(["EMPTY_LIST", "LIST", "EMPTY_DICT", "DICT", "NEWOBJ", "NEWOBJ_EX"], 64),
    **dict.fromkeys(["EMPTY_SET", "FROZENSET"], 224),
    "REDUCE": 96,
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": 5}
_MEMO = {"MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT"}
_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "xz",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x78": "zlib",
}


@dataclass
class OpcodeCounts:
    """What the opcodes in ``read`` bytes of a pickle make."""

    read: int = 0
    # Large strings of bytes, such as arrays, which take in memory what they take on disk.
    payloads: int = 0
    objects: float = 0
    # The memo, and the arguments of calls, which it keeps alive to the end.
    working: float = 0
    # Of that, what lies among the objects and so stays resident.
    pinned: float = 0
    ended: bool = False


def _argument(text: TextFile, stream: io.BytesIO, opcode: Any) -> int:
    """Step over an opcode's argument, and give the length of its payload."""
    width = opcode.arg.n if opcode.arg else 0
    if width == _LINE:
        return sum(len(stream.readline()) for _ in range(1 + (opcode.name in ("GLOBAL", "INST"))))
    if width >= 0:
        stream.seek(width, io.SEEK_CUR)
        return 0
    length = int.from_bytes(stream.read(LENGTH_BYTES[width]), "little")
    stream.seek(min(length, text.size), io.SEEK_CUR)
    return length


def _walk(text: TextFile, offset: int, most: int, counts: OpcodeCounts) -> tuple[int, int]:
    """Add up to ``most`` opcodes to the counts, as far as the next frame or large payload.

    Returns the offset after them, and their number.
    """
    data = text.read(offset, 2**16 + 16 if most > 1 else 512)
    stream, count, last_tuple, last_bytes, pushed = io.BytesIO(data), 0, 0, 0, 0
    while count < most and (at := stream.tell()) < len(data):
        opcode = OPCODES.get(data[at])
        if opcode is None:
            raise ValueError(f"not a pickle: byte {offset + at} is no opcode")
        name = opcode.name
        if count and (name == "FRAME" or (at > len(data) - 512 and len(data) > 2**16)):
            break
        stream.seek(at + 1)
        length, count = _argument(text, stream, opcode), count + 1
        if length >= _LARGE_PAYLOAD:
            counts.payloads += length
            counts.read -= length
            # Before protocol 3, bytes travel as text, and both forms are held.
            counts.working += length * ("UNICODE" in name)
        elif name in _MEMO:
            counts.working += _MEMO_ENTRY
            continue
        elif name in _TUPLES:
            last_tuple = allocated(40 + 8 * _TUPLES[name])
            counts.objects += last_tuple
            continue
        elif name in ("REDUCE", "BUILD", "NEWOBJ"):
            counts.objects += _OBJECT_BYTES.get(name, 0) - last_tuple
            counts.working += (arguments := last_tuple + last_bytes * (name == "BUILD"))
            counts.pinned += arguments
        elif "UNICODE" in name or "STRING" in name or "BYTE" in name:
            counts.objects += allocated(49 + length) * (length > 1)
            last_bytes = allocated(33 + length) * ("BYTES" in name and length <= _COPIED_BYTES)
        else:
            counts.objects += _OBJECT_BYTES.get(name, 0)
        if name in ("SETITEMS", "SETITEM", "ADDITEMS"):
            each = _SET_VALUE if name == "ADDITEMS" else _DICT_VALUE
            counts.objects += max(_SMALLEST_TABLE * (pushed < _FEW_VALUES), each * pushed)
        elif name in ("APPENDS", "APPEND"):
            counts.objects += 8 * pushed
        pushed = 0 if opcode.stack_before or name == "MARK" else pushed + 1
        last_tuple = 0
        if name == "STOP":
            counts.ended = True
            break
    counts.read += stream.tell()
    return offset + stream.tell(), count


def _count_opcodes(text: TextFile) -> tuple[OpcodeCounts, float, float]:
    """The counts, the bytes that they stand for, and the bytes that were not reached.

    From protocol 4 opcodes come in frames of known length, with large payloads between them. So
    the whole file can be crossed in hops, reading only some of the frames.
    """
    loose, offset, budget = OpcodeCounts(), 0, _LOOSE_OPCODES
    frames: list[tuple[int, int]] = []
    while offset < text.reach and budget > 0 and len(frames) < _MOST_FRAMES and not loose.ended:
        head = text.read(offset, 9)
        if head[:1] == b"\x95":
            length = int.from_bytes(head[1:], "little")
            frames.append((offset + 9, length))
            offset += 9 + length
            if text.read(offset - 1, 3) in (b".\x80\x04", b".\x80\x05"):
                # Another pickle follows in the same file.
                loose.ended = True
        else:
            offset, count = _walk(text, offset, 1 if frames or not offset else budget, loose)
            budget -= count
    framed = sum(length for _, length in frames)
    inside, passed, due = OpcodeCounts(), 0, framed / _FRAMES_READ / 2
    for start, length in frames:
        passed += length
        if passed >= due and start < text.reach:
            _walk(text, start, _OPCODES_A_FRAME, inside)
            due = passed + framed / _FRAMES_READ - length / 2
    scale = framed / max(inside.read + inside.payloads, 1)
    loose.payloads += int(inside.payloads * scale)
    loose.objects += inside.objects * scale
    loose.working += inside.working * scale
    loose.pinned += inside.pinned * scale
    return loose, min(offset, text.size), 0 if loose.ended else max(0, text.size - offset)


def _opaque(
    size: float, uncertainty: float, working: float, basis: str, pinned: float = 0
) -> OpaqueLoad:
    cost = ranged(
        size, working, working / 2, "a pickle, loaded whole", retained=pinned, reusable=False
    )
    reason = "a pickle is opened only in the sandbox, since that runs its code"
    return OpaqueLoad(size, min(1.0, uncertainty / max(size, 1)), cost, basis, reason)


def _let_open(
    load: OpaqueLoad, text: TextFile, length: float, call: Callable[[], Any], **options: Any
) -> Load:
    """A small pickle is opened by the real ``call``. A large one must be a plain file."""
    if max(load.row_bytes, length) <= _SMALL_BYTES:
        load.read, load.is_small = lambda _: Document(call()), True
    elif text.path:
        load.read = partial(unpickle, text.path, text.start, text.start + int(length), **options)
    return load


def of_text(text: TextFile, call: Callable[[], Any], **options: Any) -> Load:
    counts, reached, beyond = _count_opcodes(text)
    size = counts.payloads + counts.objects
    # The rest may be more of the same, or arrays.
    rest = beyond * size / max(reached, 1)
    uncertainty = _OBJECTS_ERROR * counts.objects + abs(rest - beyond) + text.size_error * size
    uncertainty += _UNREAD_ERROR * rest
    working, pinned = (
        part * (1 + beyond / max(reached, 1)) for part in (counts.working, counts.pinned)
    )
    load = _opaque(size + rest, uncertainty, working, "the pickle's opcodes", pinned)
    load.from_metadata = False
    return _let_open(load, text, reached + beyond, call, **options)


def read_pickle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    text = open_text(options["filepath_or_buffer"], options.get("compression", "infer"))
    return of_text(text, partial(function, *args, **kwargs))


def pickle_load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    text = open_text(args[0] if args else kwargs["file"], None)
    options = {name: kwargs[name] for name in ("encoding", "errors") if name in kwargs}
    return of_text(text, partial(function, *args, **kwargs), **options)


def joblib_load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options, call = bind(function, args, kwargs), partial(function, *args, **kwargs)
    text = open_text(options["filename"], None)
    head = text.read(0, 8)
    method = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)
    if method:
        text = open_text(options["filename"], method)
    if b"NumpyArrayWrapper" not in text.read(0, 2**17):
        try:
            return of_text(text, call)
        except ValueError:
            pass
    if options.get("mmap_mode") and not method:
        return _opaque(0, 0, 0, "the file's size")
    # joblib writes arrays raw between the opcodes, where a walk can't follow. They are its bulk.
    load = _opaque(text.size, text.size * (_JOBLIB_ERROR + text.size_error), 0, "the file's size")
    return _let_open(load, text, text.size, call)
