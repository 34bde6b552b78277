"""How a CSV file is written, judged from its head, and the options that a call plainly lacks."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memguard.values import pandas_compat

HEAD_BYTES = 256 * 1024
_HEAD_ROWS = 500
_HEAD_CELLS = 3000
_MAX_TITLE_ROWS = 20
_STRAY_SHARE = 0.25
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "vertical bars"}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*\s?[$€£¥%]")
_SPACED = re.compile(r"[-+]?\d{1,3}(\s\d{3})*([.,]\d+)?")
# Each reading of a number's marks, as (decimal, thousands), with the numbers that it allows.
_READINGS = {
    (decimal, thousands): re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)([{decimal}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, thousands in ((".", ","), (",", "."))
}
# A call with one of these has said for itself where the table starts.
_LAYOUT_OPTIONS = ("skiprows", "names", "comment")


@dataclass(frozen=True)
class Dialect:
    """The ``read_csv`` options that a file needs."""

    encoding: str = "utf-8"
    sep: str = ","
    decimal: str = "."
    thousands: str | None = None
    skiprows: int = 0
    # Set where the head can be read in two ways: the cause, and the option that settles it.
    doubt: str | None = None
    # Whether any number in the head bears out `decimal`.
    decimal_seen: bool = False
    # Whether a space follows every separator.
    padded: bool = False
    # Whether rows end in a separator that the header lacks, which makes pandas shift the columns.
    trailing: bool = False
    # A column of numbers, and the value in the head that makes pandas read it as text.
    stray: tuple[str, str] | None = None


def sniff(path: str | os.PathLike[str], options: Mapping[str, Any]) -> Dialect:
    """Work out from the head of a local file what ``options`` leaves open."""
    head = read_head(path, options.get("compression", "infer"))
    encoding = options.get("encoding") or json.detect_encoding(head)
    text = head.decode(encoding, errors="replace").removeprefix("\ufeff")
    cut = len(head) == HEAD_BYTES
    sep, doubt = options.get("sep") or options.get("delimiter"), None
    if sep is None:
        sep, doubt = _separator(text, cut, options)
    if len(sep) != 1:
        return Dialect(encoding, sep)
    rows = _rows(text, sep, cut, options)
    skiprows = 0 if _layout_is_given(options) else _title_rows(rows)
    if skiprows and _could_be_header(rows[skiprows - 1], rows[skiprows:]):
        doubt = f"line {skiprows} could be a title or the header: pass skiprows={skiprows} or"
        doubt += f" skiprows={skiprows - 1}"
    given_skip = options.get("skiprows")
    start = given_skip if isinstance(given_skip, int) else skiprows
    body = rows[start + 1 :]
    decimal, thousands, seen, number_doubt = _number_marks(body, sep, options)
    header = "".join(text.splitlines()[skiprows : skiprows + 1])
    padded = sep != " " and 0 < header.count(sep) == header.count(f"{sep} ")
    doubt = doubt or number_doubt
    filled = [row for row in rows[start:] if any(row)]
    trailing = len(filled) > 1 and all(row[len(filled[0]) :] == [""] for row in filled[1:])
    if not trailing and not {"index_col", "names", "usecols", "header"} & options.keys():
        doubt = doubt or _long_first_row(filled)
    stray = _stray_value(filled, thousands)
    return Dialect(
        encoding, sep, decimal, thousands, skiprows, doubt, seen, padded, trailing, stray
    )


def missing_options(path: Any, kwargs: Mapping[str, Any]) -> str | None:
    """A sentence on the options that ``read_csv(path, **kwargs)`` plainly lacks, if any."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(os.path.expanduser(path)):
        return None
    chosen = "sep" in kwargs or kwargs.get("delimiter")
    if kwargs.get("dialect") or kwargs.get("delim_whitespace") or kwargs.get("sep", "") is None:
        return None
    try:
        found = sniff(path, kwargs)
    except Exception:  # A file that can't be sniffed is for pandas to report on.
        return None
    lacks = []
    if not kwargs.get("encoding") and not found.encoding.startswith("utf-8"):
        lacks.append((f"is {found.encoding.upper()}", f"encoding={found.encoding!r}"))
    if not chosen and found.sep != ",":
        lacks.append((f"separates its fields with {_SEPARATORS[found.sep]}", f"sep={found.sep!r}"))
    if found.skiprows:
        lacks.append(("has a title above its header", f"skiprows={found.skiprows}"))
    # A caller who gives types may mean to keep such numbers as text.
    if not any(name in kwargs for name in ("decimal", "thousands", "converters", "dtype")):
        marks = f", thousands={found.thousands!r}" if found.thousands else ""
        if found.thousands and not found.thousands.isascii():
            marks += ", engine='python'"
        if found.decimal == ",":
            lacks.append(("has decimal commas", f"decimal=','{marks}"))
        elif found.thousands:
            lacks.append(("has thousands marks in its numbers", marks.removeprefix(", ")))
    if found.padded and not chosen and "skipinitialspace" not in kwargs:
        lacks.append(("has a space after each separator", "skipinitialspace=True"))
    if found.trailing and not {"index_col", "names", "usecols", "header"} & kwargs.keys():
        lacks.append(("ends its rows with a separator", "index_col=False"))
    if not lacks:
        return None
    causes, needed = zip(*lacks, strict=True)
    return f"{os.path.basename(path)} {' and '.join(causes)}: pass {', '.join(needed)}."


