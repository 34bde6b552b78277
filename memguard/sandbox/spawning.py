"""The parent's side of a spawned child: start it, give it work, hold it to its caps and end it."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from memguard.host.forks import held_by
from memguard.sandbox import caps, child, cutoff, spawned_child
from memguard.sandbox.channel import Kind, Receiver, Sender
from memguard.sandbox.outcomes import ChildEnding, How, Work
from memguard.sizes import format_size

_POLL_SECONDS = 0.002
_START_SECONDS = 30
_EXIT_SECONDS = 2
# The first argument is the folder of this very memguard, which may not be the installed one.
_BOOTSTRAP = f"""
import sys
sys.path[:] = sys.argv[2:]
import __future__, importlib, typing
sys.path.insert(0, sys.argv[1])
import memguard
del sys.path[0]
from {spawned_child.__name__} import serve
serve()
"""
# The second is Windows' status for an abort.
_ABORTED = (-signal.SIGABRT, 0xC0000409)


class SpawnedChild:
    """A new Python process, contained, that does one piece of work after another.

    It may hold ``memory`` bytes in all. ``sealed`` puts it behind the seccomp filter. Without that,
    native code that may write is kept out of it, unless ``any_native_code`` is set. It starts when
    it is first needed, and again after any work that didn't finish.
    """

    def __init__(self, *, memory: int, sealed: bool, any_native_code: bool = False) -> None:
        self._setup = spawned_child.Setup(memory, sealed, any_native_code, os.getpid())
        self._process: subprocess.Popen[bytes] | None = None
        self._frames: queue.SimpleQueue[tuple[Kind, Any] | None] = queue.SimpleQueue()
        self._reader: threading.Thread | None = None
        # 0 until it is ready.
        self._pid = 0

    def run(
        self,
        work: Work,
        *,
        seconds: float,
        memory: int,
        answer: Callable[[Any], object] = lambda _: None,
    ) -> ChildEnding:
        """Call ``work(send)``, which is pickled, in the child. ``answer`` replies to its ``ask``.

        ``memory`` is what the work expects to add once it has called ``allow_memory``.
        """
        messages: list[object] = []
        outcome: tuple[How, str] | None = None
        try:
            try:
                self._start()
            except (OSError, MemoryError, RuntimeError, ValueError) as error:
                return ChildEnding([], "crashed", f"it could not be started: {error}")
            outcome = self._await_ready()
            if outcome is None:
                self._send((work, memory))
                outcome = self._watch(seconds, messages, answer)
            return ChildEnding(messages, *outcome)
        finally:
            if outcome is None or outcome[0] != "finished":
                self.close()

    def _start(self) -> None:
        if self._process:
            return
        # Nothing from the user's own folder may run before the child is contained.
        paths = [path for path in sys.path if os.path.abspath(path) != os.getcwd()]
        package = sys.modules[__name__.partition(".")[0]].__path__[0]
        program, environment = sys.executable, {**os.environ, **caps.ONE_THREAD, **caps.HEADLESS}
        if sys.platform == "win32" and (real := vars(sys)["_base_executable"]) != program:
            # A virtual environment's python.exe only starts the real one, which would keep its
            # files open for a moment after `close`. multiprocessing gets round it in the same way.
            program, environment["__PYVENV_LAUNCHER__"] = real, program
        self._process = subprocess.Popen(
            [program, "-c", _BOOTSTRAP, os.path.dirname(package), *map(str, paths)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._frames = queue.SimpleQueue()
        # A thread, because Windows can't wait on a pipe for a limited time.
        reader = threading.Thread(
            target=_read, args=(self._process, self._frames), name="memguard-rehearsal", daemon=True
        )
        reader.start()
        self._reader = reader
        self._send((self._setup, [*map(str, sys.path)]))

    def close(self) -> None:
        """End the process, if there is one."""
        process, reader = self._process, self._reader
        self._process, self._reader, self._pid = None, None, 0
        if process is None:
            return
        with process:
            process.kill()
            if reader:
                reader.join(_EXIT_SECONDS)

    def _send(self, value: object) -> None:
        assert self._process and self._process.stdin
        # Its death shows where its output ends.
        with contextlib.suppress(OSError):
            Sender(self._process.stdin.fileno()).send(Kind.MESSAGE, value)

    def _await_ready(self) -> tuple[How, str] | None:
        if self._pid:
            return None
        began = time.monotonic()
        try:
            frame = self._frames.get(timeout=_START_SECONDS)
        except queue.Empty:
            return "crashed", f"it took more than {_START_SECONDS} s to start"
        cutoff.allow_for_imports(time.monotonic() - began)
        if frame is None:
            return self._death()
        if frame[0] is Kind.END:
            return frame[1][0], frame[1][1]
        self._pid = frame[1]
        return None

    def _watch(
        self, seconds: float, messages: list[object], answer: Callable[[Any], object]
    ) -> tuple[How, str]:
        deadline, cap = time.monotonic() + seconds, self._setup.memory
        while True:
            try:
                frame = self._frames.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > min(deadline, cutoff.moment()):
                    return "time", f"it took more than {seconds:g} s"
            else:
                if frame is None:
                    return self._death()
                kind, value = frame
                if kind is Kind.END:
                    return value[0], value[1]
                if kind is Kind.MESSAGE:
                    messages.append(value)
                elif kind is Kind.MEMORY_CAP:
                    cap = min(value, self._setup.memory)
                elif kind is Kind.QUESTION:
                    began = time.monotonic()
                    self._send(answer(value))
                    deadline += time.monotonic() - began
                else:
                    deadline += value
                    if kind is Kind.IMPORT_TIME:
                        cutoff.allow_for_imports(value)
            if held_by(self._pid) > cap:
                return "memory", f"it used more than {format_size(cap)}"

    def _death(self) -> tuple[How, str]:
        assert self._process
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "crashed", "it ended without a word"
        if code in _ABORTED:
            return "aborted", "native code aborted, which it may do when it is refused memory"
        return child.cause_of_exit(code)


def _read(
    process: subprocess.Popen[bytes], frames: queue.SimpleQueue[tuple[Kind, Any] | None]
) -> None:
    """Hand on the child's frames, and then None."""
    assert process.stdout
    try:
        # Python's start-up files may have printed something.
        for line in process.stdout:
            if line == spawned_child.GREETING:
                break
        receiver = Receiver(process.stdout.fileno())
        while not receiver.closed:
            for frame in receiver.read():
                frames.put(frame)
    except Exception as error:
        detail = f"its message could not be read: {child.describe(error)}"
        frames.put((Kind.END, ("crashed", detail)))
    frames.put(None)
