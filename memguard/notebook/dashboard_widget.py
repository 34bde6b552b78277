"""The dashboard's widget, and when each part of it is redrawn."""

from __future__ import annotations

import _thread
import contextvars
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets
from IPython.display import display

from memguard import host
from memguard.host.breakdown import breakdown
from memguard.host.cluster_usage import cluster_usage
from memguard.notebook.idle import IdleKernel
from memguard.notebook.journal import is_noticeable
from memguard.notebook.state import ExtensionState
from memguard.notebook.variable_panel import VariablePanel, html_widget
from memguard.views import dashboard as panels
from memguard.views.clusters import meters_html
from memguard.views.style import GREY, tint

FRAME_SECONDS = 0.4
SLOW_AFTER_SECONDS, SLOW_FRAME_SECONDS = 60.0, 2.0
# Sizing the variables takes a moment, so it waits for a pause: Run All goes on at full speed.
SETTLE_SECONDS = 0.3
# Between cells memory is read this often, or less often where that takes long.
IDLE_SECONDS, _IDLE_RATIO, _LONGEST_PAUSE = 1.0, 20, 10.0

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Dashboard(ipywidgets.VBox):
    """Memory, the cells, the largest variables and the latest fixes, kept up to date."""

    def __init__(self, shell: Any, state: ExtensionState) -> None:
        self._state, self._journal = state, state.journal
        self._usage, self._cells, self._fixes = html_widget(), html_widget(), html_widget()
        self._kernel = IdleKernel(shell, lambda: self._variables.withdraw_question())
        self._variables: VariablePanel = VariablePanel(shell, state, self._kernel)
        # What was used when the variables were last sized.
        self._settled = 0
        self._drawing = threading.Lock()
        self._busy, self._closed = threading.Event(), threading.Event()
        self._context = contextvars.copy_context()
        self._others = breakdown(state.limit).others
        parts = [self._usage, self._cells, *self._variables.widgets, self._fixes]
        frame = {"border": f"1px solid {tint(GREY, 0.3)}", "padding": "10px"}
        super().__init__(parts, layout={**frame, "max_width": "880px"})
        self._draw()
        self._variables.refresh()
        self._journal.listeners.append(self)
        # Not a threading.Thread: code that joins every thread would wait for it forever.
        _thread.start_new_thread(self._animate, ())
        self._kernel.call_later(IDLE_SECONDS, self._poll)
        if self._journal.run:
            self.cell_began()

    def _ipython_display_(self) -> None:
        """Show the widget, with a snapshot for an untrusted notebook or an export."""
        parts = [self._usage.value, self._cells.value, self._variables.html(), self._fixes.value]
        bundle = {
            _WIDGET_VIEW: {"model_id": self.model_id, "version_major": 2, "version_minor": 0},
            "text/html": panels.snapshot(*parts),
            "text/plain": "memguard: `%memguard dashboard` shows this in a running notebook.",
        }
        display(bundle, raw=True)

    def cell_began(self) -> None:
        # It tells ipykernel which cell the thread's messages belong to.
        self._context = contextvars.copy_context()
        self._busy.set()

    def refresh(self) -> None:
        """Redraw, when a cell has ended or something else has changed. For the kernel's thread."""
        if not self._journal.run:
            self._busy.clear()
        self._draw()
        self._kernel.call_later(SETTLE_SECONDS, self._settle)

    def close(self) -> None:
        # ipywidgets also calls this as the object is destroyed, even if it was never finished.
        if self in getattr(getattr(self, "_journal", None), "listeners", ()):
            self._journal.listeners.remove(self)
            self._closed.set()
            self._busy.set()
            self._kernel.close()
            for widget in list(_parts_of(self)):
                widget.close()
        super().close()

    def _settle(self) -> None:
        if not self._kernel.is_busy:
            with suppress(Exception):  # Between cells there is nowhere to say so.
                self._variables.refresh()
                self._settled = host.used()
                self._journal.note_level(self._settled)
                self._draw()

    def _poll(self) -> None:
        """Follow what callbacks and threads do to memory between cells."""
        began = time.monotonic()
        if not self._kernel.is_busy:
            with suppress(Exception):
                self._variables.check_question()
                if is_noticeable(self._settled, host.used()):
                    self._settle()
        pause = max(IDLE_SECONDS, min((time.monotonic() - began) * _IDLE_RATIO, _LONGEST_PAUSE))
        self._kernel.call_later(pause, self._poll)

    def _animate(self) -> None:
        pause = FRAME_SECONDS
        while self._busy.wait() and not self._closed.wait(pause):
            running = None
            # Near the limit even a frame may be refused its memory. The next one may not be.
            with suppress(Exception):
                if (running := self._journal.running()) and running.seconds > FRAME_SECONDS / 2:
                    self._context.copy().run(self._draw)
            is_long = running is not None and running.seconds > SLOW_AFTER_SECONDS
            pause = SLOW_FRAME_SECONDS if is_long else FRAME_SECONDS

    def _draw(self) -> None:
        with self._drawing:
            running = self._journal.running()
            now = self._usage_now()
            self._usage.value = panels.usage(now, self._mode()) + meters_html(cluster_usage())
            entries = [*self._journal.cells, *filter(None, [running])]
            self._cells.value = panels.cells(entries, now.budget.limit)
            self._fixes.value = panels.fixes(*fixable) if (fixable := self._journal.fixable) else ""

    def _usage_now(self) -> panels.Usage:
        if run := self._journal.run:
            # The watcher has the figures already; reading forked workers afresh is slow.
            budget, reading = run.budget, run.live()
            budget = replace(budget, used=reading.used, free=max(budget.limit - reading.used, 0))
            return panels.Usage(
                budget, max(reading.used - host.used_by_this_process(), 0), self._others
            )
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
