"""Swap pandas' readers for memguard's, which give the same frame without a second copy."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import Edit, keyword
from memguard.fixes.loads import ReadCall, lean_call, loads
from memguard.fixes.proposal import IN_PLACE, Proposal
from memguard.fixes.script import Script


def propose(script: Script) -> Iterator[Proposal]:
    edits = [edit for load in loads(script) if not load.lean and (edit := _swap(script, load))]
    yield Proposal(IN_PLACE, [*edits, *_through_arrow(script)])


def _swap(script: Script, load: ReadCall) -> Edit | None:
    if function := lean_call(script, load):
        return script.replace(load.call.func, function)
    if load.reader == "read_json" and not _reads_lines(script, load):
        return None
    arguments = [f"[{script.argument(load.source)}]", script.of(load.call.func)]
    arguments += load.options(script)
    return script.replace(
        load.call, f"{script.module('memguard')}.read_many({', '.join(arguments)})"
    )


def _reads_lines(script: Script, load: ReadCall) -> bool:
    seen = load.observation.arguments.get("lines") if load.observation else None
    return seen is True or script.constant(keyword(load.call, "lines")) is True


def _through_arrow(script: Script) -> Iterator[Edit]:
    """``pq.read_table(path).to_pandas()`` is what ``pd.read_parquet(path)`` does."""
    for node, _ in script.calls("pyarrow", "to_pandas"):
        match node:
            case ast.Call(ast.Attribute(ast.Call(function, [path], []) as read), [], []):
                seen = script.seen(read)
                by_path = seen is not None and isinstance(seen.arguments.get(0), str)
                module = getattr(script.lookup(function), "__module__", "")
                if (
                    by_path
                    and module.startswith("pyarrow.parquet")
                    and script.function(function) == "pyarrow.read_table"
                ):
                    lean = f"{script.module('memguard')}.read_parquet({script.argument(path)})"
                    yield script.replace(node, lean)
