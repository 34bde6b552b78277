"""Which notebook a kernel serves. No front end has to say, and each has its own way."""

from __future__ import annotations

import os
from typing import Any

from memguard.host import endings
from memguard.watch.archive import Owner

_SESSION = "JPY_SESSION_NAME"
# These give each notebook a machine of its own.
_HOSTED = {"COLAB_RELEASE_TAG": "Colab", "KAGGLE_KERNEL_RUN_TYPE": "Kaggle"}


def owner_of(shell: Any) -> Owner:
    application = getattr(getattr(shell, "kernel", None), "parent", None)
    connection = getattr(application, "connection_file", None)
    return Owner(_notebook(shell), connection or None, str(shell.starting_dir))


def _notebook(shell: Any) -> str | None:
    if isinstance(in_vs_code := shell.user_ns.get("__vsc_ipynb_file__"), str) and in_vs_code:
        return in_vs_code
    # A kernel that another notebook started, as papermill does, inherits that one's name.
    launcher = os.environ.get("JPY_PARENT_PID", "")
    is_inherited = launcher.isdecimal() and endings.is_inherited(_SESSION, int(launcher))
    if os.environ.get(_SESSION) and not is_inherited:
        return os.path.join(shell.starting_dir, os.environ[_SESSION])
    return next((name for variable, name in _HOSTED.items() if variable in os.environ), None)
