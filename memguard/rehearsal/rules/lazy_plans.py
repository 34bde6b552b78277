"""A lazy query as a record of calls, which is played on eager samples when it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

from memguard.rehearsal.anatomy import is_polars, is_table, object_bytes
from memguard.rehearsal.calls import Call
from memguard.rehearsal.findings import Halt
from memguard.rehearsal.stage import Stage

_VIEW_BYTES = 16


@dataclass(frozen=True, eq=False)
class Node:
    """One step: a function's ``call``, or with an ``owner`` its method or attribute ``name``."""

    name: str
    call: Call | None = None
    owner: Node | None = None
    # A table that the query starts from.
    value: Any = None


class Deferred:
    """Stands for a lazy frame, or anything got from one. The tracer reports every use of it."""

    def __init__(self, engine: Engine, node: Node) -> None:
        self._engine, self._node = engine, node

    def __getattr__(self, name: str) -> Deferred:
        if name.startswith("_"):
            raise AttributeError(name)
        return Deferred(self._engine, Node(name, owner=self._node))

    def _refuse(self) -> NoReturn:
        raise Halt(f"it needs a value from a lazy {self._engine.NAME} query")

    __iter__ = __bool__ = __len__ = __index__ = __float__ = _refuse


@dataclass
class Played:
    """A step's result at full size, counting only the columns that the query uses."""

    node: Node
    value: Any
    inputs: list[Played]
    rows: float = 0
    columns: dict[Any, float] = field(default_factory=dict)
    size: float = 0
    # The engine holds it in this many pieces.
    pieces: float = 1

    @property
    def tables(self) -> list[Played]:
        """The tables that went in, seen through groupbys and accessors."""
        return [t for one in self.inputs for t in ([one] if one.columns else one.tables)]


class Engine(Protocol):
    """A module that knows one lazy library."""

    NAME: str

    def eager(self, call: Call, owner: Any, player: Player) -> tuple[Any, float]:
        """The result of a step on samples, and its pieces if it is a read; else 0."""


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with ``change`` applied to it, or to the items of a short container."""
    if type(value) in (list, tuple) and len(value) <= 200:
        return type(value)(mapped(item, change) for item in value)
    if type(value) is dict and len(value) <= 200:
        return {key: mapped(item, change) for key, item in value.items()}
    return change(value)


def with_arguments(call: Call, change: Callable[[Any], Any]) -> Call:
    args, kwargs = mapped(call.args, change), mapped(call.kwargs, change)
    return replace(call, args=args, kwargs=kwargs, receiver=change(call.receiver))


def leaves(call: Call) -> Iterator[Any]:
    """A call's arguments, the items of those that are containers, and the keys of dicts."""
    waiting = [call.receiver, *call.args, *call.kwargs.values()]
    while waiting:
        value = waiting.pop()
        if type(value) in (list, tuple, dict) and len(value) <= 2000:
            waiting += [*value, *value.values()] if type(value) is dict else value
        else:
            yield value


class Player:
    """Plays a query's steps through the rules, which count its joins and groups as for any cell."""

    def __init__(self, engine: Engine, stage: Stage, perform: Callable[[Call, Stage], Any]) -> None:
        self._engine, self.stage, self._perform = engine, stage, perform
        self.steps: dict[Node, Played] = {}

    def perform(self, call: Call) -> Any:
        result = self._perform(call, self.stage)
        # The rewrites would take the step for an eager one.
        self.stage.log.forget_sighting(call)
        return result

    def method(self, site: int, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.perform(Call.of(site, getattr(owner, name), args, kwargs))

    def play(self, node: Node) -> Played:
        if node not in self.steps:
            self.steps[node] = self._played(node)
        return self.steps[node]

    def _played(self, node: Node) -> Played:
        given = [node.owner, *(leaves(node.call) if node.call else ())]
        inputs = [self.play(one) for one in dict.fromkeys(n for n in given if type(n) is Node)]
        owner = self.steps[node.owner].value if node.owner else None
        value, pieces = node.value, 0.0
        if node.call:
            call = with_arguments(node.call, self._value_of)
            if node.name.startswith("__") and call.receiver is not None:
                # The rules go by the library of an operator's table.
                table = (
                    call.receiver
                    if "item" in node.name
                    else next(filter(is_table, call.args), None)
                )
                call = replace(call, receiver=table, module=type(table).__module__)
            value, pieces = self._engine.eager(replace(call, name=node.name), owner, self)
        elif node.owner:
            module, args = type(owner).__module__, (owner, node.name)
            value = self.perform(Call(0, getattr, module, "__getattr__", owner, args, {}))
        played = Played(node, value, inputs, self.stage.extents.rows_of(value))
        played.pieces = pieces or max((one.pieces for one in inputs), default=1)
        played.columns = self._column_bytes(value) if is_table(value) else {}
        return played

    def _value_of(self, argument: Any) -> Any:
        return self.steps[argument].value if type(argument) is Node else argument

    def _column_bytes(self, table: Any) -> dict[Any, float]:
        extent = self.stage.extents.of(table)
        ratio = extent.row_ratio if extent else 1
        if is_polars(table):
            columns = table.get_columns() if len(table.shape) == 2 else [table]
            views = {c.name: len(c) * _VIEW_BYTES * (str(c.dtype) == "String") for c in columns}
            return {c.name: (c.estimated_size() + views[c.name]) * ratio for c in columns}
        if getattr(table, "ndim", 1) == 1:
            return {None: (getattr(table, "nbytes", 0) + object_bytes(table)) * ratio}
        usage = table.memory_usage(index=False, deep=True)
        return {label: size * ratio for label, size in usage.items()}

    def prune(self, result: Played, labels: set[Any] | None) -> None:
        """Size each step by the columns that the query names or gives. None is all of them."""
        for step in self.steps.values():
            step.size = sum(
                size
                for label, size in step.columns.items()
                if labels is None or label is None or label in labels or label in result.columns
            )
