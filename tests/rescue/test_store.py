"""The folder of rescues: what it opens, and what it deletes."""

import os
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from memguard.rescue import index, store
from memguard.rescue.restoring import restore
from memguard.watch.archive import Archive, Owner
from memguard.watch.death import Damaged

SAMPLE = Path(__file__).parent / "samples" / "format_2"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMGUARD_SPILL_FOLDER", str(tmp_path))
    return Archive(str(tmp_path), Owner("a.ipynb", "first", ""))


@pytest.fixture
def sample(archive):
    folder = store.create(archive)
    for file in SAMPLE.iterdir():
        shutil.copy(file, folder)
    return Path(folder)


def restored(folder, *names):
    namespace = {}
    result = restore(index.read(str(folder)), names, namespace, namespace.__contains__, nullcontext)
    return namespace, result


def test_format_2_opens(sample):
    found, result = restored(sample)
    assert found["np"] is np and found["numbers"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.shares_memory(found["row"], found["numbers"])
    assert found["words"].tolist() == ["é", None] and found["mixed"]["log"] is found["log"]
    assert found["mixed"] == {"log": [1, 2.5, "a"], "set": {1}, "pair": (b"x", 2**70)}
    assert (list(result.unsaved), result.doubtful) == (["lock"], ["log", "mixed"])
    assert not result.unloadable and not sample.exists()


def test_a_name_is_restored_with_what_it_needs_and_the_rest_waits(sample):
    found, result = restored(sample, "mixed")
    assert list(found) == ["mixed"] and result.parted_from == {"mixed": "log"}
    assert "mixed" not in (rest := restored(sample)[0]) and rest["log"] == [1, 2.5, "a"]
    assert not sample.exists()


def test_a_missing_file_takes_only_those_that_need_it(sample):
    log = next(each for each in index.read(str(sample)).saved() if each.names == ["log"])
    os.remove(index.file_of(str(sample), log.number))
    found, result = restored(sample)
    assert "numbers" in found and not found.keys() & {"log", "mixed"}
    assert "in common with `log`, and its file can't be opened" in result.unloadable["mixed"]


def test_an_index_that_is_cut_anywhere_gives_whole_variables_or_says_so(sample):
    whole = (sample / index.FILE).read_bytes()
    counts = set()
    for length in range(0, len(whole), 7):
        (sample / index.FILE).write_bytes(whole[:length])
        try:
            counts.add(len(index.read(str(sample)).saved()))
        except Damaged as damage:
            assert "damaged" in str(damage) and not counts
    assert counts >= set(range(6))
    (sample / index.FILE).write_bytes(whole.replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(Damaged, match="newer memguard"):
        index.read(str(sample))


def test_a_rescue_is_only_its_own_notebooks(archive, sample):
    def found(*owner):
        return store.of_notebook(Archive("", Owner(*owner)), None)

    assert found("a.ipynb", "second", "") == found(None, "first", "") == [(str(sample), True)]
    assert found("b.ipynb", "second", "") == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no user ids")
def test_another_users_folder_is_neither_read_nor_written(archive, sample, monkeypatch):
    root = store.root()
    monkeypatch.setattr(store, "root", lambda: root)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert store.of_notebook(archive, str(sample)) == []
    with pytest.raises(PermissionError, match="another user"):
        store.create(archive)


def test_old_rescues_go_and_so_do_the_oldest_beyond_a_size(archive, monkeypatch):
    def make(pid, days, size):
        archive.own_name = f"{'0' * 16}-{'0' * 16}-{pid}-1"
        stamp = Path(store.create(archive), index.STAMP)
        stamp.write_bytes(bytes(size))
        os.utime(stamp, (time.time() - days * 86400,) * 2)
        return stamp

    stamps = [make(1, 0, 100), make(2, 0.5, 500), make(3, 2, 300), make(4, 3, 100), make(5, 8, 0)]
    monkeypatch.setattr(store, "MOST_BYTES", 750)
    store.prune()
    assert [stamp.exists() for stamp in stamps] == [True, True, False, True, False]
    monkeypatch.setattr(store, "MOST_BYTES", 1)
    store.prune()
    assert [stamp.exists() for stamp in stamps] == [True, True, False, False, False]
