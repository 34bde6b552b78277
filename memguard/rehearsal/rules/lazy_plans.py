"""Records a lazy query's calls, and runs them eagerly on samples when it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.values.tables import is_table

# Longer containers among a call's arguments aren't changed, or searched.
_MOST_MAPPED, _MOST_SEARCHED = 200, 2000


@dataclass(frozen=True, eq=False)
class QueryStep:
    """One step: a function's ``call``, or with an ``owner`` its method or attribute ``name``."""

    name: str
    call: Call | None = None
    owner: QueryStep | None = None
    # A table that the query starts from.
    value: Any = None


class Deferred:
    """Stands for a lazy frame, or anything got from one. The tracer reports every use of it."""

    def __init__(self, engine: Engine, node: QueryStep) -> None:
        self._engine, self._node = engine, node

    def __getattr__(self, name: str) -> Deferred:
        if name.startswith("_"):
            raise AttributeError(name)
        return Deferred(self._engine, QueryStep(name, owner=self._node))

    def _refuse(self) -> NoReturn:
        raise CannotRehearse(f"it needs a value from a lazy {self._engine.NAME} query")

    __iter__ = __bool__ = __len__ = __index__ = __float__ = _refuse


@dataclass
class EagerResult:
    """A step's result at full size, counting only the columns that the query uses."""

    node: QueryStep
    value: Any
    inputs: list[EagerResult]
    rows: float = 0
    columns: dict[Any, float] = field(default_factory=dict)
    size: float = 0
    # The engine holds it in this many pieces.
    pieces: float = 1

    @property
    def tables(self) -> list[EagerResult]:
        """The tables that went in, seen through groupbys and accessors."""
        return [t for one in self.inputs for t in ([one] if one.columns else one.tables)]


class Engine(Protocol):
    """A module that knows one lazy library."""

    NAME: str

    def engages(self, call: Call) -> bool:
        """Whether a call starts a query, or uses one from an earlier cell."""

    def node_of(self, value: Any) -> QueryStep | None:
        """The step that stands for a query from an earlier cell; None for any other value."""

    def computes(self, node: QueryStep) -> bool:
        """Whether the library would run the query at this step."""

    def eager(self, call: Call, owner: Any, player: EagerRunner) -> tuple[Any, float]:
        """The result of a step on samples, and its pieces if it is a read; else 0."""

    def column_bytes(self, table: Any) -> dict[Any, float]:
        """The bytes of each column of a step's sample."""

    def labels_in(self, arguments: list[Any]) -> set[Any] | None:
        """The columns that a query's arguments name. None if they may use any."""

    def working(self, steps: list[EagerResult], context: RunContext, /) -> ByteRange:
        """What the query needs beside its result."""

    def copy_of(self, result: EagerResult, call: Call, context: RunContext) -> Any:
        """The query's result, sharing nothing with the steps that made it."""

    def settle(
        self, result: Any, size: float, left: ByteRange, working: ByteRange, context: RunContext
    ) -> ByteRange:
        """Count a result of ``size`` bytes as the library holds it, and give its working memory.

        ``left`` is how much the eager steps have left in the accounts.
        """


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with ``change`` applied to it, or to the items of a short container."""
    if type(value) in (list, tuple) and len(value) <= _MOST_MAPPED:
        return type(value)(mapped(item, change) for item in value)
    if type(value) is dict and len(value) <= _MOST_MAPPED:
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
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_SEARCHED:
            waiting += [*value, *value.values()] if type(value) is dict else value
        else:
            yield value


class EagerRunner:
    """Runs a query's steps through the rules, which count its joins and groups as for any cell."""

    def __init__(
        self, engine: Engine, context: RunContext, perform: Callable[[Call, RunContext], Any]
    ) -> None:
        self._engine, self.context, self._perform = engine, context, perform
        self.steps: dict[QueryStep, EagerResult] = {}

    def perform(self, call: Call) -> Any:
        result = self._perform(call, self.context)
        # The rewrites would take the step for an eager one.
        self.context.log.forget_observation(call)
        return result

    def method(self, site: int, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.perform(Call.of(site, getattr(owner, name), args, kwargs))

    def run(self, node: QueryStep) -> EagerResult:
        if node not in self.steps:
            self.steps[node] = self._run_step(node)
        return self.steps[node]

    def _run_step(self, node: QueryStep) -> EagerResult:
        given = [node.owner, *(leaves(node.call) if node.call else ())]
        inputs = [self.run(one) for one in dict.fromkeys(n for n in given if type(n) is QueryStep)]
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
        result = EagerResult(node, value, inputs, self.context.scaled_shapes.rows_of(value))
        result.pieces = pieces or max((one.pieces for one in inputs), default=1)
        result.columns = self._column_bytes(value) if is_table(value) else {}
        return result

    def _value_of(self, argument: Any) -> Any:
        return self.steps[argument].value if type(argument) is QueryStep else argument

    def _column_bytes(self, table: Any) -> dict[Any, float]:
        scaled_shape = self.context.scaled_shapes.of(table)
        ratio = scaled_shape.row_ratio if scaled_shape else 1
        return {label: size * ratio for label, size in self._engine.column_bytes(table).items()}

    def prune(self, result: EagerResult, labels: set[Any] | None) -> None:
        """Size each step by the columns that the query names or gives. None is all of them."""
        for step in self.steps.values():
            step.size = sum(
                size
                for label, size in step.columns.items()
                if labels is None or label is None or label in labels or label in result.columns
            )
