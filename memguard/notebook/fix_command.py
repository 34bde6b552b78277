"""``%memguard fix``: which fix of which card is meant."""

from __future__ import annotations

import re

from IPython.core.error import UsageError

from memguard.notebook.journal import summary_line
from memguard.notebook.state import ExtensionState
from memguard.views.offers import cell_for
from memguard.words import shortened

_USAGE = "Usage: %memguard fix [N] [--card ID]"
_ARGUMENTS = re.compile(r"([0-9]{1,9})? ?(?:--card[ =](\w+))?")
_CODE_WIDTH = 60


def chosen_fix(state: ExtensionState, arguments: list[str]) -> tuple[str, str]:
    """The text of the new cell and, unless the card was named, a remark on whose fix it is."""
    line = " ".join(arguments)
    if not (found := _ARGUMENTS.fullmatch(line)):
        raise UsageError(f"{line!r} does not name a fix.\n{_USAGE}")
    number, card = int(found[1] or 1), found[2]
    if card:
        if card not in state.offered:
            raise UsageError(
                f"This kernel has shown no card {card}. Run that card's cell again for its fixes."
            )
        return _numbered(state.offered[card], number, "that card"), ""
    report = state.report_to_fix()
    if report is None:
        raise UsageError("There is no report yet. Run a cell with %%memguard first.")
    if not (report.forecast and report.forecast.fixes):
        raise UsageError("The last report has no fixes. %%memguard --dry-run looks for some.")
    header = state.header_for_fixes_of(report)
    cells = [cell_for(fix, header) for fix in report.forecast.fixes]
    code = shortened(summary_line(report.forecast.code).replace("`", "'"), _CODE_WIDTH)
    remark = (
        f"this is fix {number} of the latest card, for `{code}`."
        " For an earlier card's fix, use the command on that card."
    )
    return _numbered(cells, number, "the last report"), remark


def _numbered(cells: list[str], number: int, owner: str) -> str:
    if not 1 <= number <= len(cells):
        known = "only fix 1" if len(cells) == 1 else f"fixes 1 to {len(cells)}"
        raise UsageError(f"There is no fix {number}: {owner} has {known}.")
    return cells[number - 1]
