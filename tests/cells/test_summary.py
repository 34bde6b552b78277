"""What a cell's summary says that it uses."""

import pandas as pd
import pytest

from memguard.cells.parsing import parse_cell
from memguard.cells.summary import summarise_cell


@pytest.mark.parametrize(
    ("code", "reads"),
    [
        ("pd.read_csv(path)", True),
        ("list(map(pd.read_csv, paths))", True),
        ("import numpy\nlist(map(numpy.load, paths))", True),
        ("from pandas import read_csv as table\ntable(path)", True),
        ("loaded = df.load * load_factor", False),
    ],
)
def test_only_a_function_counts_as_a_reader(code, reads):
    namespace = {"pd": pd, "df": pd.DataFrame({"load": [1]}), "load_factor": 2}
    assert summarise_cell(parse_cell(code), namespace).reads == reads
