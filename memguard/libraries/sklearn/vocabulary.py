"""Sizes text vectorizers by the vocabulary of all the documents, not that of a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.key_counts import KeyCounts, count_keys, hash_rows
from memguard.rehearsal.sampling.keys import as_column
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array
from memguard.words import count

_DOCUMENTS_AT_ONCE = 2_000
_DEFAULT_PATTERN = r"(?u)\b\w\w+\b"
# A term's string, its index and its entries in the vocabulary and in the sorted copy of that.
_TERM_BYTES, _SORTING_BYTES = 140, 70
_MIX = np.uint64(0x9E3779B97F4A7C15)

# For each entry of the matrix: lists of its index and count, then arrays, then a sorted copy.
_ENTRY_BYTES = 17
# Having read these shares of the documents, the terms' counts are nearly exact, and exact.
_MOST_READ, _ALL_READ = 0.9, 0.97
# At most one term in `min_df` to this power is in that many documents.
_FREQUENCY_POWER = 0.8


@dataclass(frozen=True)
class _Width:
    """The terms that a vectorizer would have kept of all the documents."""

    terms: float
    error_factor: float


def _terms(documents: pd.Series, vectorizer: Any) -> Array:
    """A hash for each term of each document that has it."""
    plain = vectorizer.analyzer == "word" and vectorizer.token_pattern == _DEFAULT_PATTERN
    if not plain or vectorizer.tokenizer or vectorizer.preprocessor:
        analyse = vectorizer.build_analyzer()
        hashes = [hash(term) for text in documents for term in set(analyse(text))]
        return np.array(hashes, np.int64).view(np.uint64) * _MIX
    import pyarrow.compute as pc  # It is slow to load, and few cells need it.

    text = pa.array(documents, pa.large_string())
    split = pc.split_pattern_regex(
        pc.utf8_lower(text) if vectorizer.lowercase else text, r"[^\pL\pN_]+"
    )
    words, document = pc.list_flatten(split), pc.list_parent_indices(split)
    stop_words = pa.array(sorted(vectorizer.get_stop_words() or ()), pa.large_string())
    keep = pc.and_not(pc.greater(pc.utf8_length(words), 1), pc.is_in(words, stop_words))
    single = hash_rows([words.filter(keep).dictionary_encode().to_pandas()])
    places = document.filter(keep).to_numpy().astype(np.uint64)
    found, terms = [], single
    for length in range(1, vectorizer.ngram_range[1] + 1):
        if length > 1:
            terms = terms[:-1] * _MIX + single[length - 1 :]
        if length >= vectorizer.ngram_range[0]:
            within = places[: len(terms)] == places[length - 1 :]
            _, first = np.unique(terms[within] ^ places[: len(terms)][within], return_index=True)
            found.append(terms[within][np.sort(first)])
    return np.concatenate(found)


def _count_terms(
    batches: Iterator[list[pd.Series]], vectorizer: Any, rows: float, context: RunContext
) -> tuple[KeyCounts, int]:
    documents = 0
    stop = context.keys.deadline()

    def terms() -> Iterator[Array]:
        nonlocal documents
        for (batch,) in batches:
            for start in range(0, len(batch), _DOCUMENTS_AT_ONCE):
                part = batch.iloc[start : start + _DOCUMENTS_AT_ONCE]
                documents += len(part)
                yield _terms(part, vectorizer)
                if stop():
                    return

    seen = count_keys(terms(), 0)
    return KeyCounts(
        seen.hashes, seen.counts, seen.seen, seen.seen * rows / documents, seen.listed
    ), documents


def _vectorize(call: Call, context: RunContext) -> Any:
    vectorizer, given = call.receiver, call.first_argument()
    if not hasattr(vectorizer, "min_df") or (column := as_column(given)) is None:
        return PASS
    rows = context.scaled_shapes.rows_of(given)
    if call.name == "transform":
        if (fitted := context.attached(vectorizer, _Width)) is None:
            return PASS
        return SizeOverride(shape=(rows, fitted.terms), error_factor=fitted.error_factor)
    if rows == len(column) or vectorizer.vocabulary is not None:
        return PASS
    whole = context.keys.find([column])
    key = ("terms", repr(vectorizer))
    counted = whole and context.keys.scan(
        whole, key, lambda batches: _count_terms(batches, vectorizer, rows, context)
    )
    counts, documents = counted or _count_terms(iter([[column]]), vectorizer, rows, context)
    terms, error_factor = counts.distinct()
    width, width_error = _kept_terms(counts, vectorizer, terms, min(1, documents / rows), rows)
    width_error *= error_factor if width == terms else 1
    context.attach(vectorizer, _Width(width, width_error))
    least, most = vectorizer.min_df, vectorizer.max_df

    def run() -> Any:
        # Counts of documents mean something else in a sample.
        vectorizer.min_df = (
            least if isinstance(least, float) else max(1, round(least * len(column) / rows))
        )
        vectorizer.max_df = most if isinstance(most, float) else 1.0
        return call.run()

    in_sample = len(np.unique(_terms(column, vectorizer)))
    override = SizeOverride(run, error_factor=width_error, ratio=1)
    override.cause = f"{count(rows)} documents x {count(width)} terms"
    override.basis = "the vocabulary of its documents"
    override.shape = (rows, width) if call.name != "fit" else ()
    entries = counts.rows
    override.working = ByteRange.within(
        entries * _ENTRY_BYTES + terms * (_TERM_BYTES + _SORTING_BYTES) - width * _TERM_BYTES,
        1.25 * error_factor,
    )
    result = context.measure(call, override)
    context.ledger.add_unseen(
        ByteRange.within(max(0, width - in_sample) * _TERM_BYTES, error_factor), vectorizer
    )
    if call.name != "fit":
        _hold_entries(result, rows / len(column), context)
        context.add_working_memory(override.working, override.cause, override.basis)
    return result


def _hold_entries(matrix: Any, ratio: float, context: RunContext) -> None:
    """Count a matrix's entries, which lie in Python's own buffers, where the ledger misses them."""
    for part in (matrix.data, matrix.indices):
        missing = part.nbytes * ratio - context.ledger.full_bytes(part).best
        context.ledger.add_unseen(ByteRange.within(max(missing, 0), 1.1), matrix)


def _kept_terms(
    counts: KeyCounts, vectorizer: Any, terms: float, share: float, rows: float
) -> tuple[float, float]:
    """The terms that `min_df` and `max_features` leave, and the error factor of that number."""
    least = vectorizer.min_df * rows if isinstance(vectorizer.min_df, float) else vectorizer.min_df
    kept, error_factor = terms, 1.0
    if least > 1:
        # A term that is in `least` of all the documents is in that share of those that were read.
        wanted = least * share
        surely = float(
            counts.weights()[
                counts.counts >= max(math.ceil(wanted), 1 + (share < _MOST_READ))
            ].sum()
        )
        if wanted < 1.5 and share < _MOST_READ:
            most = max(surely, terms / least**_FREQUENCY_POWER)
            kept, error_factor = (
                math.sqrt(surely * most) or most,
                max(1.2, math.sqrt(most / max(surely, 1))),
            )
        else:
            kept, error_factor = surely, 1 if share > _ALL_READ else 1.15
    if vectorizer.max_features and kept / error_factor > vectorizer.max_features:
        return vectorizer.max_features, 1
    return min(kept, vectorizer.max_features or math.inf), error_factor


RULES: Rules = [("sklearn", "fit transform fit_transform", _vectorize)]
