"""Hand loads with joins, sorts or groups to Dask DataFrame, in partitions sized to the budget."""

from __future__ import annotations

import ast
import importlib.util
import math
import os
from collections.abc import Iterator

from memguard.cells.editing import STEP, Edit, keyword, literal
from memguard.cells.parsing import ipython_call
from memguard.fixes.expressions import are_iso_dates
from memguard.fixes.loads import ReadCall, head_of, in_chunks, load_at, real_arguments, size_of
from memguard.fixes.proposal import Proposal, Ranked, joined, listed
from memguard.fixes.script import Script
from memguard.libraries.dask import compat
from memguard.libraries.dask.block import dask_client
from memguard.libraries.dask.rewritten_steps import DaskSteps
from memguard.words import names

# Each thread holds several copies of a partition as it parses, splits and joins it.
_PARTITION_SHARE_OF_FREE = 1 / 18
_SMALLEST_PARTITION, _LARGEST_PARTITION = 100_000, 200_000_000
_SMALLEST_BLOCK = 400_000
_FREE_FOR_A_THREAD = 1_000_000_000
_MOST_THREADS = 8
# Dask pauses a worker at this share of its limit, and only data that it can spill lets it go on.
_PAUSE = 0.8
# Python, pandas, Dask and what a shuffle can't spill; and what a thread needs beside them.
_ANY_WORKER, _LEAST_FOR_A_THREAD = 260_000_000, 100_000_000
_PARTITION_SHARE_OF_A_THREAD = 1 / 6
_SHUFFLING = names("merge sort_values groupby drop_duplicates value_counts nunique")
_TEXT_OPTIONS = names(
    "sep delimiter usecols dtype parse_dates date_format na_values keep_default_na decimal "
    "thousands encoding low_memory"
)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst")
_PLAIN_ENCODINGS = ("utf8", "utf-8", "latin1", "latin-1", "iso-8859-1", "cp1252", "ascii")
_HEAD_BYTES = 1_000_000
_TEXT = ("object", "str")
_ORDER = (
    "rows of joins and ties come in another order, row labels differ, and sums may round "
    "differently"
)


