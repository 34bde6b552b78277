"""A notebook without a kernel, in which a cell and its rewrite can be run and compared."""

import ast
import contextlib
import io
import itertools
import linecache
import sqlite3
import types
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from memguard import forecasting
from memguard.fixes.script import Script
from memguard.records import Budget
from memguard.rehearsal import Rehearser

ROWS = 30_000
IMPORTS = "import gc, glob, os\nimport numpy as np\nimport pandas as pd\n"
_numbers = itertools.count()


def trips(rows=ROWS, seed=0):
    """Nulls that start late, a key that is sorted, ties, and a null key."""
    rng = np.random.default_rng(seed)
    late = rng.integers(0, 9, rows).astype(object)
    late[-7::3] = None
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "zone": rng.choice(np.array(["north", "south", "east", None], object), rows),
            "kind": rng.choice(["card", "cash"], rows),
            "week": np.arange(rows) * 10 // rows,
            "stops": rng.integers(-3, 7, rows),
            "bags": pd.array(late, "Int64"),
            "fare": np.where(rng.random(rows) < 0.05, np.nan, rng.gamma(2, 6, rows).round(2)),
            "km": rng.integers(0, 400, rows) / 4,
            "nanos": rng.integers(10**18, 2 * 10**18, rows),
            "day": pd.date_range("2023-01-01", periods=rows, freq="17min").strftime("%Y-%m-%d"),
        }
    )


def write_files(folder):
    table = trips()
    table.to_csv(folder / "trips.csv", index=False)
    table.to_csv(folder / "trips.tsv", index=False, sep="\t")
    table.drop(columns="bags").to_json(folder / "trips.jsonl", orient="records", lines=True)
    typed = table.astype({"kind": "category", "km": "float32", "bags": "float64"})
    typed.set_axis(np.arange(ROWS) % 1000).to_parquet(folder / "trips.parquet", row_group_size=7000)
    with contextlib.closing(sqlite3.connect(folder / "trips.db")) as connection:
        table.to_sql("trips", connection, index=False)
    (folder / "parts").mkdir()
    for number in range(3):
        part = trips(12_000, number).drop(columns="bags")
        # Only the last file needs 64 bits, or has nulls, for these.
        part["id"] += 2**40 * (number == 2)
        part["stops"] = part["stops"].where((part["id"] % 9 > 0) | (number < 2))
        part.to_csv(folder / "parts" / f"{number}.csv", index=False)
        part.to_parquet(folder / "parts" / f"{number}.parquet")


@dataclass
class Rewritten:
    code: str
    changes: str
    warning: str


class Notebook:
    def __init__(self):
        self.setup = ""

    def variables(self):
        namespace = {"__name__": "__main__"}
        run(IMPORTS + self.setup, namespace)
        return namespace

    def forecast(self, cell, namespace, free):
        with Rehearser(namespace, 60) as rehearser:
            request = forecasting._Request(namespace, budget(free), 60, 1, rehearser)
            return forecasting._forecast_text(cell, request, check=False)

    def fixes(self, cell, free):
        namespace = self.variables()
        return forecasting.forecast_cell(cell, namespace, budget(free), rehearse=60).fixes

    def proposals(self, rewrite, cell, free=4_000_000):
        namespace = self.variables()
        forecast, findings = self.forecast(cell, namespace, free)
        unsized = [s.basis for s in forecast.steps if s.kept is None and s.code[0] not in "!%"]
        assert not unsized, "the test's own cell must be one that can be forecast"
        script = Script(forecast, findings, namespace)
        script.seconds = 60
        made = [proposal for proposal in rewrite(script) if proposal.edits]
        return [Rewritten(script.rewritten(p.edits), p.changes, p.warning) for p in made]

    def rewritten(self, rewrite, cell, **options):
        made = self.proposals(rewrite, cell, **options)
        assert made, "the rewrite didn't fire"
        print(made[0].code)
        return made[0]

    def outcome(self, cell):
        """The variables after a cell, and what it printed."""
        namespace = self.variables()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run(cell, namespace)
        return namespace, printed.getvalue()

    def assert_same(self, cell, code, *, but=()):
        """Every variable ends the same, loop variables aside, and `but` no longer exist."""
        (wanted, printed), (got, printed_now) = self.outcome(cell), self.outcome(code)
        for name in wanted.keys() - _loop_variables(cell) - {"__warningregistry__", *but}:
            assert name in got, f"{name} is missing"
            assert_equal(wanted[name], got[name], name)
        assert not got.keys() & {*but, *_deleted(cell) - wanted.keys()}
        assert printed_now == printed

    def assert_exact(self, rewrite, cell, **options):
        made = self.rewritten(rewrite, cell, **options)
        assert made.changes == ""
        self.assert_same(cell, made.code)
        return made.code


def budget(free):
    return Budget(free + 1, 1, free, "the test")


def run(code, namespace):
    name = f"<cell-{next(_numbers)}>"
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(code, name, "exec"), namespace)


def _deleted(cell):
    names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Del)} - _loop_variables(cell)


def _loop_variables(cell):
    inside, outside = set(), set()
    for statement in ast.parse(cell).body:
        stores = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
        names = {node.id for node in stores if isinstance(node.ctx, ast.Store)}
        (inside if isinstance(statement, ast.For) else outside).update(names)
    return inside - outside


def assert_equal(wanted, got, name):
    assert type(got) is type(wanted), name
    if isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(got, wanted, rtol=_tolerance(wanted.dtypes), check_freq=False)
        whole = [place for place, dtype in enumerate(wanted.dtypes) if dtype.kind in "iu"]
        assert got.iloc[:, whole].equals(wanted.iloc[:, whole]), name
    elif isinstance(wanted, pd.Series):
        rtol = _tolerance([wanted.dtype])
        pd.testing.assert_series_equal(got, wanted, rtol=rtol, check_freq=False)
        assert wanted.dtype.kind not in "iu" or got.equals(wanted), name
    elif isinstance(wanted, pd.Index | pd.api.extensions.ExtensionArray):
        assert_equal(pd.Series(wanted), pd.Series(got), name)
    elif isinstance(wanted, float | np.floating):
        np.testing.assert_allclose(got, wanted, rtol=_tolerance([np.asarray(wanted).dtype]))
    elif isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        assert_equal(pd.Series(wanted.ravel()), pd.Series(got.ravel()), name)
    elif isinstance(wanted, list | tuple):
        for one, other in zip(wanted, got, strict=True):
            assert_equal(one, other, name)
    elif isinstance(wanted, types.FunctionType) and name in wanted.__globals__:
        assert got.__name__ == wanted.__name__
    elif isinstance(wanted, str | int | np.integer | dict | pd.Timestamp):
        assert name == "__builtins__" or got == wanted, name


def _tolerance(dtypes):
    return 1e-5 if any(str(dtype) == "float32" for dtype in dtypes) else 1e-11
