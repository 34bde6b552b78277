"""What a code object mentions, read from its instructions, so that no source is needed."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

_NOISE = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# No library reports a refused allocation as one of these.
_NARROW_ERRORS = frozenset(
    """AssertionError AttributeError FileNotFoundError ImportError IndexError JSONDecodeError
    KeyError KeyboardInterrupt NameError StopIteration TypeError UnicodeDecodeError ValueError
    ZeroDivisionError json""".split()  # noqa: SIM905
)


class Mentions(NamedTuple):
    """The names used by a code object and the functions, classes and comprehensions in it."""

    variables: frozenset[str]
    # Attributes, imported names, keywords, and "@" for that operator.
    names: frozenset[str]
    # Attributes that are used in any other way than to call them with no argument.
    with_arguments: frozenset[str]
    imports: frozenset[str]
    awaits: bool
    # Whether it has an `except` or a `finally` that could drop the error of a refused allocation.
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
                case "CHECK_EXC_MATCH" | "CHECK_EG_MATCH":
                    catches |= not _matched(steps[:index]) <= _NARROW_ERRORS
                    otherwise = steps[index + 1].argval or 0
                    catches |= _takes_any_error(s for s in steps if s.offset >= otherwise)
                case "PUSH_EXC_INFO":
                    catches |= _takes_any_error(steps[index + 1 :])
                case "SETUP_FINALLY":  # Python 3.10's `try`, of whatever kind.
                    catches = True
                case name if "MATRIX" in name or (name == "BINARY_OP" and "@" in step.argrepr):
                    names.add("@")
    found = map(frozenset, (variables, names, with_arguments, imports))
    return Mentions(next(found), next(found), next(found), next(found), awaits, catches)


class CallInProgress(NamedTuple):
    """The call that a frame is in. It has no names if the frame is at an operator."""

    names: set[str]
    # Whether its result goes straight into arithmetic.
    is_operand: bool


def running_call(frame: FrameType) -> CallInProgress:
    steps = list(dis.get_instructions(frame.f_code))
    at = sum(step.offset <= frame.f_lasti for step in steps) - 1
    if "CALL" not in steps[at].opname:
        return CallInProgress(set(), False)
    if sys.version_info < (3, 11):  # Its instructions have no columns.
        first = max(n for n in range(at + 1) if _begins_statement(steps, n))
        return CallInProgress(
            _names(steps[first:at]), any(map(_is_arithmetic, steps[at + 1 : at + 3]))
        )
    call = _span(steps[at])
    inside = (step for step in steps[:at] if call[0] <= _span(step)[1] <= call[1])
    around = (s for s in steps[at:] if _span(s)[0] <= call[0] and call[1] <= _span(s)[1])
    user = next((step for step in around if _span(step) != call), None)
    return CallInProgress(_names(inside), user is not None and _is_arithmetic(user))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if type(value) is CodeType:
            yield from _nested(value)


def _matched(steps: list[dis.Instruction]) -> set[object]:
    """The names in the `except` clause with which these instructions end."""
    clause = takewhile(lambda step: step.opname.startswith(("LOAD", "BUILD")), reversed(steps))
    return {step.argval for step in clause if step.opname.startswith("LOAD")}


def _takes_any_error(steps: Iterable[dis.Instruction]) -> bool:
    """Whether the handler that begins here is a bare `except` or a `finally`."""
    first = next(step for step in steps if not step.opname.startswith(("LOAD", "BUILD")))
    return first.opname not in ("CHECK_EXC_MATCH", "RERAISE", "WITH_EXCEPT_START")


def _names(steps: Iterable[dis.Instruction]) -> set[str]:
    return {s.argval for s in steps if s.opname.startswith("LOAD") and s.opname != "LOAD_CONST"}


def _span(step: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in step.positions or [0] * 4)
    return (line, column), (end_line, end_column)


def _begins_statement(steps: list[dis.Instruction], index: int) -> bool:
    return not index or steps[index - 1].opname.startswith(("STORE", "POP_TOP", "RETURN"))


def _is_arithmetic(step: dis.Instruction) -> bool:
    is_subscript = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
    return step.opname.startswith(("BINARY", "UNARY")) and not is_subscript
