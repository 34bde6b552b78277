"""What ``shrink`` is likely to save, without a pass over the frame."""

from __future__ import annotations

import numpy as np
import pandas as pd

from memguard.lean.narrow_types import Extent, numbers_in
from memguard.lean.parts import arrays_of

_SAMPLE_ROWS = 1000
_MOST_COLUMNS = 200


def likely_saving(frame: pd.DataFrame) -> int:
    """In bytes, with the default options. A value outside the sample can keep a column wide."""
    columns = arrays_of(frame)
    some = columns[:: -(-len(columns) // _MOST_COLUMNS) or 1]
    rows = np.linspace(0, len(frame) - 1, min(len(frame), _SAMPLE_ROWS)).astype(np.intp)
    saved = 0
    for values in some:
        if (stored := numbers_in(values.dtype)) is not None:
            extent = Extent()
            extent.cover(values.take(rows))
            narrow = numbers_in(extent.narrowest(values.dtype)) or stored
            saved += (stored.itemsize - narrow.itemsize) * len(frame)
    return saved * len(columns) // max(len(some), 1)
