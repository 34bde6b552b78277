"""Excel workbooks. The reader is given a copy in memory that has only the top of each sheet."""

from __future__ import annotations

import io
import re
import zipfile
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from memguard.sizes import MB
from memguard.sources.arrow_cost import dimensions, ranged
from memguard.sources.calls import bind, local_path, quietly
from memguard.sources.footprint import footprints, total_bytes
from memguard.sources.load import Cost, Load, Unsized
from memguard.sources.runs import spread, stretched
from memguard.sources.text import open_text
from memguard.sources.whole import SmallLoad
from memguard.values.objects import deep_bytes

# openpyxl parses about 2 MB of XML a second.
_SHEET_BYTES = 300_000
_STRINGS_BYTES = 300_000
_SMALL_FILE = 100_000
_STRINGS = "xl/sharedStrings.xml"
_ROW_END = re.compile(rb"</(\w+:)?row>")
_STRING_END = re.compile(rb"</(\w+:)?si>")
_STRING_USE = re.compile(rb'(t="s"[^>]*><(?:\w+:)?v>)(\d+)')
_LAST_ROW = re.compile(rb'dimension ref="[A-Z]+\d+:[A-Z]+(\d+)"')
# openpyxl keeps an emptied XML element for every row and for every shared string.
_ELEMENT_BYTES = 88
# The most that is counted for a cell's value, and the Python objects around a string and a row.
_VALUE_BYTES, _STRING_BYTES, _ROW_BYTES = 48, 48, 2 * 64
_START = 3 * MB
# The share of the working memory that the allocators keep, and its error.
_RETAINED, _WORKING_ERROR = 0.7, 1 / 3
# A stated number of rows is believed between these multiples of the estimate, which has this error.
_BELIEVED, _ROWS_ERROR = (0.6, 1.5), 0.15
_APPLIED = ("io", "self", "storage_options")


@dataclass
class Sheet:
    """The top of a sheet as XML, with its rows and those of the whole."""

    xml: bytes
    top_rows: int
    rows: int
    error: float = 0.0


def _top(archive: zipfile.ZipFile, member: str, size: int) -> Sheet:
    with archive.open(member) as stream:
        head = stream.read(size)
    whole, ends = archive.getinfo(member).file_size, list(_ROW_END.finditer(head))
    if len(head) == whole:
        return Sheet(head, len(ends), len(ends))
    if not ends:
        raise Unsized("one row of the sheet is too long to sample")
    prefix = ends[-1][1] or b""
    xml = head[: ends[-1].end()] + b"</%ssheetData></%sworksheet>" % (prefix, prefix)
    estimate, stated = round(len(ends) * whole / len(xml)), _LAST_ROW.search(head)
    # Some writers state no extent, and formatting alone can stretch one to a million rows.
    if stated and _BELIEVED[0] < int(stated[1]) / estimate < _BELIEVED[1]:
        return Sheet(xml, len(ends), int(stated[1]))
    return Sheet(xml, len(ends), estimate, _ROWS_ERROR)


def _sheet_members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each worksheet's name and its member of the archive, in the workbook's order."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    members = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        target = next(targets[value] for key, value in sheet.items() if key.endswith("}id"))
        if "worksheets" in target:
            members[sheet.attrib["name"]] = target[1:] if target[0] == "/" else f"xl/{target}"
    return members


