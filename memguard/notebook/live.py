"""Where a cell's card appears: as a live gauge and then a static card, or as text in a terminal."""

from __future__ import annotations

import contextvars
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from IPython.core.displaypub import CapturingDisplayPublisher

from memguard import clusters
from memguard.run import Live
from memguard.views import as_bundle, html
from memguard.views import card as cards
from memguard.views.model import Card
from memguard.watch.outlook import log_warning, shown_on_a_gauge

# A cell that ends sooner than this never gets a widget, nor does one whose card stays quiet.
FIRST_FRAME_SECONDS = 0.4
FRAME_SECONDS = 0.25
# After a minute nobody is watching that closely.
PATIENT_AFTER_SECONDS, PATIENT_FRAME_SECONDS = 60.0, 1.0

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class StaticScreen:
    """For a terminal, or output that is being captured: nothing once shown can be changed."""

    can_take_back = False

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._warned = False

    def open(self, card: Card, read: Callable[[], Live]) -> None:
        """The cell is about to start; ``read`` gives its memory so far."""
        self._warned = bool(card.offers) or card.tone == "warning"
        if self._warned:
            self._publisher.publish(as_bundle(card))

    def warn(self, text: str) -> None:
        """Show the trend's warning for a cell that has no card. Any thread may call this."""
        log_warning(text)

    def close(self, card: Card | None) -> None:
        """The cell is over, or won't run. Without a card, memguard has nothing to show for it."""
        if card:
            self._publisher.publish(
                as_bundle(cards.without_forecast(card) if self._warned else card)
            )


class LiveScreen(StaticScreen):
    """One output that a thread keeps up to date, and that ends as plain HTML.

    The widget is shown as a raw bundle under a display id, since only that can be replaced: a
    widget left in a saved notebook reopens as "model not found".
    """

    can_take_back = True

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._id = {"display_id": uuid.uuid4().hex}
        self._over = threading.Event()
        self._shown = False
        # A warning from another thread must not appear after the cell's end.
        self._ending = threading.Lock()
        self._thread: threading.Thread | None = None
        self._widgets: list[Any] = []

    def open(self, card: Card, read: Callable[[], Live]) -> None:
        # Here and not in the thread, where an import would run under the guard.
        import ipywidgets  # noqa: F401

        self._replace(as_bundle(card))
        # The context tells ipykernel which cell the thread's messages belong to.
        arguments = (self._animate, card, read)
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=arguments, name="memguard gauge", daemon=True)
        thread.start()
        self._thread = thread

    def warn(self, text: str) -> None:
        # Near the limit it may be refused its memory.
        with self._ending, suppress(Exception):
            if not self._over.is_set():
                self._replace(as_bundle(cards.trend_warning(text)))

    def close(self, card: Card | None) -> None:
        with self._ending:
            self._over.set()
        if not self._shown:
            return super().close(card)
        if self._thread:
            self._thread.join()
        if card and card.tone != "danger":
            self._replace(as_bundle(card))
        else:
            # A stop is explained next to its error, below whatever the cell printed or cleared.
            self._replace({"text/plain": "", "text/html": ""})
            super().close(card)
        for widget in reversed(self._widgets):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
        self._widgets.clear()

    def _replace(self, bundle: dict[str, Any]) -> None:
        self._publisher.publish(bundle, transient=self._id, update=self._shown)
        self._shown = True

    @shown_on_a_gauge()
    def _animate(self, card: Card, read: Callable[[], Live]) -> None:
        pause = FIRST_FRAME_SECONDS
        while not self._over.wait(pause):
            # Near the limit even a frame may be refused its memory. The next one may not be.
            with suppress(Exception):
                now = read()
                patient = now.seconds > PATIENT_AFTER_SECONDS
                pause = PATIENT_FRAME_SECONDS if patient else FRAME_SECONDS
                card = cards.measured(card, tuple(now.timeline), now.used, now.peak)
                if not card.quiet:
                    self._draw(_with_details(card, now))

    def _draw(self, card: Card) -> None:
        if "google.colab" in sys.modules:  # it doesn't redraw a widget while a cell runs
            self._replace(as_bundle(card))
        elif self._widgets:
            self._widgets[0].value = html.render_halves(card)[0]
        else:
            import ipywidgets

            layout = {"margin": "0", "width": "100%"}
            halves = [ipywidgets.HTML(half, layout=layout) for half in html.render_halves(card)]
            box = ipywidgets.VBox([half for half in halves if half.value])
            self._widgets += [*halves, box]
            view = {"model_id": box.model_id, "version_major": 2, "version_minor": 0}
            self._replace({**as_bundle(card), WIDGET_VIEW: view})


def screen_for(shell: Any) -> StaticScreen:
    captured = isinstance(shell.display_pub, CapturingDisplayPublisher)
    live = getattr(shell, "kernel", None) is not None and not captured
    return LiveScreen(shell) if live else StaticScreen(shell)


def show(shell: Any, card: Card) -> None:
    """Display a card that stands alone."""
    shell.display_pub.publish(as_bundle(card))


def _with_details(card: Card, now: Live) -> Card:
    assert card.gauge
    outlook, alarm = (now.outlook.text, now.outlook.alarm) if now.outlook else ("", False)
    gauge = replace(card.gauge, outlook=outlook, alarm=alarm, workers=now.workers)
    return replace(card, gauge=replace(gauge, meters=clusters.meters()))
