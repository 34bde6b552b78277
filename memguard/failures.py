"""Reports a bug in a rule or a rewrite, which memguard then carries on without.

A user only loses a sharper forecast or one fix, so the report goes to the log. The tests set
``MEMGUARD_RAISE_FAILURES``, which makes it an error.
"""

from __future__ import annotations

import logging
import os
import traceback


class InternalFailure(BaseException):
    """Not an ``Exception``, so that the handlers that keep a user's cell running let it by."""


def describe(what: str, error: BaseException) -> str:
    """The report as text, which can cross from a child process."""
    return f"{what} failed:\n{''.join(traceback.format_exception(error))}"


def report(description: str) -> None:
    logging.getLogger(__name__).info("%s", description)
    if os.environ.get("MEMGUARD_RAISE_FAILURES"):
        raise InternalFailure(description)
