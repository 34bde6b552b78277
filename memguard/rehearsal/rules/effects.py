"""Calls that are made for their effect: printing, plotting, waiting and saving. None is made."""

from __future__ import annotations

import io
import os
from typing import Any

from memguard.rehearsal.anatomy import is_table, library_of
from memguard.rehearsal.calls import PASS, Call
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Shown
from memguard.rehearsal.words import names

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
    "pandas": names("set_option reset_option info"),
}
_DISPLAYS = names("matplotlib seaborn plotly altair bokeh ipywidgets logging rich missingno")
# Bytes for each value that is drawn: best, low and high.
_DRAWN = {"plot": (70, 20, 150), "scatter": (80, 30, 200), "imshow": (20, 4, 60)}
_FIGURE = Amount(8e6, 0, 40e6)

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
_IN_A_BUFFER = Amount(1, 0, 3)
_WRITING_LIBRARIES = names("pandas numpy pyarrow polars scipy joblib pickle json PIL cv2 pathlib")


def skip(call: Call, stage: Stage) -> Any:
    library, name = call.library, call.name
    if name in _SILENT.get(library, ()):
        return 0 if name == "collect" else None
    if isinstance(call.receiver, Shown):
        return call.receiver
    if call.module.startswith(("IPython.display", "IPython.core.display", "IPython.lib.display")):
        return Shown()
    pandas_plot = (
        library == "pandas"
        and "plotting" in f"{call.module} {getattr(call.function, '__module__', '')}"
    )
    if pandas_plot or (library in _DISPLAYS and name != "imread" and name != "load_dataset"):
        return _draw(call, stage)
    if name in _WRITERS and library in _WRITING_LIBRARIES:
        return _write(call, stage)
    if name == "open" and library in ("io", "builtins", "pathlib", "gzip", "bz2", "lzma"):
        return _open(call, stage)
    return PASS


def _draw(call: Call, stage: Stage) -> Shown:
    if stage.meter.busy or call.library == "logging":
        return Shown()
    extents = stage.meter.extents_of(call)
    values = max((extent.full[0] for extent in extents), default=0)
    if call.name == "imshow":
        values = max((extent.full_cells for extent in extents), default=0)
    marks = (
        call.name in ("scatterplot", "lineplot", "line", "__call__") and "kind" not in call.kwargs
    )
    each = Amount(*_DRAWN.get("plot" if marks else call.name, (12, 0, 80)))
    cause = "every value is copied to be drawn" if each.best * values > _FIGURE.best / 4 else ""
    stage.use_briefly(_FIGURE + each.times(values), cause, "a plot, which is not drawn")
    return Shown()


def _write(call: Call, stage: Stage) -> Any:
    targets = [value for value in call.operands() if _is_target(value)]
    if not targets and call.name in ("to_csv", "to_json", "to_parquet", "write_csv"):
        return PASS
    for target in targets[:1]:
        if isinstance(target, str | os.PathLike):
            stage.written.add(os.path.abspath(target))
    if not stage.meter.busy:
        fixed, per_cell, share = _WRITERS[call.name]
        size = fixed
        for table in filter(is_table, call.operands()):
            if extent := stage.extents.of(table):
                full_bytes = stage.full_bytes(table)
                size = (
                    min(fixed, 2e6 + full_bytes * 2)
                    + per_cell * extent.full_cells
                    + share * full_bytes
                )
                if targets and isinstance(targets[0], io.BytesIO | io.StringIO):
                    stage.ledger.drop_unseen(id(targets[0]))
                    stage.ledger.add_unseen(_IN_A_BUFFER.times(full_bytes), targets[0])
        stage.use_briefly(
            Amount.within(size, 2),
            "the table is converted to be saved",
            "a save, which is not made",
        )
    return None


def _is_target(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | io.IOBase) or library_of(value) == "sqlite3"


def _open(call: Call, stage: Stage) -> Any:
    path = call.receiver if call.receiver is not None else call.argument(0, "file")
    mode = call.argument(0 if call.receiver is not None else 1, "mode", "r")
    if not isinstance(mode, str) or not set(mode) & set("wax+"):
        return PASS
    if isinstance(path, str | os.PathLike):
        stage.written.add(os.path.abspath(path))
    return _Sink()


class _Sink(io.TextIOBase):
    def write(self, data: Any) -> int:
        return len(data)

    def writable(self) -> bool:
        return True
