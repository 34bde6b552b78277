"""`load_dataset` of local files and of the cache. The peaks are those of real kernels."""

import shutil

import pandas as pd
import pytest
from forecasts import MB, assert_peak, forecast, notebook, unknown_steps

datasets = pytest.importorskip("datasets")

ROWS = 20_000
KINDS = {"csv": "rows.csv", "json": "rows.jsonl", "parquet": "rows.parquet", "text": "rows.txt"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    rows = pd.DataFrame({"text": [f"a{n} b{n} c{n} d{n} the end" for n in range(ROWS)], "label": 1})
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_json(folder / "rows.jsonl", orient="records", lines=True)
    rows.to_parquet(folder / "rows.parquet")
    (folder / "rows.txt").write_text("\n".join(rows["text"]))
    return folder


@pytest.fixture
def namespace(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return notebook("from datasets import load_dataset")


def rows_said(load, namespace):
    """The rows that the forecast takes a data set to have."""
    result = forecast(f"rows = {load}\nblock = np.ones((len(rows), 1250))", namespace)
    assert result.verdict == "fits", result
    return (result.steps[-1].kept - sum(step.kept for step in result.steps[:-1])) / 10_000


@pytest.mark.parametrize("kind", KINDS)
def test_files_are_sized_and_no_cache_is_written(kind, namespace, tmp_path):
    load = f"load_dataset({kind!r}, data_files={KINDS[kind]!r})['train']"
    assert rows_said(load, namespace) == pytest.approx(ROWS, rel=0.1)
    assert not list(tmp_path.iterdir())


def test_parts_of_splits(namespace):
    files = {"train": ["rows.csv"], "test": "*.csv"}
    load = f"load_dataset('csv', data_files={files}, split='train[:50%]+test[-5000:]')"
    assert rows_said(load, namespace) == pytest.approx(15_000, rel=0.1)


def test_a_load_and_a_map_in_one_cell(namespace):
    cell = """
        rows = load_dataset("csv", data_files="rows.csv", split="train")
        lexicon = {}
        def remember(batch):
            for word in " ".join(batch["text"]).split():
                lexicon.setdefault(word, bytes(2000))
        rows.map(remember, batched=True)
    """
    result = forecast(cell, namespace)
    assert_peak(result, 190, within=0.15)
    assert "`lexicon` keeps" in result.steps[-1].cause


def test_long_rows_are_converted_in_large_chunks(namespace, tmp_path):
    (tmp_path / "long.csv").write_text("text\n" + ("word " * 2000 + "\n") * 10_000)
    load = f"load_dataset('csv', data_files={str(tmp_path / 'long.csv')!r})"
    assert_peak(forecast(load, namespace), 211)


def test_what_is_in_the_cache_is_only_opened(namespace, tmp_path):
    load = "load_dataset('csv', data_files='rows.csv', split='train')"
    eval(load, namespace)
    assert forecast(load, namespace).peak < 3 * MB
    # The same files, as a data set from the Hub would lie there.
    (made,) = (tmp_path / "cache" / "csv").iterdir()
    shutil.copytree(made, tmp_path / "cache" / "someone___csv" / "default")
    load = "load_dataset('someone/csv', split='train')"
    assert rows_said(load, namespace) == pytest.approx(ROWS, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("'some/name'", "download"),
        ("'csv', data_files='https://example.invalid/rows.csv'", "download"),
        ("'csv', data_files='rows.csv', streaming=True", "streamed"),
        ("'csv', data_files='missing.csv'", "FileNotFoundError"),
    ],
)
def test_what_cant_be_sized_says_why(arguments, words, namespace):
    (step,) = unknown_steps(forecast(f"load_dataset({arguments})", namespace))
    assert words in step.basis
