"""Keep only the ids of each text. A fast tokenizer's `Encoding` takes many times as much."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import STEP, keyword
from memguard.fixes.expressions import is_steady
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.script import Script
from memguard.libraries.transformers.details import Tokenized
from memguard.words import names

# The options for each text, and for padding the whole. Others give what `pad` can't lengthen.
_OF_TEXTS = names(
    "truncation max_length add_special_tokens return_attention_mask return_token_type_ids "
    "return_special_tokens_mask is_split_into_words"
)
_OF_PADDING = names(
    "padding max_length pad_to_multiple_of padding_side return_attention_mask return_tensors"
)
_WITHOUT_MAX_LENGTH = (True, False, "longest", "do_not_pad")
_NEED_ENCODINGS = names(
    "encodings tokens words word_ids sequence_ids n_sequences char_to_token char_to_word "
    "token_to_chars token_to_word token_to_sequence word_to_chars word_to_tokens"
)
_CHANGES = (
    "the ids and masks are the same, but the result has no `Encoding`s, so `word_ids()`, "
    "`tokens()` and indexing by a number raise an error"
)


def text_by_text(script: Script) -> Iterator[Proposal]:
    edits = []
    for call, observation in script.calls("transformers", "__call__ batch_encode_plus"):
        if observation.detail(Tokenized) and _pads_alike(call) and not _needs_encodings(script):
            edits.append(script.replace(call, _text_by_text(script, call)))
    warning = "it tokenizes on one core"
    yield Proposal("Tokenize one text at a time, and then pad", edits, _CHANGES, warning)


def _needs_encodings(script: Script) -> bool:
    return any(getattr(node, "attr", "") in _NEED_ENCODINGS for node in script.nodes())


def _pads_alike(call: ast.Call) -> bool:
    """Whether padding the texts afterwards gives what the call does."""
    if any(option.arg not in _OF_TEXTS | _OF_PADDING for option in call.keywords):
        return False
    if any(isinstance(given, ast.Starred) for given in call.args):
        return False
    # Without `truncation`, whether `max_length` cuts a text depends on `padding`.
    if keyword(call, "max_length") and keyword(call, "padding") and not keyword(call, "truncation"):
        return False
    return all(map(is_steady, (call.func, *call.keywords)))


def _text_by_text(script: Script, call: ast.Call) -> str:
    def options(wanted: frozenset[str]) -> list[str]:
        return [script.of(option) for option in call.keywords if option.arg in wanted]

    match call.func:
        case ast.Attribute(owner, "batch_encode_plus") | owner:
            tokenizer = script.atom(owner)
    texts = ", ".join(map(script.atom, call.args))
    text = ", ".join(script.fresh(word) for word in ("text", "pair")[: len(call.args)])
    texts = f"zip({texts}, strict=True)" if len(call.args) > 1 else texts
    each = f"{tokenizer}({', '.join([text, *options(_OF_TEXTS)])}).data"
    padding = keyword(call, "padding")
    is_by_longest = not padding or script.constant(padding) in _WITHOUT_MAX_LENGTH
    # `pad` pads unless it is told not to. It is also what makes the `BatchEncoding`.
    given = ["padding=False"] * (not padding)
    given += options(_OF_PADDING - {"max_length"} if is_by_longest else _OF_PADDING)
    lines = [f"{STEP}[{each} for {text} in {texts}],", f"{STEP}{', '.join(given)},", ")"]
    return f"\n{script.indent(script.flow.statement_of(call))}".join([f"{tokenizer}.pad(", *lines])


OTHER_RESULT = (Ranked(58, text_by_text),)
