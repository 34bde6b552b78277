"""The dashboard's widget, and when each part of it is redrawn."""

from __future__ import annotations

import _thread
import asyncio
import contextvars
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets

from memguard import clusters
from memguard.host import proc
from memguard.host.breakdown import breakdown
from memguard.notebook.state import State
from memguard.notebook.variable_panel import VariablePanel, html_widget
from memguard.views import dashboard as panels
from memguard.views.clusters import meters_html
from memguard.views.style import GREY, tint

FRAME_SECONDS = 0.4
PATIENT_AFTER_SECONDS, PATIENT_FRAME_SECONDS = 60.0, 2.0
# Sizing the variables takes a moment, so it waits for a pause: Run All goes on at full speed.
SETTLE_SECONDS = 0.3


class Dashboard(ipywidgets.VBox):
    """Memory, the cells, the largest variables and the latest fixes, kept up to date."""

    def __init__(self, shell: Any, state: State) -> None:
        self._state, self._journal = state, state.journal
        self._usage, self._cells, self._fixes = html_widget(), html_widget(), html_widget()
        self._variables = VariablePanel(shell, state)
        self._drawing = threading.Lock()
        self._busy, self._closed = threading.Event(), threading.Event()
        self._context = contextvars.copy_context()
        self._others = breakdown(state.limit).others
        self._settling: asyncio.TimerHandle | None = None
        parts = [self._usage, self._cells, *self._variables.widgets, self._fixes]
        frame = {"border": f"1px solid {tint(GREY, 0.3)}", "padding": "10px 14px"}
        super().__init__(parts, layout={**frame, "max_width": "880px"})
        self._draw()
        self._variables.refresh()
        self._journal.listeners.append(self)
        # Not a threading.Thread: code that joins every thread would wait for it forever.
        _thread.start_new_thread(self._animate, ())
        if self._journal.run:
            self.cell_began()

    def cell_began(self) -> None:
        # It tells ipykernel which cell the thread's messages belong to.
        self._context = contextvars.copy_context()
        self._busy.set()

    def refresh(self) -> None:
        """For the kernel's own thread, when a cell has ended or something else has changed."""
        if not self._journal.run:
            self._busy.clear()
        self._draw()
        if self._settling:
            self._settling.cancel()
        try:
            self._settling = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._settle)
        except RuntimeError:  # There is no event loop.
            self._settle()

    def close(self) -> None:
        # ipywidgets also calls this as the object is destroyed, even if it was never finished.
        if self in getattr(getattr(self, "_journal", None), "listeners", ()):
            self._journal.listeners.remove(self)
            self._closed.set()
            self._busy.set()
            if self._settling:
                self._settling.cancel()
            for widget in list(_parts_of(self)):
                widget.close()
        super().close()

    def _settle(self) -> None:
        if not self._journal.run:
            with suppress(Exception):  # Between cells there is nowhere to say so.
                self._variables.refresh()
                self._draw()

    def _animate(self) -> None:
        pause = FRAME_SECONDS
        while self._busy.wait() and not self._closed.wait(pause):
            running = None
            # Near the limit even a frame may be refused its memory. The next one may not be.
            with suppress(Exception):
                if (running := self._journal.running()) and running.seconds > FRAME_SECONDS / 2:
                    self._context.copy().run(self._draw)
            patient = running is not None and running.seconds > PATIENT_AFTER_SECONDS
            pause = PATIENT_FRAME_SECONDS if patient else FRAME_SECONDS

    def _draw(self) -> None:
        with self._drawing:
            running = self._journal.running()
            now = self._usage_now()
            self._usage.value = panels.usage(now, self._mode()) + meters_html(clusters.meters())
            entries = [*self._journal.cells, *filter(None, [running])]
            self._cells.value = panels.cells(entries, now.budget.limit)
            self._fixes.value = panels.fixes(self._journal.fixable)

    def _usage_now(self) -> panels.Usage:
        if run := self._journal.run:
            # The watcher has the figures already; reading forked workers afresh is slow.
            budget, reading = run.budget, run.live()
            budget = replace(budget, used=reading.used, free=max(budget.limit - reading.used, 0))
            own = proc.status(os.getpid())
            return panels.Usage(budget, max(reading.used - own.used, 0) if own else 0, self._others)
        found = breakdown(self._state.limit)
        self._others = found.others
        return panels.Usage(found.budget, found.budget.used - found.kernel, found.others)

    def _mode(self) -> str:
        always = self._state.always
        if always is None:
            return "`%memguard on` guards every cell"
        return "every cell is measured" if always.watch_only else "every cell is guarded"


def _parts_of(box: Any) -> Iterator[Any]:
    yield box.layout
    for child in box.children:
        yield from _parts_of(child) if hasattr(child, "children") else (child.layout, child.style)
        yield child
