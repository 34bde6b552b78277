"""Lean reads, concats of reads, and reading fewer columns."""

import ast
import runpy

import pytest

from memguard.fixes.helpers import helpers_of
from memguard.fixes.rewrites import fewer_columns, lean_reads, many_reads

FILES = "files = sorted(glob.glob('parts/*.csv'))\n"


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.read_csv('trips.csv', index_col='id', parse_dates=['day'])",
        "from pandas import read_parquet as rp\ndf = rp('trips.parquet', columns=['kind', 'fare'])",
        "df = pd.read_table('trips.tsv')",
        "with open('trips.jsonl') as file:\n    df = pd.read_json(file, lines=True)",
        "import sqlite3\ndf = pd.read_sql('select * from trips', sqlite3.connect('trips.db'))",
        "import pyarrow.parquet as pq\ndf = pq.read_table('trips.parquet').to_pandas()",
    ],
)
def test_a_read_is_made_lean(notebook, cell):
    assert "memguard.read_" in notebook.assert_exact(lean_reads.propose, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "n = sum(len(part) for part in pd.read_csv('trips.csv', chunksize=9000))",
        "import memguard\ndf = memguard.read_csv('trips.csv')",
        "def read_csv(path):\n    return np.ones(10**6)\ndf = read_csv('trips.csv')",
    ],
)
def test_other_reads_are_left_alone(notebook, cell):
    assert not notebook.proposals(lean_reads.propose, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.concat([pd.read_csv(f, usecols=['id', 'stops']) for f in files])",
        "df = pd.concat(pd.read_parquet(f'parts/{k}.parquet') for k in range(3) if k)",
        "df = pd.concat(map(pd.read_csv, files), axis=0, sort=False).reset_index(drop=True)",
        "df = pd.concat([pd.read_csv(f).assign(n=n, f=f) for n, f in enumerate(files)])",
        "df = pd.concat([pd.read_csv(files[0]), pd.read_csv(files[2])], ignore_index=True)",
        "df = [pd.read_csv(f) for f in files]\ndf = pd.concat(df)",
        "a = pd.read_csv(files[0])\nb = pd.read_csv(files[2])\ndf = pd.concat([a, b])\ndel a, b",
        "parts, n = [], 3\nfor f in files:\n    parts.append(pd.read_csv(f))\n"
        "print('read')\ndf = pd.concat(parts).sort_values('id', kind='stable')\ndel parts",
        "parts = []\nrows = 0\nfor n, f in enumerate(files):\n    if n == 1:\n        continue\n"
        "    part = pd.read_csv(f)\n    part['n'] = n\n    parts.append(part)\n"
        "    rows += len(part)\ndf = pd.concat(parts)\ndel parts, part",
        "df = pd.DataFrame()\nfor f in files:\n    df = pd.concat([df, pd.read_csv(f)])",
        "df = pd.DataFrame()\nfor f in files:\n    df = pd.concat([df, pd.read_csv(f)])\n"
        "df = df.reset_index(drop=True)",
        "df = []\nfor f in files:\n    try:\n        df.append(pd.read_csv(f))\n"
        "    except OSError as error:\n        print(f)\ndf = pd.concat(df)",
        "df = None\nfor f in files:\n    part = pd.read_csv(f)\n"
        "    df = part if df is None else pd.concat([df, part], ignore_index=True)",
        "df = pd.read_csv(files[0])\nfor f in files[1:]:\n    part = pd.read_csv(f)\n"
        "    df = pd.concat([df, part], ignore_index=True)\n    del part\n    gc.collect()",
        "def load():\n    parts = []\n    for f in files:\n        parts.append(pd.read_csv(f))\n"
        "    return pd.concat(parts)\ndf = load()",
    ],
)
def test_a_concat_of_reads_becomes_read_many(notebook, cell):
    notebook.setup = FILES
    code = notebook.assert_exact(many_reads.propose, cell)
    assert "read_many" in code
    assert "concat" not in code