def read_head(path: str | os.PathLike[str], compression: Any = "infer") -> bytes:
    """The first bytes of a file, decompressed as pandas would."""
    if not pandas_compat.can_open_files():
        return b""
    with pandas_compat.open_file(path, "rb", compression=compression, is_text=False) as handles:
        return bytes(handles.handle.read(HEAD_BYTES))


def _layout_is_given(options: Mapping[str, Any]) -> bool:
    given = any(options.get(name) is not None for name in _LAYOUT_OPTIONS)
    return given or options.get("header", "infer") not in ("infer", 0)


def _rows(text: str, sep: str, cut: bool, options: Mapping[str, Any]) -> list[list[str]]:
    reader = csv.reader(
        io.StringIO(text.replace("\0", ""), newline=""),
        delimiter=sep,
        quotechar=options.get("quotechar") or '"',
        skipinitialspace=True,
    )
    rows: list[list[str]] = []
    cells = 0
    try:
        for row in reader:
            rows.append([cell.strip() for cell in row])
            cells += len(row)
            if len(rows) > _HEAD_ROWS or (cells > _HEAD_CELLS and len(rows) > 2 * _MAX_TITLE_ROWS):
                break
    except csv.Error:
        return rows
    return rows[:-1] if cut and len(rows) > 1 else rows


def _width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _separator(text: str, cut: bool, options: Mapping[str, Any]) -> tuple[str, str | None]:
    if declared := re.match(r"sep=([,;\t|])\r?\n", text):  # Excel's hint
        return declared[1], None
    tables = {sep: _rows(text, sep, cut, options) for sep in _SEPARATORS if sep in text}
    scores = {}
    for sep, rows in tables.items():
        width, agreeing = _width(rows)
        if width > 1 and agreeing * 2 >= sum(map(any, rows)):
            # A share, since fewer rows are read with a mark that makes more cells.
            scores[sep] = agreeing / sum(map(any, rows))
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    if not best:
        return ",", None
    first = next(row for row in tables[best[0]] if any(row))
    if len(best) == 1:
        # A mark that the first line lacks is part of the values, unless a header follows.
        rows = tables[best[0]]
        titles = _title_rows(rows)
        tabular = _width(rows)[0] > 2 or _is_header_above_numbers(rows[titles:], 2) or titles > 1
        lone = len(first) == 1 and not (titles and tabular)
        if lone and not _layout_is_given(options):
            doubt = "its rows have more fields than its header: pass sep=, or header=None"
            return ",", doubt if best == [","] else None
        return best[0], None
    if len(best) == 2 and best[0] == ",":
        cells = [cell for row in tables[best[1]][1:] for cell in row if "," in cell]
        if cells and all(_NUMBER.fullmatch(cell) for cell in cells):
            return best[1], None
    names = " or ".join(_SEPARATORS[sep] for sep in best)
    return best[0], f"its fields could be separated by {names}: pass sep="


