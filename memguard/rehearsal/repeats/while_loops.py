"""How long a `while` loop is let run."""

from __future__ import annotations

from memguard.rehearsal.clock import Clock
from memguard.rehearsal.stage import Stage

_WHILE_SHARE = 0.3


class WhileLoop:
    """A `while` loop is run to its end, if that comes soon and would come at full size too."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._deadline = Clock.now() + stage.direction.seconds * _WHILE_SHARE
        self._rounds = 0
        self._second: tuple[float, int] | None = None

    def may_go_on(self, conditions_on_data: int) -> bool:
        stage = self._stage
        self._rounds += 1
        if stage.extents.any_scaled and self._rounds in (2, 3, 4, 8, 32, 256):
            growth = stage.tracing.run(False, stage.meter.settle).best
            start, conditions = self._second = self._second or (growth, conditions_on_data)
            # It keeps something each round, and the sample's values decide when it stops.
            if conditions_on_data > conditions and growth - start > 1e6 * (self._rounds - 2):
                return False
        return Clock.now() < self._deadline
