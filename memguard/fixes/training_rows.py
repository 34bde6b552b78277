"""Follows the features and the target of a fit back to the files that they come from."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Literal

from memguard.cells.bindings import binds
from memguard.cells.editing import argument, keyword, literal
from memguard.fixes.expressions import is_column
from memguard.fixes.loads import load_at, reader_named, real_arguments
from memguard.fixes.script import Script
from memguard.fixes.variables import appended, is_empty_list, value_given
from memguard.words import names

_FLOATS = ("float32", "float64", "float", "numpy.float32", "numpy.float64", "builtins.float")
_FILE_READERS = ("read_csv", "read_table", "read_parquet", "read_json")
# Their `partial_fit` on every batch gives what `fit` would.
_SCALERS = names("StandardScaler MinMaxScaler MaxAbsScaler")

Role = Literal["features", "target", "table"]


class Unfit(Exception):
    """The cell does something to the rows that batches wouldn't."""


@dataclass(frozen=True)
class Scaler:
    """A scaler, or the call that makes it, and the statement that fits it."""

    node: ast.expr
    fit: ast.stmt


@dataclass
class Split:
    """A ``train_test_split``, and what each of its arguments is."""

    statement: ast.stmt
    call: ast.Call
    names: list[str]
    roles: dict[int, Role]
    # The features are scaled before they are split.
    is_scaled: bool = False


@dataclass(frozen=True)
class RowSource:
    """Where some features and their target come from."""

    table: ast.expr
    # The text of the target's label, and of the list of features if the cell has one.
    target: str
    columns: str
    scaler: Scaler | None
    is_held_out: bool


