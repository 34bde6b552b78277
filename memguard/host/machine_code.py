"""Small x86-64 functions, made at run time, for the places where Python must not run."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
import struct

from memguard.host import native

_LOAD_ARGUMENT = (b"\x48\xbf", b"\x48\xbe", b"\x48\xba", b"\x48\xb9")  # mov rdi/rsi/rdx/rcx, n
_LOAD_RAX, _LOAD_RCX = b"\x48\xb8", _LOAD_ARGUMENT[3]

# The push keeps the stack aligned for calls.
ENTER, RETURN = b"\x55", b"\x5d\xc3"  # push rbp; and pop rbp, ret
# Replaces the result of a call, which is a pointer, by the int that it points to.
DEREFERENCE = b"\x8b\x00"  # mov eax, [rax]


@functools.cache
def can_run() -> bool:
    """Whether this is x86-64 with glibc, which these functions are written for."""
    return (platform.machine(), platform.libc_ver()[0]) == ("x86_64", "glibc")


def call(function: int, *arguments: int) -> bytes:
    """Call the function at an address, with up to four constants."""
    loads = zip(_LOAD_ARGUMENT, arguments, strict=False)
    code = b"".join(load + struct.pack("<Q", value) for load, value in loads)
    return code + _LOAD_RAX + struct.pack("<Q", function) + b"\xff\xd0"  # call rax


def store_result(address: int) -> bytes:
    """Write the int that the last call returned to an address."""
    return _LOAD_RCX + struct.pack("<Q", address) + b"\x89\x01"  # mov [rcx], eax


def store(address: int, value: int) -> bytes:
    return b"\xb8" + struct.pack("<i", value) + store_result(address)  # mov eax, value


def if_result_is(value: int, *body: bytes) -> bytes:
    """Run ``body`` if the last call returned this int."""
    return _skipped(b"\x0f\x85", value, b"".join(body))  # jne


def unless_result_is(value: int, *body: bytes) -> bytes:
    return _skipped(b"\x0f\x84", value, b"".join(body))  # je


def _skipped(jump: bytes, value: int, code: bytes) -> bytes:
    compare = b"\x3d" + struct.pack("<i", value)  # cmp eax, value
    return compare + jump + struct.pack("<i", len(code)) + code


def forever(body: bytes) -> bytes:
    return body + b"\xe9" + struct.pack("<i", -len(body) - 5)  # jmp back


class Function:
    """A page of code that lasts for good, since native code may keep its address."""

    def __init__(self, *code: bytes) -> None:
        """Raises ``OSError`` where the system forbids new code."""
        self.address = int(
            native.function("valloc", ctypes.c_size_t, ctypes.c_size_t)(mmap.PAGESIZE)
        )
        if not self.address:
            raise MemoryError
        self.rewrite(*code)

    def rewrite(self, *code: bytes) -> None:
        whole = b"".join(code)
        native.protect(self.address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memmove(self.address, whole, len(whole))
        native.protect(self.address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
