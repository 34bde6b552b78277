"""The exceptions that memguard raises."""

from __future__ import annotations

from memguard.records import Report


class MemoryLimitError(MemoryError):
    """A cell or block was refused or stopped for lack of memory; ``report`` says what happened."""

    __module__ = "memguard"

    def __init__(self, message: str = "", report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through memguard's own frames."""
        return [f"MemoryLimitError: {self}"]


class OptionError(ValueError):
    """A size, flag or setting is not in a form that memguard takes."""