def _title_rows(rows: list[list[str]]) -> int:
    """How many rows stand above the header."""
    width, _ = _width(rows)
    for position, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = sum(map(bool, row))
        # R leaves the name of the row labels out of the header.
        narrow = len(row) < width - 1 or len(row) == 1 < width
        padded = bool(row) and bool(row[0]) and filled < len(row) and filled <= max(1, width // 3)
        if not filled or narrow or padded:
            continue
        if len(row) == width - 1 and _is_header_above_numbers(rows[position + 1 :], width):
            continue
        titled = any(rows[:position])  # pandas skips empty lines by itself
        return position if titled and _is_header(row) else 0
    return 0


def _could_be_header(title: list[str], table: list[list[str]]) -> bool:
    """Whether a padded title may be a header with unnamed columns. Numbers below settle it."""
    width = len(table[0])
    return any(title) and len(title) == width and not _is_header_above_numbers(table, width)


def _is_header(row: list[str]) -> bool:
    names = [cell for cell in row if cell]
    # Years and plain counts can name columns, but not most of a header that starts with one.
    numbers = [cell for cell in names if _NUMBER.fullmatch(cell)]
    labelled = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers) and names != numbers
    return labelled and len(set(names)) == len(names)


def _is_header_above_numbers(rows: list[list[str]], width: int) -> bool:
    table = [row for row in rows if any(row)][:2]
    if len(table) < 2 or len(table[0]) != width:
        return False
    return _is_header(table[0]) and any(_NUMBER.fullmatch(cell) for cell in table[1])


def _long_first_row(table: list[list[str]]) -> str | None:
    """pandas takes a first row's extra fields for an index, and shifts every other row's values."""
    if len(table) > 2 and len(table[1]) > len(table[0]) and _width(table)[0] == len(table[0]):
        return "its first row has more fields than its header and the others: pass skiprows="
    return None


def _stray_value(table: list[list[str]], thousands: str | None) -> tuple[str, str] | None:
    if (nulls := pandas_compat.null_texts()) is None:
        return None
    for name, *cells in zip(*(row for row in table if len(row) == len(table[0])), strict=True):
        values = [cell for cell in cells if cell not in nulls and "inf" not in cell.lower()]
        text = [cell for cell in values if not _NUMBER.fullmatch(cell.replace(thousands or "", ""))]
        few = len(text) <= len(values) * _STRAY_SHARE
        if text and (few or all(map(_WITH_UNIT.fullmatch, text))):
            return name, text[0]
    return None


def _number_marks(
    body: list[list[str]], sep: str, options: Mapping[str, Any]
) -> tuple[str, str | None, bool, str | None]:
    """The decimal mark, the thousands mark, whether numbers bear them out, and any doubt."""
    if "decimal" in options or "thousands" in options:
        default = "," if options.get("thousands") == "." else "."
        return options.get("decimal", default), options.get("thousands"), True, None
    width, _ = _width(body)
    marked: list[str] = []
    space = None
    for column in zip(*(row for row in body if len(row) == width), strict=True):
        cells = [cell for cell in column if any(map(str.isdigit, cell))]
        # Only a fraction tells 1 234,5 from a phone number or a postcode.
        gap = next(filter(None, (re.search(r"(\s)\d{3}[.,]", cell) for cell in cells)), None)
        if gap and all(map(_SPACED.fullmatch, cells)):
            space = gap[1]
            cells = [cell.replace(space, "") for cell in cells]
        # Dates, versions and lists of ids fit neither reading, and say nothing.
        if any(all(map(pattern.fullmatch, cells)) for pattern in _READINGS.values()):
            marked += [cell for cell in cells if "," in cell or "." in cell]
    point, comma = (all(map(pattern.fullmatch, marked)) for pattern in _READINGS.values())
    with_comma = next((cell for cell in marked if "," in cell), None)
    if comma and (not point or (space and with_comma)):
        return ",", "." if any("." in cell for cell in marked) else space, True, None
    if with_comma is None:
        if marked and comma and sep == ";":
            doubt = f"{marked[0]} could have a decimal point or a thousands mark"
            return ".", None, False, f"{doubt}: pass decimal='.' or thousands='.'"
        return ".", space, bool(marked), None
    if point and not comma:
        return ".", ",", True, None
    if point:
        doubt = f"{with_comma} could have a decimal comma or a thousands mark"
        return ".", None, False, f"{doubt}: pass decimal=',' or thousands=','"
    doubt = f"it has both decimal points and commas, as in {with_comma}: pass decimal="
    # Among comma-separated fields, a quoted "1,2" beside 3.5 is text.
    return ".", None, True, None if sep == "," else doubt
