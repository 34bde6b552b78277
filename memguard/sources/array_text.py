"""Text read into an array by ``np.loadtxt`` and ``np.genfromtxt``."""

from __future__ import annotations

import io
from itertools import islice
from typing import Any

from memguard.sources.arrow_cost import dimensions, ranged
from memguard.sources.calls import bind, quietly
from memguard.sources.lines import Records, Splitter, each, span, split_bytes
from memguard.sources.load import Cost, Load
from memguard.sources.text import open_text
from memguard.values.objects import allocated

_APPLIED = ("fname", "skiprows", "skip_header", "skip_footer", "max_rows")
# A float, and its slots in a column's list and in a row's tuple.
_CONVERTED_FIELD = 32 + 8 + 8
_GENFROMTXT_ERROR = 0.2


class ArrayTextLoad(Load):
    """A call of ``np.loadtxt`` or ``np.genfromtxt``."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        encoding = options.get("encoding")
        text = open_text(options["fname"], "infer", None if encoding == "bytes" else encoding)
        comments, delimiter = options.get("comments", "#"), options.get("delimiter")
        self.splitter = Splitter(
            separator=delimiter.encode() if isinstance(delimiter, str) else b" ",
            quote=(options.get("quotechar") or "").encode(),
            comment=comments.encode() if isinstance(comments, str) else b"",
        )
        skip = options.get("skiprows", options.get("skip_header", 0))
        named = options.get("names") is True
        start, self.header = 0, []
        if named or skip < 1000:
            lines = list(islice(each(text, self.splitter), skip + named))
            start, self.header, skip = span(lines), lines[skip:], 0
        self.records = Records(text, self.splitter, start, skip, options.get("max_rows"))
        self.rows = max(0, self.records.rows - options.get("skip_footer", 0))
        self.rows_error, self.basis = self.records.error, self.records.basis
        self.row_bytes = round(4 * self.records.record_bytes)
        self.encoding = text.encoding or "latin-1"

    def sample(self, count: int) -> Any:
        rows = self.records.exactly(min(count, self.rows))
        text = b"\n".join([*self.header, *rows]).decode(self.encoding, "replace")
        options = {name: value for name, value in self.options.items() if name not in _APPLIED}
        with quietly():
            return self.function(io.StringIO(text), **options)

    def _row_bytes(self, sample: Any) -> float:
        arrays = sample if isinstance(sample, list) else [sample]
        axis = -1 if self.options.get("unpack") else 0
        rows = arrays[0].shape[axis] if arrays[0].ndim and self.rows > 1 else 1
        return float(sum(array.nbytes for array in arrays) / max(rows, 1))

    def result_bytes(self, sample: Any) -> int:
        return round(self._row_bytes(sample) * self.rows)

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        some = self.records.read(64)
        fields = len(some[0].split(self.splitter.separator)) if some else 0
        cause = dimensions(self.rows, fields)
        if self.function.__name__ == "loadtxt":
            # The array grows in place, by a quarter at a time.
            return ranged(result_bytes, result_bytes / 8, result_bytes / 8, cause)
        used = self.options.get("usecols")
        share = 1 if used is None else len(used if hasattr(used, "__len__") else [used]) / fields
        row = share * (split_bytes(some, self.splitter.separator) + fields * _CONVERTED_FIELD)
        working = self.rows * (row + allocated(56))
        cause += ", with every field as a Python string and then as a Python number"
        return ranged(result_bytes, working, working * _GENFROMTXT_ERROR, cause)


def read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return ArrayTextLoad(function, bind(function, args, kwargs))
