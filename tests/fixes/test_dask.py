"""The hand-off to Dask against pandas' answer, and the forecast of what Dask computes."""

import os
import types

import numpy as np
import pandas as pd
import pytest
from fixes.notebook import assert_equal

import memguard
from memguard import spilling
from memguard.libraries.dask import rewrites as on_dask
from memguard.sizes import MB

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")

FREE = 12 * MB
CSV = "df = pd.read_csv('trips.csv')\n"
BOTH = CSV + "more = pd.read_parquet('trips.parquet', columns=['id', 'km', 'stops'])\n"
JOINED = BOTH + "both = df.merge(more[more.stops > 0], on='id', how='left', suffixes=('', '_2'))\n"
NAMES = "names = pd.DataFrame({'week': range(8), 'name': list('aabbccdd')})"


def handed_off(notebook, cell):
    """The variables after the cell and after its rewrite, which must be one that can be sized."""
    notebook.setup = NAMES
    made = notebook.rewritten(on_dask.propose, cell, free=FREE)
    assert "another order" in made.changes
    forecast, _ = notebook.forecast(made.code, notebook.variables(), 10**10)
    assert forecast.verdict == "fits", forecast
    return notebook.outcome(cell)[0], notebook.outcome(made.code)[0]


def test_groups_of_a_join_give_pandas_answer(notebook):
    wanted, got = handed_off(
        notebook,
        JOINED + "both['cost'] = np.log1p(both.fare) * both['km_2'] + 1\n"
        "a = both.groupby('zone')['cost'].sum()\n"
        "b = both.groupby(['kind', 'zone'], dropna=False, as_index=False)[['km', 'bags']].mean()\n"
        "c = both.groupby('week').agg(n=('id', 'size'), mid=('fare', 'median'), s=('km', 'std'))\n"
        "d = both[both.zone != 'north'].groupby('day').stops.nunique().head(40)\n"
        "e = len(both), both['stops_2'].max(), int(both.zone.nunique())\n"
        "f = both.groupby('id').agg({'fare': ['min', 'max'], 'km': 'sum'})\n"
        "g = both.groupby('kind', as_index=False).size()\n"
        "h = both[both.id < 0].groupby('zone').fare.max()",
    )
    for name in "abcdefgh":
        assert_equal(wanted[name], got[name], name)


@pytest.mark.parametrize(
    "cell",
    [
        CSV + "out = df.groupby(['zone', 'week'])['fare'].median()",
        CSV + "late = df[df.week > 2].nanos\n"
        "out = late.min(), late.max(), df.groupby('zone').km.median()",
        CSV + "out = df.shape, df.groupby('zone').km.mean()",
        CSV + "out = df.groupby('zone', dropna=False).km.agg(['median', 'count'])",
        CSV + "out = df.sort_values('nanos')[['id']].head(9000).id.tolist()",
        CSV + "out = df.sort_values(['week', 'nanos'], ascending=False).head(7)\n"
        "out = out.reset_index(drop=True)",
        BOTH + "out = pd.merge(df, more, on='id').nlargest(5, 'nanos').reset_index(drop=True)",
        BOTH + "df = names.merge(df, on='week').dropna(subset=['fare']).merge(more, on='id')\n"
        "df['day'] = pd.to_datetime(df['day'], format='%Y-%m-%d')\n"
        "df = df.assign(month=df.day.dt.month, zone=df.zone.str.upper()).query('km_x > 9')\n"
        "out = df.loc[df.zone.notna()].groupby(['name', 'month', 'zone']).km_y.max()",
        CSV + "df = df.astype({'km': 'int64'})\nout = df[df.km > 7].groupby('week').size()",
        BOTH + "df = df.merge(more[more.stops > 0], on='id', how='left', suffixes=('_1', ''))\n"
        "out = df[df.km > 50].groupby('week').size()",
        "df = pd.read_csv('trips.csv', parse_dates=['day'])\n"
        "out = df.assign(month=df.day.dt.month).groupby('month').km.median()",
        "import memguard\ndf = memguard.read_many(sorted(glob.glob('parts/*.csv')), pd.read_csv)\n"
        "out = df.drop_duplicates().groupby('week').stops.median()",
    ],
)
def test_sorts_medians_and_steps_give_pandas_answer(notebook, cell):
    wanted, got = handed_off(notebook, cell)
    assert_equal(wanted["out"], got["out"], "out")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_sorted_table_is_written_in_order(notebook, tmp_path, kind):
    path = str(tmp_path / f"sorted.{kind}")
    cell = f"{CSV}df.sort_values('nanos').to_{kind}({path!r}, index=False)"
    code = notebook.rewritten(on_dask.propose, cell, free=FREE).code
    assert notebook.forecast(code, notebook.variables(), 10**10)[0].verdict == "fits"
    assert not os.path.exists(path)
    notebook.outcome(code)
    wanted = pd.read_csv("trips.csv").sort_values("nanos", ignore_index=True)
    pd.testing.assert_frame_equal(getattr(pd, f"read_{kind}")(path), wanted)


