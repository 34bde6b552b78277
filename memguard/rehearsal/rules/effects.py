"""Calls that are made for their effect: printing, plotting, waiting and saving."""

from __future__ import annotations

import contextlib
import io
import math
import os
from typing import Any

import numpy as np

from memguard import sandbox
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.placeholders import DisplayPlaceholder, UndrawnPlot
from memguard.rehearsal.rules import figures, saved_files
from memguard.values.tables import is_table, library_of
from memguard.words import names

_SILENT = {
    "builtins": names("print help"),
    "pprint": names("pprint pp"),
    "time": names("sleep"),
    "gc": names("collect"),
    "warnings": names("warn filterwarnings simplefilter"),
    "os": names("makedirs"),
    "posix": names("mkdir"),
    "pathlib": names("mkdir"),
    "numpy": names("set_printoptions seterr"),
    "pandas": names("set_option reset_option"),
}
_OUTPUTS = names("ipywidgets logging rich")
_PLOTS = names("matplotlib seaborn plotly altair bokeh missingno")
# Bytes for each value that is drawn: best, low and high.
_DRAWN = {"plot": (70, 20, 150), "scatter": (80, 30, 200), "imshow": (20, 4, 60)}
_FIGURE = ByteRange(8e6, 0, 40e6)
_WORTH_DRAWING = 40e6

# What a writer needs: a fixed part, bytes for each cell, and a share of the table.
_WRITERS = {
    "to_csv": (12e6, 0, 0), "to_parquet": (40e6, 0, 0.12), "to_feather": (20e6, 0, 0.2),
    "to_pickle": (2e6, 0, 0.05), "to_json": (2e6, 55, 0), "to_excel": (10e6, 420, 0),
    "to_sql": (5e6, 75, 0), "to_hdf": (10e6, 0, 1), "to_orc": (40e6, 0, 0.3),
    "to_stata": (10e6, 0, 2), "to_clipboard": (5e6, 40, 0), "write_table": (40e6, 0, 0.05),
    "write_to_dataset": (60e6, 0, 0.8), "write_dataset": (60e6, 0, 0.8),
    "write_feather": (20e6, 0, 0.2), "write_csv": (12e6, 0, 0), "write_parquet": (40e6, 0, 0.2),
    "write_ipc": (10e6, 0, 0.1), "save": (0, 0, 0), "savez": (16e6, 0, 0), "tofile": (0, 0, 0),
    "savez_compressed": (20e6, 0, 0), "savetxt": (1e6, 0, 0), "save_npz": (20e6, 0, 0),
    "dump": (2e6, 0, 0.05), "imwrite": (0, 0, 1), "write_text": (0, 0, 0), "write_bytes": (0, 0, 0),
}  # fmt: skip
# What a table comes to in a file that is held in memory, as text or compressed.
_IN_A_BUFFER = ByteRange(1, 0, 3)
_WRITING_LIBRARIES = names("pandas numpy pyarrow polars scipy joblib pickle json PIL cv2 pathlib")


def skip(call: Call, context: RunContext) -> Any:
    library, name = call.library, call.name
    if name in ("print", "display") and not context.meter.busy:
        for value in filter(is_table, call.args):
            _show(value, call.site, context)
    if (library, name) == ("gc", "collect"):
        figures.collect(context)
    if name in _SILENT.get(library, ()):
        return 0 if name == "collect" else None
    if isinstance(call.function, UndrawnPlot):
        return _leave_undrawn(call, context)
    if isinstance(call.receiver, DisplayPlaceholder):
        return call.receiver
    if call.module.startswith(("IPython.display", "IPython.core.display", "IPython.lib.display")):
        return DisplayPlaceholder()
    pandas_plot = (
        library == "pandas"
        and "plotting" in f"{call.module} {getattr(call.function, '__module__', '')}"
    )
    if library in _OUTPUTS:
        return DisplayPlaceholder()
    if pandas_plot or (library in _PLOTS and name != "imread" and name != "load_dataset"):
        return PASS if context.config.draws else _leave_undrawn(call, context)
    if name in _WRITERS and library in _WRITING_LIBRARIES:
        return _write(call, context)
    if name == "open" and library in ("io", "builtins", "pathlib", "gzip", "bz2", "lzma"):
        return _open(call, context)
    return PASS


