"""Putting rescued variables back into a namespace, each whole or not at all."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.rescue import store
from memguard.rescue.in_use import doubtful
from memguard.rescue.index import Index, Variable
from memguard.rescue.loading import Loader, Unloadable


@dataclass
class Restoration:
    """What became of each name of a rescue."""

    restored: list[str] = field(default_factory=list)
    size: int = 0
    # Restored, but the dying statement may have half changed them.
    doubtful: list[str] = field(default_factory=list)
    # Each has its own copy of a part that it shared with this other, which wasn't restored with it.
    parted_from: dict[str, str] = field(default_factory=dict)
    # Left on disk, because the name is taken, or for the reason given.
    taken: list[str] = field(default_factory=list)
    unloadable: dict[str, str] = field(default_factory=dict)
    unsaved: dict[str, str] = field(default_factory=dict)
    added_to_path: list[str] = field(default_factory=list)


def restore(
    rescue: Index,
    asked: Collection[str],
    namespace: dict[str, Any],
    is_taken: Callable[[str], bool],
    guard: Callable[[], AbstractContextManager[object]],
) -> Restoration:
    """Restore the names that are ``asked`` for, or else all that aren't taken."""
    result, wanted = Restoration(), dict[int, list[str]]()
    for each in rescue.variables.values():
        if each.failure:
            names = [name for name in each.names if name in asked or not asked]
            result.unsaved |= dict.fromkeys(names, each.failure)
        for name in each.waiting:
            # An import is loaded even so, to see whether the name has that very thing already.
            is_import = each.is_definition and not (each.has_code or each.needs)
            if name in asked or (not asked and (is_import or not is_taken(name))):
                wanted.setdefault(each.number, []).append(name)
            elif not asked:
                result.taken.append(name)
    loader, failures = Loader(rescue, namespace), dict[int, str]()
    try:
        for each in rescue.with_needs(list(wanted)):
            names = wanted.get(each.number, [])
            try:
                _check_needs(rescue, each, failures)
                with guard():
                    value = _load(loader, each, rescue.path, result.added_to_path)
            except Exception as error:
                failures[each.number] = _reason(error)
                result.unloadable |= dict.fromkeys(names, failures[each.number])
                continue
            for name in names:
                if asked or not is_taken(name) or namespace[name] is value:
                    namespace[name] = value
                    result.restored.append(name)
                else:
                    result.taken.append(name)
            result.size += each.size
    finally:
        store.note_restored(rescue, result.restored)
    result.doubtful = sorted(doubtful(rescue).intersection(result.restored))
    result.parted_from = _parted(rescue, set(result.restored))
    return result


def _parted(rescue: Index, restored: set[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in rescue.saved():
        others = [rescue.variables[number] for number in each.needs]
        left = [o for o in others if not o.is_definition and restored.isdisjoint(o.names)]
        found |= {name: other.names[0] for other in left for name in restored & set(each.names)}
    return found


def _check_needs(rescue: Index, variable: Variable, failures: dict[int, str]) -> None:
    for number in variable.needs:
        if number in failures:
            other = rescue.variables[number].names[0]
            raise Unloadable(f"it has a part in common with `{other}`, and {failures[number]}")


def _load(loader: Loader, variable: Variable, old_path: list[str], added: list[str]) -> Any:
    """Load a variable, with the folders that cells had put on the path if it needs one."""
    try:
        return loader.load(variable)
    except ModuleNotFoundError as error:
        top = (error.name or "").partition(".")[0]
        for folder in old_path:
            has_it = any(os.path.exists(os.path.join(folder, top + end)) for end in ("", ".py"))
            if top and has_it and folder not in sys.path:
                sys.path.append(folder)
                added.append(folder)
                break
        else:
            raise
    return _load(loader, variable, old_path, added)


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryLimitError | MemoryError):
        return "it doesn't fit in the memory that is free"
    text = " ".join(str(error).split())[:200].rstrip(".")
    is_plain = isinstance(error, Unloadable)
    return text if is_plain else f"loading it raised {type(error).__name__}: {text}"