def propose(script: Script) -> Iterator[Proposal]:
    free = script.forecast.budget.free
    threads = max(min(os.cpu_count() or 1, _MOST_THREADS, free // _FREE_FOR_A_THREAD), 2)
    if (room := _room_of_a_workers_thread()) < _LEAST_FOR_A_THREAD:
        return
    aim = min(free * _PARTITION_SHARE_OF_FREE / threads, room * _PARTITION_SHARE_OF_A_THREAD)
    aim = min(max(aim, _SMALLEST_PARTITION), _LARGEST_PARTITION)
    # Beside a huge table, one that is large for the budget may be a small share of the peak.
    found = filter(None, (load_at(script, node) for node in script.nodes()))
    large = [load for load in found if load.frame and size_of(load.frame) > 2 * aim]
    if not large or script.is_served or not _is_installed():
        return
    # A step that multiplies rows does so within each partition.
    widest = max(size_of(table) for node in script.nodes() if (table := script.result(node)))
    share = aim / widest
    reads: dict[ast.expr, str] = {}
    checks: list[Edit] = []
    for load in large:
        sample = script.fresh(f"first_rows_{len(checks) + 1}" if checks else "first_rows")
        if text := _dask_read(script, load, share, sample):
            reads[load.call] = text
            checks += _checking(script, load, sample)
        elif load.frame and size_of(load.frame) > free / 2:
            return
    files = [path for load in large for path in (real_arguments(load) or ([], {}))[0]]
    steps = DaskSteps(script, reads, files, aim)
    steps.edits += checks
    if not reads or not steps.follow() or not (block := _in_a_block(script, steps, threads)):
        return
    used = {getattr(node, "attr", "") for one in steps.statements for node in ast.walk(one)}
    left = sorted(steps.names)
    lazy = f"{listed(left)} {'is a lazy Dask frame' if len(left) == 1 else 'are lazy Dask frames'}"
    if used & _SHUFFLING:
        changes = joined(lazy * bool(left), _ORDER, *steps.notes)
        alone = dask_client() is None
        yield Proposal(
            "Hand it to Dask", [block], changes, replaces_read=True, slower_than_disk=alone
        )


def _room_of_a_workers_thread() -> float:
    """The least memory that a thread of any worker has before that worker is paused."""
    client = dask_client()
    known = getattr(getattr(client, "cluster", None), "scheduler_info", None)
    known = known or compat.known_scheduler_info(client)
    rooms = (
        (worker["memory_limit"] * _PAUSE - _ANY_WORKER) / worker["nthreads"]
        for worker in known.get("workers", {}).values()
        if worker.get("memory_limit")
    )
    return min(rooms, default=math.inf)


def _is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("dask", "partd"))


def _checking(script: Script, load: ReadCall, sample: str) -> list[Edit]:
    """Lines that go through a CSV with pandas' parser, and leave a chunk of it in ``sample``.

    Dask lets a row with too many fields pass at the start of a block, or where it reads only some
    columns. It also casts each block to the first rows' dtypes, which wraps a late large integer.
    """
    if load.reader == "read_parquet":
        return []
    chunks = in_chunks(script, load)
    # `chunks` goes through every row before it gives the first, unless it is told the dtypes.
    reading = f"{sample} = next({chunks})"
    lines = [f"for {sample} in {chunks}:", f"{STEP}pass"] if "dtype" in load.given else [reading]
    why = "# Dask can miss a bad row or misjudge a dtype, so pandas' parser sees every row first."
    return [script.before(script.flow.statement_of(load.call), [why, *lines])]


def _dask_read(script: Script, load: ReadCall, share: float, sample: str) -> str | None:
    """Dask's call for a read, in partitions of about that share of it.

    ``sample`` names a few rows that have the whole table's dtypes.
    """
    arguments = real_arguments(load)
    if arguments is None or load.frame is None or not script.flow.runs_once(load.call):
        return None
    paths, options = arguments
    # Dask takes these for a pattern.
    if any(mark in path for path in paths for mark in "*?["):
        return None
    if load.reader == "read_parquet" and set(options) <= {"columns", "filters"}:
        given = [*load.options(script, ("ignore_index",)), _by_row_groups(paths, share)]
    elif load.reader in ("read_csv", "read_table") and _can_be_cut(paths, options):
        if not _blocks_parse_alike(load, options):
            return None
        size = max(sum(map(os.path.getsize, paths)) * share, _SMALLEST_BLOCK)
        given = [*load.options(script, ("ignore_index", "dtype")), f"blocksize={_rounded(size):_}"]
        given.append(_dtypes(script, load, options.get("dtype") or {}, sample))
    else:
        return None
    source = script.argument(load.source)
    if load.many and not isinstance(load.source, ast.List) and not source.startswith("sorted("):
        source = f"list({source})"
    return f"{script.module('dask.dataframe')}.{load.reader}({', '.join([source, *given])})"


def _rounded(size: float) -> int:
    return int(float(f"{size:.0e}"))


def _by_row_groups(paths: list[str], share: float) -> str:
    from memguard.sources.row_groups import row_groups

    groups = row_groups(paths)
    count = int(groups.rows * share / max(groups.longest, 1))
    return f"split_row_groups={count if count > 1 else True}"


def _can_be_cut(paths: list[str], options: dict[str, object]) -> bool:
    """Whether a CSV can be read in blocks.

    Dask cuts a file at any line break, which must not be within a quoted field.
    """
    plain = str(options.get("encoding", "utf8")).lower() in _PLAIN_ENCODINGS
    mapped = isinstance(options.get("dtype", {}), dict)
    if set(options) - _TEXT_OPTIONS or not plain or not mapped:
        return False
    if any(path.lower().endswith(_COMPRESSED) for path in paths):
        return False
    headers = set()
    for path in paths:
        with open(path, "rb") as file:
            headers.add(file.readline(_HEAD_BYTES))
            lines = file.read(_HEAD_BYTES // len(paths)).split(b"\n")[:-1]
        if any(line.count(b'"') % 2 for line in lines):
            return False
    return len(headers) == 1


def _blocks_parse_alike(load: ReadCall, options: dict[str, object]) -> bool:
    """Whether every block of a CSV gives the same types.

    Each block finds its own categories, and guesses a date's format from its own first row.
    """
    assert load.frame is not None
    head = head_of(load, parse_dates=False)
    if "category" in load.frame.dtypes or head is None:
        return False
    # Rows that are all longer than the header give pandas an index, and flags with nulls would
    # be read as text.
    flags = (column.dropna() for _, column in head.select_dtypes(exclude="bool").items())
    if type(head.index).__name__ != "RangeIndex" or any(bool in map(type, c) for c in flags):
        return False
    columns = zip(load.frame.columns, load.frame.dtypes, strict=True)
    dated = [label for label, dtype in columns if dtype.startswith("datetime")]
    if not dated or isinstance(options.get("date_format"), str):
        return True
    if not set(dated) <= set(head.columns):
        return False
    return all(are_iso_dates(head[label]) for label in dated)


def _dtypes(script: Script, load: ReadCall, own: dict[object, object], sample: str) -> str:
    """The dtypes that Dask must be told.

    Dask goes by the first rows, and a block of text that has only digits would be numbers.
    """
    assert load.frame is not None
    first = {label: str(dtype) for label, dtype in head_of(load).dtypes.items()}
    # Told that a column is `bool`, pandas raises for a null. Dask would make it True.
    items = [
        f"{literal(label)}: {literal('bool' if first.get(label) == 'bool' else dtype)}"
        for label, dtype in zip(load.frame.columns, load.frame.dtypes, strict=True)
        if label not in own
        and (dtype in (*_TEXT, "bool") or dtype == "float64" != first.get(label))
    ]
    items.insert(0, f'**{sample}.select_dtypes("number").dtypes')
    if given := keyword(load.call, "dtype"):
        items.append(f"**{script.atom(given)}")
    return f"dtype={{{', '.join(items)}}}"


def _in_a_block(script: Script, steps: DaskSteps, threads: int) -> Edit | None:
    """One edit that puts the statements from Dask's first to its last under `on_dask`."""
    first, last = steps.statements[0], steps.statements[-1]
    inside = script.body[script.body.index(first) : script.body.index(last) + 1]
    nodes = [node for statement in inside for node in ast.walk(statement)]
    texts = (node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr))
    if any(map(ipython_call, nodes)) or any(text.lineno != text.end_lineno for text in texts):
        return None
    if not (script.stands_alone(first) and script.stands_alone(last)):
        return None
    if any(script.lines[one.lineno - 1].lstrip().startswith("%") for one in inside):
        return None
    edits, after = list(steps.edits), ""
    # Only an expression outside the block is displayed.
    if last is script.body[-1] and isinstance(last, ast.Expr) and not _gives_nothing(last.value):
        shown = script.fresh("result")
        edits.insert(0, Edit(script.start(last), script.start(last), f"{shown} = "))
        after = f"{shown}\n"
    whole = Edit(script.line_start(first.lineno), script.in_place_of(last).end, "")
    lines = script.between(whole.start, whole.end, edits).splitlines(keepends=True)
    body = "".join(STEP + line if line.strip() else line for line in lines)
    opening = f"with {script.module('memguard')}.on_dask(threads={threads}):\n"
    return Edit(whole.start, whole.end, opening + body + after)


def _gives_nothing(node: ast.expr) -> bool:
    called = getattr(node, "func", None)
    name = getattr(called, "attr", None) or getattr(called, "id", None)
    return name in ("print", "display", "to_csv", "to_parquet")


OTHER_RESULT = (Ranked(210, propose, on_disk=True),)
