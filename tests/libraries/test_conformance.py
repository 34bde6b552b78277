"""What every adapter must do. A new one is tested here once it has a line in ``TABLES``."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from forecasts import MB, forecast, notebook

import memguard
from memguard import adapters
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.values import holdings
from memguard.values.table_types import table_type_of

FOLDER = Path(memguard.__file__).parent / "libraries"
ROWS = 2_000_000
# For each adapter with values: how to make a table from `x`, an array of ROWS x 5 floats, and
# an expression that makes a new table of the same size from `table`.
TABLES = {
    "numpy": [("x.copy()", "table * 2")],
    "arrow": [("pyarrow.table(list(x.T.copy()), names=list('abcde'))", "table.sort_by('a')")],
    "pandas": [
        ("pandas.DataFrame(x.copy())", "table * 2"),
        ("pandas.Series(x.flatten())", "-table"),
    ],
    "scipy": [("scipy.sparse.csr_matrix(x)", "table.copy()")],
    "polars": [("polars.DataFrame(x.copy())", "table * 2")],
    "torch": [("torch.tensor(x)", "table * 2")],
    "xarray": [
        ("xarray.DataArray(x.copy(), dims=('time', 'site'))", "(table * 2).T"),
        ("xarray.Dataset({'v': (('time', 'site'), x.copy())}, {'site': list('abcde')})", "-table"),
    ],
}
CASES = [(folder, *case) for folder, cases in TABLES.items() for case in cases]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case[1].partition("(")[0])
def case(request):
    """A namespace with the `table`, and the expression."""
    folder, making, expression = request.param
    package = adapters.ADAPTERS[folder][0]
    pytest.importorskip(package)
    namespace = notebook(f"import {package}\nx = np.random.default_rng(0).random(({ROWS}, 5))")
    exec(f"table = {making}\ndel x", namespace)
    return namespace, expression


def test_every_folder_is_listed_and_every_adapter_with_values_has_a_table():
    assert {path.parent.name for path in FOLDER.glob("*/__init__.py")} == set(adapters.ADAPTERS)
    assert {path.parent.name for path in FOLDER.glob("*/values.py")} == set(TABLES)


def test_no_part_imports_an_optional_library():
    parts = [part for part in get_args(adapters.Part) if part not in ("feed", "saving")]
    optional = {modules[0] for modules in adapters.ADAPTERS.values()} - {
        "numpy",
        "pandas",
        "pyarrow",
    }
    code = (
        f"import sys; from memguard import adapters; [adapters.every(part) for part in {parts}]; "
        f"print(sorted({optional} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("folder", adapters.ADAPTERS)
def test_its_parts_have_their_form(folder):
    adapter = importlib.import_module(f"memguard.libraries.{folder}")
    assert isinstance(getattr(adapter, "TRAITS", adapters.Traits()), adapters.Traits)
    if rules := adapters.of_package(adapters.ADAPTERS[folder][0], "rules"):
        assert isinstance(rules.RULE_SET, RuleSet)


def test_no_two_rewrites_have_one_rank():
    from memguard.fixes import rewrites

    for name in ("SAME_RESULT", "OTHER_RESULT"):
        modules = (rewrites, *adapters.every("rewrites"))
        ranks = [each.rank for module in modules for each in getattr(module, name, ())]
        assert len(set(ranks)) == len(ranks)


def test_its_size_is_what_it_holds(case):
    table = case[0]["table"]
    size = table_type_of(type(table)).nbytes(table)
    assert 80 * MB <= size <= 130 * MB
    assert holdings.size_of(table) == pytest.approx(size, rel=0.05)


def test_a_sample_has_those_rows_in_buffers_of_its_own(case):
    table = case[0]["table"]
    kind = table_type_of(type(table))
    sample = kind.take_rows(table, np.arange(1000, 3000, 2))
    assert type(sample) is type(table)
    assert kind.shape(sample) == (1000, *kind.shape(table)[1:])
    assert kind.nbytes(sample) < kind.nbytes(table) / 1000
    assert len(pickle.dumps(kind.for_pickling(sample))) < 100_000
    whole = [array for array in kind.arrays(table) if array.nbytes > MB]
    assert not any(np.shares_memory(a, b) for a in kind.arrays(sample) for b in whole)
    again = kind.take_rows(kind.take_rows(table, np.arange(3000)), np.arange(1000, 3000, 2))
    assert repr(again) == repr(sample)


@pytest.mark.parametrize("sealed", [True, False])
def test_a_copy_is_forecast_from_a_sample(case, sealed):
    namespace, expression = case
    kind = table_type_of(type(namespace["table"]))
    result = forecast(f"made = {expression}", namespace, sealed=sealed)
    if not (kind.can_be_sampled or sealed):
        # Only a sample is sent to a spawned child.
        assert result.verdict == "unknown", result
        return
    assert result.verdict == "fits", result
    assert result.kept == pytest.approx(kind.nbytes(namespace["table"]), rel=0.25), result
    assert ("sample" if kind.can_be_sampled else "real shapes") in result.steps[0].basis
