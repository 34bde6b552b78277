"""Writes the lines that make batches, in place of a table, its split and its scaling."""

from __future__ import annotations

import ast
import math
from collections import defaultdict

from memguard.cells.bindings import binds
from memguard.cells.editing import STEP, keyword, wrapped
from memguard.fixes.script import Script
from memguard.fixes.training_rows import RowSource, Scaler, Split, Trail, Unfit
from memguard.fixes.variables import assigned_name, value_given
from memguard.sizes import MB

_BUFFER_SHARE_OF_FREE = 0.15
_BUFFERS = (64, 32, 16, 8, 4)
_DEFAULT_TEST_SHARE = 0.25
# Whole files may hold out this many times the share that the cell asks for.
_MOST_OVERSHOOT = 1.5


class BatchFeed:
    """The names of the new variables, and the lines that make them, by the statement they replace.

    With ``validates`` the held-out rows become batches too. Otherwise they are loaded.
    """

    def __init__(self, script: Script, trail: Trail, source: RowSource, *, validates: bool) -> None:
        self._script, self._trail, self._source = script, trail, source
        self._files, self._reading = trail.files(source.table)
        self.name = script.fresh("batches")
        self.validation = script.fresh("validation") * validates
        self.scaler = self._name_of(source.scaler) if source.scaler else ""
        self.lines: dict[ast.stmt, list[str]] = defaultdict(list)
        self.changes: list[str] = []

    def _name_of(self, scaler: Scaler) -> str:
        if isinstance(scaler.node, ast.Name):
            return scaler.node.id
        is_kept = getattr(self._script.parents[scaler.node], "attr", "") == "fit"
        return (is_kept and assigned_name(scaler.fit)) or self._script.fresh("scaler")

    def scaled(self, features: str) -> str:
        return f"{self.scaler}.transform({features})" if self.scaler else features

    def definitions(self, batch_size: str) -> list[str]:
        """The lines that make the batches."""
        room = self._script.forecast.budget.free * _BUFFER_SHARE_OF_FREE / MB
        megabytes = next((size for size in _BUFFERS if size <= room), _BUFFERS[-1])
        options = [f"batch_size={batch_size}", f'buffer="{megabytes}MB"']
        if (split := self._trail.split) is None:
            return self._batches(self.name, self._files, options)
        train, test = map(self._script.fresh, ("train_files", "test_files"))
        lines = self._file_split(split, f"{train}, {test}") + self._batches(
            self.name, train, options
        )
        if self.validation:
            in_order = [options[0], "shuffle=False", f'buffer="{_BUFFERS[-1]}MB"']
            lines += self._batches(self.validation, test, in_order)
        return lines

    def add_the_rest(self, fit: ast.stmt) -> None:
        """Fit the scaler and load the held-out rows, each where the cell first has them."""
        script, split, scaler = self._script, self._trail.split, self._source.scaler
        if scaler:
            place = max([scaler.fit, split.statement] if split else [scaler.fit], key=script.start)
            self._check_uses(scaler, place, fit)
            self.lines[place] += self._fitting(scaler)
        if scaler and split:
            self.changes.append(f"`{self.scaler}` is fitted to the training files alone")
        if split and not self.validation:
            self.lines[split.statement] += self._held_out(split)

    def _batches(self, name: str, files: str, options: list[str]) -> list[str]:
        source, function = self._source, f"{self._script.module('memguard')}.batches"
        columns = [f"columns={source.columns}"] * bool(source.columns)
        arguments = [files, f"target={source.target}", *columns, *options, *self._reading]
        return call_lines(f"{name} = {function}(", arguments)

    def _file_split(self, split: Split, names: str) -> list[str]:
        script, count = self._script, self._trail.file_count
        test, train = (keyword(split.call, name) for name in ("test_size", "train_size"))
        share = script.constant(test or train) if test or train else _DEFAULT_TEST_SHARE
        if not isinstance(share, float) or len(split.roles) < len(split.call.args):
            raise Unfit
        share = share if test or not train else 1 - share
        if math.ceil(round(share * count, 6)) > min(count * share * _MOST_OVERSHOOT, count - 1):
            raise Unfit
        options = [script.of(given) for given in split.call.keywords if given.arg != "stratify"]
        self.changes.append(
            "whole files are held out, which is a fair test only if the files are alike"
            + ", and `stratify` is left out" * (len(options) < len(split.call.keywords))
        )
        paths = self._trail.paths
        called = script.function(paths.func) if isinstance(paths, ast.Call) else "builtins.list"
        # The order of a glob is the file system's, and a generator has no length.
        is_ready = called in ("builtins.list", "builtins.sorted") or self._files.startswith("[")
        files = self._files if is_ready else f"sorted({self._files})"
        return call_lines(f"{names} = {script.of(split.call.func)}(", [files, *options])

    def _fitting(self, scaler: Scaler) -> list[str]:
        script, name, made = self._script, self.scaler, self._script.of(scaler.node)
        lines = [f"{name} = {made}"] * (name != made)
        if may_be_fitted(script, scaler.fit, scaler.node):
            lines.append(f"{name} = {script.module('sklearn')}.clone({name})")
        features, target = script.fresh("X_batch"), script.fresh("y_batch")
        loop = f"for {features}, {target} in {self.name}:"
        return [*lines, loop, f"{STEP}{name}.partial_fit({features})"]

    def _check_uses(self, scaler: Scaler, fitted: ast.stmt, fit: ast.stmt) -> None:
        """The scaler may be fitted later than it was, and is used until the model's fit ends."""
        script, body = self._script, self._script.body
        for statement in body[body.index(scaler.fit) + 1 : body.index(fit)]:
            if statement in self._trail.statements or not script.flow.mentions(
                [statement], self.scaler
            ):
                continue
            methods = {getattr(node, "attr", "") for node in ast.walk(statement)}
            changes = self.scaler in binds(statement) or any("fit" in name for name in methods)
            if changes or script.start(statement) < script.start(fitted):
                raise Unfit

    def _held_out(self, split: Split) -> list[str]:
        """Load the test files into the variables that had the test rows."""
        script, names = self._script, split.names[1::2]
        is_whole = "table" in split.roles.values()
        table = names[0] if is_whole else script.fresh("held_out")
        arguments = [script.fresh("test_files"), *self._reading, "ignore_index=True"]
        lines = call_lines(f"{table} = {script.module('memguard')}.read_many(", arguments)
        if is_whole:
            if len(names) > 1:
                raise Unfit
            return lines
        seen = script.seen(split.call)
        for place, name in enumerate(names):
            given = seen.operands[place] if seen and place < len(seen.operands) else None
            if split.roles[place] == "target":
                is_array = given is None or given.kind == "numpy.ndarray"
                lines.append(f"{name} = {table}[{self._source.target}]" + ".to_numpy()" * is_array)
            else:
                value = f'{table}[{self.name}.columns].to_numpy("float32")'
                lines.append(f"{name} = {self.scaled(value) if split.is_scaled else value}")
                self.changes.append(f"`{name}` is a float32 array")
        return [*lines, f"del {table}"]


def call_lines(opening: str, arguments: list[str]) -> list[str]:
    *lines, closing = wrapped(opening, arguments, ")")
    return [*lines[:-1], *(line.removesuffix(",") for line in lines[-1:]), closing]


def may_be_fitted(script: Script, statement: ast.stmt, model: ast.expr) -> bool:
    if isinstance(model, ast.Call) or getattr(script.lookup(model), "warm_start", False):
        return False
    if not isinstance(model, ast.Name):
        raise Unfit
    earlier = script.body[: script.body.index(statement)]
    last = next((s for s in reversed(earlier) if script.flow.mentions([s], model.id)), None)
    made = value_given(last, model.id) if last else None
    return not (isinstance(made, ast.Call) and script.function(made.func).startswith("sklearn."))
