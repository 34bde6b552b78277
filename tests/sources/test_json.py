import json
import tracemalloc

import pandas as pd
import pytest
from sources.reads import assert_rows_are_real, assert_stands_for, describe, trips

from memguard.sources import Unsized

ROWS = 12_000


def traced_load(path):
    tracemalloc.start()
    try:
        return json.loads(path.read_text()), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"nrows": 900}, {"engine": "pyarrow"}], ids=str)
def test_lines(tmp_path, options):
    trips(ROWS).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    real = pd.read_json(tmp_path / "t.jsonl", lines=True, **options)
    load = describe(pd.read_json, tmp_path / "t.jsonl", lines=True, **options)
    assert_rows_are_real(assert_stands_for(load, real), real)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_records_as_a_frame(tmp_path, indent):
    trips(ROWS).to_json(tmp_path / "t.json", orient="records", indent=indent)
    real = pd.read_json(tmp_path / "t.json")
    sample = assert_stands_for(describe(pd.read_json, tmp_path / "t.json"), real)
    assert_rows_are_real(sample, real)
    assert sample["id"].max() > 0.9 * ROWS


@pytest.mark.parametrize(
    "item",
    [
        lambda k: {"id": k, "text": 'é}, {"id": 1}', "parts": [{"id": 0}, {"id": 1}, {"id": 2}]},
        lambda k: [k, k / 7, "some text"],
    ],
)
def test_a_list_is_sampled_by_whole_items(tmp_path, item):
    items = [item(k) for k in range(ROWS, 2 * ROWS)]
    (tmp_path / "t.json").write_text(json.dumps(items, ensure_ascii=False), "utf-8")
    with open(tmp_path / "t.json", encoding="utf-8") as file:
        load = describe(json.load, file)
        sample = load.sample(300)
        assert file.tell() == 0
    assert abs(load.rows - ROWS) <= load.rows_error * ROWS
    assert len(sample) == 300
    assert set(map(str, sample)) <= set(map(str, items))
    assert load.result_bytes(sample) == pytest.approx(traced_load(tmp_path / "t.json")[1], rel=0.2)


def test_a_small_file_is_read(tmp_path):
    (tmp_path / "t.json").write_text('{"rate": 0.1, "names": ["a"]}')
    with open(tmp_path / "t.json") as file:
        assert describe(json.load, file).sample(1) == json.load(file)


def test_a_large_object_has_a_size_but_no_sample(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"data": trips(ROWS).to_dict("records")}))
    with open(tmp_path / "t.json") as file:
        load = describe(json.load, file)
    assert not load.has_sample
    assert load.result_bytes(None) == pytest.approx(traced_load(tmp_path / "t.json")[1], rel=0.25)
    with pytest.raises(Unsized, match="no rows"):
        load.sample(10)
