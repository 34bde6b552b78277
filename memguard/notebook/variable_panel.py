"""The dashboard's largest variables, with buttons that ask before they act.

It keeps names and ids, never a value.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets

from memguard.notebook import actions
from memguard.notebook.state import State
from memguard.notebook.variables import free, take_inventory
from memguard.sizes import MB
from memguard.views import dashboard as panels
from memguard.views import variables as words
from memguard.views.model import Variable

MOST_ROWS = 8
_BUTTON_WIDTH = 76


def html_widget() -> Any:
    return ipywidgets.HTML(layout={"flex": "1 1 auto", "min_width": "0", "margin": "0"})


def _button(label: str, on_click: Callable[[], None], style: str = "") -> Any:
    layout = {"flex": "0 0 auto", "width": f"{_BUTTON_WIDTH}px", "margin": "1px 2px"}
    button = ipywidgets.Button(description=label, button_style=style, layout=layout)
    button.on_click(lambda _: on_click())
    return button


def _line(*children: Any) -> Any:
    return ipywidgets.HBox(children, layout={"align_items": "center", "flex": "0 0 auto"})


def _show(widget: Any, shown: object) -> None:
    widget.layout.display = None if shown else "none"


class _Row:
    def __init__(self, ask: Callable[[str, Variable], None]) -> None:
        self._ask = ask
        self._variable: Variable | None = None
        self._label = html_widget()
        self._shrink, delete = (
            _button(verb, functools.partial(self._clicked, verb)) for verb in ("Shrink", "Delete")
        )
        self.widget = _line(self._label, self._shrink, delete)

    def fill(self, variable: Variable | None, saving: int) -> None:
        self._variable = variable
        self._label.value = panels.variable_row(variable, saving) if variable else ""
        self._shrink.layout.visibility = None if saving else "hidden"
        _show(self.widget, variable)

    def _clicked(self, verb: str) -> None:
        if self._variable:
            self._ask(verb, self._variable)


class VariablePanel:
    def __init__(self, shell: Any, state: State) -> None:
        self._shell, self._state = shell, state
        self._rows = [_Row(self._ask) for _ in range(MOST_ROWS)]
        self._asked: tuple[str, Variable] | None = None
        head, self._foot, self._message = html_widget(), html_widget(), html_widget()
        head.value = panels.variables_head()
        head.layout.margin = f"0 {2 * (_BUTTON_WIDTH + 4)}px 0 0"
        self._release = _button("Free", self._free)
        self._answers = [_button("Confirm", self._confirm, "danger"), _button("Cancel", self._say)]
        self._say()
        lines = [_line(self._foot, self._release), _line(self._message, *self._answers)]
        self.widgets = [_line(head), *(row.widget for row in self._rows), *lines]

    def refresh(self) -> None:
        inventory = take_inventory(self._shell, self._state.limit, probe=False)
        shown = iter(words.largest(inventory, MOST_ROWS))
        for row in self._rows:
            variable = next(shown, None)
            row.fill(variable, actions.shrink_saving(self._shell, variable) if variable else 0)
        self._foot.value = panels.variables_foot(inventory)
        _show(self._release, inventory.releasable >= MB)

    def _ask(self, verb: str, variable: Variable) -> None:
        names = words.names_of(variable)
        question = f"Delete `{names}`? That frees {words.frees(variable)}, and can't be undone."
        if verb == "Shrink":
            question = (
                f"Replace `{names}` with `memguard.shrink({variable.names[0]})`? Its values stay"
                " the same, but arithmetic on its columns is then done in 32 bits."
            )
        self._say(question, asked=(verb, variable))

    def _say(self, text: str = "", asked: tuple[str, Variable] | None = None) -> None:
        self._asked = asked
        self._message.value = panels.message(text, asks=bool(asked)) if text else ""
        for button in self._answers:
            _show(button, asked)

    def _confirm(self) -> None:
        if self._asked is None:  # A second click.
            return
        verb, variable = self._asked
        self._say("Working…")
        if verb == "Delete":
            self._act(lambda: actions.delete(self._shell, variable))
        else:
            self._act(lambda: actions.shrink(self._shell, variable, self._state.limit))

    def _free(self) -> None:
        self._act(lambda: f"Done: {words.came_back(free(self._shell))}.")

    def _act(self, action: Callable[[], str]) -> None:
        # A front end may send clicks to a subshell, where they don't wait for the cell.
        if self._state.journal.run and threading.current_thread() is not threading.main_thread():
            return self._say("A cell is running, so nothing was changed. Try again after it.")
        try:
            self._say(action())
        except Exception as error:  # A widget's callback has no output in which to fail.
            self._say(f"That failed ({type(error).__name__}: {error}).")
        self.refresh()
        self._state.journal.changed()
