"""The bytes of a text source: a file, an archive, an open handle or a buffer."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from memguard.sources.calls import is_path, local_path, position
from memguard.sources.load import Unsized

# A compressed stream can be read only from its start. This much of it is unpacked.
HEAD_BYTES = 4 * 2**20
# How far the compression ratio of the start is taken to be from that of the whole.
_RATIO_ERROR = 0.1
# The size that gzip records is believed between these multiples of the estimate.
_BELIEVED = (0.6, 2.5)

_SUFFIXES = {
    **dict.fromkeys([".tar", ".tar.gz", ".tar.bz2", ".tar.xz"], "tar"),
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zip": "zip",
    ".xz": "xz",
    ".zst": "zstd",
    ".lz4": "lz4",
}
_ARROW_CODECS = {"zstd": "zstd", "lz4": "lz4", "zlib": "gzip"}
_HANDLES: dict[type, str] = {gzip.GzipFile: "gzip", bz2.BZ2File: "bz2", lzma.LZMAFile: "xz"}

# Opens the compressed bytes afresh.
Opener = Callable[[], Any]


@dataclass(frozen=True)
class TextFile:
    """Text that can be read at any offset below ``reach``, which may be only its start."""

    read: Callable[[int, int], bytes]
    reach: int
    size: int
    size_error: float = 0.0
    # Set where the bytes differ in encoding from what the caller named.
    encoding: str | None = None
    # Set for a plain local file, with the offset in it at which the text starts.
    path: str | None = None
    start: int = 0

    def part(self, offset: int, size: int) -> TextFile:
        def read(at: int, length: int) -> bytes:
            return self.read(offset + at, max(0, min(length, size - at)))

        reach = min(size, self.reach - offset)
        return replace(self, read=read, reach=reach, size=size, start=self.start + offset)


def compression_of(source: Any, compression: Any = "infer") -> str | None:
    method = compression.get("method") if isinstance(compression, dict) else compression
    if method != "infer":
        return method  # type: ignore[no-any-return]
    name = os.fsdecode(source).lower() if is_path(source) else ""
    return next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), None)


def open_text(source: Any, compression: Any = "infer", encoding: str | None = None) -> TextFile:
    """Look at a source without moving its position."""
    if isinstance(source, TextFile):
        return source
    if isinstance(source, io.StringIO):
        start = source.tell()
        size = _buffer_size(source) - start
        return TextFile(partial(_read_buffer, source, start), size, size, encoding="utf-8")
    if isinstance(source, io.TextIOWrapper):
        text = _open_bytes(source.buffer, None, position(source))
        return _as_ascii_superset(text, source.encoding)
    if not is_path(source) and not isinstance(source, io.IOBase):
        local_path(source)
    text = _open_bytes(source, compression, position(source))
    return _as_ascii_superset(text, encoding) if encoding else text


def _open_bytes(source: Any, compression: Any, start: int) -> TextFile:
    if isinstance(source, zipfile.ZipExtFile):
        return zip_member(source._fileobj._file, source.name)  # type: ignore[attr-defined]
    if isinstance(source, tarfile.ExFileObject):
        return _tar_member(source)
    if type(source) in _HANDLES:
        method: str | None = _HANDLES[type(source)]
        source = source.fileobj if method == "gzip" else source._fp
    else:
        if is_path(source):
            source = local_path(source)
        method = compression_of(source, compression)
    if isinstance(source, io.BytesIO):
        if method:
            return _unpack(partial(io.BytesIO, source.getvalue()), method)
        size = _buffer_size(source) - start
        return TextFile(partial(_read_buffer, source, start), size, size)
    path = local_path(source)
    if method:
        return _unpack(partial(open, path, "rb"), method)
    size = max(0, os.path.getsize(path) - start)
    return TextFile(partial(_read_file, path, start), size, size, path=path, start=start)


def zip_member(source: Any, member: str) -> TextFile:
    """One file of an archive, which is given as a path, an open file or a buffer."""
    if isinstance(source, io.BytesIO):
        return _unpack(partial(io.BytesIO, source.getvalue()), "zip", member)
    return _unpack(partial(open, local_path(source), "rb"), "zip", member)


def _tar_member(member: Any) -> TextFile:
    """A plain archive's member is a part of it. A compressed one's is unpacked from its start."""
    raw = member.raw
    if isinstance(raw.fileobj, io.BufferedReader):
        return _open_bytes(local_path(raw.fileobj), None, 0).part(raw.offset, raw.size)
    if not member.seekable():
        raise Unsized("a stream of an archive can be read only once")
    start = member.tell()
    head = member.read(HEAD_BYTES)
    member.seek(start)
    return from_bytes(head, raw.size - start)


def unpacked_size(file: Any) -> int | None:
    """The size of an open compressed file or member of an archive; None for any other file."""
    if isinstance(file, zipfile.ZipExtFile):
        return file._orig_file_size  # type: ignore[attr-defined, no-any-return]
    if isinstance(file, tarfile.ExFileObject):
        return file.raw.size  # type: ignore[attr-defined, no-any-return]
    return _open_bytes(file, None, 0).size if type(file) in _HANDLES else None


def _read_file(path: str, start: int, offset: int, size: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(start + offset)
        return file.read(size)


def _buffer_size(buffer: io.StringIO | io.BytesIO) -> int:
    before = buffer.tell()
    size = buffer.seek(0, os.SEEK_END)
    buffer.seek(before)
    return size


def _read_buffer(buffer: io.StringIO | io.BytesIO, start: int, offset: int, size: int) -> bytes:
    before = buffer.tell()
    buffer.seek(start + offset)
    data = buffer.read(size)
    buffer.seek(before)
    # One byte for each character, so that offsets hold.
    return data.encode("ascii", "replace") if isinstance(data, str) else data


def from_bytes(
    data: bytes, size: int | None = None, error: float = 0.0, **details: Any
) -> TextFile:
    """Text held in memory, which may be only the start of ``size`` bytes."""
    return TextFile(lambda at, n: data[at : at + n], len(data), size or len(data), error, **details)


def _as_ascii_superset(text: TextFile, encoding: str) -> TextFile:
    """In UTF-16 and UTF-32 a newline is not one byte, so their start is turned into UTF-8."""
    if not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        return replace(text, encoding=encoding)
    head = text.read(0, HEAD_BYTES)
    data = codecs.getincrementaldecoder(encoding)().decode(head).encode()
    size = len(data) * text.size // max(len(head), 1)
    return from_bytes(data, size, text.size_error, encoding="utf-8")


class SmallReads(io.RawIOBase):
    """Hands over a little at a time, so that the position shows how much has been used."""

    def __init__(self, file: Any, most: int = 4096) -> None:
        self.file, self.most = file, most

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return bytes(
            self.file.read(self.most if size is None or size < 0 else min(size, self.most))
        )


def _decompressor(raw: Any, method: str, member: str | None, stack: ExitStack) -> tuple[Any, int]:
    """The unpacked stream, and its size where the format records that."""
    if method == "zip":
        archive = stack.enter_context(zipfile.ZipFile(raw))
        names = [member] if member else archive.namelist()
        if len(names) != 1:
            raise ValueError(f"The ZIP file has {len(names)} files, and a reader takes just one.")
        return stack.enter_context(archive.open(names[0])), archive.getinfo(names[0]).file_size
    if method == "tar":
        tape = stack.enter_context(tarfile.open(fileobj=raw, mode="r|*"))  # noqa: SIM115
        entry = next(entry for entry in tape if entry.isfile())
        return tape.extractfile(entry), entry.size
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    if method in openers:
        return stack.enter_context(openers[method](SmallReads(raw))), 0
    if method not in _ARROW_CODECS:
        raise Unsized(f"{method} is not a known compression")
    return pa.CompressedInputStream(pa.PythonFile(SmallReads(raw), "r"), _ARROW_CODECS[method]), 0


def _unpack(open_raw: Opener, method: str, member: str | None = None) -> TextFile:
    # bzip2 unpacks ten times more slowly than the others.
    wanted = HEAD_BYTES // 2 if method == "bz2" else HEAD_BYTES
    head, ratio, error = bytearray(), 1.0, 0.0
    with open_raw() as raw, ExitStack() as stack:
        stream, size = _decompressor(raw, method, member, stack)
        read = getattr(stream, "read1", stream.read)
        while len(head) < wanted:
            consumed, piece = raw.tell(), read(2**15)
            if not piece:
                return from_bytes(bytes(head))
            if raw.tell() > consumed and head:
                # More input was needed, so all the earlier input has come out.
                ratio = len(head) / consumed
            head += piece
        if not size:
            packed = raw.seek(0, os.SEEK_END)
            size, error = max(int(packed * ratio), len(head) + 1), _RATIO_ERROR
            if method == "gzip":
                size, error = _gzip_size(raw, size)
    return from_bytes(bytes(head), size, error)


def _gzip_size(raw: Any, estimate: int) -> tuple[int, float]:
    """gzip ends with its size modulo 4 GiB, though only that of the last member if it has many."""
    raw.seek(-4, os.SEEK_END)
    recorded = int.from_bytes(raw.read(4), "little")
    size = recorded + max(0, round((estimate - recorded) / 2**32)) * 2**32
    if not _BELIEVED[0] < size / estimate < _BELIEVED[1]:
        return estimate, _RATIO_ERROR
    return size, 0.0 if estimate < 2**33 else _RATIO_ERROR
