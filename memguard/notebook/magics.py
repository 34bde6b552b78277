"""``%%memguard``, ``%memguard`` and ``%config MemGuard``.

The views are imported when there is something to show, which keeps ``%load_ext`` quick.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from memguard import host, settings
from memguard.errors import OptionError
from memguard.notebook import flags, why
from memguard.notebook.header import FlaggedCell
from memguard.notebook.routing import follow_mode
from memguard.notebook.state import ExtensionState
from memguard.run import Run
from memguard.sizes import format_size, parse_size

LINE_USAGE = (
    "%memguard, %memguard fix [N], %memguard restore [NAME...],"
    " or %memguard on | off | dashboard | vars | free | why"
)


def _setting(meaning: str) -> Any:
    return traitlets.Any(None, allow_none=True, help=meaning).tag(config=True)


def _say(text: str) -> None:
    from memguard import views
    from memguard.views.model import Card

    display(views.as_bundle(Card("memguard", text, quiet=True)), raw=True)


@magics_class
class MemGuard(Magics):
    """memguard's settings. One left at None is read from the variable MEMGUARD_<NAME>."""

    # Each has the name of the function in `settings` that reads and checks it.
    limit = _setting("The default for --limit, such as '8GB' or '80%'.")
    rehearse = _setting("The default for --rehearse, in seconds.")
    arrow_system_pool = _setting("Whether %load_ext may choose Arrow's system allocator.")
    progress = _setting("Whether long loads show a progress bar.")
    record = _setting("Whether the running cell is recorded on disk, for %memguard why.")
    record_folder = _setting("Where the folder of those records is kept.")
    rescue = _setting("Whether a dying kernel's variables are saved, for %memguard restore.")
    spill_folder = _setting("Where spilled arrays and rescued variables go, on a real disk.")

    def __init__(self, shell: Any, state: ExtensionState) -> None:
        self._shell = shell
        super().__init__(shell)
        self.state = state

    @traitlets.observe(
        "limit",
        "rehearse",
        "arrow_system_pool",
        "progress",
        "record",
        "record_folder",
        "rescue",
        "spill_folder",
    )
    def _pass_on(self, change: Any) -> None:
        """Hand a setting to the rest of memguard. A bad one is reported now, and when it's used."""
        settings.configured[change.name] = change.new
        try:
            getattr(settings, change.name)()
        except OptionError as error:
            self._shell.show_usage_error(error)

    @line_cell_magic
    def memguard(self, line: str, cell: str | None = None) -> Any:
        """Forecast a cell's peak memory, refuse it if it can't fit, and stop it if it runs away.

        %%memguard [--limit SIZE] [--dry-run] [--force] [--fix] [--spill] [--watch-only] [--rehearse SECONDS]

          --limit SIZE        8GB, 1.5 GiB, 512Mi, 4g, bytes, 80% of the detected limit,
                              or +500MB above what is used now
          --dry-run           forecast and show fixes; run nothing
          --force             run in spite of the forecast, still guarded
          --fix               run the best exact fix in place of a cell that is tight or won't fit
          --spill             run it as it is, with its large arrays on disk once RAM runs short
          --watch-only        measure; never refuse or stop
          --rehearse SECONDS  time allowed for trying the cell on samples (2); 0 for none

        %memguard             what is used, the limit, and where the limit comes from
        %memguard fix [N]     put fix N of the latest card, or with --card ID of that one, in a new cell
        %memguard on, off     guard every cell; `on` takes the flags above, but for --dry-run
        %memguard dashboard   memory, cells, variables and fixes, kept up to date
        %memguard vars        what holds memory
        %memguard free        release what only Out, tracebacks and allocators hold
        %memguard why         why the last kernel died
        %memguard restore     bring back the variables that it saved, or those that you name

        `%config MemGuard` lists the defaults that can be set.
        """  # noqa: E501
        if cell is not None:
            from memguard.notebook.under_magic import run_inside_magic

            return run_inside_magic(self._shell, FlaggedCell(line, cell), self.state)
        commands: dict[str, Callable[[list[str]], None]] = {
            "": self._show_budget,
            "fix": self._insert_fix,
            "on": self._turn_on,
            "off": self._turn_off,
            "dashboard": self._show_dashboard,
            "vars": self._show_variables,
            "free": self._free,
            "why": lambda arguments: why.explain(self._shell),
            "restore": self._restore,
            **dict.fromkeys(["help", "--help", "-h"], self._show_help),
        }
        name, *arguments = line.partition("#")[0].split() or [""]
        if name.startswith("-") and name not in commands:
            raise UsageError(
                f"Flags go with the cell magic, which has two % signs and is a cell's first line."
                f"\nUsage: {flags.USAGE}"
            )
        if name not in commands:
            raise UsageError(f"%memguard has no command {name!r}.\nUsage: {LINE_USAGE}")
        if arguments and name not in ("fix", "on", "restore"):
            raise UsageError(f"%memguard {name} takes nothing more.\nUsage: {LINE_USAGE}")
        with flags.as_usage_error():
            commands[name](arguments)
        return None

    def _show_budget(self, arguments: list[str]) -> None:
        display(host.budget(self.state.limit))

    def _turn_on(self, arguments: list[str]) -> None:
        options = flags.parse(" ".join(arguments), flags.ON_USAGE)
        if options.dry_run:
            raise UsageError(f"With --dry-run no cell would run.\nUsage: {flags.ON_USAGE}")
        # The first cell shouldn't wait for the forecaster's modules, or for the watcher to start.
        importlib.import_module("memguard.forecasting")
        first = Run(replace(options, watch_only=True, unreported=True))
        first.start()
        first.finish(None)
        if options.limit is not None and parse_size(options.limit).kind == "above":
            options = replace(options, limit=host.budget(options.limit).limit)
        self.state.always = replace(options, always_on=True)
        self.state.journal.changed()
        verb = "measured" if options.watch_only else "guarded"
        limit = format_size(host.budget(options.limit).limit)
        start = "here" if follow_mode(self._shell, self.state) else "the next cell"
        _say(f"everything is {verb} from {start} on, with a limit of {limit}.")

    def _turn_off(self, arguments: list[str]) -> None:
        self.state.always = None
        self.state.journal.changed()
        follow_mode(self._shell, self.state)
        _say("only cells with %%memguard are guarded.")

    def dashboard(self) -> Any:
        """The shell's one dashboard, which may be shown in any number of places."""
        from memguard.notebook.dashboard_widget import Dashboard

        return next(iter(self.state.journal.listeners), None) or Dashboard(self._shell, self.state)

    def _show_dashboard(self, arguments: list[str]) -> None:
        if getattr(self._shell, "kernel", None) is None:  # A terminal draws no widget.
            self._show_variables([])
        else:
            display(self.dashboard())

    def _show_variables(self, arguments: list[str]) -> None:
        from memguard.notebook.variables import take_inventory
        from memguard.views import variables as variable_views

        display(variable_views.as_bundle(take_inventory(self._shell, self.state.limit)), raw=True)

    def _free(self, arguments: list[str]) -> None:
        from memguard.notebook.variables import free
        from memguard.views import variables as variable_views

        size = free(self._shell)
        self.state.journal.changed()
        _say(variable_views.freed(size, host.budget(self.state.limit)))

    def _restore(self, arguments: list[str]) -> None:
        from memguard.notebook.restore import restore

        names = " ".join(arguments).replace(",", " ").split()
        restore(self._shell, why.archive_of(self._shell), names, self.state.always)
        self.state.journal.changed()

    def _show_help(self, arguments: list[str]) -> None:
        print(inspect.getdoc(MemGuard.memguard))

    def _insert_fix(self, arguments: list[str]) -> None:
        from memguard.notebook.fix_command import chosen_fix

        cell, remark = chosen_fix(self.state, arguments)
        self._shell.set_next_input(cell)
        if remark:
            _say(remark)
