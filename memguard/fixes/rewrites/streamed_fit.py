"""In place of loading all the files and then fitting, feed the model from ``memguard.batches``."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.flow import binds, names_in
from memguard.fixes.loads import load_at, reader_named
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.text import STEP, Edit, argument, keyword, wrapped
from memguard.fixes.variables import (
    appended,
    assigned_name,
    is_empty_list,
    value_given,
    without_names,
)
from memguard.sizes import MB

_FLOATS = ("float32", "float64", "float", "numpy.float32", "numpy.float64", "builtins.float")
_FILE_READERS = ("read_csv", "read_table", "read_parquet", "read_json")
_KERAS_BATCH, _PARTIAL_BATCH, _PASSES = "32", 1024, 5
# These have an entry for each row, or need the rows to be in memory.
_BY_ROW = ("sample_weight", "steps_per_epoch")
_REPLACED = ("x", "y", "batch_size", "shuffle", "validation_split")
_BUFFER_SHARE_OF_FREE = 0.15
_BUFFERS = (64, 32, 16, 8, 4)


class _Unfit(Exception):
    """The cell does something to the rows that batches wouldn't."""


class _Trail:
    """Follows the features and the target of a fit back to the files."""

    def __init__(self, script: Script) -> None:
        self._script = script
        # The statements that make the table and its parts.
        self.statements: set[ast.stmt] = set()
        self.names: set[str] = set()

    def origin(self, node: ast.expr | None) -> ast.expr:
        """An expression without the variables and conversions that it passed through."""
        script = self._script
        match node:
            case ast.Name(name):
                earlier = script.body[: script.body.index(self._top(node))]
                made = next((s for s in reversed(earlier) if assigned_name(s) == name), None)
                if not isinstance(made, ast.Assign) or not script.stands_alone(made):
                    raise _Unfit
                self.statements.add(made)
                self.names.add(name)
                return self.origin(made.value)
            case ast.Attribute(inner, "values") | ast.Call(ast.Attribute(inner, "copy")):
                return self.origin(inner)
            case ast.Call(ast.Attribute(inner, "to_numpy" | "astype")) if self._to_floats(node, 0):
                return self.origin(inner)
            case ast.Call(ast.Attribute(inner, "reset_index"), [], [ast.keyword("drop", drop)]):
                return self.origin(inner if script.constant(drop) is True else None)
            case ast.Call(ast.Attribute(inner, "sample"), []) if not keyword(node, "replace"):
                return self.origin(inner if script.constant(keyword(node, "frac")) == 1 else None)
            case ast.Call(function, [inner, *_]) if self._to_floats(node, 1) and script.function(
                function
            ) in ("numpy.array", "numpy.asarray"):
                return self.origin(inner)
            case None:
                raise _Unfit
        return node

    def _top(self, node: ast.AST) -> ast.stmt:
        around = set(self._script.flow.ancestors(node))
        return next(statement for statement in self._script.body if statement in around)

    def _to_floats(self, call: ast.Call, position: int) -> bool:
        given = argument(call, position, "dtype")
        return (
            given is None
            or (self._script.function(given) or self._script.constant(given)) in _FLOATS
        )

    def target(self, node: ast.expr | None) -> tuple[ast.expr, ast.expr, bool]:
        """The table, the target's label, and whether that was popped."""
        match self.origin(node):
            case ast.Subscript(table, label) if type(self._script.constant(label)) in (str, list):
                return self.origin(table), label, False
            case ast.Call(ast.Attribute(table, "pop"), [label]):
                return self.origin(table), label, True
        raise _Unfit

    def features(
        self, node: ast.expr | None, label: ast.expr, popped: bool
    ) -> tuple[ast.expr, str]:
        """The table, and the argument that chooses its columns."""
        script, found = self._script, self.origin(node)
        target = script.constant(label)
        match found:
            case ast.Call(ast.Attribute(table, "drop")):
                across = script.constant(argument(found, 1, "axis")) in (1, "columns")
                dropped = argument(found, 0, "labels") if across else keyword(found, "columns")
                if type(target) in (str, list) and script.constant(dropped) in (target, [target]):
                    return self.origin(table), ""
            case ast.Subscript(table, ast.Name() | ast.List() | ast.ListComp() as columns):
                chosen = script.seen(found)
                labels = chosen.arguments.get(1) if chosen else script.constant(columns)
                if (
                    isinstance(labels, list)
                    and target not in labels
                    and bool not in map(type, labels)
                ):
                    return self.origin(table), f"columns={script.of(columns)}"
            case _ if popped:
                return found, ""
        raise _Unfit

    def files(self, table: ast.expr) -> tuple[str, list[str]]:
        """The source, and the arguments that say how it is read."""
        script = self._script
        if load := load_at(script, table):
            return self._read_by(table, load.source)
        if not isinstance(table, ast.Call) or script.function(table.func) != "pandas.concat":
            raise _Unfit
        if len(table.args) != 1 or {given.arg for given in table.keywords} - {
            "ignore_index",
            "sort",
        }:
            raise _Unfit
        match parts := self.origin(table.args[0]):
            case ast.Call(ast.Name("map"), [reader, paths]):
                if reader_named(script, reader) in _FILE_READERS:
                    return script.argument(paths), [f"reader={script.of(reader)}"]
            case ast.ListComp(read, [loop]) | ast.GeneratorExp(read, [loop]) if not loop.ifs:
                return self._read_by(read, loop.iter, loop.target)
            case _ if is_empty_list(script, parts) and isinstance(table.args[0], ast.Name):
                return self._filled(table.args[0].id)
        raise _Unfit

    def _filled(self, name: str) -> tuple[str, list[str]]:
        for loop in self._script.body:
            if isinstance(loop, ast.For) and (read := appended(loop.body[-1], name)):
                match loop.body[:-1], read:
                    case [ast.Assign([ast.Name(part)], value)], ast.Name(kept) if part == kept:
                        read = value
                        self.names.add(part)
                    case [_, *_], _:
                        break
                self.statements.add(loop)
                return self._read_by(read, loop.iter, loop.target)
        raise _Unfit

    def _read_by(
        self, read: ast.expr, paths: ast.expr, path: ast.expr | None = None
    ) -> tuple[str, list[str]]:
        script, load = self._script, load_at(self._script, read)
        if load is None or load.reader not in _FILE_READERS:
            raise _Unfit
        source = script.argument(paths)
        if path is not None:
            if not isinstance(path, ast.Name) or any(
                script.flow.may_read(given, path.id) for given in load.call.keywords
            ):
                raise _Unfit
            if script.of(load.source) != path.id:
                source = f"[{script.of(load.source)} for {path.id} in {source}]"
        if "columns" in load.given:
            raise _Unfit
        options = load.options(script, without=("ignore_index",))
        return source, [f"reader={load.pandas_reader(script)}", *options]