def test_comments_stay_and_the_last_value_is_still_shown(notebook):
    cell = f"n = 3\n{CSV}\n# the middle\ndf.groupby('zone').fare.median()  # by zone"
    made = notebook.rewritten(on_dask.propose, cell, free=FREE)
    assert made.changes.startswith("`df` is a lazy Dask frame; ")
    assert "\nn = 3\nwith memguard.on_dask(threads=2):\n" in made.code
    assert made.code.endswith(
        "\n\n    # the middle\n"
        "    result = df.groupby('zone', dropna=True).fare.median().compute().sort_index()"
        "  # by zone\nresult"
    )


@pytest.mark.parametrize(
    "cell",
    [
        JOINED,
        JOINED + "out = both.groupby('zone').km.first()",
        JOINED + "out = both.drop_duplicates(subset='week').km.sum()",
        JOINED + "both['x'] = df.km\nout = both.x.sum()",
        JOINED + "both['x'] = both.km.shift()\nout = both.x.sum()",
        JOINED + "out = both.to_numpy()",
        JOINED + "out = both.groupby('zone', dropna=False).stops.nunique()",
        JOINED + "for week in range(2):\n    out = both[both.week == week].km.sum()",
        CSV + "out = df.sort_values('fare', na_position='first').head()",
        CSV + "out = df.sort_values('nanos').head(-29_990)",
        "df = pd.read_csv('trips.csv', dtype={'day': 'category'})\n"
        "out = df.groupby('day', observed=True).km.median()",
        "out = pd.read_parquet('trips.parquet').sort_values(['kind', 'id']).head()",
        JOINED + "both.to_csv('trips.csv', index=False)",
        JOINED + "both.to_parquet('trips.tsv', index=False)",
    ],
)
def test_other_cells_are_not_handed_off(notebook, cell):
    assert not notebook.proposals(on_dask.propose, cell, free=FREE)


def test_a_file_with_line_breaks_in_its_fields_is_not_cut(notebook, tmp_path):
    path = tmp_path / "notes.csv"
    pd.DataFrame({"key": np.arange(60_000) % 9, "n": 1.5, "note": "two\nlines"}).to_csv(path)
    cell = f"df = pd.read_csv({str(path)!r})\nout = df.groupby('key').median(numeric_only=True)"
    assert not notebook.proposals(on_dask.propose, cell, free=MB)


def test_dates_whose_format_each_block_would_guess_are_not_cut(notebook, tmp_path):
    path, times = tmp_path / "days.csv", pd.date_range("2023-01-13", periods=60_000, freq="7min")
    pd.DataFrame({"day": times.strftime("%d/%m/%Y"), "n": 1.5}).to_csv(path)
    cell = "out = pd.read_csv({!r}, parse_dates=['day']{}).groupby('day').n.median()"
    for options, offered in [("", False), (", date_format='%d/%m/%Y'", True)]:
        made = notebook.proposals(on_dask.propose, cell.format(str(path), options), free=4 * MB)
        assert bool(made) is offered


@pytest.mark.parametrize(("unit", "offered"), [("ns", True), ("ms", False)])
def test_times_are_joined_only_in_one_unit(notebook, tmp_path, unit, offered):
    table = pd.DataFrame({"at": np.arange(60_000).astype("datetime64[s]"), "n": 1.5})
    cell = ""
    for name, own in [("a", "ns"), ("b", unit)]:
        table.astype({"at": f"datetime64[{own}]"}).to_parquet(tmp_path / name)
        cell += f"{name} = pd.read_parquet({str(tmp_path / name)!r})\n"
    cell += "out = len(a.merge(b, on='at'))"
    assert bool(notebook.proposals(on_dask.propose, cell, free=4 * MB)) is offered


def test_unsorted_groups_are_said_to_come_in_another_order(notebook):
    cell = CSV + "out = df.groupby('day', sort=False).km.median()"
    assert "`sort=False`" in notebook.rewritten(on_dask.propose, cell, free=FREE).changes


def test_without_a_cluster_it_is_offered_only_where_nothing_faster_serves(
    notebook, tmp_path, monkeypatch
):
    path = tmp_path / "long.parquet"
    rows = np.arange(12_000_000)
    table = pd.DataFrame({"shop": rows % 5000, "sold": rows % 7 + 0.1})
    table.to_parquet(path, row_group_size=50_000)
    notebook.setup = "import dask.dataframe as dd"

    def titles(function):
        cell = f"out = pd.read_parquet({str(path)!r}).groupby('shop').sold.{function}()"
        return [fix.title for fix in notebook.fixes(cell, free=150 * MB)]

    assert titles("sum")[0] == "Work through it in chunks"
    if not spilling.obstacle():
        assert titles("median")[0].lower().endswith("run it on disk")
    monkeypatch.setattr(spilling, "disk_room", lambda: None)
    assert "Hand it to Dask" not in titles("sum")
    assert titles("median")[0] == "Hand it to Dask"


def test_a_mean_of_integers_is_said_to_overflow(notebook):
    made = notebook.rewritten(
        on_dask.propose, CSV + "x = df.groupby('zone').nanos.mean()", free=FREE
    )
    assert "can overflow" in made.changes


