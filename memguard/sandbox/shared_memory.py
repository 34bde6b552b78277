"""Give the child private memory where it asks for shared: memory maps and semaphores."""

from __future__ import annotations

import _multiprocessing
import ctypes
import mmap
import os
import sys
from typing import Any

from memguard.sandbox import caps, libc, writes
from memguard.sandbox.inherited import MAP_NORESERVE
from memguard.sandbox.patching import replace, when_imported
from memguard.sandbox.refusals import PROCESS, refuse

_real_mmap = mmap.mmap
_semaphores: list[object] = []


class _AnyMap(type):
    """Makes every real ``mmap`` an instance of its stand-in."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _real_mmap)


class _PrivateMap(mmap.mmap, metaclass=_AnyMap):
    """An ``mmap`` whose writes stay in the child, so that ``np.memmap`` changes no file."""

    def __new__(
        cls,
        fileno: int,
        length: int,
        flags: int = 1,  # MAP_SHARED
        prot: int = 3,  # PROT_READ | PROT_WRITE
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
        **options: Any,
    ) -> Any:
        create: Any = _real_mmap.__new__
        if access == mmap.ACCESS_READ or not prot & mmap.PROT_WRITE:
            return create(cls, fileno, length, flags, prot, access, offset, **options)
        if fileno != -1:
            # In the real run this is a file and not memory. Pages that are touched still count.
            caps.widen(length or os.fstat(fileno).st_size)
            if writes.is_null(fileno):
                fileno, offset = -1, 0
        flags = mmap.MAP_PRIVATE | MAP_NORESERVE
        return create(cls, fileno, length, flags, prot, offset=offset, **options)


class _PrivateWindowsMap(mmap.mmap, metaclass=_AnyMap):
    """The same for Windows, where a named mapping would be shared too."""

    def __new__(
        cls,
        fileno: int,
        length: int,
        tagname: str | None = None,
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
    ) -> Any:
        create: Any = _real_mmap.__new__
        if access == mmap.ACCESS_READ:
            return create(cls, fileno, length, None, access, offset)
        if fileno != -1:
            caps.widen(length or os.fstat(fileno).st_size)
            if not writes.is_null(fileno):
                return create(cls, fileno, length, None, mmap.ACCESS_COPY, offset)
        return create(cls, -1, length)


def _private_semaphore_type() -> type:
    real: Any = _multiprocessing.SemLock

    class PrivateSemLock(real):  # type: ignore[misc]
        """Thread pools use these too, and a real one is a file in /dev/shm."""

        def __new__(cls, kind: int, value: int, maxvalue: int, *_: object, **__: object) -> Any:
            memory = libc.opaque_struct()
            libc.call("sem_init", memory, 0, value)
            lock = real._rebuild(ctypes.addressof(memory), kind, maxvalue, None)
            _semaphores.append((memory, lock))  # sem_close() must never see it.
            return lock

    return PrivateSemLock


def keep_private(*, sealed: bool) -> None:
    replace(mmap, mmap=_PrivateWindowsMap if sys.platform == "win32" else _PrivateMap)
    if sealed and hasattr(_multiprocessing, "SemLock"):
        replace(_multiprocessing, SemLock=_private_semaphore_type())
        # joblib's own locks serve only its worker processes.
        when_imported(
            "joblib.externals.loky.backend.synchronize",
            lambda loky: replace(loky, _SemLock=lambda *_: refuse(PROCESS)),
        )
