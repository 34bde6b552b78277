"""Loads as people write them. Each should come to the same frame."""

import platform
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from forecasts import MB, assert_kept, assert_peak, forecast, notebook, unknown_steps

ROWS, COLUMNS, PARTS = 50_000, 20, 6
SETUP = """
import glob, io, os, sqlite3
from pathlib import Path
import pyarrow.parquet as pq
from pandas import read_parquet as load
import memguard

options = {"engine": "pyarrow"}

def read_all(pattern):
    return pd.concat([pd.read_parquet(path) for path in sorted(glob.glob(pattern))])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loads")
    part = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (ROWS, COLUMNS))).add_prefix("c")
    (folder / "parts").mkdir()
    for number in range(PARTS):
        part.to_parquet(folder / "parts" / f"{number}.parquet")
    whole = pd.concat([part] * PARTS, ignore_index=True)
    whole.to_csv(
        folder / "all.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    whole.to_csv(folder / "all.csv", index=False)
    whole.to_feather(folder / "all.feather")
    whole.to_pickle(folder / "all.pkl")
    np.savez(folder / "all.npz", table=whole.to_numpy())
    with closing(sqlite3.connect(folder / "all.db")) as database:
        whole.to_sql("t", database, index=False)
    (folder / "uneven").mkdir()
    for number in range(40):
        np.save(
            folder / "uneven" / f"{number:02d}.npy", np.ones((50 if number < 20 else 25_000, 20))
        )
    return folder


@pytest.fixture
def namespace(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return notebook(SETUP)


LOADS = [
    "df = pd.read_parquet('parts')",
    "name = 'parts'\ndf = load(Path('.') / f'{name}', **options)",
    "df = pq.read_table('parts').to_pandas()",
    "df = read_all('parts/*.parquet')",
    "df = pd.concat(map(load, Path('parts').glob('*.parquet')))",
    "df = pd.concat(load(f'parts/{name}') for name in os.listdir('parts'))",
    "df = pd.DataFrame()\nfor path in glob.glob('parts/*'):\n    df = pd.concat([df, load(path)])",
    "df = pd.read_csv('all.csv.gz')",
    "df = pd.concat(pd.read_csv('all.csv.gz', chunksize=10_000))",
    "with pd.read_csv('all.csv.gz', chunksize=7_000) as reader:\n"
    "    df = pd.concat([chunk for chunk in reader])",
    "try:\n    df = load('cache.parquet')\nexcept FileNotFoundError:\n    df = load('parts')",
    "df = pd.read_csv(io.BytesIO(Path('all.csv').read_bytes()))",
    "df = pd.DataFrame(sqlite3.connect('all.db').execute('select * from t').fetchall())",
    "df = pd.read_feather('all.feather')",
    "df = pd.read_pickle('all.pkl')",
    "df = pd.DataFrame(np.load('all.npz')['table'])",
    "df = pd.read_sql('select * from t', sqlite3.connect('all.db'))",
    "df = memguard.read_parquet('parts')",
    "df = memguard.read_many(glob.glob('parts/*'), pd.read_parquet)",
    "df = memguard.read_many(glob.glob('parts/*'), lambda path: load(path).abs())",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "sealed"),
    [*((code, True) for code in LOADS), *((code, False) for code in LOADS[:8])],
)
def test_every_way_of_loading_gives_the_frames_size(namespace, code, sealed):
    result = forecast(f"{code}\nlarge = np.tile(df.to_numpy(), 50)", namespace, sealed=sealed)
    assert result.verdict == "fits", result
    assert result.kept == pytest.approx(51 * PARTS * ROWS * COLUMNS * 8, rel=0.1), result


def test_a_filter_on_the_size_of_groups_goes_by_their_real_size(tmp_path):
    path = tmp_path / "visits.parquet"
    users = np.random.default_rng(0).integers(0, 10_000, 500_000)
    pd.DataFrame({"user": users, "x": 1.0}).to_parquet(path)
    code = """
    visits = pd.read_parquet(path)
    regular = visits[visits.groupby("user").x.transform("count") > 20]
    wide = pd.get_dummies(regular.user)
    """
    assert_kept(forecast(code, notebook(path=path)), 5_000)


def test_narrow_dtypes_at_read_time_make_a_smaller_frame(namespace):
    code = "df = memguard.read_parquet('parts', dtype={f'c{k}': 'int32' for k in range(20)})"
    assert forecast(code, namespace).kept / MB == pytest.approx(24, abs=4)


def test_a_compressed_pickle_is_sized_and_glanced_at_but_not_opened(tmp_path):
    method = {"method": "gzip", "compresslevel": 1}
    pd.DataFrame(np.zeros((10**6, 6))).to_pickle(path := tmp_path / "t.gz", compression=method)
    assert_kept(forecast("df = pd.read_pickle(path)\ndf.head()", notebook(path=path)), 48)
    result = forecast("df = pd.read_pickle(path)\nmore = df.copy()", notebook(path=path))
    assert [step.line for step in unknown_steps(result)] == [2]


def test_a_loop_over_files_is_not_judged_by_its_small_first_ones(namespace):
    code = "parts = [np.load(path) for path in sorted(glob.glob('uneven/*'))]\n"
    result = forecast(code + "large = np.tile(np.vstack(parts), 20)", namespace)
    assert_kept(result, 21 * 80, within=0.2)


def test_large_photographs_are_sized_without_holding_them(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for number in range(40):
        image.new("RGB", (2000, 1500)).save(tmp_path / f"{number}.jpg")
    code = "X = np.stack([np.asarray(Image.open(p)) / 255.0 for p in sorted(folder.iterdir())])"
    assert_kept(forecast(code, notebook(Image=image, folder=tmp_path)), 40 * 72)


def test_a_csv_that_lacks_an_option_is_pointed_out(tmp_path):
    path = tmp_path / "german.csv"
    path.write_text("a;b;c\n" + "1;2;3\n" * 100)
    (note,) = forecast("df = pd.read_csv(path)", notebook(path=path)).notes
    assert "sep=" in note


def test_a_matrix_that_shares_a_lean_frames_block_takes_nothing(tmp_path):
    table = pd.DataFrame(np.ones((40_000, 50), "int8")).add_prefix("x")
    table.to_csv(path := tmp_path / "part.csv", index=False)
    namespace = notebook("import memguard", path=path, types=dict.fromkeys(table, "float32"))
    result = forecast(
        "table = memguard.read_many([path] * 20, pd.read_csv, dtype=types, ignore_index=True)\n"
        "matrix = table.to_numpy('float32')",
        namespace,
    )
    assert result.kept == pytest.approx(160e6, rel=0.2), result


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's malloc that does so")
def test_a_new_kernel_maps_blocks_until_it_has_freed_one():
    ask = "print(native.maps_blocks_of(2**20))"
    lines = ["from memguard.host import native", ask, ask, "bytearray(2**21)", ask]
    said = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert said.stdout.split() == ["True", "True", "False"], said.stderr


@pytest.mark.parametrize("is_first", [True, False])
def test_a_narrow_csv_gives_its_pieces_back_only_where_they_are_mapped(
    tmp_path, monkeypatch, is_first
):
    monkeypatch.setattr("memguard.host.native.maps_blocks_of", lambda size: True)
    (path := tmp_path / "narrow.csv").write_text("a,b,c,d,e\n" + "1,2,3,4,5\n" * 4_000_000)
    code = f"np.ones({1 if is_first else 10**6})\npd.read_csv(path, usecols=range(4))"
    gives_back = is_first and tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    assert_peak(forecast(code, notebook(path=path)), 160 if gives_back else 256)


@pytest.mark.parametrize("listing", ["iterdir()", "glob('*.parquet')", "rglob('*.parquet')"])
def test_a_dict_of_a_folders_files_is_joined_at_full_size(folder, listing):
    code = f"""
    parts = {{path: pd.read_parquet(path) for path in (folder / "parts").{listing}}}
    probe = "x" * (len(pd.concat(parts.values())) * 4000)
    """
    assert_kept(forecast(code, notebook(folder=folder)), 1280)
