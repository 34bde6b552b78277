"""Sizes a model's `fit`, `evaluate` and `predict`, and a call of it on data."""

from __future__ import annotations

import collections
import math
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from memguard.libraries.keras import compat, formulas, shapes
from memguard.libraries.keras.inputs import ModelInput, feed_of
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.sizes import format_size
from memguard.sources.calls import bind
from memguard.words import count

# Each method, and the step that it runs.
STEPS = {
    "fit": "train", "evaluate": "test", "predict": "predict", "train_on_batch": "train",
    "test_on_batch": "test", "predict_on_batch": "predict", "__call__": "predict",
}  # fmt: skip
_IN_BATCHES = ("fit", "evaluate", "predict")
_DEFAULT_BATCH = 32
_BASIS = "the shapes of the model's layers"
# Following shapes takes as long for any sample, so it has time of its own.
_SHAPE_SECONDS = 4
_EXACT = 1.05


@dataclass
class _Counted:
    """The steps of a model that have been compiled, which later calls don't pay for again."""

    steps: set[str] = field(default_factory=set)


@dataclass
class _CountedCosts:
    """What has been counted of the backend's own memory, which every model shares."""

    has_started: bool = field(default_factory=compat.jax_has_started)
    compiler: float = 0


def symbolically(context: RunContext, work: Any) -> Any:
    """Do work on shapes. What it keeps is far from what the real objects would."""
    with context.clock.stopped(_SHAPE_SECONDS), trials.apart(context):
        return work()


def count_weights(layer: Any, context: RunContext, before: float) -> None:
    """Count the weights that a layer has gained, for as long as it lives."""
    if (gained := shapes.bytes_of(layer.weights) - before) <= 0:
        return
    if not (backend := context.state_of(_CountedCosts)).has_started:
        backend.has_started = True
        context.ledger.add_unseen(ByteRange.within(formulas.backend().start, 1.5))
    context.ledger.add_unseen(ByteRange.within(gained, _EXACT), layer)
    largest = ByteRange.within(2 * min(max(map(shapes.bytes_of, layer.weights)), gained), 2)
    context.add_working_memory(largest, f"{format_size(gained)} of weights", _BASIS, gained)


def run_model(call: Call, context: RunContext) -> Any:
    model, step = call.receiver, STEPS[call.name]
    given = {"x": call.args[0]} if call.name == "__call__" else _arguments(call)
    batch_rows = math.inf
    if call.name in _IN_BATCHES:
        batch_rows = at_full_size(given.get("batch_size")) or _DEFAULT_BATCH
    others = [given.get(name) for name in ("y", "sample_weight", "validation_data")]
    feed = feed_of(given.get("x"), others, batch_rows, context)
    weights = shapes.bytes_of(model.weights)
    output, layers = symbolically(context, lambda: shapes.follow(model, feed.batch))
    count_weights(model, context, weights)
    trained = shapes.bytes_of(getattr(model, "trainable_weights", ()))
    kept = _count_first_time(call, context, len(layers), trained)
    batch = (
        formulas.training_step(layers, trained)
        if step == "train"
        else formulas.inference_step(layers)
    )
    working = ByteRange.within(batch, formulas.backend().error_factor)
    working += ByteRange.within(feed.copies, _EXACT)
    causes = {
        f"the layers' values for {count(feed.batch_rows)} rows take {format_size(batch)}": batch,
        f"Keras copies the data, as {sys.modules['keras'].config.floatx()}": feed.copies,
        "the step is compiled, and the optimizer keeps copies of the weights": kept,
    }
    cause = max(causes, key=causes.__getitem__)
    if step == "predict":
        steps = at_full_size(given.get("steps"))
        feed = replace(feed, rows=steps * feed.batch_rows) if steps else feed
        return _predictions(call, context, feed, output, working, cause)
    context.add_working_memory(working, cause, _BASIS, kept)
    context.log.observe(call, None)
    return _history(model, given) if call.name == "fit" else _scores(model, given)


def _arguments(call: Call) -> dict[str, Any]:
    try:
        return bind(call.function, call.args, call.kwargs)
    except TypeError as error:
        raise CannotRehearse(f"it raised TypeError: {error}", final=True) from None


def _count_first_time(call: Call, context: RunContext, layers: int, trained: float) -> float:
    """Count the compiled step and the optimizer's variables, unless the model has them."""
    model, step = call.receiver, STEPS[call.name]
    if (counted := context.attached(model, _Counted)) is None:
        context.attach(model, counted := _Counted())
    if step in counted.steps or getattr(model, f"{step}_function", None):
        return 0
    counted.steps.add(step)
    compiled = formulas.compiling(layers, trains=step == "train")
    # A second model finds the compiler's memory ready.
    backend = context.state_of(_CountedCosts)
    context.ledger.add_unseen(ByteRange.within(max(compiled - backend.compiler, 0), 1.5))
    backend.compiler = max(backend.compiler, compiled)
    if step != "train":
        return compiled
    if getattr(model, "optimizer", None) is None:
        raise CannotRehearse("its model has no optimizer")
    slots = 0 if model.optimizer.built else trained * formulas.optimizer_slots(model.optimizer)
    context.ledger.add_unseen(ByteRange.within(slots, _EXACT), model)
    return compiled + slots


def _predictions(
    call: Call, context: RunContext, feed: ModelInput, output: Any, working: ByteRange, cause: str
) -> Any:
    """Arrays that stand for the output. `predict` holds it in batches, and then joined."""
    if (rows := feed.rows) is None:
        raise CannotRehearse("its batches have no known end")
    size = shapes.bytes_of(output) * rows / feed.batch_rows
    if call.name == "predict":
        pieces = size + rows / feed.batch_rows * formulas.BATCH_RESULT_BYTES
        working += ByteRange.within(pieces, _EXACT)
        if 2 * size > working.best:
            cause = f"its output of {format_size(size)} is held in batches, and then joined"

    def sample(tensor: Any) -> Any:
        shape, random = (feed.sample_rows, *tensor.shape[1:]), np.random.default_rng(0).random
        dtype = "float32" if tensor.dtype == "bfloat16" else tensor.dtype
        override = SizeOverride(
            lambda: random(shape, np.float32).astype(dtype, copy=False),
            (rows, *shape[1:]),
            working=ByteRange(),
            basis=_BASIS,
        )
        return context.measure(replace(call, receiver=None, args=(), kwargs={}), override)

    result = sys.modules["keras"].tree.map_structure(sample, output)
    context.add_working_memory(working, cause, _BASIS, size)
    return result


def _history(model: Any, given: dict[str, Any]) -> Any:
    history = sys.modules["keras"].callbacks.History()
    history.epoch = list(range(given.get("epochs", 1)))
    scores = [0.5] * len(history.epoch)
    history.history = collections.defaultdict(scores.copy, loss=scores)
    model.history = history
    return history


def _scores(model: Any, given: dict[str, Any]) -> Any:
    """Stands for the loss and the metrics."""
    if given.get("return_dict"):
        return collections.defaultdict(lambda: 0.5)
    metrics = compat.count_metrics(model)
    return [0.5] * (1 + metrics) if metrics else 0.5
