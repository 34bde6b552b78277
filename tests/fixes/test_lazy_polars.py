"""polars' reads as scans: the rewrite against the eager answer, and the forecast of a query."""

import importlib.metadata

import pytest

from memguard.libraries.polars import rewrites as lazy_polars
from memguard.sizes import MB

pl = pytest.importorskip("polars")
testing = pytest.importorskip("polars.testing")

SETUP = "import polars as pl\nnames = pl.DataFrame({'week': range(8), 'name': list('aabbccdd')})\n"
CSV = "df = pl.read_csv('trips.csv')\n"
PARTS = "pl.read_parquet('parts/0.parquet')"


@pytest.fixture(autouse=True)
def with_polars(notebook):
    notebook.setup = SETUP


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "out = pl.read_csv('trips.csv').filter(pl.col('week') == 3).select('id', 'bags')",
        CSV + "out = df.group_by('zone').agg(pl.col('fare').mean(), pl.len())",
        CSV + "df = df.with_columns(x=pl.col('km') * 2)\nout = df.filter(pl.col('id') < 0)",
        CSV + "df = df.join(names, on='week', how='left')\nout = df.group_by('name').len()",
        CSV + f"more = {PARTS}\nout = df.join(more, on='id').select(pl.col('km_right').sum())",
        "out = pl.read_csv('trips.csv', columns=['zone', 'km']).group_by('zone').max()",
        f"out = (\n    {PARTS}  # the first\n    .sort('nanos')\n    .head(5)\n)",
        CSV + "out = df.group_by('kind').agg(pl.col('km').median()).pivot('kind', values='km', "
        "index='km').fill_null(0).select('km')",
    ],
)
def test_a_scan_gives_the_eager_answer(notebook, cell):
    made = notebook.rewritten(lazy_polars.propose, cell)
    assert "pl.read_" not in made.code
    assert ("LazyFrame" in made.changes) == cell.startswith("df")
    wanted, got = (notebook.outcome(code)[0]["out"] for code in (cell, made.code))
    testing.assert_frame_equal(got, wanted, check_row_order=False)
    assert notebook.forecast(made.code, notebook.variables(), 10**9)[0].verdict == "fits"


def test_a_write_becomes_a_sink_and_the_forecast_writes_nothing(notebook, tmp_path):
    path = tmp_path / "out.parquet"
    cell = f"{CSV}df.filter(pl.col('week') > 1).write_parquet({str(path)!r})"
    code = notebook.rewritten(lazy_polars.propose, cell).code
    assert notebook.forecast(code, notebook.variables(), 10**9)[0].verdict == "fits"
    assert not path.exists()
    notebook.outcome(code)
    testing.assert_frame_equal(
        pl.read_parquet(path), pl.read_csv("trips.csv").filter(pl.col("week") > 1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        "",
        "n = df.shape[0]\nout = df.head()",
        "out = df.filter(df['km'] > 99)",
        "out = df.filter(pl.col('km') > 9).to_numpy()",
        "def top():\n    return df.height\nout = df.head(top())",
        "for week in range(3):\n    out = df.filter(pl.col('week') == week)",
        "df.filter(pl.col('km') > 9).write_csv('trips.csv')",
        "out = df.head(5)\nout.write_csv('trips.csv')",
    ],
)
def test_a_frame_that_is_needed_whole_is_not_scanned(notebook, steps):
    assert not notebook.proposals(lazy_polars.propose, CSV + steps)


def test_a_query_is_sized_by_its_result_and_never_run_whole(notebook):
    notebook.setup += "left = pl.DataFrame({'week': np.arange(80_000) % 10, 'n': 1.5})"
    join = "pl.scan_csv('trips.csv').select('week', 'km').join(left.lazy(), on='week')"
    forecast, _ = notebook.forecast(f"out = {join}.collect()", notebook.variables(), 10**9)
    assert forecast.verdict == "exceeds"
    assert forecast.kept == pytest.approx(30_000 * 8_000 * 24, rel=0.15)
    # polars 1 streams only on request, and otherwise does hold the whole join.
    engine = "engine='streaming'" * importlib.metadata.version("polars").startswith("1.")
    forecast, _ = notebook.forecast(
        f"out = {join}.sum().collect({engine})", notebook.variables(), 10**9
    )
    assert forecast.peak < 100 * MB


def test_a_branch_on_a_lazy_value_is_unknown(notebook):
    cell = "lazy = pl.scan_csv('trips.csv')\nfor name in lazy.columns:\n    print(name)"
    forecast, _ = notebook.forecast(cell, notebook.variables(), 10**9)
    assert forecast.steps[-1].basis == "it needs a value from a lazy polars query"


@pytest.mark.parametrize("row", ["a,1,500,1", "a,2,oops"])
def test_a_bad_row_is_still_an_error(notebook, tmp_path, row):
    path, rows = tmp_path / "late.csv", "k,v,p\n" + "a,2,1\n" * 90_000
    path.write_text(rows)
    cell = f"out = pl.read_csv({str(path)!r}).select(pl.col('v').sum())"
    code = notebook.rewritten(lazy_polars.propose, cell).code
    path.write_text(f"{rows}{row}\n")
    for version in (cell, code):
        with pytest.raises(pl.exceptions.ComputeError):
            notebook.outcome(version)


PAIRS = "left = pl.DataFrame({'week': np.arange(20_000) % 10, 'n': np.arange(20_000)})"


def test_a_join_of_frames_is_filtered_as_it_is_made(notebook):
    notebook.setup += PAIRS
    cell = "pairs = left.join(names, on='week').join(names, on='name')\n"
    cell += "out = pairs.filter(pl.col('n') % 50 < pl.col('week_right'))"
    made = notebook.rewritten(lazy_polars.lazy_joins, cell)
    assert "`pairs` is a LazyFrame" in made.changes
    wanted, got = (notebook.outcome(code)[0]["out"] for code in (cell, made.code))
    testing.assert_frame_equal(got, wanted, check_row_order=False)


def test_a_join_that_is_kept_whole_stays_eager(notebook):
    notebook.setup += PAIRS
    cell = "out = left.join(names, on='week').with_columns(twice=pl.col('n') * 2)"
    assert not notebook.proposals(lazy_polars.lazy_joins, cell)
