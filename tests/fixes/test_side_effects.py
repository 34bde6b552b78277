"""A function that does more than give a result must not be moved elsewhere as an exact fix."""

import pytest

from memguard.fixes.rewrites import pool_tasks
from memguard.libraries.datasets import rewrites as dataset_rewrites

POOLS = """
import multiprocessing as mp
from functools import partial
from joblib import Parallel, delayed
fork = mp.get_context("fork")
panel = pd.DataFrame(np.arange(2_000_000.0).reshape(-1, 4), columns=list("abcd"))
rng = np.random.default_rng(0)

class Model:
    def fit(self, values):
        self.mean = float(values.mean())
        return self

model = Model()

def spoil(pair):
    frame, column = pair
    frame[column] = 0.0

def draw(frame, source, column):
    return float(frame[column].sum()) + source.random()

def seeded(frame, seed):
    np.random.seed(seed)
    return float(frame["a"].sum()) + np.random.random()

def fit_given(frame, learner, column):
    return learner.fit(frame[column]).mean

def fit_global(frame, column):
    return model.fit(frame[column]).mean
"""
MAPS = """
import datasets, random
from functools import lru_cache
datasets.disable_progress_bars()
corpus = datasets.Dataset.from_dict({"text": [f"A{n} b{n}. C{n} d." for n in range(3000)]})
tally = {"rows": 0}

@lru_cache(None)
def looked_up(text):
    return bytes(30_000)

def plain(row):
    return {"size": len(looked_up(row["text"]))}

def counting(row):
    tally["rows"] += 1
    return plain(row)

def augmenting(row):
    return {**plain(row), "noise": random.random()}

def scratch(batch):
    return {"score": np.ones((len(batch["text"]), 10_000)).sum(axis=1)}

def distinct(batch):
    scratch(batch)
    return {"text": list(dict.fromkeys(batch["text"]))}

def blocks(batch):
    scratch(batch)
    text = "".join(batch["text"])
    return {"text": [text[k : k + 400] for k in range(0, len(text) - 399, 400)]}
"""


@pytest.fixture
def pools(notebook):
    pytest.importorskip("joblib")
    notebook.setup = POOLS
    return notebook


@pytest.fixture
def maps(notebook, monkeypatch, tmp_path):
    pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    notebook.setup = MAPS
    return notebook


@pytest.mark.parametrize(
    "call",
    ["map(spoil, [(panel, c) for c in 'abcd'])", "map(partial(draw, panel, rng), 'abcd', 1)"],
)
def test_what_a_task_changes_is_not_inherited(pools, call):
    cell = f"with fork.Pool(2) as pool:\n    out = pool.{call}"
    assert not pools.proposals(pool_tasks.inherited_data, cell)


@pytest.mark.parametrize(
    "task", ["seeded)(panel, ord(c))", "fit_given)(panel, model, c)", "fit_global)(panel, c)"]
)
def test_tasks_that_would_share_state_stay_in_processes(pools, task):
    cell = f"out = Parallel(n_jobs=2)(delayed({task} for c in 'abcd')"
    assert not pools.proposals(pool_tasks.threads, cell)
    made = pools.rewritten(pool_tasks.fewer_workers, cell)
    assert "n_jobs=1" in made.code and "in the kernel" in made.changes


@pytest.mark.parametrize(
    ("function", "changes"), [("plain", ""), ("counting", "`tally`"), ("augmenting", "random")]
)
def test_fresh_workers_are_exact_only_if_a_cache_is_all_that_changes(maps, function, changes):
    made = maps.rewritten(
        dataset_rewrites.fresh_workers, f"out = corpus.map({function})", free=60e6
    )
    assert changes in made.changes and bool(made.changes) == bool(changes)


@pytest.mark.parametrize("arguments", ["scratch, drop_last_batch=True", "distinct", "blocks"])
def test_a_result_that_depends_on_the_batch_is_not_exact(maps, arguments):
    cell = f"out = corpus.map({arguments}, batched=True)"
    assert "batches change" in maps.rewritten(dataset_rewrites.smaller_batches, cell).changes


LATE = """
failed = []

def filled(frame, column):
    frame.loc[frame[column].isna(), column] = 0
    return float(frame[column].sum())

def noted(frame, column):
    if column == "d":
        failed.append(column)
    return float(frame[column].sum())

def rarely_random(frame, column):
    if column < "d":
        return float(frame[column].sum())
    return rng.random()

def listing(frame, column):
    sums = []
    for part in (frame[column], frame["a"]):
        if len(part):
            sums.append(float(part.sum()))
    return sums
"""


@pytest.mark.parametrize("task", ["filled", "noted", "rarely_random", "listing"])
def test_a_change_that_only_a_later_task_makes_is_not_exact(pools, task):
    pools.setup += LATE
    cells = {
        pool_tasks.threads: f"out = Parallel(n_jobs=2)(delayed({task})(panel, c) for c in 'abcd')",
        pool_tasks.inherited_data: "pool = fork.Pool(2)\n"
        f"out = pool.map(partial({task}, panel), 'abcd', 1)",
    }
    for rewrite, cell in cells.items():
        assert bool(pools.rewritten(rewrite, cell).changes) == (task != "listing")


def test_a_dependence_on_the_batch_that_a_few_rows_hide_is_not_exact(maps):
    maps.setup += """
def padded(batch):
    scratch(batch)
    width = max(len(text) for text in batch["text"])
    return {"text": [text.ljust(width // 20 * 20) for text in batch["text"]]}
"""
    cell = "out = corpus.map(padded, batched=True)"
    assert "batches change" in maps.rewritten(dataset_rewrites.smaller_batches, cell).changes