class Trail:
    """Gathers the statements and variables that lie between the files and a fit."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.statements: set[ast.stmt] = set()
        self.names: set[str] = set()
        # Those of the names that hold the features, of all the rows or of some.
        self.features: set[str] = set()
        self.split: Split | None = None
        # The expression for the files' paths, and about how many there are.
        self.paths: ast.expr | None = None
        self.file_count = 1
        self._table: ast.expr | None = None
        # What the value that is being followed has met so far.
        self._side: int | None = None
        self._scaler: Scaler | None = None

    def source(self, features: ast.expr | None, target: ast.expr | None) -> RowSource:
        script, self._side, self._scaler = self._script, None, None
        label: object
        match found := self.origin(target, "target"):
            case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "pop"), [key]):
                label, text = script.constant(key), script.of(key)
            case ast.Attribute(owner, name) if is_column(script, found, name):
                label, text = name, literal(name)
            case _:
                raise Unfit
        table, side = self.origin(owner), self._side
        self._side = None
        same_table, columns = self._features(features, label, isinstance(found, ast.Call))
        if type(label) not in (str, list) or same_table is not table or side != self._side:
            raise Unfit
        if self._scaler:
            self._follow_fit(self._scaler, label, (table, columns), isinstance(found, ast.Call))
        return RowSource(table, text, columns, self._scaler, side == 1)

    def origin(self, node: ast.expr | None, role: Role = "table") -> ast.expr:
        """An expression without the variables and conversions that it passed through."""
        script = self._script
        match node:
            case ast.Name():
                return self.origin(self._given_to(node, role), role)
            case ast.Attribute(inner, "values") | ast.Call(ast.Attribute(inner, "copy")):
                return self.origin(inner, role)
            case ast.Call(ast.Attribute(inner, "to_numpy" | "astype")) if self._to_floats(node, 0):
                return self.origin(inner, role)
            case ast.Call(ast.Attribute(inner, "reset_index"), [], [ast.keyword("drop", drop)]):
                return self.origin(inner if script.constant(drop) is True else None, role)
            case ast.Call(ast.Attribute(inner, "sample"), []) if not keyword(node, "replace"):
                whole = script.constant(keyword(node, "frac")) == 1
                return self.origin(inner if whole else None, role)
            case ast.Call(ast.Attribute(scaler, "fit_transform" | "transform" as how), [inner], []):
                if role != "features" or self._scaler:
                    raise Unfit
                self._scaler = self._scaler_at(scaler, is_fitted_here=how == "fit_transform")
                if self.split and self._side is not None:
                    self.split.is_scaled = True
                return self.origin(inner, role)
            case ast.Call(function, [inner, *_]) if self._to_floats(node, 1) and script.function(
                function
            ) in ("numpy.array", "numpy.asarray"):
                return self.origin(inner, role)
            case None:
                raise Unfit
        return node

    def _given_to(self, name: ast.Name, role: Role) -> ast.expr | None:
        made = next((s for s in self._before(name) if name.id in binds(s)), None)
        if not isinstance(made, ast.Assign) or not self._script.stands_alone(made):
            raise Unfit
        self.statements.add(made)
        self.names.add(name.id)
        if role == "features":
            self.features.add(name.id)
        return value_given(made, name.id) or self._split_by(made, name.id, role)

    def _split_by(self, statement: ast.Assign, name: str, role: Role) -> ast.expr:
        """The argument of a ``train_test_split`` that a variable is a part of."""
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Call(function, given) as call):
                parts = [getattr(target, "id", "") for target in targets]
            case _:
                raise Unfit
        splits = self._script.function(function) == "sklearn.train_test_split"
        self.split = self.split or Split(statement, call, parts, {})
        if not splits or self.split.call is not call or len(parts) != 2 * len(given):
            raise Unfit
        place, self._side = divmod(parts.index(name), 2)
        self.split.roles[place] = role
        return given[place]

    def _scaler_at(self, node: ast.expr, *, is_fitted_here: bool) -> Scaler:
        if is_fitted_here:
            found = Scaler(node, self._top(node))
        else:
            fits = (_fit_in(statement, ast.unparse(node)) for statement in self._before(node))
            if not isinstance(node, ast.Name) or (fit := next(filter(None, fits), None)) is None:
                raise Unfit
            found = Scaler(fit.value, self._top(fit))
        if self._class_of(found.node) not in _SCALERS:
            raise Unfit
        return found

    def _class_of(self, node: ast.expr | None) -> str:
        if isinstance(node, ast.Call):
            return self._script.function(node.func).removeprefix("sklearn.")
        if not isinstance(node, ast.Name):
            return ""
        made = next((s for s in self._before(node) if node.id in binds(s)), None)
        if made is None:
            return type(self._script.namespace.get(node.id)).__name__
        return self._class_of(value_given(made, node.id))

    def _follow_fit(
        self, scaler: Scaler, label: object, wanted: tuple[ast.expr, str], popped: bool
    ) -> None:
        """A scaler that has a line of its own must be fitted to the same features."""
        match self._script.parents[self._script.parents[scaler.node]]:
            case ast.Call(ast.Attribute(_, "fit"), [given]):
                self._side = None
                found = self._features(given, label, popped)
                if found != wanted or self._side == 1 or not self._script.stands_alone(scaler.fit):
                    raise Unfit
                self.statements.add(scaler.fit)

    def _top(self, node: ast.AST) -> ast.stmt:
        around = set(self._script.flow.ancestors(node))
        return next(statement for statement in self._script.body if statement in around)

    def _before(self, node: ast.AST) -> list[ast.stmt]:
        """The cell's statements above a node, nearest first."""
        return self._script.body[: self._script.body.index(self._top(node))][::-1]

    def _to_floats(self, call: ast.Call, position: int) -> bool:
        given = argument(call, position, "dtype")
        return (
            given is None
            or (self._script.function(given) or self._script.constant(given)) in _FLOATS
        )

    def _features(
        self, node: ast.expr | None, target: object, popped: bool
    ) -> tuple[ast.expr, str]:
        """The table, and the text that chooses its columns."""
        script, found = self._script, self.origin(node, "features")
        match found:
            case ast.Call(ast.Attribute(table, "drop")):
                across = script.constant(argument(found, 1, "axis")) in (1, "columns")
                dropped = argument(found, 0, "labels") if across else keyword(found, "columns")
                if script.constant(dropped) in (target, [target]):
                    return self.origin(table), ""
            case ast.Subscript(table, ast.Name() | ast.List() | ast.ListComp() as columns):
                chosen = script.seen(found)
                labels = chosen.arguments.get(1) if chosen else script.constant(columns)
                if (
                    isinstance(labels, list)
                    and target not in labels
                    and bool not in map(type, labels)
                ):
                    return self.origin(table), script.of(columns)
            case _ if popped:
                return found, ""
        raise Unfit

    def files(self, table: ast.expr) -> tuple[str, list[str]]:
        """The source, and the arguments that say how it is read."""
        script, self._table = self._script, table
        if load := load_at(script, table):
            return self._read_by(table, load.source)
        if not isinstance(table, ast.Call) or script.function(table.func) != "pandas.concat":
            raise Unfit
        if len(table.args) != 1 or {given.arg for given in table.keywords} - {
            "ignore_index",
            "sort",
        }:
            raise Unfit
        match parts := self.origin(table.args[0]):
            case ast.Call(ast.Name("map"), [reader, paths]):
                if reader_named(script, reader) in _FILE_READERS:
                    self._note_files(paths, parts)
                    return script.argument(paths), [f"reader={script.of(reader)}"]
            case ast.ListComp(read, [loop]) | ast.GeneratorExp(read, [loop]) if not loop.ifs:
                return self._read_by(read, loop.iter, loop.target)
            case _ if is_empty_list(script, parts) and isinstance(table.args[0], ast.Name):
                return self._filled(table.args[0].id)
        raise Unfit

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
        raise Unfit

    def _read_by(
        self, read: ast.expr, paths: ast.expr, path: ast.expr | None = None
    ) -> tuple[str, list[str]]:
        script, load = self._script, load_at(self._script, read)
        if load is None or load.reader not in _FILE_READERS:
            raise Unfit
        source = script.argument(paths)
        self._note_files(paths, read)
        if path is not None:
            if not isinstance(path, ast.Name) or any(
                script.flow.may_read(given, path.id) for given in load.call.keywords
            ):
                raise Unfit
            if script.of(load.source) != path.id:
                source = f"[{script.of(load.source)} for {path.id} in {source}]"
        if "columns" in load.given:
            raise Unfit
        options = load.options(script, without=("ignore_index",))
        return source, [f"reader={load.pandas_reader(script)}", *options]

    def _note_files(self, paths: ast.expr, read: ast.expr) -> None:
        script, self.paths = self._script, paths
        load, listed = load_at(script, read), script.constant(paths)
        whole, first = script.result(self._table or read), script.result(read)
        if load and load.many and (given := real_arguments(load)):
            listed = given[0]
        if isinstance(listed, list):
            self.file_count = len(listed)
        elif whole and first:
            self.file_count = round(whole.shape[0] / max(first.shape[0], 1))


def _fit_in(statement: ast.stmt, name: str) -> ast.Attribute | None:
    """The method by which a statement fits the scaler of that name, if it does."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), "fit") as method, [_], [])):
            return method if owner == name else None
        case ast.Assign([ast.Name(owner)], ast.Call(ast.Attribute(_, "fit") as method, [_], [])):
            return method if owner == name else None
    methods = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    wanted = f"{name}.fit_transform"
    return next((method for method in methods if ast.unparse(method) == wanted), None)
