"""Hands the calls of pipelines and trainers to their rules, and keeps loads off the network."""

from __future__ import annotations

import sys
from typing import Any

from memguard.libraries.transformers import pipelines, training
from memguard.libraries.transformers.details import Tokenized
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.adapter_failures import checked
from memguard.values.tables import library_of
from memguard.words import names

_LOADING = names("from_pretrained pipeline")
_SAVING = names("save_pretrained save_model save_state save_metrics log_metrics")
_TOKENIZING = names("__call__ batch_encode_plus")
_LISTS_ERROR = 1.3
_EXTENDED = "tried on a sample and extended"
_OF_TRAINERS = {
    "train": training.train,
    "evaluate": training.evaluate,
    "predict": training.evaluate,
}


@checked
def perform(call: Call, context: RunContext) -> Any:
    made = call.function if isinstance(call.function, type) else type(call.receiver)
    kinds = {base.__name__ for base in made.__mro__ if base.__module__.startswith("transformers.")}
    if call.library != "transformers" and not kinds:
        return PASS
    if call.name in _SAVING:
        return None
    if call.name in _LOADING:
        return _loaded(call, context)
    if made is call.function and "TrainingArguments" in kinds:
        return training.made_arguments(call)
    if made is call.function and "Trainer" in kinds:
        return training.made_trainer(call)
    if "Trainer" in kinds and call.name in _OF_TRAINERS:
        return _OF_TRAINERS[call.name](call, context)
    if "Pipeline" in kinds and call.name == "__call__":
        return pipelines.run_pipeline(call, context)
    if "PreTrainedTokenizerBase" in kinds and call.name in _TOKENIZING and _has_texts(call):
        return context.measure(call, SizeOverride(details=[Tokenized()]))
    if "PreTrainedTokenizerBase" in kinds and call.name == "pad" and call.args:
        return _padded(call, context)
    return PASS


def _padded(call: Call, context: RunContext) -> Any:
    """Count the tensors for all the rows, since PyTorch reports only those of the sample."""
    ratio = context.scaled_shapes.row_ratio(call.args[0])
    result = context.measure(call)
    size = ratio * sum(part.nbytes for part in result.values() if library_of(part) == "torch")
    if size and ratio > 1:
        context.ledger.add_unseen(ByteRange.within(size * (1 - 1 / ratio)), result)
        # The padded lists take a pointer for each id, as the tensors take an int64.
        lists = ByteRange.within(size, _LISTS_ERROR)
        context.add_working_memory(lists, "the padded rows are held as lists too", _EXTENDED, size)
    return result


def _has_texts(call: Call) -> bool:
    """Whether a tokenizer is given one or two lists of texts, and not a list of pairs."""
    kind = list if call.kwargs.get("is_split_into_words") else str
    lists = (type(texts) is list and len(texts) > 1 for texts in call.args)
    return 1 <= len(call.args) <= 2 and all(lists) and isinstance(call.args[0][0], kind)


def _loaded(call: Call, context: RunContext) -> Any:
    """Load from a folder or from the cache. The child is thrown away, so it may stay offline."""
    sys.modules["huggingface_hub"].constants.HF_HUB_OFFLINE = True
    try:
        return context.measure(call)
    except OSError:
        raise CannotRehearse("it would download the model, or can't find its files") from None


RULE_SET = RuleSet(perform=perform)
