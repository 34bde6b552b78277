"""Loading and unloading. Each change to the shell is paired here with what undoes it."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, suppress
from typing import Any

from IPython.core.getipython import get_ipython

from memguard import settings, watch
from memguard.errors import OptionError
from memguard.notebook import rescues, running, why
from memguard.notebook.header import HeaderTransformer
from memguard.notebook.magics import MemGuard
from memguard.notebook.patching import patched
from memguard.notebook.routing import cell_runner, follow_mode
from memguard.notebook.state import ExtensionState

ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"

_undo_by_shell: dict[Any, ExitStack] = {}
# It outlasts a reload, and the always-on mode with it.
_state_by_shell: dict[Any, ExtensionState] = {}


def load_ipython_extension(shell: Any) -> None:
    """Add the magics and hooks to the shell, for ``%load_ext memguard``."""
    _undo_loading(shell)
    with ExitStack() as undo:
        undo.callback(settings.configured.clear)
        magics = MemGuard(shell, _state_by_shell.setdefault(shell, ExtensionState()))
        shell.register_magics(magics)
        undo.callback(_unregister, shell, magics)
        undo.callback(magics.state.journal.close)

        transformer = HeaderTransformer(shell)
        # First, while the blank lines that IPython strips are still there to be counted.
        shell.input_transformers_cleanup.insert(0, transformer)
        undo.callback(_discard, shell.input_transformers_cleanup, transformer)

        undo.enter_context(patched(shell, "run_ast_nodes", cell_runner(shell, magics.state)))
        _choose_arrow_pool(shell, undo)
        why.install(shell, undo)
        rescues.install(shell, undo)
        shell.events.register("post_run_cell", watch.note_signal_handlers)
        undo.callback(shell.events.unregister, "post_run_cell", watch.note_signal_handlers)
        _undo_by_shell[shell] = undo.pop_all()


def unload_ipython_extension(shell: Any) -> None:
    """Remove them again, for ``%unload_ext memguard`` and before ``%reload_ext`` loads."""
    state = None if running.is_reloading() else _state_by_shell.pop(shell, None)
    _undo_loading(shell)
    if state:
        state.always = None
        follow_mode(shell, state)


def _undo_loading(shell: Any) -> None:
    if shell in _undo_by_shell:
        _undo_by_shell.pop(shell).close()
        watch.shut_down_when_idle()


def dashboard() -> Any:
    """A widget that shows memory, the cells, the largest variables and the latest fixes.

    It is kept up to date until it is closed. The extension is loaded if it isn't yet.
    """
    shell: Any = get_ipython()
    if shell is None:
        raise RuntimeError("The dashboard needs a notebook. In a script, use memguard.budget().")
    if shell not in _undo_by_shell:
        shell.extension_manager.load_extension("memguard")
    return shell.magics_manager.registry[MemGuard.__name__].dashboard()


def _choose_arrow_pool(shell: Any, undo: ExitStack) -> None:
    """Have Arrow use the system's allocator, unless the user has chosen one.

    Arrow's default allocator holds on to memory, out of the guard's sight. Arrow reads the variable
    once, so it is too late after pyarrow has been imported.
    """
    try:
        wanted = settings.arrow_system_pool()
    except OptionError as error:
        shell.show_usage_error(error)
        return
    if wanted and "pyarrow" not in sys.modules and ARROW_POOL not in os.environ:
        os.environ[ARROW_POOL] = "system"
        undo.callback(_forget_arrow_pool)


def _forget_arrow_pool() -> None:
    if os.environ.get(ARROW_POOL) == "system":
        del os.environ[ARROW_POOL]


def _unregister(shell: Any, magics: MemGuard) -> None:
    manager = shell.magics_manager
    for table in manager.magics.values():
        table.pop("memguard", None)
    manager.registry.pop(type(magics).__name__, None)
    _discard(shell.configurables, magics)


def _discard(items: list[Any], item: object) -> None:
    with suppress(ValueError):
        items.remove(item)
