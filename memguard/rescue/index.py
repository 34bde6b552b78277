"""A rescue's index: a line of JSON about the kernel, and then one for each thing that happened.

Lines are only ever added, so the index is right whenever the saving is cut short.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from memguard.watch.death import Damaged

# Format 1 is the record of a death.
FORMAT = 2
# Bytecode runs only on the version that made it.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
FILE = "index.jsonl"
# An empty file, whose time is that of the rescue.
STAMP = "made"
NOT_REACHED = "the kernel ended before it was saved"
_LARGEST = 20 * 10**6


@dataclass
class Variable:
    """One value of the dead kernel, under all its names."""

    number: int
    names: list[str]
    kind: str
    is_definition: bool
    # Why it wasn't saved. If this is empty, the next four describe its file.
    failure: str = NOT_REACHED
    size: int = 0
    checksum: int = 0
    needs: list[int] = field(default_factory=list)
    has_code: bool = False
    # The names that have not been restored yet.
    waiting: list[str] = field(default_factory=list)


@dataclass
class Index:
    """What a rescue's folder holds."""

    folder: str
    time: float
    python: str
    # Where the dead kernel looked for modules, beyond where every kernel does.
    path: list[str]
    variables: dict[int, Variable] = field(default_factory=dict)
    # The names that the dying statement used. None if that couldn't be told.
    in_use: list[str] | None = None
    is_announced: bool = False

    def saved(self) -> list[Variable]:
        return [each for each in self.variables.values() if not each.failure]

    def waiting(self) -> list[str]:
        return [name for each in self.saved() for name in each.waiting]

    def with_needs(self, numbers: list[int]) -> list[Variable]:
        """These variables and all that they need, in the order in which they were written."""
        found, queue = set(numbers), list(numbers)
        for number in queue:
            queue += set(self.variables[number].needs) - found
            found.update(self.variables[number].needs)
        return [each for each in self.saved() if each.number in found]


def file_of(folder: str, number: int) -> str:
    return os.path.join(folder, f"{number}.pickle")


def private(path: str, flags: int) -> int:
    """An ``opener`` for a file that only its owner may read."""
    return os.open(path, flags, 0o600)


def append(folder: str, *lines: dict[str, Any]) -> None:
    with open(os.path.join(folder, FILE), "ab", opener=private) as file:
        # The first newline ends a line that was cut short.
        file.write("".join(f"\n{json.dumps(line)}" for line in lines).encode())


def read(folder: str) -> Index:
    """Raises ``Damaged``. Nothing is unpickled."""
    try:
        with open(os.path.join(folder, FILE), "rb") as file:
            header, *lines = _whole_lines(file.read(_LARGEST))
        if header["format"] != FORMAT:
            raise Damaged(f"its format, {header['format']!r:.20}, is that of a newer memguard")
        index = Index(folder, float(header["time"]), str(header["python"]), _texts(header["path"]))
        for line in lines:
            _apply(index, line)
    except OSError as error:
        raise Damaged(f"its index can't be opened: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise Damaged("its index is damaged") from None
    return index


def _whole_lines(text: bytes) -> list[Any]:
    lines = []
    for line in text.splitlines():
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue  # It was cut short.
    return lines


def _apply(index: Index, line: dict[str, Any]) -> None:
    variables = index.variables
    if "variable" in line:
        number, names = int(line["variable"]), _texts(line["names"])
        variables[number] = Variable(number, names, str(line["kind"]), bool(line["is_definition"]))
    elif "saved" in line:
        # Moved to the end, which keeps the order of writing.
        variables[line["saved"]] = found = variables.pop(line["saved"])
        found.needs = [variables[number].number for number in line["needs"]]
        found.size, found.checksum = int(line["size"]), int(line["checksum"])
        found.failure, found.has_code, found.waiting = "", bool(line["has_code"]), [*found.names]
    elif "failed" in line:
        variables[line["failed"]].failure = str(line["reason"]) or NOT_REACHED
    elif "in_use" in line:
        index.in_use = _texts(line["in_use"])
    elif "restored" in line:
        done = set(_texts(line["restored"]))
        for each in variables.values():
            each.waiting = [name for name in each.waiting if name not in done]
    elif "announced" in line:
        index.is_announced = True


def _texts(value: Any) -> list[str]:
    if type(value) is not list or any(type(item) is not str for item in value):
        raise TypeError
    return value
