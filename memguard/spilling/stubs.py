"""A few x86-64 instructions that send a large request to one function, and the rest to another.

Libraries ask malloc for small blocks millions of times a second, often without the GIL, so Python
can't be the one to look at the size.
"""

from __future__ import annotations

import struct

from memguard.host.machine_code import Function

_LOAD_SIZE = {
    (0,): b"\x48\x89\xf8",  # mov rax, rdi
    (1,): b"\x48\x89\xf0",  # mov rax, rsi
    (2,): b"\x48\x89\xd0",  # mov rax, rdx
    (0, 1): b"\x48\x89\xf8\x48\x0f\xaf\xc6",  # mov rax, rdi; imul rax, rsi
}


def by_size(size_arguments: tuple[int, ...], least: int, *, small: int, large: int) -> int:
    """The address of a function that calls ``large`` from a size of ``least``, or else ``small``.

    The size is the product of the arguments at those positions. The function lasts for good.
    """
    code = b"".join(
        [
            _LOAD_SIZE[size_arguments],
            b"\x48\x3d" + struct.pack("<i", least),  # cmp rax, least
            b"\x48\xb8" + struct.pack("<Q", small),  # mov rax, small
            b"\x72\x0a",  # jb over the next instruction
            b"\x48\xb8" + struct.pack("<Q", large),  # mov rax, large
            b"\xff\xe0",  # jmp rax
        ]
    )
    return Function(code).address
