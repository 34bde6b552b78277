"""Decides whether the always-on mode rehearses a cell, by estimating its size from its text.

The figure is generous and rough. Too high costs a short rehearsal, and too low leaves the cell to
the guard, as does anything whose size isn't in the text, a variable or a file.
"""

from __future__ import annotations

import ast
import math
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from memguard.cells import file_sizes
from memguard.cells.bindings import DEFINITIONS
from memguard.cells.constants import PlainValues, is_number, shape_of
from memguard.cells.flow import COMPREHENSIONS
from memguard.cells.functions import definition_of
from memguard.cells.keyed_calls import KeyedCalls
from memguard.cells.parsing import Cell, called_name, ipython_call
from memguard.cells.walk import FunctionFollower, walk, word_of
from memguard.values import holdings
from memguard.values import lazy_pandas as pd
from memguard.values.table_types import table_type_of
from memguard.words import names

# A cell may hold this many copies of its data at once.
_COPIES = 8
# Of the numbers in its variables it holds no more than these, and one for each operation.
_WORKING_COPIES = 3
# A result for all pairs of rows is held fewer times.
_COPIES_OF_PAIRS = 4
# The bytes taken for a number, for a Python object and for a row of a file.
_ITEM, _OBJECT, _ROW_BYTES = 8, 60, 100

# Uses of a value that don't touch its data.
_METADATA = names("columns dtype dtypes head iat info keys name nbytes ndim shape size tail")
_METADATA_CALLS = names("display id isinstance len print type")
# Calls whose result can have a cell for each pair of rows.
_PAIRING = re.compile(
    r"merge|^join$|OneHot|Binarizer|Polynomial|toarray|todense"
    r"|outer|kron|meshgrid|product$|combinations|permutations|explode|repeat|^tile$|newaxis|^dot$"
    r"|^matmul$|einsum|similarity|pairwise|_distances|[cp]dist$|_kernel$|corrcoef|^(eye|identity)$"
    r"|^diag$|Agglomerative|linkage|^ward$|distance_matrix|silhouette|Spectral|GaussianProcess"
    r"|^Kernel(PCA|Ridge)$|Propagation$|^(H?DBSCAN|Isomap|KNNImputer|LabelSpreading|MDS|TSNE)$"
)
# Calls whose result has a column for each value of a key.
_SPREADING = re.compile(r"pivot|unstack|crosstab|dummies")
_OPERATIONS = (ast.BinOp, ast.Call, ast.Compare, ast.Subscript)
_TIME_GRIDS = names("Grouper asfreq date_range period_range resample")
_FINE_STEP = re.compile(r"\d*(s|S|ms|L|us|U|ns|min|T)")
_READING = re.compile(r"^_*read(_\w+|lines)?$|^load(txt)?$|fromtxt|fromfile|imread|^open$|to_table")
_QUERYING = re.compile(r"read_sql|fetchall")
_SEEDING = names("RandomState default_rng manual_seed seed set_seed sleep Timestamp")
# Each positional argument of these is an axis.
_AXES = names("empty ones rand randn zeros")
_DRAWING = names("integers randint uniform")
_SIZE_KEYWORDS = names("n n_features n_samples num periods repeats reps shape size")
_COLLECTING = names("add append concat concatenate extend hstack update vstack")


def could_reach(cell: Cell, namespace: dict[str, Any], room: int) -> bool:
    """Whether a short rehearsal could show that the cell needs most of ``room``."""
    estimate = _StaticEstimate(namespace)
    walk([cell.tree], estimate.visit)
    return not estimate.has_own_guard and estimate.bytes() * _COPIES > room


