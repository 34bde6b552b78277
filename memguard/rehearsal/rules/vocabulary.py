"""Text vectorizers, whose width is the vocabulary of all the documents and not of a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import Array
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.samples.tally import Tally, hash_rows, tally_of
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count

_DOCUMENTS_AT_ONCE = 2_000
_DEFAULT_PATTERN = r"(?u)\b\w\w+\b"
# A term's string, its index and its entries in the vocabulary and in the sorted copy of that.
_TERM_BYTES, _SORTING_BYTES = 140, 70
_MIX = np.uint64(0x9E3779B97F4A7C15)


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


def _tally(
    batches: Iterator[list[pd.Series]], vectorizer: Any, rows: float, stage: Stage
) -> tuple[Tally, int]:
    documents = 0
    stop = stage.keys.deadline()

    def terms() -> Iterator[Array]:
        nonlocal documents
        for (batch,) in batches:
            for start in range(0, len(batch), _DOCUMENTS_AT_ONCE):
                part = batch.iloc[start : start + _DOCUMENTS_AT_ONCE]
                documents += len(part)
                yield _terms(part, vectorizer)
                if stop():
                    return

    seen = tally_of(terms(), 0)
    return Tally(
        seen.hashes, seen.counts, seen.seen, seen.seen * rows / documents, seen.listed
    ), documents


def _vectorize(call: Call, stage: Stage) -> Any:
    vectorizer, given = call.receiver, call.argument(0, "raw_documents")
    if not hasattr(vectorizer, "min_df") or (column := as_column(given)) is None:
        return PASS
    rows = stage.extents.rows_of(given)
    if call.name == "transform":
        width = getattr(vectorizer, "_memguard_width", None)
        return PASS if width is None else Ruling(shape=(rows, width[0]), doubt=width[1])
    if rows == len(column) or vectorizer.vocabulary is not None:
        return PASS
    whole = stage.keys.find([column])
    key = ("terms", repr(vectorizer))
    counted = whole and stage.keys.scan(
        whole, key, lambda batches: _tally(batches, vectorizer, rows, stage)
    )
    tally, documents = counted or _tally(iter([[column]]), vectorizer, rows, stage)
    terms, doubt = tally.distinct()
    width, width_doubt = _kept_terms(tally, vectorizer, terms, min(1, documents / rows), rows)
    vectorizer._memguard_width = width, width_doubt * (doubt if width == terms else 1)
    least, most = vectorizer.min_df, vectorizer.max_df

    def run() -> Any:
        # Counts of documents mean something else in a sample.
        vectorizer.min_df = (
            least if isinstance(least, float) else max(1, round(least * len(column) / rows))
        )
        vectorizer.max_df = most if isinstance(most, float) else 1.0
        return call.run()

    in_sample = len(np.unique(_terms(column, vectorizer)))
    ruling = Ruling(run, doubt=vectorizer._memguard_width[1], ratio=1)
    ruling.cause = f"{count(rows)} documents x {count(width)} terms"
    ruling.basis = "the vocabulary of its documents"
    ruling.shape = (rows, width) if call.name != "fit" else ()
    entries = tally.rows
    # Python lists of every entry's index and count, then arrays of them, then a sorted copy.
    ruling.working = Amount.within(
        entries * 17 + terms * (_TERM_BYTES + _SORTING_BYTES) - width * _TERM_BYTES, 1.25 * doubt
    )
    result = stage.measure(call, ruling)
    stage.ledger.add_unseen(
        Amount.within(max(0, width - in_sample) * _TERM_BYTES, doubt), vectorizer
    )
    if call.name != "fit":
        _hold_entries(result, rows / len(column), stage)
        stage.use_briefly(ruling.working, ruling.cause, ruling.basis)
    return result


def _hold_entries(matrix: Any, ratio: float, stage: Stage) -> None:
    """The ledger doesn't follow arrays that lie in the buffers of Python's own."""
    for part in (matrix.data, matrix.indices):
        missing = part.nbytes * ratio - stage.ledger.full_bytes(part).best
        stage.ledger.add_unseen(Amount.within(max(missing, 0), 1.1), matrix)


def _kept_terms(
    tally: Tally, vectorizer: Any, terms: float, share: float, rows: float
) -> tuple[float, float]:
    """The terms that `min_df` and `max_features` leave, and the doubt."""
    least = vectorizer.min_df * rows if isinstance(vectorizer.min_df, float) else vectorizer.min_df
    kept, doubt = terms, 1.0
    if least > 1:
        # A term that is in `least` of all the documents is in that share of those that were read.
        wanted = least * share
        surely = float(
            tally.weights()[tally.counts >= max(math.ceil(wanted), 1 + (share < 0.9))].sum()
        )
        if wanted < 1.5 and share < 0.9:
            most = max(surely, terms / least**0.8)
            kept, doubt = (
                math.sqrt(surely * most) or most,
                max(1.2, math.sqrt(most / max(surely, 1))),
            )
        else:
            kept, doubt = surely, 1 if share > 0.97 else 1.15
    if vectorizer.max_features and kept / doubt > vectorizer.max_features:
        return vectorizer.max_features, 1
    return min(kept, vectorizer.max_features or math.inf), doubt


RULES: Rules = [("sklearn", "fit transform fit_transform", _vectorize)]
