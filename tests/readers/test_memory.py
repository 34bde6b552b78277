"""What the readers hold, seen from a fresh process, and what they tell the forecaster."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from memguard.readers import (
    chunks,
    read_csv,
    read_many,
    read_parquet,
    reads_part_by_part,
    working_memory,
)

ROWS, COLUMNS, PARTS = 100_000, 20, 10
FRAME_BYTES = ROWS * COLUMNS * PARTS * 8
# Address space is limited as the guard limits it, so reserving the frame twice fails too.
UNDER_A_LIMIT = """
import resource, pandas as pd
from memguard.readers import *
{warm_up}
size = next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith("VmData")) * 1024
_, hard = resource.getrlimit(resource.RLIMIT_DATA)
resource.setrlimit(resource.RLIMIT_DATA, (size + {room}, hard))
print({code})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    part = pd.DataFrame(np.arange(ROWS * COLUMNS).reshape(ROWS, -1) % 7).add_prefix("c")
    part.to_parquet(folder / "t.parquet")
    part.iloc[:1].to_parquet(folder / "row.parquet")
    header, _, lines = part.iloc[:1000].to_csv(index=False).partition("\n")
    (folder / "t.csv").write_text(f"{header}\n{lines * (ROWS * PARTS // 1000)}")
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA binds only on Linux")
@pytest.mark.parametrize(
    ("code", "frames"),
    [
        (f"len(read_parquet(['t.parquet'] * {PARTS}))", 1.6),
        (f"len(read_many(['t.parquet'] * {PARTS}, pd.read_parquet))", 1.6),
        (
            f"len(read_many(range({PARTS}), lambda k: pd.DataFrame(k, *AXES)))",
            1.6,
        ),
        ("len(read_csv('t.csv'))", 1.6),
        ("sum(map(len, chunks('t.csv', rows=20_000)))", 0.4),
    ],
)
def test_a_read_fits_where_twice_the_frame_would_not(code, frames, folder, monkeypatch):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Arrow starts threads as it pleases, and their stacks count.
    monkeypatch.setenv("ARROW_IO_THREADS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    warm_up = f"read_parquet(['row.parquet'] * 9); AXES = range({ROWS}), range({COLUMNS})"
    script = UNDER_A_LIMIT.format(warm_up=warm_up, room=int(frames * FRAME_BYTES), code=code)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.stdout.strip() == str(ROWS * PARTS), done.stderr


def test_working_memory_is_small_beside_the_frame(folder):
    csv, parquet = folder / "t.csv", folder / "t.parquet"
    calls = [
        (read_csv, [csv], {}),
        (read_parquet, [], {"path": parquet, "filters": [("c0", ">", 1)]}),
        (read_many, [[parquet] * 100, pd.read_parquet], {"ignore_index": True}),
        (read_many, [[csv]], {"reader": read_csv}),
        (chunks, [csv], {"rows": 50_000, "reader": pd.read_csv}),
        (chunks, [parquet], {}),
    ]
    for call in calls:
        assert 10**6 < working_memory(*call) < 200 * 10**6, call


def test_working_memory_knows_what_goes_to_pandas(folder):
    assert working_memory(read_csv, [folder / "t.csv"], {"engine": "pyarrow"}) is None
    assert working_memory(read_parquet, ["s3://bucket/t.parquet"], {}) is None
    assert working_memory(read_parquet, [folder / "t.csv"], {}) is None
    assert working_memory(chunks, [folder / "t.csv"], {"reader": pd.read_excel}) is None
    assert working_memory(read_many, [["a"], len], {}) == 0
    assert reads_part_by_part(pd.read_csv, {"engine": "pyarrow"})
    assert reads_part_by_part(pd.read_json, {})
    assert not reads_part_by_part(pd.read_json, {"lines": True})
    assert not reads_part_by_part(read_parquet, {})


def test_equal_strings_are_one_object(tmp_path):
    words = pd.Series([f"word {k % 70_000}" for k in range(280_000)], dtype=object)
    pd.DataFrame({"w": words}).to_parquet(path := tmp_path / "t.parquet")
    want, got = pd.read_parquet(path), read_parquet(path)
    pd.testing.assert_frame_equal(got, want)
    if got["w"].dtype == object:  # as in pandas 2
        assert len(set(map(id, got["w"]))) < 80_000
