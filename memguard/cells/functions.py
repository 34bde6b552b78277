"""Finds the user's own functions, their source, and the variables that they reach."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sysconfig
import types
import warnings
from collections.abc import Iterator
from typing import Any

REHEARSED_FILE = "<memguard rehearsal>"
_INSTALLED = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


def is_own(function: object) -> bool:
    """Whether a function was written in the notebook or the user's project, not installed."""
    return type(function) is types.FunctionType and _is_own_file(function.__code__.co_filename)


def is_own_module(module: object) -> bool:
    """Whether it is a Python module of the user's project."""
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return type(file) is str and file.endswith(".py") and _is_own_file(file)


@functools.lru_cache(maxsize=1024)
def _is_own_file(path: str) -> bool:
    installed = path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path
    return not installed


def package_of(definition: object) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def own_functions_of(value: object) -> Iterator[types.FunctionType]:
    """The user's functions that a function, class or instance brings with it."""
    if isinstance(value, functools.partial):
        value = value.func
    if type(value).__name__ == "_lru_cache_wrapper":
        value = vars(value)["__wrapped__"]
    if isinstance(value, types.MethodType):
        value = value.__self__
    if isinstance(value, types.FunctionType):
        wrapped = getattr(value, "__wrapped__", None)
        yield from (function for function in (value, wrapped) if is_own(function))  # type: ignore[misc]
        return
    for base in (value if isinstance(value, type) else type(value)).__mro__[:-1]:
        for member in vars(base).values():
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if type(member) is types.FunctionType:
                if not is_own(member):
                    break
                yield member


def global_names(code: types.CodeType) -> set[str]:
    """Every name that a function, or one nested in it, may look up globally."""
    found = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found |= global_names(constant)
    return found


def source_of(function: types.FunctionType) -> str:
    """The text of the cell or file that holds a function; empty where it is gone."""
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def definition_of(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """A fresh tree of the function's definition, placed as in ``source_of``."""
    code = function.__code__
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source_of(function))
    except (SyntaxError, ValueError):
        return None
    found = [node for node in ast.walk(tree) if _defines(node, code)]
    return found[0] if len(found) == 1 else None  # type: ignore[return-value]


def _defines(node: Any, code: types.CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        name, line = "<lambda>", node.lineno
    elif isinstance(node, ast.FunctionDef):
        name, line = node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])
    else:
        return False
    parameters = tuple(arg.arg for arg in (*node.args.posonlyargs, *node.args.args))
    expected = (code.co_name, code.co_firstlineno, code.co_varnames[: code.co_argcount])
    return (name, line, parameters) == expected
