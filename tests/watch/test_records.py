"""The records of ``%memguard why``: their format, what they are taken to mean, and their folder."""

import errno
import json
import os
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memguard.host import ceilings, endings
from memguard.views import death as deaths
from memguard.views import html, text
from memguard.watch import archive as archives
from memguard.watch import record_files
from memguard.watch.archive import Archive, Owner
from memguard.watch.death import Damaged, parse

# Written by a released version. It must stay as it is, and stay readable.
SAMPLE = json.loads((Path(__file__).parent / "samples" / "record_format_1.json").read_text())
FAR = {"limit": 64 * 10**9}


def account(record):
    return deaths.account(parse(record), which="The last kernel", restarted=False)


def ending(signal=None, status=None, oom_kills=0):
    return {"ending": {"signal": signal, "status": status, "oom_kills": oom_kills}}


def test_format_1_is_read_and_explained():
    assert text.render(deaths.line(parse(SAMPLE))) == (
        "memguard: the last kernel ran out of memory in cell [12]"
        ' (`joined = orders.merge(visits, on="day")`), with 7.7 GB of 7.8 GB used.'
        " `%memguard why` has more."
    )
    said = text.render(account({**SAMPLE, "added later": 1}))
    assert "counted a kill for lack of memory at that moment." in said
    assert "900 MB at the start, 2.1 GB at 10.2 s, 2.2 GB at 20.6 s, 4.8 GB at 31.0 s" in said
    assert "from the container, less 790 MB that other processes held" in said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (FAR, "memory"),
        ({"cell": None}, "probably memory"),
        (ending("SIGKILL"), "probably memory"),
        (ending("SIGTERM"), "probably memory"),
        (ending("SIGABRT"), "probably memory"),
        ({"ending": None}, "probably memory"),
        (ending("SIGKILL") | FAR, "killed"),
        (ending("SIGSEGV", oom_kills=1) | FAR, "crash"),
        (ending("SIGTERM") | FAR, "told to end"),
        (ending(status=0), "exited"),
        (ending() | FAR, "unknown"),
        ({"ending": None} | FAR, "unknown"),
    ],
)
def test_what_the_evidence_points_to(changes, cause):
    assert parse(SAMPLE | changes).cause == cause
    assert ("out of memory" in account(SAMPLE | changes).title) == ("memory" in cause)


def test_a_cells_text_stays_text():
    cell = {**SAMPLE["cell"], "code": "x\n'<img src=x onerror=f()>`\x1b[2J'"}
    for card in (account({**SAMPLE, "cell": cell}), deaths.line(parse({**SAMPLE, "cell": cell}))):
        assert "&lt;img src=x" in html.render(card)
        assert "<img src=x" not in html.render(card)
        assert "\x1b" not in text.render(card)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
FIELDS = [(None, name) for name in SAMPLE]
FIELDS += [(part, name) for part in ("cell", "ending") for name in SAMPLE[part]]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(FIELDS), VALUES)
def test_a_record_with_any_one_field_spoiled_is_declined_or_shown(field, value):
    (part, name), record = field, json.loads(json.dumps(SAMPLE))
    (record[part] if part else record)[name] = value
    try:
        card = account(record)
    except Damaged as damage:
        assert name in str(damage)
    else:
        assert "The last kernel" in html.render(card)


@pytest.fixture
def archive(tmp_path):
    return Archive(str(tmp_path / "records"), Owner("a.ipynb", "kernel-1.json", "/notebooks"))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "cut short"),
        (b"\xff\xfe\x00", "cut short"),
        (b"[" * 100_000, "cut short"),
        (b"[]", "'format' is missing"),
        (b" " * 300_000, "larger than any record"),
        (json.dumps({**SAMPLE, "format": 2}).encode(), "a newer memguard"),
    ],
    ids=["empty", "binary", "nested", "a list", "huge", "newer"],
)
def test_a_damaged_record_gets_its_reason(archive, content, reason):
    os.mkdir(archive.folder)
    Path(archive.own_path).write_bytes(content)
    assert reason in str(archive.latest().death)


def test_a_renamed_notebook_keeps_its_record_and_another_does_not_get_it(archive):
    record_files.write(archive.own_path, SAMPLE)
    assert Archive(archive.folder, Owner("new.ipynb", "kernel-1.json", "/notebooks")).latest()
    assert not Archive(archive.folder, Owner("b.ipynb", "kernel-2.json", "/notebooks")).latest()
    assert not Archive(archive.folder, Owner(None, "kernel-2.json", "/notebooks")).latest()


@pytest.mark.parametrize(("age", "is_dead"), [(5, False), (500, True)])
def test_a_kernel_on_another_machine_is_dead_once_its_record_stops(archive, age, is_dead):
    record_files.write(archive.own_path, SAMPLE | {"ending": None, "time": time.time() - age})
    assert bool(archive.latest()) == is_dead


def test_a_full_disk_leaves_the_earlier_record_whole(archive, monkeypatch):
    record_files.write(archive.own_path, SAMPLE)
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    real_open = os.open

    def onto_a_full_disk(path, flags, mode):
        os.close(real_open(path, flags, mode))
        return real_open("/dev/full", os.O_WRONLY)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", onto_a_full_disk)
        writer = record_files.BackgroundWriter()
        writer.put(archive.own_path, {})
        writer.wait(60)
        archive.mark_announced(archive.latest())
        assert archive.obstacle() == os.strerror(errno.ENOSPC)
    assert os.listdir(archive.folder) == [os.path.basename(archive.own_path)]
    assert archive.latest().death == parse(SAMPLE)


def test_a_folder_that_is_not_the_users_own_is_neither_read_nor_written(archive, monkeypatch):
    record_files.write(archive.own_path, SAMPLE)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert archive.latest() is None
    assert archive.obstacle() == "it belongs to another user"


def test_pruning_goes_by_age_and_size_and_spares_other_files(archive, monkeypatch):
    monkeypatch.setattr(archives, "MOST_BYTES", 3500)
    folder = Path(archive.folder)
    folder.mkdir()
    stem = f"{'a' * 16}-{'b' * 16}"

    def make(name, days):
        (folder / name).write_bytes(b" " * 1000)
        os.utime(folder / name, (time.time() - days * 86400,) * 2)
        return name

    kept = [make("notes.json", 400), make(f"{stem}-1-1.json", 1), make(f"{stem}-2-1.json", 29)]
    make(f"{stem}-3-1.json", 31)
    archive.prune()
    assert sorted(os.listdir(folder)) == sorted(kept)
    kept[2:] = [make(f"{stem}-4-1.json", 2), make(f"{stem}-5-1.json", 3)]
    make(f"{stem}-6-1.json.7.part", 5)
    archive.prune()
    assert sorted(os.listdir(folder)) == sorted(kept)


@pytest.mark.parametrize("name", ["memory.events", "memory.oom_control"])
def test_kills_are_counted_in_the_container(tmp_path, name):
    (tmp_path / name).write_text("oom_kill_disable 0\noom 9\noom_kill 7\noom_group_kill 1\n")
    assert endings.oom_kills([ceilings.Cgroup(str(tmp_path), None, "")]) == 7


def test_a_cells_first_line_is_not_passed_off_as_the_running_one():
    cell = SAMPLE["cell"] | {"code": "%%time\nimport time\nbuild()", "line": None}
    assert "(which begins `import time`)" in deaths.line(parse(SAMPLE | {"cell": cell})).summary