def test_the_workers_own_limits_count(notebook, monkeypatch):
    def offered(limit, threads=1):
        known = {"workers": {"one": {"memory_limit": limit, "nthreads": threads}}}
        client = types.SimpleNamespace(cluster=types.SimpleNamespace(scheduler_info=known))
        monkeypatch.setattr(on_dask, "dask_client", lambda: client)
        return bool(notebook.proposals(on_dask.propose, cell, free=FREE))

    cell = CSV + "out = df.groupby('zone').fare.median()"
    assert offered(500 * MB) and offered(0)
    # Dask would pause these for good.
    assert not offered(340 * MB) and not offered(500 * MB, threads=8)


def test_without_dask_it_is_not_offered(notebook, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    cell = CSV + "out = df.groupby('zone').fare.median()"
    assert not notebook.proposals(on_dask.propose, cell, free=FREE)


def test_the_block_leaves_no_files_and_no_settings(tmp_path):
    import partd

    before = dict(dask.config.config), partd.Buffer
    settings = dask.config.set({"temporary-directory": str(tmp_path)})
    with settings, pytest.raises(KeyError), memguard.on_dask():
        dd.from_pandas(pd.DataFrame({"a": range(10**6)}), npartitions=3).shuffle("a").compute()
        assert any(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        raise KeyError
    assert not list(tmp_path.iterdir())
    assert (dict(dask.config.config), partd.Buffer) == before
    with pytest.raises(ValueError, match="threads= takes"), memguard.on_dask(threads=0):
        pass


@pytest.mark.parametrize("earlier", [True, False])
def test_the_size_of_compute(notebook, tmp_path, earlier):
    rows = np.arange(2_000_000)
    pd.DataFrame({"a": rows, "b": rows % 4, "c": 0.5}).to_parquet(tmp_path / "long.parquet")
    query = f"frame = dd.read_parquet({str(tmp_path)!r})\nframe = frame[frame.b > 0]\n"
    notebook.setup = "import dask.dataframe as dd\n" + query * earlier
    cell = query * (not earlier) + "out = frame.assign(d=frame.a * 2).compute()"
    forecast, _ = notebook.forecast(cell, notebook.variables(), 10**10)
    assert forecast.verdict == "fits"
    assert forecast.kept == pytest.approx(1_500_000 * 40, rel=0.3)


def test_an_earlier_frame_that_metadata_cannot_size_is_unknown(notebook):
    notebook.setup = "import dask.dataframe as dd\nframe = dd.read_csv('trips.csv')"
    forecast, _ = notebook.forecast("out = frame.compute()", notebook.variables(), 10**10)
    assert forecast.verdict == "unknown"
    assert "only Parquet" in forecast.steps[0].basis


@pytest.mark.parametrize(
    "loss", ["os.remove('trips.csv')", "!rm trips.csv", "out.to_csv('trips.csv')"]
)
def test_a_table_whose_file_goes_is_not_left_lazy(notebook, loss):
    cell = "df = pd.read_csv('trips.csv')\nout = df.groupby('kind').km.median()\n"
    assert notebook.proposals(on_dask.propose, cell)
    assert not notebook.proposals(on_dask.propose, cell + loss)


LATE_ROWS = "key,n,flag,x,y\n" + "1,2,True,0.5,0.5\n" * 90_000


def rewritten_before(notebook, path, late_row, options=""):
    """A cell and its fix, for a file that then gets a row which no sample has seen."""
    path.write_text(LATE_ROWS)
    cell = f"out = pd.read_csv({str(path)!r}{options}).groupby('key')[['n', 'flag']].max()"
    code = notebook.rewritten(on_dask.propose, cell, free=FREE).code
    path.write_text(f"{LATE_ROWS}{late_row}\n")
    return cell, code


@pytest.mark.parametrize("row", [f"1,{2**63 + 1},True,1,1", "1,,True,1,1", "1,2.5,True,1,1"])
def test_a_late_value_of_another_type_is_read_as_pandas_reads_it(notebook, tmp_path, row):
    cell, code = rewritten_before(notebook, tmp_path / "late.csv", row)
    wanted, got = (notebook.outcome(version)[0]["out"] for version in (cell, code))
    pd.testing.assert_frame_equal(got, wanted, check_exact=True)


EVERY_DTYPE = ", dtype={'key': 'int64', 'n': 'int64', 'flag': 'bool', 'x': 'f8', 'y': 'f8'}"


@pytest.mark.parametrize(
    ("row", "options"),
    [("1,9,500,True,1,1", ""), ("1,2,True,1,1,500", EVERY_DTYPE), ("2,2,,1,1", "")],
)
def test_a_late_row_that_dask_would_misread_is_an_error(notebook, tmp_path, row, options):
    _, code = rewritten_before(notebook, tmp_path / "late.csv", row, options)
    with pytest.raises(ValueError, match=r"Expected 5 fields|Bool column has NA"):
        notebook.outcome(code)