def test_a_temporary_that_is_used_later_keeps_its_value(notebook):
    notebook.setup = FILES
    cell = (
        "df = pd.DataFrame()\nfor f in files:\n    month = pd.read_csv(f)\n"
        "    df = pd.concat([df, month])\nlast = month.tail()"
    )
    notebook.assert_exact(many_reads.propose, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.concat([pd.read_csv(f) for f in files], axis=1)",
        "df = pd.concat([pd.read_csv(f) for f in files], keys=files)",
        "parts = [pd.read_csv(f) for f in files]\ndf = pd.concat(parts)\nfirst = parts[0]",
        "parts = [pd.read_csv(f) for f in files]\ndf = pd.concat(parts)\nn = count()",
        "df = pd.DataFrame()\nfor f in files:\n    df = pd.concat([pd.read_csv(f), df])",
        "df = pd.DataFrame()\nfor f in files:\n    df = pd.concat([df, pd.read_csv(f)])\n"
        "    print(len(df))",
        "df = pd.DataFrame(columns=['id'])\nfor f in files:\n"
        "    df = pd.concat([df, pd.read_csv(f)])",
        "parts = []\nfor f in files:\n    parts.append(pd.read_csv(f))\n    if '1' in f:\n"
        "        break\ndf = pd.concat(parts)",
        "df = pd.concat([c[c.id > 5] for c in pd.read_csv('trips.csv', chunksize=9000)])",
    ],
)
def test_other_concats_are_left_alone(notebook, cell):
    notebook.setup = FILES + "def count():\n    return len(parts)\n"
    assert not notebook.proposals(many_reads.propose, cell)


def test_helpers_of_earlier_cells_are_copied_and_not_replaced(notebook):
    notebook.setup = FILES + (
        "def read_all(paths, sep=','):\n"
        "    # one frame\n"
        "    return pd.concat([pd.read_csv(p, sep=sep) for p in paths])\n"
        "def load():\n    return tidy(read_all(files))\n"
        "def tidy(frame):\n    return frame.dropna()\n"
    )
    code = notebook.assert_exact(many_reads.propose, "df = load()")
    assert "def read_all_lean(paths, sep=','):\n    # one frame\n" in code
    assert code.endswith("df = load_lean()")
    assert "def tidy" not in code
    assert "def load(" not in code


@pytest.mark.parametrize("edited", [False, True])
def test_a_modules_helper_is_copied_only_as_it_was_imported(tmp_path, edited):
    path = tmp_path / "loading.py"
    path.write_text("def load(path):\n    return open(path).read(10)\n")
    load = runpy.run_path(str(path))["load"]
    if edited:
        path.write_text("def load(path):\n    return open(path).read(20)\n")
    found = helpers_of(ast.parse("text = load('a')"), {"load": load})
    assert [helper.name for helper in found] == ["load"] * (not edited)


def test_a_helper_whose_default_has_moved_on_is_not_copied(notebook):
    notebook.setup = (
        "PATH = 'trips.csv'\ndef load(path=PATH):\n    return pd.read_csv(path)\n"
        "PATH = 'parts/0.csv'\n"
    )
    assert not notebook.proposals(lean_reads.propose, "df = load()")


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.read_csv('trips.csv')[['fare', 'zone']]",
        "df = pd.read_table('trips.tsv')[['fare', 'zone']]",
        "import memguard\ndf = memguard.read_many(glob.glob('parts/*.csv'), pd.read_csv)[['km']]",
        "df = pd.read_csv('trips.csv', index_col='id', parse_dates=['day'])\n"
        "df = df[df.stops > 2]\ndf = df.loc[df.km > 1, ['bags']]",
        "df = pd.read_parquet('trips.parquet')\nm = df.groupby('zone').fare.median()\ndel df",
        "df = pd.read_csv('trips.csv')\ndf = df.drop(columns=['day', 'nanos', 'zone'])",
        "df = pd.read_csv('trips.csv')\ndf['x'] = df.fare * 2\n"
        "df = df.query('stops > 1').sort_values('id')[['x']]",
    ],
)
def test_only_the_columns_that_are_kept_are_read(notebook, cell):
    code = notebook.assert_exact(fewer_columns.propose, cell)
    assert "columns=[" in code and "usecols" not in code


def test_a_frame_that_stays_is_said_to_have_fewer_columns(notebook):
    cell = "df = pd.read_csv('trips.csv')\nm = df['fare'].median()"
    made = notebook.rewritten(fewer_columns.propose, cell)
    assert made.changes == "`df` has only the columns that this cell uses"
    got, _ = notebook.outcome(made.code)
    assert list(got["df"]) == ["fare"]
    assert got["m"] == notebook.outcome(cell)[0]["m"]


@pytest.mark.parametrize(
    "rest",
    [
        "df = df.dropna()[['fare']]",
        "df = df.drop_duplicates()[['fare']]",
        "print(df.shape)\ndf = df[['fare']]",
        "n = width()\ndf = df[['fare']]",
        "df = df.groupby('kind').count()",
    ],
)
def test_columns_that_a_step_may_look_at_are_read(notebook, rest):
    notebook.setup = "def width():\n    return df.shape[1]\n"
    assert not notebook.proposals(fewer_columns.propose, f"df = pd.read_csv('trips.csv')\n{rest}")
