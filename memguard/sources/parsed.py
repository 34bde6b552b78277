"""What formats have in common whose sample is made by parsing some of their records."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd

from memguard.sources.calls import quietly
from memguard.sources.footprint import Footprint, footprints, total_bytes
from memguard.sources.load import Load
from memguard.sources.runs import stretched
from memguard.sources.tables import rows_to_keep


class ParsedLoad(Load):
    """A read by pandas. It keeps some records, and has the real reader parse them."""

    # Anything with `read(count)`, which gives up to that many records from all over the source.
    records: Any
    kept: list[Any]
    columns: list[Footprint]
    _asked = -1

    @abstractmethod
    def parse(self, rows: list[Any], **changes: Any) -> Any:
        """The call's result for these records, with some of its options changed."""

    def telling_rows(self) -> list[Any]:
        """Records that are in no sample, but may decide a column's type."""
        return []

    def inspect(self, frame: Any) -> None:
        """A look at the largest sample, for anything to note."""

    def shared_within(self) -> int | None:
        """The length of the pieces within which the reader shares equal strings."""
        return None

    def prepare(self, count: int) -> None:
        wanted = rows_to_keep(count, self.rows, self.row_bytes)
        if self._asked >= wanted:
            return
        self.kept = self.records.read(wanted)
        frame = self.parse(self.kept + (self.telling_rows() if wanted < self.rows else []))
        self._dtypes = list(frame.dtypes) if isinstance(frame, pd.DataFrame) else []
        self.columns = footprints(frame, self.result_rows, shared_within=self.shared_within())
        self.inspect(frame)
        self._asked = wanted

    def sample(self, count: int) -> Any:
        self.prepare(count)
        places = stretched(len(self.kept), min(count, self.rows))
        return self._typed([self.kept[at] for at in places.tolist()])

    def pick(self, positions: Any) -> Callable[[], Any]:
        self.prepare(1)
        return partial(self._typed, self.records.at(positions))

    def _typed(self, rows: list[Any]) -> Any:
        """The call's result for these records, with the dtypes of the real one."""
        frame = self.parse(rows)
        if frame.shape[1:] == (len(self._dtypes),):
            for at, (found, dtype) in enumerate(zip(frame.dtypes, self._dtypes, strict=True)):
                # The rows that make a column float or text may be missing from a small sample.
                if found != dtype:
                    with quietly(), suppress(ValueError, TypeError):
                        frame.isetitem(at, frame.iloc[:, at].astype(dtype))
        return frame

    def result_bytes(self, sample: Any) -> int | None:
        self.prepare(1)
        return total_bytes(self.columns)
