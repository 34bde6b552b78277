"""What pyarrow's two Parquet readers hold on the way to a table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from memguard.sources.arrow_cost import TableRead, kept_by_malloc
from memguard.sources.parquet_rows import PAGE_BYTES, ParquetRows

# The scanner's defaults: files open at once, and rows fetched ahead in each.
_FILES_AHEAD = 4
_ROWS_AHEAD = 16 * 2**17
_USUAL_GROUP = 2**20
# pyarrow 18 holds all that it has fetched of a file until the file is done, and 27 lets each row
# group go. Between the two, the range covers both.
_HOLDS_FILE, _LETS_GO = 21, 27
# The share of the rows ahead that is held where row groups are let go.
_HELD_AHEAD = 0.8
# The error in the fetched bytes, where row groups are let go and where files are held.
_ERROR_IF_LET_GO, _ERROR_IF_HELD = 0.4, 0.15
# The share of fetched buffers that malloc keeps, where none is freed before the last is made.
_KEPT_IF_MAPPED = 0.25
_PAGE_COPIES_IN_BATCHES = 1.5


@dataclass(frozen=True)
class ReadMode:
    """How a call reads."""

    # Through the dataset scanner, a row group at a time; otherwise a column at a time.
    scans: bool = False
    threaded: bool = True
    # Whether compressed bytes are fetched before they are needed.
    buffers_ahead: bool = False
    # fastparquet decodes straight into the frame.
    fills_frame: bool = False


def table_read(
    source: ParquetRows, reading: ReadMode, arrow: Mapping[str, float], rows: int, batched: bool
) -> TableRead:
    """``arrow`` has the bytes of each column in a result, or one batch, of ``rows`` rows."""
    layout, table = source.layout, sum(arrow.values())
    if not layout.rows:
        return TableRead(table, 0, 0, 0)
    group = sum(group.rows**2 for group in layout.groups) / layout.rows
    files = len({group.part for group in layout.groups})
    file_rows = layout.rows / files * layout.stretch
    if layout.stretch > 1:
        group = min(file_rows, _USUAL_GROUP)
    threads = pa.cpu_count() if reading.threaded else 1
    widths = {name: size / max(rows, 1) for name, size in arrow.items()}
    compressed = [stored.compressed for stored in source.stored.values()]
    # A column being decoded holds its dictionary, a page, and that page's values.
    pages = sorted(min(2 * one.pages * group, 2 * PAGE_BYTES) for one in source.stored.values())
    piece = group if reading.scans else rows
    table_left = sum(size * kept_by_malloc(widths[name] * piece) for name, size in arrow.items())

    if reading.fills_frame:
        return TableRead(0, group * (max(compressed) + 2 * max(widths.values())), 0, 0, table / 4)
    if batched and not reading.scans:
        # Every column is open at once.
        fetched = sum(compressed) * (layout.rows if reading.buffers_ahead else group)
        buffers = fetched + _PAGE_COPIES_IN_BATCHES * sum(pages) + table
        return TableRead(table, buffers, buffers, table, sum(pages) + table + fetched / 5)

    # Text and lists are built in a buffer that doubles, and are then copied to one that fits.
    growing = sorted(
        widths[name] * piece
        for name in arrow
        if not pa.types.is_primitive(layout.schema.field(name).type)
    )
    if reading.scans and len(layout.groups) > 1:
        growing = sorted(growing * 2)
    building = sum(size / 2**k for k, size in enumerate(growing[::-1][:threads]))
    decoding = sum(pages[-threads:]) + min(threads, len(arrow)) * piece * 2 + building

    open_files = min(files * layout.scale, _FILES_AHEAD) if reading.scans else 1
    ahead = min(file_rows, _ROWS_AHEAD + group) if reading.scans else file_rows
    whole_files = sum(compressed) * file_rows * open_files
    version = int(pa.__version__.partition(".")[0])
    lets_go = reading.scans and version >= _LETS_GO
    fetched = whole_files * (_HELD_AHEAD * ahead / file_rows if lets_go else 1)
    uncertainty = fetched * (_ERROR_IF_LET_GO if lets_go else _ERROR_IF_HELD) + building / 2
    if reading.scans and _HOLDS_FILE < version < _LETS_GO:
        uncertainty += whole_files * (1 - ahead / file_rows)
    if not reading.buffers_ahead:
        fetched = uncertainty = sum(sorted(compressed)[-threads:]) * group + building / 2
    # Rows that fail a filter, or that wait for their turn as a batch, are decoded all the same.
    waiting = 0.0
    if batched or source.matches.share < 1 or source.tested:
        unread = [name for name in source.tested if name not in arrow]
        spare = sum(widths.values()) * (batched or source.matches.share < 1)
        waiting = (spare + source.decoded_bytes(unread)) * ahead * open_files
    # Large buffers are mapped and given back, until the first of them is freed. From then on
    # they come from the heaps of the reading threads, and stay there.
    recycled = files * layout.scale > open_files or (ahead < file_rows and (lets_go or waiting))
    left = (fetched + waiting) * (1.0 if recycled else _KEPT_IF_MAPPED) + decoding / 3
    return TableRead(
        table, fetched + waiting + decoding, left, table_left, uncertainty + waiting / 3
    )
