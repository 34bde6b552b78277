"""What each of pandas' CSV parsers holds beyond the frame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from memguard.sizes import MB
from memguard.sources import arrow_cost
from memguard.sources.arrow_cost import TableRead, ranged
from memguard.sources.footprint import Footprint
from memguard.sources.load import MAPPED_BLOCK, Cost
from memguard.values import pandas_compat

_PANDAS = tuple(int(part) for part in pd.__version__.split(".")[:2])
# The C tokenizer keeps the text, with the place of each field and of each line.
_FIELD_BYTES = 8 if _PANDAS >= (3, 1) else 16
_LINE_BYTES = 16
# pandas' bounds on the pieces of a parallel read.
_PARALLEL_PIECE = 4 * 2**20
_PARALLEL_COLUMN_PIECES = 1800
# glibc keeps the first heap of each thread, which is half used on average.
_THREAD_HEAP = 2**25
# A Python int and its slot in a set.
_SKIPPED_LINE = 32 + 45
_ARROW_BLOCK = 2**20
# The most parsed blocks that Arrow holds when it needn't infer types, and the error in their size.
_ARROW_BLOCKS_HELD, _ARROW_ERROR = 48, 0.12
# The error of pandas' parsers, as a share of what is estimated and in bytes.
_ERROR, _LEAST_UNCERTAINTY = 0.2, 4 * MB
# The share of one piece's tokens that is still held while the pieces are joined.
_TOKENS_AT_JOIN = 0.5


@dataclass(frozen=True)
class Parse:
    """One pass of a parser: over the file, or over one chunk."""

    rows: int
    fields: int
    line_bytes: float
    columns: Sequence[Footprint]
    # Columns that are read as text first, such as dates, in that first form.
    interim: Sequence[Footprint] = ()
    skipped_lines: int = 0
    chunked: bool = False

    def tokens(self, rows: float) -> float:
        return rows * (self.line_bytes + self.fields * _FIELD_BYTES + _LINE_BYTES)

    @property
    def arrays(self) -> float:
        """The columns that are copied when pieces are joined. Arrow's pieces are just listed."""
        return sum(column.array for column in self.columns if not column.is_arrow)

    @property
    def has_text(self) -> bool:
        return any(column.is_arrow or column.objects for column in self.columns)

    @property
    def cause(self) -> str:
        return arrow_cost.dimensions(self.rows, len(self.columns))


