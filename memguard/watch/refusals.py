"""Telling that an allocation was refused, whatever a library made of it."""

from __future__ import annotations

import dis
import errno
import re
from collections.abc import Iterator

from memguard.errors import MemoryLimitError
from memguard.watch import frames

_WORDS = re.compile(
    r"out of memory|bad_alloc|bad allocation|(can't|cannot|could not|unable to|failed to) allocate"
    r"|alloc(ation)? (of size \d+ )?fail|not enough memory|can't start new thread"
    r"|failed to map segment|insufficient memory",
    re.IGNORECASE,
)
_OTHER_MEMORY = re.compile(r"\b(cuda|gpu|mps|hip|xpu|tpu|device)\b", re.IGNORECASE)
# An error that quotes the user's data, or passes on what a server said, may have those words too.
_QUOTED = re.compile(r"(?<!\w)'[^']*'(?!\w)")
_ABOUT_DATA = (LookupError, NameError, AttributeError, AssertionError, SyntaxError)
_FROM_A_SERVER = re.compile(
    r"(Database|DBAPI|HTTP|HTTPStatus|API|Client|Rpc|Py4J|Postgres|Response)Error"
    r"|(Request|PySpark)Exception"
)
_BYTES = re.compile(r"(?:of size|allocate) (\d+)(?: bytes| failed)")


class Stopped(BaseException):
    """Unwinds a stopped cell. ``except Exception`` lets it by, and it ends no event loop."""


def chain(error: BaseException | None, until: BaseException | None) -> Iterator[BaseException]:
    """The error and all that led to it, short of ``until``, which was raised before the run."""
    seen, queue = {id(until), id(None)}, [error]
    for link in queue:
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            members = getattr(link, "exceptions", ())
            queue += [link.__cause__, link.__context__]
            if isinstance(members, tuple):
                queue += [member for member in members if isinstance(member, BaseException)]


def is_refusal(error: BaseException) -> bool:
    if isinstance(error, MemoryLimitError) or raised_by_user(error):
        return False
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    text = _text(error)
    if not _WORDS.search(_QUOTED.sub("", text)) or _OTHER_MEMORY.search(text):
        return False
    return not isinstance(error, _ABOUT_DATA) and not _is_from_a_server(type(error))


def _is_from_a_server(kind: type) -> bool:
    # DuckDB has a database's errors, but runs in this process.
    in_process = "duckdb" in str(kind.__module__)
    return not in_process and any(_FROM_A_SERVER.search(base.__name__) for base in kind.__mro__)


def inference_note(errors: list[BaseException]) -> str | None:
    """A note with the library's own error, if only its words told of a refusal."""
    found = [error for error in errors if is_refusal(error)]
    if not found or any(isinstance(error, MemoryError) for error in found):
        return None
    words = " ".join(_text(found[0]).replace("`", "'").split())[:300]
    return f"This error was taken for a refused allocation: `{type(found[0]).__name__}: {words}`."


def raised_by_user(error: BaseException) -> bool:
    """Whether it comes from a ``raise`` statement in the user's own code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not frames.is_users(last.tb_frame):
        return False
    # A frame that Cython makes up has no code.
    opcode = last.tb_frame.f_code.co_code[last.tb_lasti :][:1]
    return opcode == bytes([dis.opmap["RAISE_VARARGS"]])


def requested(error: BaseException) -> int | None:
    """The size of the refused allocation, if the error tells it."""
    size = getattr(error, "_total_size", None)  # NumPy's.
    match = None if isinstance(size, int) else _BYTES.search(_text(error))
    return size if isinstance(size, int) else int(match[1]) if match else None


def _text(error: BaseException) -> str:
    """An error's message, read without calling ``__str__``, which is anyone's code."""
    return " ".join(part[:400] for part in error.args if isinstance(part, str))
