"""Rewrites for PyTorch, tokenizers and Hugging Face datasets."""

import importlib.util

import numpy as np
import pytest

from memguard.libraries.datasets import direct
from memguard.libraries.torch import rewrites as models
from memguard.libraries.transformers import rewrites as tokenizers


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


NET = """
import torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
normed = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
X = torch.rand(400, 4)
batches = list(X.split(100))

def train(loss):
    loss.backward()

def score():
    return sum(net(x).sum() for x in batches)
"""
EPOCHS = """\
for epoch in range(2):
    seen = 0
    for x in batches:
        loss = net(x).mean()
        loss.backward()
        seen += loss
    checked = 0
    for x in batches:
        loss = net(x).mean()
        checked += loss
"""
TEXTS = """
from transformers import BertTokenizerFast
words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b".split()
tokenizer = BertTokenizerFast(vocab={word: number for number, word in enumerate(words)})
texts = ["a b " * (1 + n % 9) for n in range(40)]
"""
DATASETS = """
import datasets, pyarrow as pa
n = 3000
table = pa.table({"id": np.arange(n), "x": np.arange(n) / 7, "name": ["a", None] * (n // 2)})
plain = datasets.Dataset(table, fingerprint="plain").select(range(n - 1, 0, -1))
vectors = datasets.Dataset(pa.table({"v": [[0.1, 0.2]] * n}), fingerprint="vectors")
"""


def values(notebook, name, *cells):
    return [notebook.outcome(cell)[0][name] for cell in cells]


@needs("torch")
def test_only_the_loop_that_does_not_train_loses_its_gradients(notebook):
    notebook.setup = NET
    made = notebook.rewritten(models.without_gradients, EPOCHS)
    assert "    checked = 0\n    with torch.no_grad():\n        for x in" in made.code
    assert made.code.count("no_grad") == 1
    (wanted, _), (got, _) = notebook.outcome(EPOCHS), notebook.outcome(made.code)
    assert got["checked"] == wanted["checked"]
    assert got["net"][0].weight.grad.equal(wanted["net"][0].weight.grad)


@needs("torch")
@pytest.mark.parametrize(
    ("cell", "changes"),
    [
        ("best = net(X).argmax(1)", ""),
        ("total = score()", "`backward` can't go through `total`"),
    ],
)
def test_no_grad_is_exact_only_if_no_graph_would_be_left(notebook, cell, changes):
    notebook.setup = NET
    assert notebook.rewritten(models.without_gradients, cell).changes == changes


@needs("torch")
@pytest.mark.parametrize(
    "cell",
    [
        "sums = 0\nfor x in batches:\n    sums += net(x).sum()\n(sums + net(X).sum()).backward()",
        "parts = []\nfor x in batches:\n    parts.append(net(x))\ntrain(torch.cat(parts).sum())",
    ],
)
def test_a_graph_that_backward_needs_is_kept(notebook, cell):
    notebook.setup = NET
    assert not notebook.proposals(models.without_gradients, cell)
    assert not notebook.proposals(models.plain_totals, cell)


@needs("torch")
def test_running_totals_become_floats(notebook):
    notebook.setup = NET
    made = notebook.rewritten(models.plain_totals, EPOCHS)
    assert made.changes == "`seen` and `checked` will hold floats instead of tensors"
    wanted, got = values(notebook, "seen", EPOCHS, made.code)
    assert type(got) is float and got == pytest.approx(wanted.item())


@needs("torch")
def test_a_model_that_keeps_rows_apart_runs_on_batches(notebook):
    notebook.setup = NET
    cell = "with torch.no_grad():\n    y = net(X)\n    mixed = normed(X)\nwith_graph = net(X)"
    made = notebook.rewritten(models.in_batches, cell)
    assert made.code.count("torch.cat") == 1 and "y = torch.cat" in made.code
    wanted, got = values(notebook, "y", cell, made.code)
    assert got.allclose(wanted, atol=1e-6)


@needs("transformers")
@pytest.mark.parametrize(
    "arguments",
    [
        "texts, max_length=9",
        "texts, truncation=True, padding='max_length', max_length=12",
        "texts, texts[::-1], truncation=True, padding=True, max_length=64, return_tensors='np'",
    ],
)
def test_texts_are_tokenized_one_at_a_time(notebook, arguments):
    notebook.setup = TEXTS
    cell = f"encoded = tokenizer({arguments})"
    made = notebook.rewritten(tokenizers.text_by_text, cell)
    wanted, got = values(notebook, "encoded", cell, made.code)
    assert type(got) is type(wanted) and list(got) == list(wanted)
    np.testing.assert_equal(got.data, wanted.data)


@needs("transformers")
@pytest.mark.parametrize(
    "cell",
    [
        "first = tokenizer(texts).word_ids(0)",
        "a = tokenizer(texts, padding=True, return_offsets_mapping=True)\n"
        "b = tokenizer(texts, padding=True, max_length=5)\n"
        "c = tokenizer([(text, text) for text in texts])",
    ],
)
def test_a_tokenizer_call_that_padding_cannot_match_is_left_alone(notebook, cell):
    notebook.setup = TEXTS
    assert not notebook.proposals(tokenizers.text_by_text, cell)


@needs("datasets")
def test_a_dataset_is_converted_directly(notebook):
    notebook.setup = DATASETS
    cell = (
        "a, b = pd.DataFrame(plain), pd.DataFrame(plain[:])\n"
        "c = np.array(plain['x'], dtype=float)\nc[0] = 1"
    )
    code = notebook.assert_exact(direct.propose, cell)
    assert code.count("plain.to_pandas()") == 2 and "with_format" in code


@needs("datasets")
def test_a_column_of_doubles_keeps_its_digits(notebook):
    notebook.setup = DATASETS
    cell = "X = np.array(vectors['v'])"
    made = notebook.rewritten(direct.propose, cell)
    assert "a null becomes NaN" in made.changes
    notebook.assert_same(cell, made.code)


@needs("datasets")
def test_a_formatted_or_cut_dataset_is_left_alone(notebook):
    notebook.setup = DATASETS + "shown = plain.with_format(columns=['x'])"
    cell = "a, b, c = pd.DataFrame(shown), pd.DataFrame(plain[:2000]), np.array(plain['name'])"
    assert not notebook.proposals(direct.propose, cell)
