"""Helpers that compare a described read with the real one."""

import numpy as np
import pandas as pd

from memguard import sources


def describe(function, *args, **kwargs):
    assert sources.is_reader(function)
    return sources.describe(function, args, kwargs)


def trips(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "fare": rng.random(rows).round(3),
            "city": rng.choice(["Oslo", "Lima", "Hanoi"], rows),
            "note": [f"note {k:07d}" for k in range(rows)],
        }
    )


def assert_stands_for(load, real, count=200):
    """The load has the rows of ``real`` within its stated error, and its sample the same types."""
    assert abs(load.rows - len(real)) <= load.rows_error * load.rows
    sample = load.sample(count)
    assert type(sample) is type(real)
    assert len(sample) == min(count, load.rows)
    if isinstance(real, pd.DataFrame):
        assert list(sample.columns) == list(real.columns)
        assert list(map(str, sample.dtypes)) == list(map(str, real.dtypes))
        assert sample.index.names == real.index.names
    else:
        assert sample.schema == real.schema
    result = load.result_bytes(sample)
    cost = load.cost(sample, result)
    assert 0 <= cost.low <= cost.working <= cost.high
    assert 0 <= cost.retained <= cost.working
    return sample


def assert_rows_are_real(sample, real):
    expected = real.set_index("id").loc[sample["id"]].reset_index()[list(sample.columns)]
    pd.testing.assert_frame_equal(sample.reset_index(drop=True), expected)


def whole_column(load, name):
    return [value for batch in load.column(name) for value in batch.to_pylist()]
