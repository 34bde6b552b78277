"""Where a cell's card appears: as a live gauge and then a static card, or as text in a terminal."""

from __future__ import annotations

import contextvars
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from IPython.core.displaypub import CapturingDisplayPublisher

from memguard.host.cluster_usage import cluster_usage
from memguard.run import Live
from memguard.views import as_bundle, html
from memguard.views import card as cards
from memguard.views.model import Card
from memguard.watch.trend_warnings import log_warning, shown_on_a_gauge

# What ends sooner than this is never animated.
FIRST_FRAME_SECONDS = 0.4
FRAME_SECONDS = 0.25
# After a minute nobody is watching that closely.
SLOW_AFTER_SECONDS, SLOW_FRAME_SECONDS = 60.0, 1.0

_EMPTY = {"text/plain": "", "text/html": ""}

# Gives the card for this many seconds into an animation, or None to leave the last one.
Frames = Callable[[float], Card | None]


class StaticScreen:
    """Shows cards where nothing can be changed once shown: a terminal, or captured output."""

    can_replace = False

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._warned = False

    def animate(self, frames: Frames, delay: float = FIRST_FRAME_SECONDS) -> None:
        """Show what memguard is busy with, if that lasts beyond ``delay``."""

    def clear(self) -> None:
        """Take back what has been shown."""

    def open(self, card: Card, read: Callable[[], Live]) -> None:
        """Show the card of a cell about to start, if it warns. ``read`` gives its memory."""
        self._warned = bool(card.offers) or card.tone == "warning"
        if self._warned:
            self._publisher.publish(as_bundle(replace(card, stale_title="")))

    def warn(self, text: str) -> None:
        """Show the trend's warning for a cell that has no card. Any thread may call this."""
        log_warning(text)

    def close(self, card: Card | None, *, at_the_end: bool = False) -> None:
        """Show the last card, if any, of a cell that is over or won't run.

        With ``at_the_end`` it goes below whatever the cell has printed or cleared.
        """
        if card:
            self._publisher.publish(
                as_bundle(cards.without_forecast(card) if self._warned else card)
            )


class _Output:
    """One output of the cell, which is replaced in place."""

    def __init__(self, publisher: Any) -> None:
        self._publisher, self._id = publisher, {"display_id": uuid.uuid4().hex}
        self.bundle: dict[str, str] | None = None

    def show(self, bundle: dict[str, str]) -> None:
        if bundle != self.bundle:
            self._publisher.publish(bundle, transient=self._id, update=self.bundle is not None)
            self.bundle = bundle

    def clear(self) -> None:
        if self.bundle:
            self.show(_EMPTY)


class LiveScreen(StaticScreen):
    """Shows one card that a thread keeps up to date.

    Every frame is plain HTML, which a saved notebook can show with no kernel. A widget would
    reopen as "model not found".
    """

    can_replace = True

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        # A running cell's fixes are apart from its gauge, so that they can be selected and clicked.
        self._card, self._details = _Output(self._publisher), _Output(self._publisher)
        self._is_over = False
        # A warning from another thread must not appear after the cell's end.
        self._ending = threading.Lock()
        self._animation: tuple[threading.Thread, threading.Event] | None = None

    def animate(self, frames: Frames, delay: float = FIRST_FRAME_SECONDS) -> None:
        self._start(self._play, frames, delay)

    def clear(self) -> None:
        self._halt()
        self._card.clear()
        self._details.clear()

    def open(self, card: Card, read: Callable[[], Live]) -> None:
        self._halt()
        is_split = bool(card.offers or card.all_rows)
        self._draw(card, top_only=is_split)
        if is_split:
            self._details.show({"text/plain": "", "text/html": html.render_halves(card)[1]})

        def frames(_: float) -> Card | None:
            nonlocal card
            now = read()
            card = replace(card, quiet=card.quiet and not now.on_disk)
            card = cards.measured(card, tuple(now.timeline), now.used, now.peak)
            return None if card.quiet else _with_details(card, now)

        self._start(shown_on_a_gauge()(self._play), frames, FIRST_FRAME_SECONDS)

    def warn(self, text: str) -> None:
        # Near the limit it may be refused its memory.
        with self._ending, suppress(Exception):
            if not self._is_over:
                self._card.show(as_bundle(cards.trend_warning(text)))

    def close(self, card: Card | None, *, at_the_end: bool = False) -> None:
        with self._ending:
            self._is_over = True
        self._halt()
        if card and self._card.bundle and not at_the_end:
            self._card.show(as_bundle(card))
            self._details.clear()
        else:
            self.clear()
            super().close(card)

    def _start(self, play: Callable[..., None], frames: Frames, delay: float) -> None:
        self._halt()
        # The context tells ipykernel which cell the thread's messages belong to.
        run, over = contextvars.copy_context().run, threading.Event()
        arguments = (play, frames, delay, over)
        thread = threading.Thread(target=run, args=arguments, name="memguard gauge", daemon=True)
        thread.start()
        self._animation = thread, over

    def _halt(self) -> None:
        if self._animation:
            thread, over = self._animation
            over.set()
            thread.join()
            self._animation = None

    def _play(self, frames: Frames, pause: float, over: threading.Event) -> None:
        began = time.monotonic()
        while not over.wait(pause):
            seconds = time.monotonic() - began
            pause = SLOW_FRAME_SECONDS if seconds > SLOW_AFTER_SECONDS else FRAME_SECONDS
            # Near the limit even a frame may be refused its memory. The next one may not be.
            with suppress(Exception):
                if card := frames(seconds):
                    self._draw(card, top_only=self._details.bundle is not None)

    def _draw(self, card: Card, *, top_only: bool) -> None:
        bundle = as_bundle(card)
        self._card.show(bundle | {"text/html": html.render_halves(card)[0]} if top_only else bundle)


def screen_for(shell: Any) -> StaticScreen:
    captured = isinstance(shell.display_pub, CapturingDisplayPublisher)
    live = getattr(shell, "kernel", None) is not None and not captured
    return LiveScreen(shell) if live else StaticScreen(shell)


def show(shell: Any, card: Card) -> None:
    """Display a card that stands alone."""
    shell.display_pub.publish(as_bundle(card))


def _with_details(card: Card, now: Live) -> Card:
    assert card.gauge
    projection, is_warning = (
        (now.projection.text, now.projection.is_warning) if now.projection else ("", False)
    )
    if now.is_thrashing:
        projection, is_warning = cards.THRASHING, True
    gauge = replace(card.gauge, projection=projection, is_warning=is_warning, workers=now.workers)
    return replace(card, gauge=replace(gauge, meters=cluster_usage(), on_disk=now.on_disk))
