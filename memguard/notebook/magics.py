"""``%%memguard``, ``%memguard`` and ``%config MemGuard``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from memguard import host, settings
from memguard.errors import OptionError
from memguard.notebook import flags
from memguard.notebook.execution import run_inside_magic
from memguard.notebook.guarded import History
from memguard.notebook.header import Cell
from memguard.run import last_report

LINE_USAGE = "%memguard, or %memguard fix [N]"


def _setting(meaning: str) -> Any:
    return traitlets.Any(None, allow_none=True, help=meaning).tag(config=True)


@magics_class
class MemGuard(Magics):
    """memguard's settings. One left at None is read from the variable MEMGUARD_<NAME>."""

    # Each has the name of the function in `settings` that reads and checks it.
    limit = _setting("The default for --limit, such as '8GB' or '80%'.")
    rehearse = _setting("The default for --rehearse, in seconds.")
    arrow_system_pool = _setting("Whether %load_ext may choose Arrow's system allocator.")
    progress = _setting("Whether long loads show a progress bar.")

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        super().__init__(shell)
        self.history = History()

    @traitlets.observe("limit", "rehearse", "arrow_system_pool", "progress")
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

        %%memguard [--limit SIZE] [--dry-run] [--force] [--fix] [--watch-only] [--rehearse SECONDS]

          --limit SIZE        8GB, 1.5 GiB, 512Mi, 4g, bytes, 80% of the detected limit,
                              or +500MB above what is used now
          --dry-run           forecast and show fixes; run nothing
          --force             run in spite of the forecast, still guarded
          --fix               run the best exact fix in place of a cell that is tight or won't fit
          --watch-only        measure; never refuse or stop
          --rehearse SECONDS  time allowed for trying the cell on samples (2); 0 for none

        %memguard             what is used, the limit, and where the limit comes from
        %memguard fix [N]     put fix N of the last report into a new cell

        `%config MemGuard` lists the defaults that can be set.
        """
        if cell is not None:
            return run_inside_magic(self._shell, Cell(line, cell), self.history)
        commands: dict[str, Callable[[list[str]], None]] = {
            "": self._show_budget,
            "fix": self._insert_fix,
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
        commands[name](arguments)
        return None

    def _show_budget(self, arguments: list[str]) -> None:
        try:
            display(host.budget())
        except OptionError as error:
            raise UsageError(str(error)) from None

    def _show_help(self, arguments: list[str]) -> None:
        print(inspect.getdoc(MemGuard.memguard))

    def _insert_fix(self, arguments: list[str]) -> None:
        word = " ".join(arguments) or "1"
        if not (word.isascii() and word.isdigit() and len(word) < 10):
            raise UsageError(f"{word!r} is not the number of a fix.\nUsage: %memguard fix [N]")
        report = last_report()
        if report is None:
            raise UsageError("There is no report yet. Run a cell with %%memguard first.")
        fixes = report.forecast.fixes if report.forecast else ()
        if not fixes:
            raise UsageError("The last report has no fixes. %%memguard --dry-run looks for some.")
        if not 1 <= int(word) <= len(fixes):
            known = "only fix 1" if len(fixes) == 1 else f"fixes 1 to {len(fixes)}"
            raise UsageError(f"There is no fix {word}: the last report has {known}.")
        header = self.history.header_for_fixes_of(report)
        self._shell.set_next_input("\n".join([*header, fixes[int(word) - 1].code.rstrip()]))
