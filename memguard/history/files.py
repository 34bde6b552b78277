"""Finds the files that a cell's texts may name: by path, folder or glob, or inside a query."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from memguard.cells.file_sizes import MOST_FILES, paths_in

_FILE_NAME = re.compile(r"[^\s'\"(),;=]*\.[A-Za-z]\w{0,9}(?![\w(])")
_BLANK = re.compile(r"\{[^}]*\}|%\d*[ds]")
# Jupyter rewrites these all the time.
_NOT_DATA = re.compile(r"\.ipynb|__pycache__")


class Files(NamedTuple):
    """A digest of some files' paths and sizes, and when the latest of them was changed."""

    digest: int
    changed_at: float


def files_named(texts: Iterable[str]) -> Files:
    paths = list(itertools.islice(paths_in(_patterns(texts)), MOST_FILES))
    sizes, changed_at = {}, 0.0
    for path in paths:
        with suppress(OSError):
            facts = os.stat(path)
            if stat.S_ISREG(facts.st_mode) and not _NOT_DATA.search(path):
                sizes[path], changed_at = facts.st_size, max(changed_at, facts.st_mtime)
            elif len(paths) == MOST_FILES:
                # Not every file was seen, but a new one changes its folder.
                sizes[path] = facts.st_mtime_ns
    return Files(hash(frozenset(sizes.items())), changed_at)


def needs_a_search(texts: Iterable[str]) -> bool:
    """Whether any of the texts is a glob or a folder, which can take long to go through."""
    return any("*" in pattern or os.path.isdir(pattern) for pattern in _patterns(texts))


def _patterns(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for name in dict.fromkeys([text, *_FILE_NAME.findall(text)]):
            pattern = _BLANK.sub("*", name).partition("**")[0]
            if "/" in name or _FILE_NAME.fullmatch(name):
                # A piece of a path that the cell puts together, as in f"data/part_{i}.csv".
                if name.startswith((".", "_", "-")) and "/" not in name:
                    pattern = f"*{pattern}"
                elif name.endswith(("_", "-")):
                    pattern = f"{pattern}*"
            elif not name.replace("-", "_").replace(" ", "_").isidentifier():
                continue
            yield pattern
