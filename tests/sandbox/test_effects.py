"""Each side effect, tried on the test's own files, listeners and processes."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
from multiprocessing import shared_memory

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from memguard.sandbox import (
    Blocked,
    available,
    discarded_writes,
    run_contained,
    run_nested,
)

pytestmark = pytest.mark.skipif(not available(), reason="needs seccomp")

CAPS = {"seconds": 60, "memory": 500 * 10**6}
READS_BACK = "it reads a file that the cell writes"
NETWORK = "it uses the network"
IMPORTS = """
import asyncio, ctypes, gzip, io, multiprocessing, os, pathlib, pickle, shutil, socket, sqlite3
import subprocess, sys, tarfile, tempfile, urllib.request, zipfile
"""
C = ctypes.CDLL(None, use_errno=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, whose files no test may change."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_text("precious")
    (tmp_path / "empty").mkdir()
    return tmp_path


def snapshot(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in [folder, *folder.rglob("*")]
    }


@pytest.fixture(params=["child", "grandchild"])
def cell(request, folder):
    """Runs code, checks that no file changed, and gives its `result` or what it raised."""

    def run(code, **names):
        names.update(np=np, pd=pd, pa=pa, C=C, written=discarded_writes)
        names["df"] = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
        exec(IMPORTS, names)

        def work(send):
            try:
                exec(code, names)
                send(names.get("result"))
            except Blocked as blocked:
                send(blocked.reason)
            except (OSError, sqlite3.Error) as error:
                send(type(error))

        before = snapshot(folder)
        if request.param == "child":
            ending = run_contained(work, **CAPS)
        else:
            [ending] = run_contained(lambda send: send(run_nested(work, **CAPS)), **CAPS).messages
        assert snapshot(folder) == before
        assert ending.how == "finished", ending.detail
        return ending.messages[0]

    return run


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("with open('old.txt', 'w') as f: f.write('x'); f.flush(); os.fsync(f)", "old.txt"),
        ("io.open('old.txt', 'ab', 0).write(b'x')", "old.txt"),
        ("with open('old.txt', 'r+') as f: assert f.read() == 'precious'; f.write('x')", "old.txt"),
        ("os.write(os.open('new', os.O_WRONLY | os.O_CREAT), b'x')", "new"),
        ("os.write(os.open('old.txt', os.O_RDWR), b'x')", "old.txt"),
        ("pathlib.Path('new').write_text('x'); os.path.getsize('new')", "new"),
        ("pathlib.Path('old.txt').rename('new')", "new"),
        ("os.truncate('old.txt', 0)", "old.txt"),
        ("shutil.copy2('old.txt', 'empty')", "empty/old.txt"),
        ("os.makedirs('a/b'); df.to_csv('a/b/new.csv.gz')", "a/b/new.csv.gz"),
        ("pathlib.Path('a/b').mkdir(parents=True); df.to_parquet('a/b/new')", "a/b/new"),
        ("df.to_parquet('new', partition_cols=['b'])", "new"),
        ("import pyarrow.parquet as pq; pq.write_table(pa.table(df), 'old.txt')", "old.txt"),
        ("import pyarrow.csv; pyarrow.csv.write_csv(pa.table(df), 'new')", "new"),
        ("df.to_feather('new'); df.to_pickle('new'); df.to_json('new')", "new"),
        ("np.save('new.npy', np.ones(10**5))", "new.npy"),
        ("np.savez('new.npz', np.ones(10**5), np.ones(3))", "new.npz"),
        ("with tarfile.open('new.tar', 'w') as t: t.add('old.txt')", "new.tar"),
        ("m = np.memmap('new', 'u1', 'w+', shape=10**9); m[5] = 1; m.flush()", "new"),
    ],
)
def test_a_write_seems_to_succeed_and_is_recorded(cell, folder, code, path):
    assert cell(code + "\nresult = written()") == {str(folder / path)}


@pytest.mark.parametrize(
    "code",
    [
        "os.remove('old.txt'); os.rmdir('empty'); shutil.rmtree('.')",
        "p = pathlib.Path('old.txt'); p.chmod(0); p.touch(); p.unlink()",
        "with tempfile.TemporaryDirectory(dir='.') as d: df.to_csv(d + '/x')",
        "with tempfile.NamedTemporaryFile(dir='.') as f: f.write(b'x')",
        "with tempfile.TemporaryFile(dir='.') as f: f.write(b'x')",
        "m = np.memmap('old.txt'); m[0] = 7; m.flush(); assert m[0] == 7; np.memmap('old.txt')",
        "open(os.devnull, 'w').write('x'); open(os.devnull).read()",
        "asyncio.run(asyncio.sleep(0)); asyncio.run(asyncio.to_thread(int))",
        "import multiprocessing.pool as p; assert p.ThreadPool(2).map(abs, [-1]) == [1]",
        "assert C.unlink(b'old.txt') == C.rmdir(b'empty') == 0",
        "import platform; platform.architecture()",
    ],
)
def test_harmless_code_runs_to_its_end(cell, code):
    assert cell(code + "\nresult = 'done'") == "done"


@pytest.mark.parametrize(
    "code",
    [
        "open('old.txt', 'w').close(); open('./empty/../old.txt').read()",
        "df.to_csv('new.csv'); pd.read_csv('new.csv')",
        "df.to_parquet('new'); pd.read_parquet('new')",
        "df.to_parquet('new', partition_cols=['b']); pd.read_parquet('new')",
        "f = tempfile.TemporaryFile(dir='.'); f.write(b'x'); f.seek(0); f.read()",
        "os.mkdir('out'); df.to_csv('out/1.csv'); list(pathlib.Path('out').glob('*'))",
    ],
)
def test_reading_back_is_blocked(cell, code):
    assert cell(code) == READS_BACK


@pytest.mark.parametrize(
    "call",
    [
        "open(b'old.txt', os.O_WRONLY)",
        "open(b'old.txt', os.O_RDONLY | os.O_TRUNC)",
        "creat(b'new', 0o600)",
        "truncate(b'old.txt', 0)",
        "rename(b'old.txt', b'new')",
        "chmod(b'old.txt', 0)",
        "fchmod(os.open('old.txt', 0), 0)",
        "utime(b'old.txt', None)",
        "mkdir(b'new', 0o700)",
        "symlink(b'old.txt', b'new')",
    ],
)
def test_native_code_meets_the_wall(cell, call):
    assert cell(f"result = C.{call}, ctypes.get_errno()") == (-1, errno.EROFS)


def test_inherited_files_keep_their_position_content_and_buffers(cell, folder):
    with open("old.txt", "rb", 0) as read, open("old.txt", "r+b", 0) as both:
        read.seek(3)
        with open("log", "w") as log:
            log.write("once")
            code = "log.write('more'); log.flush(); result = read.read(), both.read(3)"
            assert cell(code, read=read, both=both, log=log) == (b"cious", b"pre")
            assert cell("both.write(b'x')", both=both) is OSError
        assert (read.tell(), both.tell()) == (3, 0)
    assert (folder / "log").read_text() == "once"


def test_a_named_pipe_keeps_its_data(cell, tmp_path_factory):
    os.mkfifo(path := tmp_path_factory.mktemp("pipes") / "rows")
    with open(path, "r+b", 0) as pipe:
        pipe.write(b"1,2\n")
        assert cell("np.fromfile(path, 'u1', 4)", path=path) == "it reads from a pipe"
        assert pipe.read(4) == b"1,2\n"


def test_a_grandchild_does_not_move_the_childs_files():
    def work(send):
        for _ in range(2):
            send(run_nested(lambda send: send(file.read()), **CAPS).messages)

    with open("old.txt") as file:
        assert run_contained(work, **CAPS).messages == [["precious"]] * 2


def test_writes_to_shared_memory_succeed_and_stay_in_the_child(cell):
    named = shared_memory.SharedMemory(create=True, size=8)
    with tempfile.TemporaryFile() as deleted:
        deleted.truncate(8)
        maps = [np.memmap("old.txt"), mmap.mmap(-1, 8), mmap.mmap(deleted.fileno(), 8), named.buf]
        maps.append(multiprocessing.RawArray("B", 8))
    try:
        for shared in maps:
            shared[0] = shared[1] = 1
        code = "for m in maps: m[0] = 7\nresult = [(m[0], m[1]) for m in maps]"
        assert cell(code, maps=maps) == [(7, 1)] * 5
        assert [shared[0] for shared in maps] == [1] * 5
    finally:
        named.close()
        named.unlink()


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_is_readable_and_unchanged(cell, journal):
    with contextlib.closing(sqlite3.connect("db")) as db:
        db.executescript(f"pragma journal_mode={journal}; create table t as select 1 as a")
        for connection in ("db", "sqlite3.connect('db')"):
            assert cell(f"result = pd.read_sql('select * from t', {connection}).size", db=db) == 1
            write = f"c = {connection}; c.execute('delete from t'); c.commit()"
            assert cell(write, db=db) is sqlite3.OperationalError
        assert db.execute("select * from t").fetchall() == [(1,)]


def test_the_parents_locks_stay_and_the_child_takes_none():
    def work(send):
        fcntl.flock(file, fcntl.LOCK_UN)
        cursor = db.execute("select * from t")
        cursor.fetchone()
        send([line for line in open("/proc/locks") if f" {os.getpid()} " in line])  # noqa: SIM115

    with contextlib.closing(sqlite3.connect("db")) as db, open("old.txt") as file:
        db.executescript("create table t as values (1), (2), (3)")
        fcntl.flock(file, fcntl.LOCK_EX)
        assert run_contained(work, **CAPS).messages == [[]]
        with open("old.txt") as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_finalizers_and_exit_handlers_have_no_effect(cell, folder):
    held = [tempfile.TemporaryDirectory(dir=folder)]
    code = "import atexit, gc; atexit.register(C.mkdir, b'new', 0); held.clear(); gc.collect()"
    assert cell(code, held=held) is None
    held[0].cleanup()


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("socket.create_connection(address)", NETWORK),
        ("urllib.request.urlopen('http://%s:%d' % address)", NETWORK),
        ("socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b'x', address)", NETWORK),
        ("client.sendall(b'x')", NETWORK),
        ("client.recv(1)", NETWORK),
        ("client.shutdown(socket.SHUT_RDWR)", OSError),
        ("result = C.write(client.fileno(), b'x', 1)", 1),
        ("result = C.socket(socket.AF_INET, socket.SOCK_STREAM, 0)", -1),
    ],
)
def test_nothing_reaches_a_listener(cell, code, outcome):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address) as client, server.accept()[0] as peer:
            peer.send(b"for the parent")
            assert cell(code, address=address, client=client) == outcome
            client.send(b"first")
            assert (peer.recv(99), client.recv(99)) == (b"first", b"for the parent")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_native_code_cannot_connect_to_a_unix_socket(cell):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("s")
        server.listen()
        code = r"result = C.connect(C.socket(1, 1, 0), b'\1\0s\0', 4), ctypes.get_errno()"
        assert cell(code) == (-1, errno.EPERM)


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("subprocess.run(['touch', 'new'])", "it starts another program"),
        ("try: os.system('touch new')\nexcept Exception: pass", "it starts another program"),
        ("os.fork()", "it starts other processes"),
        ("multiprocessing.Pool(1)", "it starts other processes"),
        ("multiprocessing.get_context('spawn').Pool(1)", "it starts other processes"),
        ("import concurrent.futures as f; f.ProcessPoolExecutor().submit(int)", "it starts other"),
        ("result = f\"failed: {C.system(b'touch new') != 0}\"", "failed: True"),
        ("sys.stdin.read()", "it asks for input"),
    ],
)
def test_no_program_or_process_starts(cell, code, outcome):
    assert cell(code).startswith(outcome)


def test_another_process_gets_no_signal(cell):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert cell("other.terminate()", other=other) is None  # It takes it for ended.
        assert cell("os.kill(other.pid, 15)", other=other) == "it signals another process"
        assert cell("result = C.kill(other.pid, 15)", other=other) == -1
        assert cell("other.stdin.close()", other=other) is None
    assert other.returncode == 0


def test_an_import_may_probe_and_leaves_no_bytecode(cell, folder, monkeypatch):
    (folder / "prober.py").write_text(
        "import socket, subprocess\nfailed = 0\n"
        "for probe in (socket.socket, lambda: subprocess.run(['true'])):\n"
        "    try: probe()\n    except OSError: failed += 1\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert cell("from prober import failed as result") == 2


def test_nothing_is_printed(cell, capfd):
    code = "print(1); print(2, file=sys.stderr); sys.__stdout__.write('3'); C.write(2, b'4', 1)"
    assert cell(code + "; sys.stdout.flush(); sys.stdout.buffer.write(b'5')") is None
    assert capfd.readouterr() == ("", "")
