"""Turns forbidden acts in Python into ``Blocked``, with words for the card."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

from memguard.sandbox import inherited
from memguard.sandbox.outcomes import Blocked, Work
from memguard.sandbox.patching import loaded, replace, when_imported

NETWORK = "it uses the network"
PROGRAM = "it starts another program"
PROCESS = "it starts other processes"
SIGNAL = "it signals another process"
INPUT = "it asks for input"

_REASONS = {
    NETWORK: """socket.connect socket.bind socket.sendto socket.sendmsg socket.getaddrinfo
        socket.gethostbyname socket.gethostbyaddr socket.getnameinfo""",
    PROGRAM: """subprocess.Popen os.system os.exec os.posix_spawn os.spawn os.forkpty pty.spawn
        os.startfile _winapi.CreateProcess""",
    PROCESS: "os.fork",
    SIGNAL: "os.killpg _winapi.TerminateProcess",
}
# Python's own changes outside the process, for code that gets past the stand-ins in ``writes``.
_CHANGES = """os.remove os.rename os.mkdir os.rmdir os.truncate os.chmod os.chown os.chflags os.link
    os.symlink os.utime os.setxattr os.removexattr os.lockf fcntl.flock fcntl.lockf msvcrt.locking
    _winapi.CreateFile _winapi.CreateJunction _winapi.CreateNamedPipe winreg.CreateKey
    winreg.DeleteKey winreg.DeleteValue winreg.LoadKey winreg.SaveKey winreg.SetValue"""
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Code that asks a program or a socket about the machine, and does without on an OSError.
_PROBING_MODULES = {
    "importlib._bootstrap",
    "_frozen_importlib",
    "ctypes.util",
    "platform",
    "uuid",
    "matplotlib.font_manager",
    "joblib.externals.loky.backend.context",
}

_listeners: dict[str, list[Callable[..., object]]] = {}
_acting = False


def run_work(work: Work, send: Callable[[object], None]) -> None:
    """Its frame marks where the work's stack begins."""
    work(send)


def refuse(reason: str) -> NoReturn:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not run_work.__code__:
        if frame.f_globals.get("__name__") in _PROBING_MODULES:
            raise PermissionError(errno.EPERM, f"not in a rehearsal: {reason}")
        frame = frame.f_back
    raise Blocked(reason)


@contextlib.contextmanager
def own_act() -> Iterator[None]:
    """Let the containment's own fork or signal through."""
    global _acting
    _acting = True
    try:
        yield
    finally:
        _acting = False


def _refuser(reason: str) -> Callable[..., None]:
    def refused(*_: object, **__: object) -> None:
        if not _acting:
            refuse(reason)

    return refused


def listen(listeners: Mapping[str, Callable[..., object]]) -> None:
    """Call each function with the arguments of the audit event that it is listed under."""
    if not _listeners:
        sys.addaudithook(_on_event)
    for event, listener in listeners.items():
        _listeners.setdefault(event, []).append(listener)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    """It sees every ``id()`` call, so it does as little as it can."""
    if event in _listeners:
        for listener in _listeners[event]:
            listener(*arguments)


def refuse_changes() -> None:
    """Fail what would change a file through Python, as a seccomp filter would."""
    listen({"open": _on_open, **dict.fromkeys(_CHANGES.split(), _read_only)})


def _on_open(path: object, _: object, flags: int) -> None:
    if flags & WRITING and not isinstance(path, int):
        _read_only()


def _read_only(*_: object) -> NoReturn:
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


class _NoInput(io.TextIOBase):
    """A standard input that refuses to be read."""

    def read(self, size: int | None = -1, /) -> str:
        refuse(INPUT)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        refuse(INPUT)

    def fileno(self) -> int:
        return 0

    @property
    def buffer(self) -> _NoInput:
        return self


def refuse_input() -> None:
    ask = _refuser(INPUT)
    replace(sys, stdin=_NoInput(), __stdin__=_NoInput())
    replace(builtins, input=ask)
    replace(sys.modules.get("getpass"), getpass=ask)
    replace(loaded("ipykernel.kernelbase", "Kernel"), raw_input=ask, _input_request=ask)


def refuse_reaching_out() -> None:
    for reason, events in _REASONS.items():
        listen(dict.fromkeys(events.split(), _refuser(reason)))
    listen({"socket.__new__": _on_new_socket, "os.kill": _on_kill})
    # These raise no audit event.
    replace(sys.modules.get("_posixsubprocess"), fork_exec=_refuser(PROCESS))
    start = _refuser(PROCESS)
    when_imported("multiprocessing.process", lambda it: replace(it.BaseProcess, start=start))
    for name in ("send", "sendall", "recv", "recv_into"):
        replace(socket.socket, **{name: _unless_inherited(getattr(socket.socket, name))})
    if secure_socket := loaded("ssl", "SSLSocket"):
        for name in ("send", "read"):
            replace(secure_socket, **{name: _unless_inherited(getattr(secure_socket, name))})
    network = _refuser(NETWORK)
    replace(loaded("zmq.sugar.socket", "Socket"), send=network, recv=network, connect=network)


def _on_new_socket(_: object, family: int, *__: object) -> None:
    if family != getattr(socket, "AF_UNIX", None):
        refuse(NETWORK)


def _on_kill(pid: int, number: int) -> None:
    # On Windows even 0 is a signal.
    if (number or sys.platform == "win32") and pid != os.getpid() and not _acting:
        refuse(SIGNAL)


def _unless_inherited(method: Callable[..., object]) -> Callable[..., object]:
    def checked(self: socket.socket, *arguments: object, **options: object) -> object:
        if inherited.was_socket(self.fileno()):
            refuse(NETWORK)
        return method(self, *arguments, **options)

    return checked
