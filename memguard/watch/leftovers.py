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
_NUMBERS = (id(int), id(float))
_WORTH_LISTING = 10**6
_MOST_LISTED = 8
_MANY_VARIABLES = 200
_IPYTHONS = re.compile(r"In|Out|_+|_i+|_i?\d+|_[iod]h|_exit_code|__\w+__")
_WORD = re.compile(r"\w+")


class Snapshot:
    """What each name was bound to before a guarded cell.

    Among many variables, it keeps to those that ``code`` could reach, and to new ones.
    """

    def __init__(self, variables: Mapping[str, Any], code: str = "") -> None:
        many = code and len(variables) > _MANY_VARIABLES
        self._names = list(variables)
        watched = _reached_by(code, variables) if many else dict(variables)
        self._states = _states(watched)
        # Kept alive, so that no new number can have the id of an old one.
        self._numbers = [value for value in watched.values() if id(type(value)) in _NUMBERS]

    def changed(self, variables: Mapping[str, Any]) -> list[str]:
        """The names that have been bound since, or whose containers have grown."""
        unwatched = set(self._names) - self._states.keys()
        now = _states(variables).items()
        return [n for n, state in now if n not in unwatched and self._states.get(n) != state]

    def differences(self, variables: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The user's earlier names that were rebound, resized or deleted, and the new ones."""
        earlier = set(self._names)
        deleted = [name for name in self._names if name not in variables]
        names = [name for name in (*self.changed(variables), *deleted) if _is_own(name)]
        return tuple(n for n in names if n in earlier), tuple(n for n in names if n not in earlier)


def partial_results(variables: Mapping[str, Any], before: Snapshot) -> tuple[tuple[str, int], ...]:
    """The names that were bound or grew since ``before``, largest first.

    Each has its share of what deleting them all would free, so a view of older data has none.
    """
    from memguard.values.holdings import shares_of

    values = {name: value for name, value in dict(variables).items() if _is_users(name)}
    changed, sizes = set(before.changed(values)), Counter[str]()
    # The objects may be half built.
    with suppress(Exception):
        shares = shares_of(values, [id(variables)]).by_holders if changed else {}
        for holders, size in shares.items():
            if holders <= changed:
                sizes.update(dict.fromkeys(holders, size // max(len(holders), 1)))
    return tuple(pair for pair in sizes.most_common(_MOST_LISTED) if pair[1] >= _WORTH_LISTING)


def _is_own(name: object) -> bool:
    return isinstance(name, str) and not _IPYTHONS.fullmatch(name)


def _is_users(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("_") and name not in ("In", "Out")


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
