"""Lets the arrays in a pickle go to disk. They are loaded into Python's own bytes, and stay there.

Elsewhere the interpreter's requests are left alone: it isn't ready for Python code to run in them.
"""

from __future__ import annotations

import functools
import gc
import os
import pickle
from collections.abc import Callable
from typing import Any

from memguard import watch
from memguard.spilling.imports import Redirections
from memguard.watch import frames
from memguard.watch.patches import Patches


def follow(patches: Patches, interpreter: Redirections) -> None:
    """Make ``interpreter``'s redirections for the length of each ``pickle.load``."""

    def wrapper(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not frames.runs_alone():
                return load(*args, **kwargs)
            # A collection inside `realloc` would walk a list whose items have just moved.
            collects = gc.isenabled()
            try:
                gc.disable()
                with watch.unguarded():
                    interpreter.extend(_is_interpreter)
                return load(*args, **kwargs)
            finally:
                with watch.unguarded():
                    interpreter.undo()
                    if collects:
                        gc.enable()

        return call

    patches.wrap(pickle, "load", wrapper)


def _is_interpreter(path: str) -> bool:
    return not path or os.path.basename(path).startswith("libpython")
