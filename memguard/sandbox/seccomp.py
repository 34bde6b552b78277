"""A seccomp filter that fails the system calls which reach outside the process."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import signal
import struct
import threading
from collections.abc import Mapping

from memguard.sandbox import libc
from memguard.sandbox.syscalls import FIRST_UNKNOWN, Architecture, this_architecture

# Classic BPF: (operation, jump if true, jump if false, operand).
Instruction = tuple[int, int, int, int]
Rule = list[Instruction]
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW: Rule = [(_RETURN, 0, 0, 0x7FFF0000)]

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_ALL_THREADS, _NO_SPECULATION_PENALTY = 1, 4
_CLONE_VFORK, _CLONE_THREAD = 0x4000, 0x10000
_SET_LOCK = (6, 7, 37, 38)  # F_SETLK, F_SETLKW and their open-file forms
_HARMLESS_IOCTLS = (0x541B, 0x5421, 0x5450, 0x5451)  # FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_AF_UNIX = 1

_CHANGE_FILES = """
    creat truncate ftruncate fallocate rename renameat renameat2 mkdir mkdirat link linkat
    symlink symlinkat mknod mknodat chmod fchmod fchmodat chown fchown lchown
    fchownat utime utimes futimesat utimensat setxattr lsetxattr fsetxattr removexattr
    lremovexattr fremovexattr open_by_handle_at mount umount2
"""
_REACH_OUT = """
    connect bind listen sendmsg sendmmsg execve execveat fork vfork setsid setpgid tkill
    rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal pidfd_getfd ptrace process_vm_writev
    shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open
    mq_unlink
"""
# A filter can't see the arguments of the first three, and callers fall back to the older calls.
# A memfd would be memory that no cap counts.
_ABSENT = "clone3 openat2 io_uring_setup memfd_create"
# Locks would hold up other processes, a sink can't be synced, and cleanup code expects to succeed.
_PRETEND = "flock fsync fdatasync unlink unlinkat rmdir"


def _fail(code: int) -> Rule:
    """Skip the call and give this errno; 0 reports success."""
    return [(_RETURN, 0, 0, 0x00050000 | code)]


def _when(argument: int, test: int, value: int, then: Rule, *, high_word: bool = False) -> Rule:
    offset = _ARGUMENTS + 8 * argument + 4 * high_word
    return [(_LOAD, 0, 0, offset), (test, 0, len(then), value), *then]


def _when_among(argument: int, values: tuple[int, ...], then: Rule) -> Rule:
    return [step for value in values for step in _when(argument, _IF_EQUAL, value, then)]


def _process_rules(*, may_fork: bool) -> dict[str, Rule]:
    denied, me = _fail(errno.EPERM), os.getpid()
    clone = _when(0, _IF_ANY_BIT, _CLONE_THREAD, _ALLOW)
    kill = _when(1, _IF_EQUAL, 0, _ALLOW) + _when(0, _IF_EQUAL, me, _ALLOW)
    tgkill = _when(0, _IF_EQUAL, me, _ALLOW)
    if may_fork:
        # A plain fork stays behind this filter and in this process group, which pid 0 addresses.
        clone += _when(0, _IF_ANY_BIT, _CLONE_VFORK, denied) + _ALLOW
        kill += _when(0, _IF_EQUAL, 0, _ALLOW)
        tgkill += _when(2, _IF_EQUAL, signal.SIGABRT, _ALLOW)  # abort() in that fork
    return {"clone": clone + denied, "kill": kill + denied, "tgkill": tgkill + denied}


def _outside_rules() -> dict[str, Rule]:
    denied, read_only = _fail(errno.EPERM), _fail(errno.EROFS)
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    with_address = _when(4, _IF_AT_LEAST, 1, denied)
    with_address += _when(4, _IF_AT_LEAST, 1, denied, high_word=True)
    return {
        "open": _when(1, _IF_ANY_BIT, writing, read_only) + _ALLOW,
        "openat": _when(2, _IF_ANY_BIT, writing, read_only) + _ALLOW,
        "fcntl": _when_among(1, _SET_LOCK, _fail(0)) + _ALLOW,
        "ioctl": _when_among(1, _HARMLESS_IOCTLS, _ALLOW) + _fail(errno.ENOTTY),
        # asyncio talks to itself over a pair of Unix sockets.
        "socket": _when(0, _IF_EQUAL, _AF_UNIX, _ALLOW) + denied,
        "sendto": with_address + _ALLOW,
        "prlimit64": _when(0, _IF_EQUAL, 0, _ALLOW) + denied,
        "setpriority": _when(1, _IF_EQUAL, 0, _ALLOW) + denied,
        **dict.fromkeys(_CHANGE_FILES.split(), read_only),
        **dict.fromkeys(_REACH_OUT.split(), denied),
        **dict.fromkeys(_ABSENT.split(), _fail(errno.ENOSYS)),
        **dict.fromkeys(_PRETEND.split(), _fail(0)),
    }


def _assemble(rules: Mapping[str, Rule], architecture: Architecture, *, closed: bool) -> bytes:
    """A ``closed`` filter also fails other ABIs, and calls newer than the table."""
    absent = _fail(errno.ENOSYS) if closed else _ALLOW
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture.audit_id), *absent]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, FIRST_UNKNOWN), *absent]
    for name, rule in rules.items():
        if (number := architecture.numbers[name]) is not None:
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return b"".join(struct.pack("=HBBI", *step) for step in program + _ALLOW)


def _install(code: bytes, architecture: Architecture, flags: int) -> None:
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)
    try:
        if libc.call("syscall", architecture.numbers["seccomp"], 1, flags, program) == 0:
            return
    except OSError:
        pass  # Old kernels and gVisor don't know the flags.
    libc.prctl(_PR_SET_SECCOMP, 2, program)


@functools.cache
def _outside_filter(architecture: Architecture) -> bytes:
    return _assemble(_outside_rules(), architecture, closed=True)


def seal(*, nested: bool, may_fork: bool) -> None:
    """Put this process behind the filter for good. A nested child inherits most of it."""
    architecture = this_architecture()
    if architecture is None:
        raise OSError(errno.ENOSYS, "there is no seccomp filter for this platform")
    flags = _ALL_THREADS | _NO_SPECULATION_PENALTY
    if not nested:
        _install(_outside_filter(architecture), architecture, flags)
    processes = _assemble(_process_rules(may_fork=may_fork), architecture, closed=False)
    _install(processes, architecture, flags)


@functools.cache
def available() -> bool:
    """Whether a child can be sealed here."""
    architecture = this_architecture()
    if architecture is None or not os.path.isdir("/proc/self/fd"):
        return False
    no_process, answers = 2**31 - 1, []

    def probe() -> None:
        # A filter belongs to its thread, and this one ends with it: far cheaper than a fork.
        rules = {"getsid": _when(0, _IF_EQUAL, no_process, _fail(errno.EDOM)) + _ALLOW}
        try:
            code = _assemble(rules, architecture, closed=False)
            _install(code, architecture, _NO_SPECULATION_PENALTY)
            os.getsid(no_process)
        except OSError as error:
            answers.append(error.errno)

    thread = threading.Thread(target=probe, name="memguard-seccomp-probe")
    thread.start()
    thread.join()
    if answers != [errno.EDOM]:
        return False
    _outside_filter(architecture)  # Assembled once here, and not in every child.
    return True
