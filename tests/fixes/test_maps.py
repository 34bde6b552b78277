"""Rewrites of maps and pools. Both versions are run."""

import gc
import re
import sys
import types

import pytest
from fixes.notebook import IMPORTS, assert_equal, run

from memguard.fixes.rewrites import apply_in_parts, pool_tasks
from memguard.libraries.datasets import rewrites as dataset_rewrites
from memguard.libraries.spacy import rewrites as spacy_rewrites

POOLS = """
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import repeat
fork = mp.get_context("fork")
panel = pd.DataFrame(np.arange(2_000_000.0).reshape(-1, 4), columns=list("abcd"))

def total(frame, column):
    return float(frame[column].sum())

def scaled(frame, factor, column):
    return total(frame, column) * factor

def spoil(frame, column):
    frame[column] = 0.0

def simulate(seed):
    return float(np.full(3_000_000, seed).sum())
"""
MAPS = """
import datasets
datasets.disable_progress_bars()
corpus = datasets.Dataset.from_dict({"text": [f"A{n} b{n}. C{n} d." for n in range(3000)]})
seen = {}

def remember(batch):
    for text in batch["text"]:
        seen[text] = bytes(30_000)
    return {"length": [len(text) for text in batch["text"]]}

def scratch(batch):
    return {"score": np.ones((len(batch["text"]), 10_000)).sum(axis=1)}

def one_by_one(batch):
    grids = [np.ones(10_000) * len(text) for text in batch["text"]]
    return {"score": [grid.sum() for grid in grids]}

def centred(batch):
    return {"score": scratch(batch)["score"] - len(batch["text"])}

def embed(batch):
    return {"vector": np.ones((len(batch["text"]), 2_000))}
"""


@pytest.fixture
def outcome(notebook, monkeypatch):
    """A variable after a cell. Workers find the cell's functions through `__main__`."""

    def value(cell, name):
        main = types.ModuleType("__main__")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main)
            run(IMPORTS + notebook.setup + cell, vars(main))
        return getattr(main, name)

    return value


@pytest.fixture
def maps(notebook, monkeypatch, tmp_path):
    pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    notebook.setup = MAPS
    return notebook


@pytest.mark.parametrize(
    "cell",
    [
        "with fork.Pool(2) as pool:\n    sums = pool.starmap(total, [(panel, c) for c in 'abcd'])",
        "pool = fork.Pool(2)\nsums = pool.map(partial(total, panel), 'abcd', 1)\npool.close()",
        "factors = [2, 3, 4, 5]\nwith fork.Pool(2) as pool:\n"
        "    sums = pool.map(partial(scaled, panel, factors.pop()), 'abcd', 1)",
        "with ProcessPoolExecutor(2, fork) as pool:\n"
        "    sums = list(pool.map(total, repeat(panel), list('abcd')))",
        "with ProcessPoolExecutor(2, fork) as pool:\n"
        "    jobs = [pool.submit(total, panel, c) for c in 'abcd']\n"
        "    sums = [job.result() for job in jobs]",
        "with fork.Pool(2) as pool:\n"
        "    jobs = [pool.apply_async(total, args=(panel, c)) for c in 'abcd']\n"
        "    sums = [job.get() for job in jobs]",
    ],
)
def test_workers_inherit_the_frame(notebook, outcome, cell):
    notebook.setup = POOLS
    made = notebook.rewritten(pool_tasks.inherited_data, cell)
    assert not made.changes and outcome(made.code, "sums") == outcome(cell, "sums")
    before, after = (
        notebook.forecast(c, notebook.variables(), 10**9)[0] for c in (cell, made.code)
    )
    assert after.peak < before.peak / 3


@pytest.mark.parametrize(
    "cell",
    [
        "with fork.Pool(2) as pool:\n    pool.starmap(spoil, [(panel, c) for c in 'abcd'])",
        "with mp.get_context('spawn').Pool(2) as pool:\n"
        "    pool.starmap(total, [(panel, c) for c in 'abcd'])",
        "with fork.Pool(2) as pool:\n    panel = panel + 1\n"
        "    pool.starmap(total, [(panel, c) for c in 'abcd'])",
        "with fork.Pool(2) as pool:\n    for step in range(2):\n        panel['a'] = 0.5 * step\n"
        "        sums = pool.map(partial(total, panel), 'abcd', 1)",
        "with fork.Pool(2) as pool:\n    for c in 'abcd':\n        panel[c] = 1.0\n"
        "        last = pool.apply_async(total, (panel, c)).get()",
    ],
    ids=["the task changes it", "no fork", "made after the fork", "in rounds", "between tasks"],
)
def test_a_frame_that_cannot_be_inherited_is_still_sent(notebook, cell):
    notebook.setup = POOLS
    assert not notebook.proposals(pool_tasks.inherited_data, cell)


