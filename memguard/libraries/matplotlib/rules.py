"""Draws figures off screen, in a run that draws them at all."""

from __future__ import annotations

import io
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.figures import backend

_DRAWING = ("matplotlib", "seaborn", "missingno")


def _draws(call: Call) -> bool:
    return call.library in _DRAWING or call.module.startswith("pandas.plotting")


class _Screen:
    """Takes the place of the kernel's backend, which may have windows."""

    def __init__(self) -> None:
        from matplotlib import pyplot

        # Under this backend, `show` draws each figure and closes it.
        self.is_inline = "inline" in backend()
        pyplot.switch_backend("agg")
        self.pyplot = pyplot
        self.earlier = set(pyplot.get_fignums())

    def show(self) -> None:
        for number in set(self.pyplot.get_fignums()) - self.earlier if self.is_inline else ():
            self.pyplot.figure(number).canvas.draw()
            self.pyplot.close(number)


def _perform(call: Call, context: RunContext) -> Any:
    if not (context.config.draws and _draws(call)):
        return PASS
    screen = context.state_of(_Screen)
    if call.name == "show" and call.receiver is None:
        return context.measure(call, SizeOverride(screen.show))
    if call.name == "savefig":
        # Encoding the image is slow, and takes little beside the canvas.
        options = {name: call.kwargs[name] for name in ("dpi",) if name in call.kwargs}
        saving = call.function
        return context.measure(
            call, SizeOverride(lambda: saving(io.BytesIO(), format="raw", **options))
        )
    return PASS


RULE_SET = RuleSet(perform=_perform, makes_no_objects=_draws)