def _show(table: Any, site: int, context: RunContext) -> None:
    """Showing a few rows is free, unless they are picked from Arrow's chunks, which are joined."""
    if context.scaled_shapes.row_ratio(table) > 1 and context.full_bytes(table) > _WORTH_DRAWING:
        dtypes = getattr(table, "dtypes", ())
        if "pyarrow" in (getattr(dtype, "storage", "") for dtype in np.ravel(dtypes)):
            ends = Call(site, table.take, "pandas", "take", table, ([0, -1],), {})
            context.measure(ends, SizeOverride(shape=(2,), cause="a column is joined to be shown"))


def _leave_undrawn(call: Call, context: RunContext) -> DisplayPlaceholder:
    """Drawing is slow, so the first run only guesses, and asks the next to draw if it matters."""
    if context.meter.busy:
        return UndrawnPlot()
    scaled_shapes = context.meter.scaled_shapes_of(call)
    values = max((extent.full[0] for extent in scaled_shapes), default=0)
    if call.name == "imshow":
        values = max((extent.full_cells for extent in scaled_shapes), default=0)
    marks = (
        call.name in ("scatterplot", "lineplot", "line", "__call__") and "kind" not in call.kwargs
    )
    each = ByteRange(*_DRAWN.get("plot" if marks else call.name, (12, 0, 80)))
    rounds = math.prod(context.loop_lengths)
    context.should_draw |= each.high * values * rounds > _WORTH_DRAWING
    working = _FIGURE + each.times(values) + figures.note(call, values, context)
    cause = "every value is copied to be drawn" if each.best * values > _FIGURE.best / 4 else ""
    context.add_working_memory(working, cause, "a plot, which is not drawn")
    return UndrawnPlot()


def _write(call: Call, context: RunContext) -> Any:
    targets = [value for value in call.operands() if _is_target(value)]
    if not targets and call.name in ("to_csv", "to_json", "to_parquet", "write_csv"):
        return PASS
    for target in targets[:1]:
        if isinstance(target, str | os.PathLike):
            _note_written(target, context)
        saved_files.keep(call, target, context)
    if call.library == "pickle" and not context.meter.busy:
        # What it copies depends on the protocol and on each value's class. The file keeps nothing.
        with contextlib.suppress(Exception):
            return context.measure(call, SizeOverride(cause="the value is copied to be pickled"))
    if not context.meter.busy:
        fixed, per_cell, share = _WRITERS[call.name]
        size = fixed
        for table in filter(is_table, call.operands()):
            if extent := context.scaled_shapes.of(table):
                full_bytes = context.full_bytes(table)
                size = (
                    min(fixed, 2e6 + full_bytes * 2)
                    + per_cell * extent.full_cells
                    + share * full_bytes
                )
                if targets and isinstance(targets[0], io.BytesIO | io.StringIO):
                    context.ledger.drop_unseen(id(targets[0]))
                    context.ledger.add_unseen(_IN_A_BUFFER.times(full_bytes), targets[0])
        context.add_working_memory(
            ByteRange.within(size, 2),
            "the table is converted to be saved",
            "a save, which is not made",
        )
    return None


def _is_target(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | io.IOBase) or library_of(value) == "sqlite3"


def _open(call: Call, context: RunContext) -> Any:
    path = call.receiver if call.receiver is not None else call.first_argument()
    mode = call.argument("mode", "r")
    if not isinstance(mode, str) or not set(mode) & set("wax+"):
        return PASS
    if isinstance(path, str | os.PathLike):
        _note_written(path, context)
    return _DiscardedText(path, mode)


def _note_written(path: Any, context: RunContext) -> None:
    """The file then seems to exist, for a later line that copies or moves it."""
    context.written.add(os.path.abspath(path))
    saved_files.forget(os.path.abspath(path), context)
    sandbox.record_write(os.path.abspath(os.fsdecode(path)))


class _DiscardedText(io.TextIOBase):
    def __init__(self, name: Any, mode: str) -> None:
        self.name, self.mode = name, mode

    def write(self, data: Any) -> int:
        return len(data) if isinstance(data, str) else memoryview(data).nbytes

    def writable(self) -> bool:
        return True
