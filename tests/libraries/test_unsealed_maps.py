"""A map where the rehearsal can't be sealed, as on macOS."""

import pytest
from forecasts import assert_peak, forecast, notebook, without_seccomp

datasets = pytest.importorskip("datasets")

SETUP = """
lexicon = {}

def remember(batch):
    for text in batch["text"]:
        lexicon.setdefault(text, bytes(2000))
    return {"length": [len(text) for text in batch["text"]]}
"""
CELL = "mapped = corpus.map(remember, batched=True)"


@pytest.fixture
def namespace():
    texts = [f"word{number}" for number in range(100_000)]
    return notebook(SETUP, corpus=datasets.Dataset.from_dict({"text": texts}))


def test_the_function_is_not_tried_unasked(namespace):
    assert forecast(CELL, namespace, sealed=False).verdict == "unknown"
    assert not namespace["lexicon"]


def test_with_a_time_it_is_tried_in_another_process(namespace):
    with without_seccomp():
        result = forecast(CELL, namespace, seconds=10)
    assert_peak(result, 215, within=0.25)
    assert any("can't be sealed here" in note for note in result.notes)
    assert not namespace["lexicon"]
