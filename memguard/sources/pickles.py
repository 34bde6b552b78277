"""Pickles, sized from their opcodes. Unpickling runs the file's code, so it never happens here."""

from __future__ import annotations

import io
import pickletools
from dataclasses import dataclass
from typing import Any

from memguard.sources.arrow_cost import ranged
from memguard.sources.calls import bind
from memguard.sources.load import Load
from memguard.sources.objects import allocated
from memguard.sources.text import Text, open_text
from memguard.sources.whole import OpaqueLoad

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# The width of the length that comes before a payload, by pickletools' codes.
_LENGTH_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}
_LINE = -1
_FRAMES_READ = 12
_OPCODES_A_FRAME = 2_500
_LOOSE_OPCODES = 30_000
_MOST_FRAMES = 20_000
_LARGE_PAYLOAD = 2**15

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
class Tally:
    """What the opcodes in ``read`` bytes of a pickle make."""

    read: int = 0
    # Large strings of bytes, such as arrays, which take in memory what they take on disk.
    payloads: int = 0
    objects: float = 0
    # The memo, and the arguments of calls, which it keeps alive to the end.
    working: float = 0
    ended: bool = False


def _argument(text: Text, stream: io.BytesIO, opcode: Any) -> int:
    """Step over an opcode's argument, and give the length of its payload."""
    width = opcode.arg.n if opcode.arg else 0
    if width == _LINE:
        return sum(len(stream.readline()) for _ in range(1 + (opcode.name in ("GLOBAL", "INST"))))
    if width >= 0:
        stream.seek(width, io.SEEK_CUR)
        return 0
    length = int.from_bytes(stream.read(_LENGTH_BYTES[width]), "little")
    stream.seek(min(length, text.size), io.SEEK_CUR)
    return length


def _walk(text: Text, offset: int, most: int, tally: Tally) -> tuple[int, int]:
    """Add up to ``most`` opcodes to the tally, as far as the next frame or large payload.

    Returns the offset after them, and their number.
    """
    data = text.read(offset, 2**16 + 16 if most > 1 else 512)
    stream, count, last_tuple, pushed = io.BytesIO(data), 0, 0, 0
    while count < most and (at := stream.tell()) < len(data):
        opcode = _OPCODES.get(data[at])
        if opcode is None:
            raise ValueError(f"not a pickle: byte {offset + at} is no opcode")
        name = opcode.name
        if count and (name == "FRAME" or (at > len(data) - 512 and len(data) > 2**16)):
            break
        stream.seek(at + 1)
        length, count = _argument(text, stream, opcode), count + 1
        if length >= _LARGE_PAYLOAD:
            tally.payloads += length
            tally.read -= length
            # Before protocol 3, bytes travel as text, and both forms are held.
            tally.working += length * ("UNICODE" in name)
        elif name in _MEMO:
            tally.working += 12
            continue
        elif name in _TUPLES:
            last_tuple = allocated(40 + 8 * _TUPLES[name])
            tally.objects += last_tuple
            continue
        elif name in ("REDUCE", "BUILD", "NEWOBJ"):
            tally.objects += _OBJECT_BYTES.get(name, 0) - last_tuple
            tally.working += last_tuple
        elif "UNICODE" in name or "STRING" in name or "BYTE" in name:
            tally.objects += allocated(49 + length) * (length > 1)
        else:
            tally.objects += _OBJECT_BYTES.get(name, 0)
        # A slot in a list takes a pointer. An entry of a dict, two values, takes about 40 bytes.
        if name in ("SETITEMS", "SETITEM", "ADDITEMS"):
            tally.objects += max(120 if pushed < 12 else 0, (40 if name[0] == "A" else 14) * pushed)
        elif name in ("APPENDS", "APPEND"):
            tally.objects += 8 * pushed
        pushed = 0 if opcode.stack_before or name == "MARK" else pushed + 1
        last_tuple = 0
        if name == "STOP":
            tally.ended = True
            break
    tally.read += stream.tell()
    return offset + stream.tell(), count


def _survey(text: Text) -> tuple[Tally, float, float]:
    """A tally, the bytes that it stands for, and the bytes that were not reached.

    From protocol 4 opcodes come in frames of known length, with large payloads between them. So
    the whole file can be crossed in hops, reading only some of the frames.
    """
    loose, offset, budget = Tally(), 0, _LOOSE_OPCODES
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
    inside, passed, due = Tally(), 0, framed / _FRAMES_READ / 2
    for start, length in frames:
        passed += length
        if passed >= due and start < text.reach:
            _walk(text, start, _OPCODES_A_FRAME, inside)
            due = passed + framed / _FRAMES_READ - length / 2
    scale = framed / max(inside.read + inside.payloads, 1)
    loose.payloads += int(inside.payloads * scale)
    loose.objects += inside.objects * scale
    loose.working += inside.working * scale
    return loose, min(offset, text.size), 0 if loose.ended else max(0, text.size - offset)


def _opaque(size: float, doubt: float, working: float, basis: str) -> Load:
    cost = ranged(size, working, working / 2, "a pickle, loaded whole")
    reason = "a pickle is never opened for a forecast, since that runs its code"
    return OpaqueLoad(size, min(1.0, doubt / max(size, 1)), cost, basis, reason)


def of_text(text: Text) -> Load:
    tally, reached, beyond = _survey(text)
    size = tally.payloads + tally.objects
    # The rest may be more of the same, or arrays.
    rest = beyond * size / max(reached, 1)
    doubt = 0.25 * tally.objects + abs(rest - beyond) + text.size_error * size
    working = tally.working * (1 + beyond / max(reached, 1))
    load = _opaque(size + rest, doubt + 0.1 * rest, working, "the pickle's opcodes")
    load.from_metadata = False
    return load


def read_pickle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    return of_text(open_text(options["filepath_or_buffer"], options.get("compression", "infer")))


def pickle_load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return of_text(open_text(args[0] if args else kwargs["file"], None))


def joblib_load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    text = open_text(options["filename"], None)
    head = text.read(0, 8)
    method = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)
    if method:
        text = open_text(options["filename"], method)
    if b"NumpyArrayWrapper" not in text.read(0, 2**17):
        try:
            return of_text(text)
        except ValueError:
            pass
    # joblib writes arrays raw between the opcodes, where a walk can't follow. They are its bulk.
    mapped = options.get("mmap_mode") and not method
    size = 0 if mapped else text.size
    return _opaque(size, size * (0.15 + text.size_error), 0, "the file's size")
