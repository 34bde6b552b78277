"""Hugging Face datasets and spaCy: maps, filters, and rows that are taken into memory."""

import numpy as np
import pytest
from forecasts import MB, assert_peak, forecast, notebook

from memguard.failures import InternalFailure

datasets = pytest.importorskip("datasets")

SETUP = """
import datasets
corpus = datasets.load_from_disk(path)
lexicon = {}

def remember(batch):
    for text in batch["text"]:
        for word in text.split():
            lexicon.setdefault(word, bytes(400))
    return {"length": [len(text) for text in batch["text"]]}

def embed(batch):
    return {"vector": np.zeros((len(batch["text"]), 500))}

def scratch(batch):
    return {"score": np.ones((len(batch["text"]), 5_000)).sum(axis=1)}

def by_row(row, index, scale):
    return {"vector": np.full(2_000, index * scale)}
"""
ROWS = 100_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus")
    texts = [f"a{n} b{n} c{n} d{n} " + "the " * 200 for n in range(ROWS)]
    rows = datasets.Dataset.from_dict({"text": texts, "label": np.arange(ROWS) % 4})
    rows.save_to_disk(path)
    return path


@pytest.fixture(scope="module")
def namespace(path):
    return notebook(SETUP, path=str(path))


@pytest.mark.parametrize(
    ("call", "megabytes", "cause"),
    [
        ("map(embed, batched=True)", 12, ""),
        ("map(remember, batched=True)", 215, "`lexicon` keeps"),
        ("map(remember, batched=True, num_proc=4)", 260, "in each of 4 workers"),
        ("map(scratch, batched=True, batch_size=5000)", 210, "`batch_size`"),
        ("map(scratch, batched=True, batch_size=5000, num_proc=2)", 435, "`batch_size`"),
        ("map(embed, batched=True, keep_in_memory=True)", 545, "stays in memory"),
        (
            "map(by_row, with_indices=True, fn_kwargs={'scale': 2.0}, writer_batch_size=4000)",
            220,
            "`writer_batch_size`",
        ),
    ],
)
def test_a_map_is_sized_by_its_cause(namespace, path, call, megabytes, cause):
    files = sorted(path.iterdir())
    result = forecast(f"mapped = corpus.{call}", namespace)
    assert_peak(result, megabytes, within=0.25)
    assert cause in result.steps[0].cause
    assert sorted(path.iterdir()) == files and not namespace["lexicon"]


def test_a_leak_is_sized_in_a_kernel_whose_heap_is_full_of_holes(kernel, path):
    kernel.must(f"import numpy as np\npath = {str(path)!r}{SETUP}")
    # Each object that the trial puts into a hole copies a page of the kernel's.
    kernel.must("older = [bytes(400) for _ in range(500_000)]\ndel older[::8]")
    cell = "mapped = corpus.map(remember, batched=True)"
    card = kernel.must(f"%%memguard --dry-run --rehearse 15\n{cell}").card
    assert kernel.report()["forecast"]["peak"] / MB == pytest.approx(215, rel=0.25), card


@pytest.mark.parametrize(
    ("cell", "megabytes"),
    [
        ("mixed = corpus.shuffle(seed=0).train_test_split(0.1)\nlen(mixed['train'])", 3),
        ("texts = corpus['text'][:]", 90),
        ("texts = list(corpus['text'])", 90),
        ("rows = corpus.take(n=50_000).to_dict()", 46),
        ("texts = [row['text'] for row in corpus]", 90),
        ("rows = datasets.load_from_disk(path).select(range(50_000)).to_dict()", 46),
        ("texts = corpus.filter(lambda row: row['label'] > 0)[:]['text']", 70),
        ("held = datasets.load_from_disk(path, keep_in_memory=True)", 84),
    ],
)
def test_mapped_rows_are_free_until_they_are_taken(namespace, cell, megabytes):
    assert_peak(forecast(cell, namespace), megabytes, within=0.2)


def test_a_map_that_may_be_cached_is_never_refused(tmp_path):
    datasets.Dataset.from_dict({"text": ["a"] * 10_000}).save_to_disk(tmp_path)
    namespace = notebook(SETUP, path=str(tmp_path))
    cell = "corpus.map(scratch, batched=True, batch_size=10_000)"
    assert forecast(cell, namespace).low > 200 * MB
    namespace["corpus"].map(lambda row: row)
    assert forecast(cell, namespace).low == 0


def test_a_bug_in_an_adapter_is_reported_and_leaves_its_step_unknown(namespace, monkeypatch):
    monkeypatch.setattr("memguard.libraries.datasets.rules._rearranged", lambda *_: int("x"))
    with pytest.raises(InternalFailure, match=r"datasets\.shuffle"):
        forecast("mixed = corpus.shuffle()", namespace)
    monkeypatch.delenv("MEMGUARD_RAISE_FAILURES")
    assert forecast("mixed = corpus.shuffle()", namespace).verdict == "unknown"


@pytest.mark.parametrize("cell", ["corpus['other']", "corpus.map(lambda row: 1 / 0)"])
def test_a_cells_own_error_is_not_reported_as_a_failure(namespace, cell):
    assert forecast(f"result = {cell}", namespace).verdict == "unknown"


def test_an_unknown_version_gives_an_unknown_step(namespace, monkeypatch):
    monkeypatch.delattr(datasets.formatting, "query_table")
    assert "version of datasets" in str(forecast("mixed = corpus.shuffle()", namespace).steps)


@pytest.mark.parametrize(
    "cell",
    [
        "corpus.map(lambda row: {'n': len(nlp(row['text'][:40]))})",
        "for doc in nlp.pipe(texts):\n    pass",
        "counts = pd.Series(texts).apply(lambda text: len(nlp(text)))",
    ],
)
def test_the_vocabulary_of_spacy_is_named(namespace, cell):
    nlp = pytest.importorskip("spacy").blank("en")
    texts = [f"a{n} b{n} c{n} d{n} the" for n in range(ROWS)]
    result = forecast(cell, {**namespace, "nlp": nlp, "texts": texts})
    assert result.verdict == "fits" and 100 * MB < result.peak < 400 * MB, result
    assert any(".vocab` keeps" in step.cause for step in result.steps), result


def test_long_texts_at_the_end_of_a_corpus_decide_the_peak(tmp_path):
    texts = [f"w{n} " * (5 if n < 19_000 else 4000) for n in range(20_000)]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path)
    code = "corpus.map(lambda rows: {'words': [t.split() for t in rows['text']]}, batched=True)"
    result = forecast(code, notebook(corpus=datasets.load_from_disk(tmp_path)))
    assert_peak(result, 361, within=0.25)
