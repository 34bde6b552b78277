"""How long a `while` loop is let run."""

from __future__ import annotations

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.clock import Clock

_WHILE_SHARE = 0.3
# A loop that keeps more than this in each round is one that accumulates.
_KEPT_PER_ROUND = 1e6


class WhileLoop:
    """A `while` loop is run to its end, if that comes soon and would come at full size too."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._deadline = Clock.now() + context.config.seconds * _WHILE_SHARE
        self._rounds = 0
        self._second: tuple[float, int] | None = None

    def may_go_on(self, conditions_on_data: int) -> bool:
        context = self._context
        self._rounds += 1
        if context.scaled_shapes.any_scaled and self._rounds in (2, 3, 4, 8, 32, 256):
            growth = context.tracing.run(False, context.meter.settle).best
            start, conditions = self._second = self._second or (growth, conditions_on_data)
            # It keeps something each round, and the sample's values decide when it stops.
            keeps = growth - start > _KEPT_PER_ROUND * (self._rounds - 2)
            if keeps and conditions_on_data > conditions:
                return False
        return Clock.now() < self._deadline