class ExcelLoad(Load):
    """A read of some sheets of an .xlsx or .xlsm workbook by pandas."""

    basis = "the workbook's extent and its first rows"

    def __init__(self, archive: zipfile.ZipFile, options: dict[str, Any]) -> None:
        members, asked = _sheet_members(archive), options.get("sheet_name", 0)
        self.many = asked is None or isinstance(asked, list)
        keys = list(members) if asked is None else asked if self.many else [asked]
        chosen = {
            key: list(members.values())[key] if isinstance(key, int) else members[key]
            for key in keys
        }
        size = max(_SHEET_BYTES // len(chosen), 30_000)
        sheets = {member: _top(archive, member, size) for member in chosen.values()}
        self.strings = self.string_bytes = 0.0
        copy = self._shortened(archive, sheets, set(members.values()))
        with quietly():
            frames = pd.read_excel(copy, **options | {"sheet_name": keys})
        self.tops: dict[Any, tuple[Any, int]] = {}
        self.cells = self.sheet_rows = 0.0
        for key, member in chosen.items():
            sheet, frame = sheets[member], frames[key]
            rows = len(frame) + sheet.rows - sheet.top_rows
            if not len(frame) and rows and options.get("nrows") != 0:
                raise Unsized("the rows that it reads lie too far down the sheet to sample")
            rows = rows if options.get("nrows") is None else min(rows, options["nrows"])
            self.tops[key] = frame, rows
            self.sheet_rows = max(self.sheet_rows, rows)
            cells = len(re.findall(rb"<(?:\w+:)?c[ >]", sheet.xml)) / max(sheet.top_rows, 1)
            self.cells = max(self.cells, rows * cells)
        self.rows = int(self.sheet_rows)
        self.rows_error = max(sheet.error for sheet in sheets.values())
        self.row_bytes = max(1, self.result_bytes(None) // max(self.rows, 1))

    def _shortened(self, archive: Any, sheets: dict[str, Sheet], every: set[str]) -> io.BytesIO:
        parts = {member: sheet.xml for member, sheet in sheets.items()}
        if _STRINGS in archive.namelist():
            with archive.open(_STRINGS) as stream:
                head = stream.read(_STRINGS_BYTES)
            whole, ends = archive.getinfo(_STRINGS).file_size, list(_STRING_END.finditer(head))
            self.strings, self.string_bytes = len(ends) * whole / len(head), whole
            if len(head) < whole:
                head = head[: ends[-1].end()] + b"</%ssst>" % (ends[-1][1] or b"")
                # A string beyond those kept is replaced by one of them.
                for member, xml in parts.items():
                    parts[member] = _STRING_USE.sub(
                        lambda use: b"%s%d" % (use[1], int(use[2]) % len(ends)), xml
                    )
            parts[_STRINGS] = head
        empty = b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"/>'
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as short:
            for entry in archive.infolist():
                name = entry.filename
                if name in parts or name in every:
                    short.writestr(name, parts.get(name, empty))
                elif entry.file_size < 2**21:
                    short.writestr(name, archive.read(name))
        return copy

    def sample(self, count: int) -> Any:
        frames = {}
        for key, (top, rows) in self.tops.items():
            wanted = rows if count >= self.rows else -(-rows * count // self.rows)
            frame = top.take(stretched(len(top), wanted))
            plain = isinstance(top.index, pd.RangeIndex)
            frames[key] = frame.reset_index(drop=True) if plain else frame
        return frames if self.many else next(iter(frames.values()))

    def result_bytes(self, sample: Any) -> int:
        return sum(total_bytes(footprints(top, rows)) for top, rows in self.tops.values())

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        """Sheets are read one at a time, each into a list of lists of Python values."""
        top, rows = max(self.tops.values(), key=lambda sheet: sheet[1])
        values = [value for row in spread(top.to_numpy(object).tolist(), 50) for value in row]
        each = sum(deep_bytes(v, set()) for v in values if not isinstance(v, str)) / max(
            len(values), 1
        )
        # A cell has a slot in its row, in the parser's copy of the row, and in a matrix.
        working = self.cells * (min(each, _VALUE_BYTES) + 3 * 8)
        working += rows * (_ELEMENT_BYTES + _ROW_BYTES) + _START
        kept = sum(column.objects for column in footprints(top, rows))
        working += max(
            0, self.strings * (_ELEMENT_BYTES + _STRING_BYTES) + self.string_bytes - kept
        )
        cause = f"{dimensions(rows, top.shape[1])}, with every cell as a Python object"
        return ranged(
            result_bytes, working, working * _WORKING_ERROR, cause, retained=working * _RETAINED
        )


def read_excel(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    source = options.get("io", options.get("self"))
    if isinstance(source, pd.ExcelFile):
        source = source._io
    source = io.BytesIO(source.getvalue()) if isinstance(source, io.BytesIO) else local_path(source)
    options = {name: value for name, value in options.items() if name not in _APPLIED}
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            if "xl/workbook.xml" in archive.namelist():
                return ExcelLoad(archive, options)
    if open_text(source, None).size > _SMALL_FILE:
        raise Unsized("of large workbooks, only .xlsx and .xlsm can be sampled")
    return SmallLoad(lambda: pd.read_excel(source, **options))
