"""Pickles, JSON and XML that are read in part."""

import json
import pickle
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest

from memguard.sources import Unsized, json_documents, xml_text
from memguard.sources.documents import Effort
from memguard.sources.text import from_bytes
from memguard.sources.unpickling import unpickle

ROWS = 60_500
TEXTS = [f'a "text" \\ [{row}, {{é' for row in range(ROWS)]


def effort(late=False):
    return Effort(2_000, 50_000_000, lambda: late, lambda: None, {})


def unpickled(path, late=False):
    return unpickle(str(path), 0, path.stat().st_size, effort(late))


def real_length(part, document):
    return len(part) + document.cut[id(part)][1]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_what_follows_a_long_list_is_unpickled_as_it_was(tmp_path, protocol):
    shared = ["shared"]
    value = {"texts": TEXTS, "ids": dict.fromkeys(TEXTS, 1), "first": shared, "second": shared}
    (path := tmp_path / "t.pkl").write_bytes(pickle.dumps(value, protocol))
    document = unpickled(path)
    found = document.value
    assert len(found["texts"]) < ROWS / 10
    assert set(found["texts"]) < set(TEXTS)
    assert real_length(found["texts"], document) == ROWS
    assert found["first"] is found["second"]
    assert (found["first"], document.end) == (shared, path.stat().st_size)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_in_a_pickle_are_mapped(tmp_path, protocol):
    array = np.asfortranarray(np.arange(60_000.0).reshape(-1, 3))
    (path := tmp_path / "t.pkl").write_bytes(pickle.dumps((array, array, b"x" * 9000), protocol))
    first, second, data = unpickled(path).value
    np.testing.assert_array_equal(first, array, strict=True)
    assert first is second
    assert not first.flags.writeable
    assert data == b"x" * 9000


def test_each_column_of_objects_keeps_to_its_own_values(tmp_path):
    frame = pd.DataFrame({"text": TEXTS, "number": range(1000, ROWS + 1000)}, dtype=object)
    frame.assign(x=1.5).to_pickle(path := tmp_path / "t.pkl")
    found = unpickled(path).value
    assert (found.shape, list(found)) == ((ROWS, 3), ["text", "number", "x"])
    assert (set(map(type, found.text)), set(map(type, found.number))) == ({str}, {int})


def test_a_list_whose_end_is_not_found_in_time_is_not_guessed_at(tmp_path):
    (path := tmp_path / "t.pkl").write_bytes(pickle.dumps((TEXTS, [1])))
    with pytest.raises(Unsized, match="too many"):
        unpickled(path, late=True)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_object_keeps_its_keys_and_the_lengths_of_its_parts(indent):
    value = {"a": {"texts": TEXTS}, "few": [1], "by_text": {text: [1, 2] for text in TEXTS}, "z": 1}
    document = json_documents.parse(from_bytes(json.dumps(value, indent=indent).encode()), effort())
    found = document.value
    assert (list(found), found["few"], found["z"]) == (list(value), [1], 1)
    for part in (found["a"]["texts"], found["by_text"]):
        assert len(part) == len(set(part) & set(TEXTS)) < ROWS / 10
        assert real_length(part, document) == ROWS


def test_the_first_records_of_an_xml_text_are_well_formed():
    rows = "".join(f'<row id="{row:06}"><rowid>1</rowid></row>' for row in range(ROWS))
    text = from_bytes(f"<a><about/><rows>{rows}</rows></a>".encode())
    data, records = xml_text.first_records(text, 300_000)
    assert len(data) == pytest.approx(300_000, rel=0.01)
    assert len(ET.fromstring(data).find("rows")) == pytest.approx(records, rel=0.01)