def propose(script: Script) -> Iterator[Proposal]:
    for statement in script.body:
        match statement:
            case ast.Expr(call) | ast.Assign([ast.Name()], call) if script.stands_alone(statement):
                if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "fit":
                    try:
                        yield _streamed(script, statement, call)
                    except _Unfit:
                        continue


def _streamed(script: Script, statement: ast.stmt, fit: ast.Call) -> Proposal:
    assert isinstance(fit.func, ast.Attribute)
    seen, model = script.seen(fit), fit.func.value
    incremental = seen.facts.get("incremental") if seen else None
    if not (incremental or _is_keras(script, model)) or len(fit.args) > 2:
        raise _Unfit
    if any(given.arg in (None, *_BY_ROW) for given in fit.keywords):
        raise _Unfit
    trail = _Trail(script)
    table, label, popped = trail.target(argument(fit, 1, "y"))
    given_features = argument(fit, 0, "X" if incremental else "x")
    same_table, columns = trail.features(given_features, label, popped)
    if same_table is not table:
        raise _Unfit
    source, reading = trail.files(table)
    name = script.fresh("batches")
    given_size = keyword(fit, "batch_size")
    size = _PARTIAL_BATCH if incremental else script.of(given_size) if given_size else _KERAS_BATCH
    room = script.forecast.budget.free * _BUFFER_SHARE_OF_FREE / MB
    megabytes = next((size for size in _BUFFERS if size <= room), _BUFFERS[-1])
    arguments = [source, f"target={script.of(label)}", *filter(None, [columns])]
    arguments += [f"batch_size={size}", f'buffer="{megabytes}MB"', *reading]
    definition = _call_lines(f"{name} = {script.module('memguard')}.batches(", arguments)
    if incremental:
        lines = _partial_fits(script, statement, model, name, incremental)
        changes = "the model learns by `partial_fit` from shuffled float32 batches, so it differs"
    else:
        lines = _keras_fit(script, statement, fit, name)
        changes = (
            "the rows come as float32 and in another order, so the model differs as with a new seed"
        )
        if keyword(fit, "validation_split"):
            changes += "; `validation_split` is left out: give `validation_data` from other files"
    last = max(trail.statements, key=script.start, default=statement)
    # It is made where the table's last part was, unless an argument gets its value after that.
    between = script.body[script.body.index(last) + 1 : script.body.index(statement)]
    needed = names_in(ast.parse("\n".join(definition)))
    if late := [s for s in between if binds(s) & needed]:
        last = late[-1]
    if last is statement:
        lines = [*definition, *lines]
    edits = [script.in_place_of(s, definition if s is last else ()) for s in trail.statements]
    edits += [
        script.in_place_of(statement, lines),
        *(script.after(last, definition) for _ in late[:1]),
    ]
    deletions = (s for s in script.body if isinstance(s, ast.Delete) and names_in(s) & trail.names)
    edits += [without_names(script, deletion, trail.names) for deletion in deletions]
    features = getattr(given_features, "id", "")
    edits += _other_uses(script, trail, statement, last, features, name)
    if any(isinstance(n, ast.Name) and n.id in trail.names for n in _kept_arguments(fit)):
        raise _Unfit
    return Proposal(
        "Train on batches from the files",
        edits,
        joined(changes, no_longer_made(script, trail.names)),
        warning="the parsed rows take room in the temporary folder, on disk",
        stays_unsized=f"{name}.",
    )