def piece_rows(fields: int) -> int:
    """The rows that the C parser takes at a time: a power of two, with under 2**20 fields."""
    return int(2 ** max(0, (2**20 // max(fields, 1) - 1).bit_length() - 1))


def parallel_workers(path: str | None, options: dict[str, Any]) -> int:
    """How many threads pandas would read with, by its own rules."""
    serial = options.get("on_bad_lines") == "warn" or options.get("date_format") is not None
    if path is None or serial:
        return 1
    given = {**options, "delimiter": options.get("delimiter") or options.get("sep", ",")}
    return pandas_compat.csv_threads(options["filepath_or_buffer"], given)


def block_copies(columns: Sequence[Footprint]) -> float:
    """What pandas 2 holds beyond a frame while it builds one from separate columns.

    It copies each stretch of neighbours of one type into a block. Where a type has several
    stretches it then stacks their blocks, and copies the stack into order.
    """
    plain = [column for column in columns if not column.is_arrow and not column.is_index]
    stretches = Counter(dtype for dtype, _ in groupby(column.dtype for column in plain))
    merged = [
        sum(column.array for column in plain if column.dtype == dtype)
        for dtype, count in stretches.items()
        if count > 1 and isinstance(dtype, np.dtype)
    ]
    # An index of text is tried as every other type, each with an array of its own.
    tried = sum(5 * column.array for column in columns if column.is_index and column.objects)
    return sum(column.array for column in plain) + sum(merged) + max(merged, default=0) + tried


def c_parser(parse: Parse, result: int, low_memory: bool) -> Cost:
    piece = min(parse.rows, piece_rows(parse.fields)) if low_memory else parse.rows
    tokens = parse.tokens(piece)
    # A column of dates is neither joined nor made until all of its text has been read.
    interim = sum(max(0, column.total - 16 * parse.rows) for column in parse.interim)
    if _PANDAS == (3, 0):
        # Text is made into Python strings first, and then into Arrow.
        interim += sum(2 * column.array for column in parse.columns if column.is_arrow)
    # The pieces of all columns lie interleaved in the heap. Joined columns fit in the holes only
    # once enough neighbouring pieces have been freed, and Arrow's pieces never are.
    pieces = parse.rows / max(piece, 1)
    stretches = groupby(parse.columns, lambda column: column.is_arrow)
    freed = [[column.array for column in run] for is_arrow, run in stretches if not is_arrow]
    holes = sum(sum(run) * min(1, (pieces + 1) / len(run)) for run in freed) if pieces > 1 else 0
    # Text allocated among the pieces keeps the heap from shrinking.
    retained = holes if parse.has_text else 0
    uncertainty = _ERROR * (holes + interim)
    # Each piece has its own categories, and their union is a hash table of them all.
    interim += sum(2 * column.objects for column in parse.columns if column.dtype == "category")
    working = max(tokens + interim, holes + interim + tokens * (_TOKENS_AT_JOIN + parse.chunked))
    cause = "parsed in pieces and then joined" if pieces > 1 else "with all of the text in memory"
    if _PANDAS < (3, 0):
        # By now the heap has shrunk, unless categories or an earlier chunk lie among the holes.
        pinned = parse.chunked or any(column.dtype == "category" for column in parse.columns)
        retained = holes * pinned
        working = max(working, block_copies(parse.columns) + retained + interim)
        uncertainty += _ERROR * holes * parse.has_text
        cause = "parsed and then copied into blocks" if pieces > 1 else cause
        retained *= parse.chunked
    skipped, cause = parse.skipped_lines * _SKIPPED_LINE, f"{parse.cause}, {cause}"
    mapped = None
    sizes = [size for run in freed for size in run]
    if _PANDAS >= (3, 1) and pieces > 1 and min(sizes, default=0) / pieces >= MAPPED_BLOCK * 0.99:
        # Each piece goes back to the system as its column is joined.
        needed = max(tokens, max(sizes)) + interim + skipped
        mapped = ranged(result, needed, _ERROR * needed + _LEAST_UNCERTAINTY, cause)
    return ranged(
        result,
        working + skipped,
        uncertainty + _LEAST_UNCERTAINTY,
        cause,
        retained=retained,
        if_mapped=mapped,
    )


def parallel_parser(parse: Parse, result: int, workers: int) -> Cost:
    size = parse.rows * parse.line_bytes
    pieces = max(3 * workers, min(size / _PARALLEL_PIECE, _PARALLEL_COLUMN_PIECES / parse.fields))
    tokens = workers * parse.tokens(parse.rows / pieces)
    working = max(tokens, parse.arrays + min(tokens / 4, workers * _THREAD_HEAP))
    retained = working if parse.has_text else workers * _THREAD_HEAP
    cause = f"{parse.cause}, parsed in pieces and then joined"
    return ranged(result, working, tokens / 2, cause, retained=retained, reusable=False)


def python_parser(parse: Parse, result: int, row_objects: float) -> Cost:
    """Every row becomes a list of strings, and those go into a matrix of pointers."""
    kept = sum(column.objects for column in parse.columns)
    text = sum(column.array for column in parse.columns if column.is_arrow)
    working = parse.rows * (row_objects + 8 * parse.fields + 24) - kept + text / 2
    working += block_copies(parse.columns) * (_PANDAS < (3, 0))
    cause = f"{parse.cause}, with every field as a Python string"
    return ranged(result, working, _ERROR * working, cause, retained=min(working, kept))


def arrow_read(rows: int, fields: int, line_bytes: float, table: float, infers: bool) -> TableRead:
    """Arrow keeps every parsed block to the end, in case a late value changes a column's type."""
    blocks = rows * (line_bytes + 4 * fields)
    if not infers:
        blocks = min(blocks, _ARROW_BLOCKS_HELD * _ARROW_BLOCK)
    return TableRead(table, blocks, blocks, table, _ARROW_ERROR * blocks)
