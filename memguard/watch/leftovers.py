"""What a stopped run leaves bound to names, and releasing the rest."""

from __future__ import annotations

import gc
import re
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from memguard.host import native
from memguard.watch import classes, frames

# Only these exactly, since the length of a subclass is anyone's code.
_CONTAINERS = frozenset(
    map(id, (list, set, deque, bytearray, dict, Counter, OrderedDict, defaultdict))
)
_WORTH_LISTING = 10**6
_MOST_LISTED = 8
_MANY_VARIABLES = 200
_WORD = re.compile(r"\w+")


class Snapshot:
    """What each name is bound to, taken before every guarded cell.

    Among many variables, it keeps to those that ``code`` could reach, and to new ones.
    """

    def __init__(self, variables: Mapping[str, Any], code: str = "") -> None:
        many = code and len(variables) > _MANY_VARIABLES
        self._names = list(variables)
        self._states = _states(_reached_by(code, variables) if many else variables)

    def changed(self, variables: Mapping[str, Any]) -> list[str]:
        """The names that have been bound since, or whose containers have grown."""
        unwatched = set(self._names) - self._states.keys()
        now = _states(variables).items()
        return [n for n, state in now if n not in unwatched and self._states.get(n) != state]


def partial_results(variables: Mapping[str, Any], before: Snapshot) -> tuple[tuple[str, int], ...]:
    """The names that were bound or grew since ``before``, with their sizes, largest first."""
    from memguard.holdings import size_of

    found = []
    for name in before.changed(variables):
        if isinstance(name, str) and not name.startswith("_") and name not in ("In", "Out"):
            # The objects may be half built.
            with suppress(Exception):
                found.append((name, size_of(variables[name])))
    found.sort(key=lambda pair: -pair[1])
    return tuple(pair for pair in found[:_MOST_LISTED] if pair[1] >= _WORTH_LISTING)


def release(errors: Iterable[BaseException]) -> None:
    """Free the temporaries that these errors' frames hold."""
    for error in errors:
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    native.release_unused()


def _states(variables: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    return {
        name: (id(value), len(value) if id(type(value)) in _CONTAINERS else 0)
        for name, value in dict(variables).items()
    }


def _reached_by(code: str, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that ``code`` names, or that the user's functions and methods among them do."""
    found, words = {}, _WORD.findall(code)
    for word in words:
        if word not in found and word in variables:
            found[word] = value = variables[word]
            bodies = _bodies(value)
            for body in bodies:
                words += body.co_names
                bodies += [inner for inner in body.co_consts if type(inner) is CodeType]
    return found


def _bodies(value: object) -> list[CodeType]:
    """The code of a function, or of a class's or an object's methods, that the user wrote."""
    kind: Any = value if issubclass(type(value), type) else type(value)
    own = [classes.members(k) for k in classes.bases(kind) if classes.module(k) == "__main__"]
    members = [value, *(member for members in own for member in members.values())]
    functions = [member for member in members if type(member) is FunctionType]
    functions += [vars(f)["__wrapped__"] for f in functions if "__wrapped__" in vars(f)]
    return [
        f.__code__
        for f in functions
        if type(f) is FunctionType and frames.is_users_file(f.__code__.co_filename)
    ]
