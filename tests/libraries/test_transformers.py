"""Transformers' pipelines and trainers, with small models that are built from a configuration."""

import importlib.util
import sys

import pytest
from forecasts import MB, assert_peak, forecast, notebook, unknown_steps

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers"))), reason="needs transformers"
)

SETUP = """
import torch
from transformers import AutoModel, BertConfig, BertForSequenceClassification, BertTokenizerFast
from transformers import Trainer, TrainingArguments, pipeline

words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b".split()
tokenizer = BertTokenizerFast(vocab={word: number for number, word in enumerate(words)})
model = BertForSequenceClassification(BertConfig(
    vocab_size=100_000, hidden_size=128, num_hidden_layers=2, num_attention_heads=2,
    intermediate_size=512,
))
texts = ["a b " * (5 + n % 20) for n in range(1500)]
rows = [{"input_ids": [1] * 128, "label": n % 2, "text": "a"} for n in range(64)]
"""
BY_HAND = """
optimizer = torch.optim.AdamW(model.parameters())
model.train()
for _ in range(2):
    ids = torch.ones(32, 128, dtype=int)
    model(input_ids=ids, labels=ids[:, 0]).loss.backward()
    optimizer.step()
    model.zero_grad()
"""


@pytest.fixture(scope="module")
def namespace():
    with pytest.MonkeyPatch.context() as patch:
        # transformers would take tests/kernels.py for its own optional package of that name.
        patch.setitem(sys.modules, "kernels", None)
        return notebook(SETUP)


def test_a_pipeline_keeps_the_results_for_all_its_inputs(namespace):
    cell = """
        extract = pipeline("feature-extraction", model=model.bert, tokenizer=tokenizer)
        features = extract(texts, batch_size=50)
    """
    result = forecast(cell, namespace)
    assert_peak(result, 397, within=0.2)
    assert "1,500 inputs" in result.steps[-1].cause


def test_a_trainer_takes_what_its_steps_would_by_hand(namespace):
    cell = """
        options = TrainingArguments("out", per_device_train_batch_size=32)
        trainer = Trainer(model=model, args=options, train_dataset=rows)
        trainer.train()
        best = trainer.predict(rows).predictions.argmax(axis=1)
    """
    assert_peak(forecast(cell, namespace), forecast(BY_HAND, namespace).peak / MB)


def test_a_download_is_unknown(namespace):
    (step,) = unknown_steps(forecast("AutoModel.from_pretrained('some/name')", namespace))
    assert "download" in step.basis
