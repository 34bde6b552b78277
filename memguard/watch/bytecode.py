"""What a code object mentions, read from its instructions, so that no source is needed."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

_NOISE = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# A call that names one of these, as in `engine="pyarrow"`, runs that library.
_ENGINES = ("fastparquet", "numba", "pyarrow")
# No library reports a refused allocation as one of these.
_NARROW_ERRORS = frozenset(
    """AssertionError AttributeError FileNotFoundError ImportError IndexError JSONDecodeError
    KeyError KeyboardInterrupt NameError StopIteration TypeError UnicodeDecodeError ValueError
    ZeroDivisionError json""".split()  # noqa: SIM905
)


class Mentions(NamedTuple):
    """Of a code object and the functions, classes and comprehensions in it."""

    variables: frozenset[str]
    # Attributes, imported names, keywords, and "@" for that operator.
    names: frozenset[str]
    # Attributes that are used in any other way than to call them with no argument.
    with_arguments: frozenset[str]
    imports: frozenset[str]
    awaits: bool
    # Whether it has an `except` that could catch the error of a refused allocation.
    catches: bool


@functools.lru_cache(maxsize=256)
def mentions(code: CodeType) -> Mentions:
    variables, names, with_arguments, imports = (set[str]() for _ in range(4))
    awaits = catches = False
    for part in _nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname not in _NOISE]
        awaits |= bool(part.co_flags & _AWAITS)
        for keywords in (value for value in part.co_consts if type(value) is tuple):
            names.update(word for word in keywords[:20] if type(word) is str)
        for index, step in enumerate(steps):
            match step.opname:
                case "LOAD_NAME" | "LOAD_GLOBAL":
                    variables.add(step.argval)
                case "LOAD_ATTR" | "LOAD_METHOD" | "IMPORT_FROM":
                    names.add(step.argval)
                    if not steps[index + 1].opname.startswith("CALL") or steps[index + 1].arg:
                        with_arguments.add(step.argval)
                case "IMPORT_NAME":
                    imports.add(step.argval)
                case "LOAD_CONST" if type(step.argval) is str and step.argval in _ENGINES:
                    imports.add(step.argval)
                case "CHECK_EXC_MATCH" | "CHECK_EG_MATCH":
                    catches |= not _matched(steps[:index]) <= _NARROW_ERRORS
                case "PUSH_EXC_INFO":  # A bare `except` drops the error at once.
                    catches |= steps[index + 1].opname == "POP_TOP"
                case "SETUP_FINALLY":  # Python 3.10's `try`, of whatever kind.
                    catches = True
                case name if "MATRIX" in name or (name == "BINARY_OP" and "@" in step.argrepr):
                    names.add("@")
    found = map(frozenset, (variables, names, with_arguments, imports))
    return Mentions(next(found), next(found), next(found), next(found), awaits, catches)


class Call(NamedTuple):
    """The call that a frame is in."""

    # What its statement has mentioned so far.
    names: set[str]
    # Whether its result goes straight into arithmetic.
    is_operand: bool


def running_call(frame: FrameType) -> Call:
    steps = list(dis.get_instructions(frame.f_code))
    at = sum(step.offset <= frame.f_lasti for step in steps)
    before = takewhile(_continues_statement, reversed(steps[:at]))
    after = takewhile(_continues_statement, steps[at:])
    return Call(
        {step.argval for step in before if step.opcode in dis.hasname or "FAST" in step.opname},
        any(_is_arithmetic(step) for step in after),
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if type(value) is CodeType:
            yield from _nested(value)


def _matched(steps: list[dis.Instruction]) -> set[object]:
    """The names in the `except` clause with which these instructions end."""
    clause = takewhile(lambda step: step.opname.startswith(("LOAD", "BUILD")), reversed(steps))
    return {step.argval for step in clause if step.opname.startswith("LOAD")}


def _continues_statement(step: dis.Instruction) -> bool:
    return not step.opname.startswith(("STORE", "POP", "RETURN", "RESUME", "FOR_ITER"))


def _is_arithmetic(step: dis.Instruction) -> bool:
    is_subscript = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
    return step.opname.startswith(("BINARY", "UNARY")) and not is_subscript
