"""What cells really took in this process, so that a cell that runs again is forecast from that."""

from memguard.history.store import CellHistory

__all__ = ["CellHistory"]
