"""The text of the Ray rewrites, against the installed Ray's signatures. No cluster is started."""

import pytest

from memguard.cells.editing import CellText
from memguard.cells.parsing import parse_cell
from memguard.libraries.ray import cluster_rewrites
from memguard.libraries.ray.findings import outlook_of
from memguard.rehearsal.model.findings import Findings

pytest.importorskip("ray.data")

LOOP = "for batch in ds.iter_batches():\n    pass\n"


def read(code):
    code = f"import ray\n{code}\n{LOOP}"
    return CellText(code), outlook_of(parse_cell(code), {"Model": dict}, Findings(), None, 10**10)


@pytest.mark.parametrize(
    ("code", "shuffles_files"),
    [
        ("ds = ray.data.read_images('x').map(f).random_shuffle()", True),
        ("ds = ray.data.read_images('x').zip(ray.data.read_csv('y')).random_shuffle()", False),
        ("in_order = ray.data.read_images('x')\nds = in_order.random_shuffle()", False),
    ],
)
def test_files_are_shuffled_only_where_nothing_needs_their_order(code, shuffles_files):
    text, outlook = read(code)
    rewritten = text.edited(cluster_rewrites.streamed(text, outlook).edits)
    assert "local_shuffle_buffer_size" in rewritten
    assert ('shuffle="files"' in rewritten) is shuffles_files


def test_a_split_that_shuffled_is_said_not_to():
    text, outlook = read("ds, test = ray.data.range(9).train_test_split(0.2, shuffle=True)")
    assert "neither side is shuffled" in cluster_rewrites.streamed(text, outlook).changes


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("Model, concurrency=1", "Model, concurrency=1"),
        ("Model, concurrency=8", "Model, concurrency=(1, 2)"),
        ("Model, compute=ray.data.ActorPoolStrategy(size=1)", "ActorPoolStrategy(size=1)"),
        ("Model", "ActorPoolStrategy(min_size=1, max_size=2)"),
        ("f", "TaskPoolStrategy(size=2)"),
    ],
)
def test_holding_back_never_asks_for_more_actors(given, wanted):
    text, outlook = read(f"ds = ray.data.read_images('x').map_batches({given})")
    edits = cluster_rewrites._with_fewer_tasks(text, outlook, outlook.needs[0].use, 2, 0)
    rewritten = text.edited(list(edits))
    assert "read_images('x', concurrency=2)" in rewritten and f"{wanted})" in rewritten