class _StaticEstimate:
    """Adds up the variables, files and stated sizes in the nodes that it visits."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._values = PlainValues(namespace)
        self._keyed = KeyedCalls(namespace, self._values)
        self.has_own_guard = False
        self._words: set[str] = set()
        # Variables whose data is used, and the columns where only those are.
        self._used: dict[str, set[str] | None] = {}
        # The cell's own functions and classes. None once they have been followed.
        self._defined: dict[str, ast.AST | None] = {}
        # What the cell imports, by the name that it is given. It counts only where it is used.
        self._imported: dict[str, str] = {}
        self._follower = FunctionFollower()
        # How many results of the code that is being visited are kept at once.
        self._times = 1.0
        self._texts: set[str] = set()
        # The most elements that a call is asked for, and the longest axis.
        self._elements = self._longest = 0.0
        self._pairs = False
        self._operations = 0.0
        # Nodes that have been counted with one around them.
        self._counted: set[ast.AST] = set()
        # Whether grouping leaves out the categories that don't occur, as pandas 3 does.
        self._observed = not getattr(sys.modules.get("pandas"), "__version__", "").startswith("2.")

    def bytes(self) -> float:
        variables = [(self._namespace[name], columns) for name, columns in self._used.items()]
        files = self._file_bytes()
        share = min((_WORKING_COPIES + self._operations) / _COPIES, 1)
        total = self._elements * _ITEM + files + sum(_bytes_of(*pair, share) for pair in variables)
        spread: float | None = 0
        if self._uses(_SPREADING):
            words = self._texts | self._words
            spread = None if files else self._keyed.spread_cells(self._used, words)
        total += (spread or 0) * _ITEM * _COPIES_OF_PAIRS / _COPIES
        shapes = [shape for value, _ in variables if (shape := shape_of(value))]
        # A column vector pairs up with any row that it meets.
        has_column_vector = any(len(shape) > 1 and shape[-1] == 1 for shape in shapes)
        pairs = self._pairs or has_column_vector or spread is None
        if pairs or self._groups_by_categories() or self._uses(_PAIRING):
            longest = max(self._longest, files / _ROW_BYTES, *map(max, shapes))
            total += longest * longest * _ITEM * _COPIES_OF_PAIRS / _COPIES
        fine = self._words & _TIME_GRIDS and any(map(_FINE_STEP.fullmatch, self._texts))
        return math.inf if fine and "periods" not in self._words else total

    def visit(self, node: ast.AST) -> Iterator[ast.AST]:
        """Count a node, and give those of its parts that count too."""
        if isinstance(node, ast.expr_context) or ipython_call(node) or self._uses_no_data(node):
            return
        outer_times = self._times
        self._keyed.note(node)
        if isinstance(node, _OPERATIONS):
            self._operations += self._times
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                self._defined[name] = node
                return
            case _ if node in self._counted:
                pass
            case ast.Name(name, ast.Load()):
                yield from self._use(name, None)
                return
            case ast.Subscript(ast.Name(name), ast.Constant(str(column)), _):
                yield from self._use(name, column)
                return
            case ast.Subscript(
                ast.Call(ast.Attribute(ast.Name() as frame, "groupby")), _
            ) | ast.Attribute(ast.Call(ast.Attribute(ast.Name() as frame, "groupby")), "size"):
                # Of a grouped frame, only the keys and the columns that are picked are used.
                texts = (getattr(part, "value", None) for part in ast.walk(node))
                for label in [text for text in texts if type(text) is str]:
                    yield from self._use(frame.id, label)
                    self._counted.add(frame)
            case ast.Subscript(_, ast.Tuple(axes)):
                self._pairs |= any(getattr(axis, "value", 0) is None for axis in axes)
            case ast.Assign(targets, value):
                yield value
                for target in targets:
                    self._values.assign(target, self._note(value))
                    yield target
                return
            case ast.Constant(str(text)):
                self._texts.add(text)
            case ast.keyword("observed", ast.Constant(observed)):
                self._observed = bool(observed)
            case ast.Attribute() | ast.keyword() if word := word_of(node):
                self._words.add(word)
            case ast.alias(name, other_name):
                self._imported[other_name or name] = name
            case ast.Call():
                self._call(node)
            case ast.BinOp(left, ast.Mult(), right):
                self._repetition(left, right)
            case ast.BinOp(_, ast.MatMult(), _):
                self._pairs = True
            case ast.For(iter=items) if _collects(node):
                self._count_rounds([items])
            case ast.For(iter=items):
                self._note(items)
            case _ if isinstance(node, COMPREHENSIONS):
                self._count_rounds([loop.iter for loop in node.generators])
        yield from ast.iter_child_nodes(node)
        self._times = outer_times

    def _uses_no_data(self, node: ast.AST) -> bool:
        match node:
            case ast.Attribute(ast.Name(), name):
                return name in _METADATA
            case ast.Call(ast.Name(name), arguments, []) if name in _METADATA_CALLS:
                return all(isinstance(each, ast.Name | ast.Constant) for each in arguments)
            case ast.Expr(ast.Name()):
                return True
        return False

    def _use(self, name: str, column: str | None) -> Iterator[ast.AST]:
        """Count a variable, and give the code of the user's that it stands for."""
        self._words |= {name, self._imported.get(name, name)}
        value: Any = self._namespace.get(name)
        # It may have been imported under another name, or be a model that an earlier cell made.
        named = type(value) is types.FunctionType or issubclass(type(value), type)
        self._words.add((value if named else type(value)).__name__)
        if name in self._namespace:
            columns = self._used.get(name, set())
            self._used[name] = None if columns is None or column is None else {*columns, column}
        for tree in self._definitions_to_follow(name):
            for part in ast.iter_child_nodes(tree):
                # A class's methods are taken to be called.
                yield from part.body if isinstance(part, DEFINITIONS) else [part]

    def _definitions_to_follow(self, name: str) -> Iterable[ast.AST]:
        if name not in self._defined:
            functions = self._follower.new_in(self._namespace.get(name))
            return filter(None, map(definition_of, functions))
        tree, self._defined[name] = self._defined[name], None
        return [tree] if tree else []

    def _note(self, node: ast.expr) -> Any:
        """An expression's value, which is remembered in case it names files."""
        value = self._values.value(node)
        listed = value if type(value) in (list, tuple) else [value]
        if listed and (type(listed[0]) is str or type(listed[0]).__module__.startswith("pathlib")):
            texts = map(self._values.value, map(ast.Constant, listed[: file_sizes.MOST_FILES + 1]))
            self._texts.update(text for text in texts if type(text) is str)
        return value

    def _call(self, call: ast.Call) -> None:
        name = called_name(call)
        # `guard()` makes a forecast of its own, with its own options.
        self.has_own_guard |= name == "guard"
        if name in _SEEDING or name in _METADATA_CALLS:
            return
        if name.endswith("glob") and isinstance(call.func, ast.Attribute):
            self._note(call.func.value)
        if name == "merge" and isinstance(call.func, ast.Attribute):
            cells = self._keyed.joined_cells(call, call.func.value)
            if cells is not None:
                cells *= self._times * _COPIES_OF_PAIRS / _COPIES
                self._elements = max(self._elements, cells)
                self._counted.add(call.func)
        given = [self._note(argument) for argument in call.args]
        if name == "reshape" and given in ([-1, 1], [(-1, 1)]):
            self._pairs = True
        if name == "arange" and len(given) > 1 and all(map(is_number, given)):
            given = [(given[1] - given[0]) / (given[2] or 1 if len(given) > 2 else 1)]
        given = [tuple(given)] if name in _AXES else given[2:] if name in _DRAWING else given
        named = tuple(self._values.value(k.value) for k in call.keywords if k.arg in _SIZE_KEYWORDS)
        # A loop's own range is made once.
        self._ask([*given, named], 1 if name == "range" else self._times)

    def _repetition(self, left: ast.expr, right: ast.expr) -> None:
        for items, count in ((left, right), (right, left)):
            is_text = isinstance(getattr(items, "value", None), str | bytes)
            if is_text or isinstance(items, ast.List | ast.Tuple | ast.BinOp):
                inner = self._values.value(getattr(items, "right", None))
                if not is_number(self._values.value(items)):
                    times = self._times / (_ITEM if is_text else 1)
                    # The items may be tables that are then joined.
                    self._operations += _COPIES * (not is_text)
                    self._ask([(self._values.value(count), inner)], times)

    def _ask(self, sizes: list[Any], times: float) -> None:
        for size in sizes:
            if axes := _axes(size):
                self._elements = max(self._elements, math.prod(axes) * times)
                self._longest = max(self._longest, *axes)

    def _count_rounds(self, iterables: list[ast.expr]) -> None:
        for items in iterables:
            self._times *= max((shape_of(self._note(items)) or (1,))[0], 1)
        self._elements = max(self._elements, self._times * _OBJECT / _ITEM)

    def _uses(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self._words))

    def _groups_by_categories(self) -> bool:
        if "groupby" not in self._words or self._observed:
            return False
        values = (self._namespace[name] for name in self._used)
        dtypes = (d for v in values if issubclass(type(v), pd.DataFrame) for d in v.dtypes)
        return "category" in self._texts or any(isinstance(d, pd.CategoricalDtype) for d in dtypes)

    def _file_bytes(self) -> float:
        if self._uses(_QUERYING):
            return math.inf
        if not self._uses(_READING):
            return 0
        found = file_sizes.bytes_in(sorted(self._texts))
        is_remote = any("://" in text for text in self._texts)
        in_memory = self._words & {"StringIO", "BytesIO"}
        if found is None and not is_remote and not in_memory:
            # The path is worked out as the cell runs. A lone `open` is more likely to write.
            return math.inf if any(map(_READING.search, self._words - {"open"})) else 0
        return found or 0


def _axes(size: Any) -> list[float]:
    if type(size) is tuple and len(size) <= 6:
        return [axis for part in size for axis in _axes(part)]
    return [float(min(size, 1e30))] if is_number(size) and size > 1 else []


def _collects(loop: ast.For) -> bool:
    for node in ast.walk(loop):
        stores = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if stores or (isinstance(node, ast.Call) and called_name(node) in _COLLECTING):
            return True
    return False


def _bytes_of(value: Any, columns: set[str] | None, weight: float) -> float:
    """Numbers count with that weight, and as float64, which most arithmetic makes of them."""
    size, shape = holdings.size_unless_small(value), shape_of(value)
    table = table_type_of(type(value))
    if not shape or type(value) in (str, bytes) or (table and table.is_sparse):
        return size
    numbers = math.prod(shape) * _ITEM
    share = min(len(columns) / max(shape[1], 1), 1) if columns and len(shape) == 2 else 1
    return numbers * share * weight + max(size - numbers, 0)
