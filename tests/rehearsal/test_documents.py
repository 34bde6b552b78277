"""Data is followed through pickles, JSON, XML, archives and files that the cell has just saved."""

import gzip
import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_kept, forecast, notebook, unknown_steps

ROWS = 100_000
SETUP = """
import csv, gzip, io, json, pickle, tarfile, zipfile
import xml.etree.ElementTree as ET
frame = pd.DataFrame({"a": np.arange(100_000), "b": 0.5})

def read_lines(path):
    with gzip.open(path, "rt") as file:
        return [line * 20 for line in file]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    texts, matrix = [f"the text of row {row:06}" for row in range(ROWS)], np.ones((ROWS, 12))
    value = {"X": matrix, "texts": texts, "labels": [1] * ROWS}
    (folder / "all.pkl").write_bytes(pickle.dumps(value))
    (folder / "two.pkl").write_bytes(pickle.dumps(matrix[1:]) + pickle.dumps(matrix))
    np.save(folder / "dict.npy", dict.fromkeys(texts, 0.5))
    (folder / "all.json").write_text(json.dumps({"about": {}, "texts": texts}))
    rows = "".join(f'<row text="{text}"/>\n' for text in texts)
    (folder / "all.xml").write_text(f"<rows>\n{rows}</rows>")
    (folder / "all.xml.gz").write_bytes(gzip.compress((folder / "all.xml").read_bytes(), 1))
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(folder / "all.xml", "x")
    with tarfile.open(folder / "all.tar", "w") as tape:
        tape.add(folder / "all.xml", "x")
    return folder


@pytest.fixture
def namespace(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return notebook(SETUP)


@pytest.mark.parametrize(
    "code",
    [
        "d = pickle.load(open('all.pkl', 'rb'))\nrows = d['X'][np.array(d['labels']) == 1]",
        "rows = pd.read_pickle('all.pkl')['texts']",
        "with open('two.pkl', 'rb') as f:\n    pickle.load(f)\n    rows = pickle.load(f)",
        "rows = list(np.load('dict.npy', allow_pickle=True).item().values())",
        "rows = json.load(open('all.json'))['texts']",
        "rows = json.loads(open('all.json').read())['texts']",
        "rows = ET.parse(gzip.open('all.xml.gz')).getroot().findall('row')",
        "rows = pd.read_xml('all.xml', parser='etree')",
        "rows = [1 for _ in ET.iterparse(zipfile.ZipFile('all.zip').open('x'))]",
        "rows = tarfile.open('all.tar').extractfile('x').readlines()",
        "frame.to_csv('out.csv.gz')\nrows = pd.read_csv('out.csv.gz')",
        "frame.to_parquet('out')\nrows = pd.read_parquet('out', columns=['a'])",
        "np.save('out', frame.to_numpy())\nrows = np.load('out.npy')",
        "pickle.dump([frame], open('all.pkl', 'wb'))\n(rows,) = pickle.load(open('all.pkl', 'rb'))",
    ],
)
def test_later_lines_know_the_real_number_of_rows(namespace, code):
    before = {entry.name: entry.stat().st_mtime_ns for entry in os.scandir()}
    result = forecast(f"{code}\nprobe = 'x' * (len(rows) * 4_000)", namespace)
    assert result.verdict == "fits", result
    assert result.kept - result.steps[-2].kept == pytest.approx(4_000 * ROWS, rel=0.07), result
    assert before == {entry.name: entry.stat().st_mtime_ns for entry in os.scandir()}


def test_joblib_arrays_are_sampled(tmp_path):
    joblib = pytest.importorskip("joblib")
    joblib.dump((np.ones((ROWS, 100), "u1"), np.arange(ROWS) % 2), path := tmp_path / "t")
    code = "X, y = joblib.load(path)\nZ = np.tile(X[y == 1] / 255, 10)"
    assert_kept(forecast(code, notebook(joblib=joblib, path=path)), 411)


def test_a_tree_that_builds_up_is_not_taken_for_a_counters_growth(namespace):
    code = """
    counts = {}
    for number, (_, node) in enumerate(ET.iterparse("all.xml")):
        counts[int(number**0.3)] = 1
    """
    assert_kept(forecast(code, namespace), 45, 0.25)


def test_clearing_each_element_does_not_empty_what_is_collected(namespace):
    code = """
    texts = []
    for _, node in ET.iterparse("all.xml"):
        if node.tag == "row":
            texts.append(node.get("text") * 100)
            node.clear()
    """
    assert_kept(forecast(code, namespace), 235)


def test_lxmls_tree_is_counted(namespace):
    namespace["etree"] = pytest.importorskip("lxml.etree")
    assert_kept(forecast("root = etree.parse('all.xml').getroot()", namespace), 52)


def test_items_count_for_as_long_as_any_list_holds_them(namespace):
    code = "lines = []\nfor _ in range(3):\n    lines.extend(read_lines('all.xml.gz'))\n"
    assert_kept(forecast(code, namespace), 244, 0.15)
    assert_kept(forecast(code + "del lines", namespace), 0)


@pytest.mark.parametrize(
    "code",
    [
        "d = np.load('dict.npy', allow_pickle=True).item()\nfound = d.get('a key')",
        "frame.to_csv('out.csv', mode='a')\npd.read_csv('out.csv')",
        "frame.to_csv('out.csv')\nlines = open('out.csv').readlines()",
    ],
)
def test_what_a_sample_cannot_tell_is_unknown(namespace, code):
    assert [step.line for step in unknown_steps(forecast(code, namespace))] == [2]


@pytest.mark.parametrize("sealed", [True, False])
def test_a_pickles_code_changes_nothing(tmp_path, sealed):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (path := tmp_path / "t.pkl").write_bytes(pickle.dumps([MakesFolder(), np.ones(2_000_000)]))
    assert_kept(forecast("x = pd.read_pickle(path)", notebook(path=path), sealed=sealed), 16)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("kinds", "megabytes"), [(50, 0), (10**6, 60)])
def test_chunks_are_joined_as_text_only_if_their_categories_differ(tmp_path, kinds, megabytes):
    numbers = np.random.default_rng(0).zipf(1.7, 200_000) % kinds
    pd.DataFrame({"k": numbers}).to_csv(path := tmp_path / "t.csv", index=False)
    code = """
    joined = pd.concat(list(pd.read_csv(path, dtype="category", chunksize=50_000)))
    probe = "x" * (60_000_000 * (joined.k.dtype != "category"))
    """
    assert_kept(forecast(code, notebook(path=path)), megabytes, 0.3)
