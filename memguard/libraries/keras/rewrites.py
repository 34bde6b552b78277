"""Rewrites a Keras `fit` on loaded files to take ``memguard.batches``."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import STEP, keyword
from memguard.fixes.batch_feed import BatchFeed, call_lines
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.rewrites.streamed_fit import BatchedFit, propose_for
from memguard.fixes.script import Script

_DEFAULT_BATCH = "32"
_CHANGES = "the rows come as float32 and in another order, so the model differs as with a new seed"
_REPLACED = ("x", "y", "batch_size", "shuffle", "validation_split")
_VALIDATION = ("validation_data", "validation_steps", "validation_batch_size")


def streamed(script: Script) -> Iterator[Proposal]:
    return propose_for(script, _endless_feed)


def _endless_feed(script: Script, statement: ast.stmt, fit: ast.Call) -> BatchedFit | None:
    assert isinstance(fit.func, ast.Attribute)
    if not _is_keras(script, fit.func.value):
        return None
    lead = script.text[script.start(statement) : script.end(fit.func)]

    scaled = script.fresh("scaled")

    def lines(feed: BatchFeed) -> list[str]:
        def endless(name: str) -> str:
            return f"{scaled}({name})" if feed.scaler else f"{name}.repeat()"

        given = [endless(feed.name), f"steps_per_epoch=len({feed.name})", "shuffle=False"]
        if name := feed.validation:
            given += [f"validation_data={endless(name)}", f"validation_steps=len({name})"]
        replaced = _REPLACED + _VALIDATION * bool(name)
        given += [script.of(option) for option in fit.keywords if option.arg not in replaced]
        scaling = [
            "",
            f"def {scaled}(data):",
            f"{STEP}for X, y in data.repeat():",
            f"{STEP * 2}yield {feed.scaled('X')}, y",
            "",
        ]
        return [*(scaling if feed.scaler else ()), *call_lines(f"{lead}(", given)]

    changes = _CHANGES
    if keyword(fit, "validation_split"):
        changes += "; `validation_split` is left out: give `validation_data` from other files"
    size = keyword(fit, "batch_size")
    batch_size = script.of(size) if size else _DEFAULT_BATCH
    return BatchedFit("x", batch_size, lines, changes, "validation_data")


def _is_keras(script: Script, model: ast.expr) -> bool:
    kinds = type(script.lookup(model)).__mro__
    compiled = isinstance(model, ast.Name) and f"{model.id}.compile(" in script.text
    return compiled or any(kind.__module__.startswith(("keras", "tf_keras")) for kind in kinds)


OTHER_RESULT = (Ranked(101, streamed),)
LEARNERS = ("keras",)
