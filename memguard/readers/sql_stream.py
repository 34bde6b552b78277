"""``pd.read_sql`` in pieces, so that only a few rows are Python objects at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.long_integers import is_typed
from memguard.readers.parts import UNKNOWN_PANDAS, Dtype, NotLean
from memguard.readers.streams import Seen, Stream
from memguard.values import pandas_compat

PIECE_ROWS = 10_000
# pandas applies these to the finished frame, and a piece can't decide them.
_LAST_STEPS = ("dtype", "parse_dates", "index_col")
_WRITES = re.compile(r"\b(insert|update|delete|merge|into|call|exec|execute)\b", re.IGNORECASE)


class SqlStream(Stream):
    """The rows of a query, as frames. It must only read, since pandas may have to run it again."""

    name = "read_sql"

    def __init__(
        self,
        reader: Callable[..., Any],
        sql: Any,
        options: Mapping[str, Any],
        max_rows: int | None = None,
    ) -> None:
        if options.get("chunksize") is not None or "con" not in options:
            raise NotLean("it is not a whole read")
        if type(options["con"]).__module__.startswith("adbc"):
            raise NotLean("ADBC has no chunked reads")
        text = str(sql)
        table = reader is pd.read_sql_table or re.fullmatch(r"\s*[\w.]+\s*", text)
        if not table and (_WRITES.search(text) or not re.search(r"\bselect\b", text, re.I)):
            raise NotLean("the statement may do more than read")
        # A table's dates and dtypes come from its schema, in every piece alike.
        later = () if table else _LAST_STEPS
        self.indexed = bool(table) and options.get("index_col") is not None
        if table and options.get("parse_dates"):
            raise NotLean("parse_dates= can't be used on pieces of a table")
        self.last_steps = {name: options[name] for name in later if options.get(name) is not None}
        if self.last_steps and not pandas_compat.can_finish_sql():
            raise NotLean(UNKNOWN_PANDAS)
        self._options = {name: value for name, value in options.items() if name not in later}
        self._options["chunksize"] = min(PIECE_ROWS, max_rows or PIECE_ROWS)
        self._reader, self._sql = reader, sql

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        self.position = 0
        with closing(self._reader(self._sql, **self._options)) as pieces:
            for frame in pieces:
                if not len(frame):
                    raise NotLean("it has no rows")
                self.position += len(frame)
                yield frame

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        for column in survey:
            # A whole read leaves such a mixture as objects, where pandas would join it as numbers.
            kinds = {example.dtype for example in column.valid}
            if np.dtype(object) in kinds and len(kinds) > 1 and np.dtype(bool) not in kinds:
                raise NotLean(f"column {column.label!r} holds values of several types")
        return [column.whole_dtype() for column in survey]

    def is_typed(self, label: Hashable) -> bool:
        return is_typed(label, self.last_steps)

    def finish(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Take the last steps, on the whole frame and without copying it."""
        if dtype := self.last_steps.get("dtype"):
            for position, label in enumerate(frame.columns):
                wanted = dtype.get(label) if isinstance(dtype, Mapping) else dtype
                if wanted is not None:
                    frame.isetitem(position, frame.iloc[:, position].astype(wanted))
            frame.iloc[:0].astype(dtype)  # raises for a column that isn't there
        frame = pandas_compat.with_sql_dates(frame, self.last_steps.get("parse_dates"))
        if "index_col" in self.last_steps:
            frame.set_index(self.last_steps["index_col"], inplace=True)
        return frame
