"""What IPython keeps alive by itself: past results, and the last error's frames."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Container
from typing import Any

_RESULT_NAME = re.compile(r"_\d+|_{1,3}")
_LATEST = ("_", "__", "___")
_COLAB_TABLES = "google.colab._interactive_table_hint_button"
LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")


def is_ipythons(shell: Any, name: str) -> bool:
    """Whether a name still has the value that IPython gave it. The user may assign to `_` too."""
    hidden = shell.user_ns_hidden
    return name in hidden and hidden[name] is shell.user_ns.get(name)


def results(shell: Any, without: Container[object] = ()) -> dict[int, object]:
    """The values of `Out`, `_`, `_7` and the like, by their ids, but for those in ``without``."""
    hidden, latest = shell.user_ns_hidden, shell.last_execution_result
    found = [
        *shell.history_manager.output_hist.values(),
        *(hidden[name] for name in hidden if _RESULT_NAME.fullmatch(name)),
        *(getattr(shell.displayhook, name) for name in _LATEST),
        getattr(latest, "result", None),
        *(copy for key, copy in _colab_copies().items() if id(_colab_original(key)) not in without),
    ]
    return {id(value): value for value in found if id(value) not in without}


def _colab_copies() -> dict[str, object]:
    """Colab keeps a shallow copy of the last frame that it displayed."""
    return getattr(sys.modules.get(_COLAB_TABLES), "_last_noninteractive_df", {})


def _colab_original(key: str) -> object:
    return getattr(sys.modules[_COLAB_TABLES], "_noninteractive_df_refs", {}).get(key)


def errors(shell: Any) -> dict[int, object]:
    """The last error and its traceback, whose frames hold their variables, by their ids."""
    found = [getattr(sys, name, None) for name in LAST_ERROR]
    found.append(getattr(shell.InteractiveTB, "tb", None))
    return {id(value): value for value in found if value is not None}


def forget_results(shell: Any, unwanted: Callable[[object], bool] = lambda value: True) -> None:
    namespace, hidden, hook = shell.user_ns, shell.user_ns_hidden, shell.displayhook
    for key in [key for key in _colab_copies() if unwanted(_colab_original(key))]:
        del _colab_copies()[key]
    outputs = shell.history_manager.output_hist
    for number in [number for number in outputs if unwanted(outputs[number])]:
        del outputs[number]
    for name in [n for n in hidden if _RESULT_NAME.fullmatch(n) and unwanted(hidden[n])]:
        if is_ipythons(shell, name):
            del namespace[name]
        del hidden[name]
        if name in _LATEST and name not in namespace:
            namespace[name] = hidden[name] = ""
    for name in _LATEST:
        if unwanted(getattr(hook, name)):
            setattr(hook, name, "")
    latest = shell.last_execution_result
    if latest is not None and unwanted(latest.result):
        latest.result = None


def forget_errors(shell: Any) -> None:
    for name in LAST_ERROR:
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    if shell.last_execution_result is not None and not shell.last_execution_result.success:
        shell.last_execution_result = None
