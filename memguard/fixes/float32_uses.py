"""Whether a cell computes with an array in a way that float32 would get further wrong."""

from __future__ import annotations

import ast

from memguard.fixes.script import Script
from memguard.fixes.uses import UseTrace
from memguard.words import names

_SIZES = names("shape size ndim")
_MOVING_METHODS = names("reshape transpose swapaxes squeeze ravel flatten copy min max")
_MOVING_FUNCTIONS = names(
    "numpy.array numpy.asarray numpy.stack numpy.vstack numpy.hstack numpy.concatenate "
    "numpy.reshape numpy.transpose numpy.moveaxis numpy.expand_dims numpy.squeeze "
    "sklearn.train_test_split matplotlib.imshow builtins.list"
)
# Shifting by more would push the values' own digits out of the seven.
_LARGEST_SHIFT = 256
_LARGEST_FACTOR = 65_536


def is_only_moved(script: Script, array: ast.expr) -> bool:
    """Whether the cell only reshapes, collects, splits, shows or rescales an expression's value.

    Each value then keeps its seven digits. A sum over many of them, for one, would not.
    """
    trace = _RescaleTrace(script)
    trace.follow(array, None)
    return not trace.computes


class MoveTrace(UseTrace[None]):
    """Finds out whether the cell does more with an array than move its values about.

    A list or tuple of arrays is followed as an array is.
    """

    computes = False

    def report(self, use: ast.AST, value: None) -> None:
        self.computes = True

    def step(self, node: ast.expr, parent: ast.AST, value: None) -> bool:
        match parent:
            case ast.Attribute(_, name) if name in _SIZES or name == "append":
                return True
            case ast.Attribute(_, name):
                call = self.script.parents[parent]
                called = isinstance(call, ast.Call) and call.func is parent
                return self._on(call) if called and name in _MOVING_METHODS else False
            case ast.Subscript(whole, _, ast.Load()) if whole is node:
                return self._on(parent)
            case ast.List() | ast.Tuple() | ast.ListComp():
                return self._on(parent)
            case ast.Assign([ast.Tuple(targets)]):
                return all(self._into(target) for target in targets)
            case ast.For(target) | ast.comprehension(target):
                return self._into(target)
            case ast.Call(ast.Attribute(ast.Name() as holder, "append"), [_]):
                lists = [getattr(store, "value", None) for store in self.stores_of(holder.id)]
                is_list = bool(lists) and all(isinstance(made, ast.List) for made in lists)
                return is_list and self._into(holder)
            case ast.Call(function, given) if node in given:
                keeps_type = not any(option.arg in ("dtype", "out") for option in parent.keywords)
                moves = self.script.function(function) in _MOVING_FUNCTIONS
                return moves and keeps_type and self._on(parent)
        return False

    def _on(self, node: ast.AST) -> bool:
        assert isinstance(node, ast.expr)
        self.follow(node, None)
        return True

    def _into(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Name):
            self.follow_name(target.id, None)
        return isinstance(target, ast.Name)


class _RescaleTrace(MoveTrace):
    def step(self, node: ast.expr, parent: ast.AST, value: None) -> bool:
        if isinstance(parent, ast.BinOp):
            first = parent.left is node
            number = self.script.constant(parent.right if first else parent.left)
            return _rescales(parent.op, number, first) and self._on(parent)
        return super().step(node, parent, value)


def _rescales(operator: ast.operator, number: object, array_first: bool) -> bool:
    if not isinstance(number, int | float):
        return False
    if isinstance(operator, ast.Add | ast.Sub):
        return abs(number) <= _LARGEST_SHIFT
    scales = isinstance(operator, ast.Mult) or (isinstance(operator, ast.Div) and array_first)
    return scales and 1 / _LARGEST_FACTOR <= abs(number) <= _LARGEST_FACTOR
