"""Seeded tables that trip up readers, written as CSV, JSON lines, Parquet or SQLite.

A column holds one kind of value, and may turn to another part of the way down or at single rows.
The turns and the bad lines favour the rows where pieces of a few rows begin and end.
"""

import json
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

WORDS = ["ash", "élan", "b,c", 'say "x"', "two\nlines", "Москва", "x1"]
KINDS = {
    "int": lambda r: int(r.integers(-99, 99)),
    "count": lambda r: int(r.integers(99)),
    "beyond float32": lambda r: 2**24 + int(r.integers(999)),
    "beyond float64": lambda r: 2**62 + int(r.integers(999)),
    "beyond int64": lambda r: 2**63 + int(r.integers(999)),
    "beyond uint64": lambda r: 2**64 + int(r.integers(999)),
    "float": lambda r: int(r.integers(-99, 99)) + 0.25,
    "whole float": lambda r: float(r.integers(99)),
    "null": lambda r: None,
    "bool": lambda r: bool(r.integers(2)),
    "text": lambda r: pick(r, WORDS),
}
NUMBERS = [kind for kind in KINDS if kind not in ("bool", "text", "beyond uint64")]
BAD_CSV_LINES = [
    "",
    "   ",
    "1",
    "1,2,3,4,5,6",
    "1,2,3,4,",
    '1,"never closed,3,4',
    "1,2,3,4,5\n" * 2,
]
BAD_JSON_LINES = ["", "   ", '{"a": 1', "{}", '{"late": 1}']


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def awkward_row(rng, rows):
    """Any row, the last, or one next to a multiple of 4."""
    near_a_cut = 4 * rng.integers(rows // 4 + 1) + rng.integers(-1, 2)
    return int(np.clip(pick(rng, [rng.integers(rows), rows - 1, near_a_cut]), 0, rows - 1))


def awkward_column(rng, rows, kinds=KINDS):
    early, late, stray = (KINDS[pick(rng, kinds)] for _ in range(3))
    turn = pick(rng, [rows, awkward_row(rng, rows), awkward_row(rng, rows)])
    values = [(early if row < turn else late)(rng) for row in range(rows)]
    for _ in range(pick(rng, [0, 0, 1, 3])):
        values[awkward_row(rng, rows)] = pick(rng, [stray, KINDS["null"]])(rng)
    return values


def awkward_table(rng, rows, kinds=KINDS):
    """Columns as lists: awkward ``a`` and ``b``, plain text ``k``, and the rows' numbers ``n``."""
    return {
        "a": awkward_column(rng, rows, kinds),
        "b": awkward_column(rng, rows, ["int", "float", "null"]),
        "k": [KINDS["text"](rng) for _ in range(rows)],
        "n": list(range(rows)),
    }


def shards_of(rng, table, count):
    """The table in consecutive parts, none of them empty."""
    rows = len(table["n"])
    cuts = [0, *sorted(rng.choice(range(1, rows), count - 1, replace=False)), rows]
    return [
        {name: values[cuts[k] : cuts[k + 1]] for name, values in table.items()}
        for k in range(count)
    ]


def write_csv(rng, path, table, bad_lines=0):
    def field(value):
        text = "" if value is None else str(value)
        return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text

    lines = [",".join(map(field, row)) for row in zip(*table.values(), strict=True)]
    return _write(rng, path, [",".join(table)], lines, BAD_CSV_LINES, bad_lines)


def write_json_lines(rng, path, table, bad_lines=0):
    records = (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    if rng.integers(2):
        records = ({k: v for k, v in record.items() if v is not None} for record in records)
    return _write(rng, path, [], list(map(json.dumps, records)), BAD_JSON_LINES, bad_lines)


def write_parquet(rng, path, table):
    """Each column gets the first type that holds its values, and otherwise becomes text."""
    arrays = {name: _arrow_array(values) for name, values in table.items()}
    statistics = bool(rng.integers(4))
    stored = pa.table(arrays)
    if rng.integers(2):  # as pandas writes it, with a range for its index
        stored = stored.replace_schema_metadata(
            pa.Table.from_pandas(stored.to_pandas()).schema.metadata
        )
    pq.write_table(stored, path, pick(rng, [4, 7, 1000]), write_statistics=statistics)
    return path


def sqlite_with(table):
    """A connection to a table ``t``, whose integers must fit int64."""
    connection = sqlite3.connect(":memory:")
    connection.execute(f"create table t ({', '.join(table)})")
    marks = ", ".join("?" * len(table))
    connection.executemany(f"insert into t values ({marks})", zip(*table.values(), strict=True))
    return connection


def _arrow_array(values):
    types = {type(value) for value in values} - {type(None)}
    if types <= {int}:
        for dtype in pa.int64(), pa.uint64():
            limits = np.iinfo(dtype.to_pandas_dtype())
            if all(value is None or limits.min <= value <= limits.max for value in values):
                return pa.array(values, dtype)
    if types == {bool}:
        return pa.array(values)
    convert = float if types <= {int, float} else str
    return pa.array([None if value is None else convert(value) for value in values])


def _write(rng, path, header, lines, faults, count):
    for _ in range(count):
        lines.insert(awkward_row(rng, len(lines)), pick(rng, faults))
    newline = pick(rng, ["\n", "\n", "\r\n"])
    path.write_bytes((newline.join(header + lines) + newline * pick(rng, [0, 1, 1, 3])).encode())
    return path
