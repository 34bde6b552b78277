"""Works out the value of an expression without running it: the part that all evaluators share."""

from __future__ import annotations

import abc
import ast
import operator
from collections.abc import Callable
from typing import Any

# What only running the cell would tell.
OPAQUE: Any = object()

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: lambda left, right: left * 2**right,
}
_HIGHEST_POWER = 63


class Evaluator(abc.ABC):
    """Evaluates literals, operators and subscripts. A subclass says what it may read and call."""

    def value(self, node: ast.AST | None) -> Any:
        """Never raises: what can't be told is ``OPAQUE``."""
        try:
            return self.evaluate(node)
        except Exception:
            return OPAQUE

    def evaluate(self, node: ast.AST | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.named(name)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Call():
                return self.call(node)
            case ast.UnaryOp(ast.USub(), operand):
                return self.combine(ast.Sub(), 0, self.value(operand))
            case ast.BinOp(left, operation, right):
                return self.combine(operation, self.value(left), self.value(right))
            case ast.Subscript(owner, index):
                return self.item(self.value(owner), self.value(index))
        return self.other(node)

    def combine(self, operation: ast.operator, left: Any, right: Any) -> Any:
        """Apply an operator to built-in values, unless the result could be huge."""
        if isinstance(operation, ast.Mult | ast.Pow | ast.LShift):
            numbers = isinstance(left, int | float) and isinstance(right, int | float)
            is_power = not isinstance(operation, ast.Mult) and isinstance(right, int)
            if not numbers or (is_power and abs(right) > _HIGHEST_POWER):
                return OPAQUE
        return _OPERATORS[type(operation)](left, right)

    def item(self, items: Any, index: Any) -> Any:
        return items[index] if type(items) in (list, tuple, dict) else OPAQUE

    @abc.abstractmethod
    def named(self, name: str) -> Any: ...

    @abc.abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abc.abstractmethod
    def call(self, node: ast.Call) -> Any: ...

    @abc.abstractmethod
    def other(self, node: ast.AST | None) -> Any:
        """The value of any other kind of node."""