def test_fewer_workers_fit(notebook):
    notebook.setup = POOLS
    cell = (
        "with ThreadPoolExecutor(max_workers=8) as p:\n    sums = list(p.map(simulate, range(9)))"
    )
    first = notebook.fixes(cell, 120_000_000)[0]
    assert first.exact and first.peak < 100_000_000 and "max_workers=8" not in first.code
    notebook.assert_same(cell, first.code)


def test_joblib_is_given_threads(notebook):
    pytest.importorskip("joblib")
    notebook.setup = f"{POOLS}\nfrom joblib import Parallel, delayed\n"
    cell = "sums = Parallel(n_jobs=2)(delayed(total)(panel, c) for c in 'abcd')"
    made = notebook.rewritten(pool_tasks.threads, cell)
    notebook.assert_same(cell.replace("n_jobs=2", "n_jobs=1"), made.code)


@pytest.mark.slow
def test_apply_goes_in_parts(notebook):
    notebook.setup = "pitch = pd.Series(np.arange(8200.0), index=np.arange(8200)[::-1])\n"
    cell = "bands = pitch.apply(lambda p: pd.Series([p, p / 2], index=['full', 'half']))"
    assert "pd.concat" in notebook.assert_exact(apply_in_parts.propose, cell)
    late = "bands = pitch.apply(lambda p: pd.Series({'b' if p < 8199 else 'a': p}))"
    assert "columns" in notebook.rewritten(apply_in_parts.propose, late).changes
    ragged = "bands = pitch.apply(lambda p: pd.Series({f'k{p % 3}': p}))"
    assert "columns" in notebook.rewritten(apply_in_parts.propose, ragged).changes


def test_fresh_workers_say_what_is_forgotten(maps, outcome):
    cell = "mapped = corpus.map(remember, batched=True)"
    made = maps.rewritten(dataset_rewrites.fresh_workers, cell, free=60_000_000)
    assert "`seen` starts afresh" in made.changes
    before = gc.get_stats()[2]["collections"]
    mapped = outcome(made.code, "mapped")
    # Otherwise some shard's workers inherit a full collection that is due, and copy the heap.
    shards = int(re.search(r"range\((\d+)\)", made.code)[1])
    assert gc.get_stats()[2]["collections"] - before >= shards > 2
    assert mapped.to_dict() == outcome(cell, "mapped").to_dict()
    assert not maps.proposals(dataset_rewrites.smaller_batches, cell)
    made_afresh = cell.replace("remember", "[remember].pop()")
    assert not maps.proposals(dataset_rewrites.fresh_workers, made_afresh, free=60_000_000)


def test_smaller_batches_are_exact_only_if_rows_do_not_depend_on_them(maps, outcome):
    cell = "mapped = corpus.map(one_by_one, batched=True)"
    made = maps.rewritten(dataset_rewrites.smaller_batches, cell)
    assert not made.changes and not maps.proposals(dataset_rewrites.fresh_workers, cell)
    assert outcome(made.code, "mapped").to_dict() == outcome(cell, "mapped").to_dict()
    assert maps.rewritten(
        dataset_rewrites.smaller_batches, cell.replace("one_by_one", "centred")
    ).changes


def test_output_goes_to_disk(maps, outcome):
    cell = "mapped = corpus.map(embed, batched=True, batch_size=100)"
    mapped = outcome(maps.rewritten(dataset_rewrites.output_to_disk, cell).code, "mapped")
    assert mapped.cache_files and mapped.data.table.equals(outcome(cell, "mapped").data.table)


def test_spacy_forgets_in_a_memory_zone(maps, outcome):
    pytest.importorskip("spacy")
    maps.setup += """
import spacy
nlp = spacy.blank("en")
nlp.add_pipe("sentencizer")
def split(batch):
    return {"text": [s.text for doc in nlp.pipe(batch["text"]) for s in doc.sents]}
"""
    cell = "new = corpus.map(split, batched=True)\nresult = new.to_dict(), len(nlp.vocab.strings)"
    made = maps.rewritten(spacy_rewrites.memory_zone, cell.partition("\n")[0])
    code = made.code + "\n" + cell.partition("\n")[2]
    (wanted, before), (got, after) = outcome(cell, "result"), outcome(code, "result")
    assert_equal(wanted, got, "mapped")
    assert not made.changes and after < before / 3