def _call_lines(opening: str, arguments: list[str]) -> list[str]:
    *lines, closing = wrapped(opening, arguments, ")")
    return [*lines[:-1], *(line.removesuffix(",") for line in lines[-1:]), closing]


def _kept_arguments(fit: ast.Call) -> Iterator[ast.AST]:
    for given in fit.keywords:
        if given.arg not in ("x", "X", "y"):
            yield from ast.walk(given)


def _is_keras(script: Script, model: ast.expr) -> bool:
    kinds = type(script.lookup(model)).__mro__
    compiled = isinstance(model, ast.Name) and f"{model.id}.compile(" in script.text
    return compiled or any(kind.__module__.startswith(("keras", "tf_keras")) for kind in kinds)


def _keras_fit(script: Script, statement: ast.stmt, fit: ast.Call, name: str) -> list[str]:
    kept = [script.of(given) for given in fit.keywords if given.arg not in _REPLACED]
    lead = script.text[script.start(statement) : script.end(fit.func)]
    arguments = [f"{name}.repeat()", f"steps_per_epoch=len({name})", "shuffle=False", *kept]
    return _call_lines(f"{lead}(", arguments)


def _partial_fits(
    script: Script, statement: ast.stmt, model: ast.expr, name: str, incremental: object
) -> list[str]:
    assert isinstance(incremental, tuple)
    classifies, iterates = incremental
    learner = assigned_name(statement) or getattr(model, "id", None)
    if learner is None:
        raise _Unfit
    X, y = script.fresh("X_batch"), script.fresh("y_batch")
    classes = f", classes={name}.classes" * classifies
    lines = [f"for {X}, {y} in {name}:", f"{STEP}{learner}.partial_fit({X}, {y}{classes})"]
    if iterates:
        lines = [f"for {script.fresh('epoch')} in range({_PASSES}):", *(STEP + n for n in lines)]
    made = script.of(model)
    lead = [f"{learner} = {made}"] * (learner != made)
    if _may_be_fitted(script, statement, model):
        # `fit` forgets what the model has learnt, and `partial_fit` would add to it.
        lead.insert(0, f"{made} = {script.module('sklearn')}.clone({made})")
    return lead + lines


def _may_be_fitted(script: Script, statement: ast.stmt, model: ast.expr) -> bool:
    if isinstance(model, ast.Call) or getattr(script.lookup(model), "warm_start", False):
        return False
    if not isinstance(model, ast.Name):
        raise _Unfit
    earlier = script.body[: script.body.index(statement)]
    last = next((s for s in reversed(earlier) if script.flow.mentions([s], model.id)), None)
    made = value_given(last, model.id) if last else None
    return not (isinstance(made, ast.Call) and script.function(made.func).startswith("sklearn."))


def _other_uses(
    script: Script, trail: _Trail, fit: ast.stmt, made: ast.stmt, features: str, name: str
) -> Iterator[Edit]:
    """The shape of the features is still known. Any other use of the table rules the fix out."""
    sizes = {
        f"{features}.shape[1]": f"len({name}.columns)",
        f"{features}.shape[-1]": f"len({name}.columns)",
        f"{features}.shape[1:]": f"(len({name}.columns),)",
        f"{features}.shape[0]": f"{name}.rows",
        f"len({features})": f"{name}.rows",
        f"{features}.shape": f"({name}.rows, len({name}.columns))",
    }
    for statement in script.body:
        if statement in (*trail.statements, fit) or isinstance(statement, ast.Delete):
            continue
        for node in ast.walk(statement):
            if not isinstance(node, ast.Name):
                continue
            if not any(node.id == gone or script.flow.may_read(node, gone) for gone in trail.names):
                continue
            outer = [n for n in script.flow.ancestors(node) if isinstance(n, ast.expr)][:2]
            size = next((n for n in reversed(outer) if script.of(n) in sizes), None)
            if size is None or script.start(statement) < script.start(made):
                raise _Unfit
            yield script.replace(size, sizes[script.of(size)])
