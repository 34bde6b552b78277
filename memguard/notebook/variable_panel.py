"""The dashboard's largest variables, with buttons that ask before they act."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets

from memguard.notebook import actions
from memguard.notebook.actions import Question, Target
from memguard.notebook.idle import IdleKernel
from memguard.notebook.state import ExtensionState
from memguard.notebook.variables import take_inventory
from memguard.views import dashboard as panels
from memguard.views import variables as words
from memguard.views.model import Variable

MOST_ROWS = 8
_QUESTIONS = {
    "Shrink": actions.ask_to_shrink,
    "Spill": actions.ask_to_spill,
    "Delete": actions.ask_to_delete,
}
_BUSY = "A cell is running, so nothing was changed. Try again after it."
_LATE = "A cell has run since you were asked, so nothing was changed."


def html_widget(flex: str = "0 0 auto") -> Any:
    return ipywidgets.HTML(layout={"flex": flex, "min_width": "0", "margin": "0"})


def _label() -> Any:
    """The text beside some buttons, which go below it where they would leave it less than this."""
    return html_widget("999 1 260px")


def _button(label: str, on_click: Callable[[], None], style: str = "") -> Any:
    layout = {"flex": "0 0 auto", "width": "72px", "margin": "2px", "padding": "0"}
    button = ipywidgets.Button(description=label, button_style=style, layout=layout)
    button.on_click(lambda _: on_click())
    return button


def _line(label: Any, *buttons: Any) -> Any:
    group = ipywidgets.HBox(buttons, layout={"flex": "1 0 auto", "justify_content": "flex-end"})
    layout = {"align_items": "center", "flex": "0 0 auto", "flex_flow": "row wrap"}
    return ipywidgets.HBox([label, group], layout=layout)


def _show(widget: Any, shown: object) -> None:
    widget.layout.display = None if shown else "none"


class _VariableRow:
    """One variable's label, with its Shrink, Spill and Delete buttons. It keeps no value."""

    def __init__(self, ask: Callable[[str, Variable], None]) -> None:
        self._ask = ask
        self._variable: Variable | None = None
        self.label = _label()
        self._buttons = {v: _button(v, functools.partial(self._clicked, v)) for v in _QUESTIONS}
        self.widget = _line(self.label, *self._buttons.values())

    def fill(self, variable: Variable | None, savings: dict[str, int]) -> None:
        self._variable = variable
        self.label.value = panels.variable_row(variable, savings) if variable else ""
        for verb, size in savings.items():
            _show(self._buttons[verb], size)
        _show(self.widget, variable)

    def _clicked(self, verb: str) -> None:
        if self._variable:
            self._ask(verb, self._variable)


class VariablePanel:
    """The rows of the largest variables, and the question that confirms a button's action."""

    def __init__(self, shell: Any, state: ExtensionState, kernel: IdleKernel) -> None:
        self._shell, self._state, self._kernel = shell, state, kernel
        self._rows = [_VariableRow(self._ask) for _ in range(MOST_ROWS)]
        self._head, self._foot, self._message = html_widget(), _label(), _label()
        self._head.value = panels.variables_head()
        release = _button("Free", self._ask_to_free)
        confirm = _button("Confirm", self._confirm, "danger")
        self._answers = [confirm, _button("Cancel", lambda: self._say(Question("")))]
        self._say(Question(""))
        lines = [_line(self._foot, release), _line(self._message, *self._answers)]
        self.widgets = [self._head, *(row.widget for row in self._rows), *lines]

    def html(self) -> str:
        """The rows without their buttons."""
        return "".join(label.value for label in (self._head, *(row.label for row in self._rows)))

    def refresh(self) -> None:
        shell = self._shell
        inventory = take_inventory(shell, self._state.limit, with_out=True)
        shown = iter(words.largest(inventory, MOST_ROWS))
        estimates = {"Shrink": actions.shrink_saving, "Spill": actions.spill_saving}
        for row in self._rows:
            variable = next(shown, None)
            savings = {verb: size(shell, variable) for verb, size in estimates.items() if variable}
            row.fill(variable, savings)
        self._foot.value = panels.variables_foot(inventory)

    def withdraw_question(self) -> None:
        """A cell may put new data where the old was, which an answer wouldn't cover."""
        if self._question.act:
            self._say(Question(_LATE))

    def check_question(self) -> None:
        """Close a question whose object a callback or a thread has replaced."""
        if self._target and not self._target.is_as_shown():
            self._say(_changed(self._target))

    def _ask(self, verb: str, variable: Variable) -> None:
        def ask() -> None:
            target = Target(self._shell, variable)
            if not target.is_as_shown():
                self._say(_changed(target))
                return self.refresh()
            self._say(Question("Measuring…"))
            self._say(_QUESTIONS[verb](self._shell, target, self._state.limit), target)

        self._between_cells(ask)

    def _ask_to_free(self) -> None:
        self._between_cells(lambda: self._say(actions.ask_to_free(self._shell, self._state.limit)))

    def _confirm(self) -> None:
        question = self._question

        def act() -> None:
            self.check_question()
            if question.act and question is self._question:  # A second click finds it closed.
                self._say(Question("Working…"))
                outcome = question.act()
                # First, so that the rows have stopped moving when the user turns to them again.
                self.refresh()
                self._state.journal.changed()
                self._say(Question(outcome))

        if question.act:
            self._between_cells(act)

    def _between_cells(self, work: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                return self._say(Question(_BUSY)) if self._kernel.is_busy else work()
            except Exception as error:  # A widget's callback has no output in which to fail.
                self._say(Question(f"That failed ({type(error).__name__}: {error})."))

        if self._kernel.is_busy:  # Said at once, since the kernel's thread may be taken for long.
            self._say(Question(_BUSY))
        else:
            self._kernel.call(attempt)

    def _say(self, question: Question, target: Target | None = None) -> None:
        self._question, self._target = question, target if question.act else None
        text = question.text
        self._message.value = panels.message(text, asks=bool(question.act)) if text else ""
        for button in self._answers:
            _show(button, question.act)


def _changed(target: Target) -> Question:
    return Question(f"{target.label} has changed since it was shown, so it was left alone.")
