"""Sizes a `Trainer` by making its steps in plain PyTorch, on the largest batch."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.sizes import format_size
from memguard.sources.calls import bind
from memguard.words import count

# The longest of this many rows stands for all those of a batch.
_ROWS_LOOKED_AT = 64
_LABELS = ("label", "label_ids")
# The second step is the first to find the optimizer's state in place.
_STEPS = 2


def made_arguments(call: Call) -> Any:
    """`TrainingArguments` with its fields, but without the devices that it would set up."""
    made, given = object.__new__(call.function), bind(call.function, call.args, call.kwargs)  # type: ignore[arg-type]
    fields = dataclasses.fields(made)
    vars(made).update({field.name: field.default for field in fields}, **given)
    return made


def made_trainer(call: Call) -> Any:
    """A `Trainer` that has what it was given, and has set nothing up."""
    transformers, given = sys.modules["transformers"], bind(call.function, call.args, call.kwargs)
    made: Any = object.__new__(call.function)  # type: ignore[arg-type]
    vars(made).update(dict.fromkeys(("train_dataset", "eval_dataset", "compute_metrics")), **given)
    if not given.get("model") or any(given.get("optimizers", ())):
        raise CannotRehearse("a `Trainer` with `model_init` or `optimizers` can't be sized")
    made.optimizer = None
    made.args = given.get("args") or made_arguments(
        replace(call, function=transformers.TrainingArguments, args=(), kwargs={})
    )
    if not given.get("data_collator"):
        tokenizer = given.get("processing_class") or vars(made).get("tokenizer")
        pads = isinstance(tokenizer, transformers.PreTrainedTokenizerBase)
        padding = transformers.DataCollatorWithPadding
        made.data_collator = padding(tokenizer) if pads else transformers.default_data_collator
    return made


def train(call: Call, context: RunContext) -> Any:
    trainer, make = call.receiver, functools.partial(context.call, call.site)
    model, options = trainer.model, trainer.args
    if not _text(options.optim).startswith("adamw_torch"):
        raise CannotRehearse(f"a `Trainer` with the optimizer {options.optim} can't be sized")
    if options.gradient_checkpointing:
        make(model.gradient_checkpointing_enable)
    if trainer.optimizer is None:
        weights = [each for each in model.parameters() if each.requires_grad]
        trainer.optimizer = make(sys.modules["torch"].optim.AdamW, weights)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    batch = _batch(trainer, trainer.train_dataset, options.per_device_train_batch_size, make)
    make(model.train)
    for _ in range(_STEPS):
        for _ in range(min(options.gradient_accumulation_steps, _STEPS)):
            make(make(model, **batch)["loss"].backward)
        make(optimizer.step)
        make(model.zero_grad)
    if _text(getattr(options, "eval_strategy", "no")) != "no":
        evaluate(replace(call, name="evaluate", args=(), kwargs={}), context)
    return SimpleNamespace(global_step=_STEPS, training_loss=0.5, metrics=_metrics())


def evaluate(call: Call, context: RunContext) -> Any:
    """Size `evaluate` or `predict`, which gather the logits of every row."""
    trainer, make = call.receiver, functools.partial(context.call, call.site)
    given = call.optional_argument(("eval_dataset", "test_dataset"))
    dataset = trainer.eval_dataset if given is None else given
    batch = _batch(trainer, dataset, trainer.args.per_device_eval_batch_size, make)
    make(trainer.model.eval)
    with sys.modules["torch"].no_grad():
        logits = make(trainer.model, **batch)["logits"]
    if call.name == "evaluate" and trainer.compute_metrics is None:
        return _metrics()
    if getattr(trainer, "preprocess_logits_for_metrics", None):
        logits = make(trainer.preprocess_logits_for_metrics, logits, batch.get("labels"))
    rows = context.scaled_shapes.rows_of(dataset) or len(dataset)
    shape = tuple(logits.shape[1:])
    size = rows * logits[0].numel() * 4
    sample = context.scale.rows(round(rows), size / rows)
    override = SizeOverride(
        lambda: np.ones((sample, *shape), np.float32),
        (rows, *shape),
        # Each batch's logits are joined to a copy of all those before.
        working=ByteRange.within(size, 1.2),
        cause=f"the logits of {count(rows)} rows are gathered: {format_size(size)}",
        basis="one batch",
    )
    gathered = context.measure(replace(call, receiver=None, args=(), kwargs={}), override)
    if call.name == "evaluate":
        return _metrics()
    output = sys.modules["transformers.trainer_utils"].PredictionOutput
    return output(gathered, np.zeros(sample, int), _metrics())


def _batch(trainer: Any, dataset: Any, size: int, make: Callable[..., Any]) -> dict[str, Any]:
    if not hasattr(type(dataset), "__len__") or isinstance(dataset, dict):
        raise CannotRehearse(f"a rehearsal can't take a batch from a {type(dataset).__name__}")
    places = np.linspace(0, len(dataset) - 1, min(len(dataset), _ROWS_LOOKED_AT), dtype=int)
    rows = (dataset[place] for place in places.tolist())
    longest = max(rows, key=lambda row: len(row.get("input_ids", ())))
    if trainer.args.remove_unused_columns:
        taken = {*inspect.signature(trainer.model.forward).parameters, *_LABELS}
        longest = {name: value for name, value in longest.items() if name in taken}
    return dict(make(trainer.data_collator, list(itertools.repeat(longest, at_full_size(size)))))


def _text(option: Any) -> str:
    return str(getattr(option, "value", option))


def _metrics() -> dict[str, float]:
    return collections.defaultdict(lambda: 0.5)
