"""Finds the names of the columns that a cell groups or joins by."""

from __future__ import annotations

import ast
import collections
from typing import Any

from memguard.words import names

Labels = tuple[str, ...]

_GROUPING = names("groupby value_counts")
_JOINING = names("merge join")
_JOIN_KEYWORDS = names("on left_on right_on")
_MOST_LABELS = _MOST_VALUES = 8
# How many names are followed to find a label.
_DEPTH = 3


def keys_of(nodes: list[ast.AST], namespace: dict[str, Any]) -> list[Labels]:
    """The keys, best first for a sample of whole groups.

    Groups that are whole by part of a key are whole by all of it, so each leading part is a key
    too. A key is better the more groupings it serves, and then the more joins.
    """
    grouping, joining = [], []
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(receiver, name), arguments) if name in _GROUPING:
                given = [*arguments, *(word.value for word in node.keywords if word.arg == "by")]
                grouping.append(given[0] if given else receiver)
            case ast.Call(ast.Attribute(_, name)) if name in _JOINING:
                joining += [word.value for word in node.keywords if word.arg in _JOIN_KEYWORDS]
    if not grouping and not joining:
        return []
    values = _values_of_names(nodes, namespace)
    groups, joins = (
        [key for node in reversed(given) for key in _labels(node, values, _DEPTH) if key]
        for given in (grouping, joining)
    )
    groups, joins = groups[: _MOST_VALUES**2], joins[: _MOST_VALUES**2]
    parts = dict.fromkeys(key[:end] for key in groups + joins for end in range(len(key), 0, -1))

    def served(part: Labels) -> list[int]:
        return [sum(set(part) <= set(key) for key in keys) for keys in (groups, joins)]

    return sorted(parts, key=served, reverse=True)


def _values_of_names(nodes: list[ast.AST], namespace: dict[str, Any]) -> dict[str, list[ast.AST]]:
    """What each name may stand for: a variable, an assigned value, a loop's item or an argument."""
    values: dict[str, list[ast.AST]] = collections.defaultdict(list)
    functions = {node.name: node.args for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in reversed(nodes):
        match node:
            case ast.Name(name) if name not in values and name in namespace:
                value = namespace[name]
                listed = value[:_MOST_LABELS] if type(value) is list else [value]
                values[name].append(ast.List([ast.Constant(v) for v in listed if type(v) is str]))
            case ast.Assign([ast.Name(name)], value):
                values[name].append(value)
            case ast.For(ast.Name(name), ast.List(items) | ast.Tuple(items)):
                values[name] += items
            case ast.arguments(args=parameters, defaults=defaults):
                for parameter, value in zip(parameters[::-1], defaults[::-1], strict=False):
                    values[parameter.arg].append(value)
            case ast.Call(ast.Name(name), arguments, keywords) if name in functions:
                for parameter, value in zip(functions[name].args, arguments, strict=False):
                    values[parameter.arg].append(value)
                for word in keywords:
                    values[word.arg or ""].append(word.value)
    return values


def _labels(node: ast.AST, values: dict[str, list[ast.AST]], depth: int) -> list[Labels]:
    """Each key that an expression may stand for."""
    match node:
        case ast.Constant(str(label)) | ast.Subscript(_, ast.Constant(str(label))):
            return [(label,)]
        case ast.Attribute(_, label):
            return [(label,)]
        case ast.List(items):
            each = (next(filter(None, _labels(item, values, depth)), ()) for item in items)
            return [tuple(dict.fromkeys(label for key in each for label in key))[:_MOST_LABELS]]
        case ast.BinOp(left, ast.Add()):
            return _labels(left, values, depth)
        case ast.Name(name) if depth:
            given = values[name][:_MOST_VALUES]
            return [key for value in given for key in _labels(value, values, depth - 1)]
    return []
