"""How far a cell could reach, by a static look: the always-on mode's test for a rehearsal.

The figure is generous and rough. Too high costs a short rehearsal, and too low leaves the cell to
the guard, as does anything whose size isn't in the text, a variable or a file.
"""

from __future__ import annotations

import ast
import math
import re
import sys
import types
from typing import Any

from memguard import holdings
from memguard.rehearsal import file_reach
from memguard.rehearsal.cell import DEFINITIONS, Cell, ipython_call
from memguard.rehearsal.functions import definition_of, own_functions_of
from memguard.rehearsal.plain_values import PlainValues, called_name, is_number, shape_of
from memguard.rehearsal.words import names

# A cell may hold this many copies of its data at once.
_COPIES = 8
_ITEM, _OBJECT = 8, 60
_ROW_BYTES = 100
_MOST_FUNCTIONS = 30

# Uses of a value that don't touch its data.
_GLANCES = names("columns dtype dtypes head iat info keys name nbytes ndim shape size tail")
_GLANCING = names("display id isinstance len print type")
# Calls whose result can have a cell for each pair of rows.
_PAIRING = re.compile(
    r"merge|^join$|pivot|unstack|crosstab|dummies|OneHot|Binarizer|Polynomial|toarray|todense"
    r"|outer|kron|meshgrid|product$|combinations|permutations|explode|repeat|tile|newaxis|^dot$"
    r"|^matmul$|einsum|similarity|pairwise|_distances|[cp]dist$|_kernel$|corrcoef|^(eye|identity)$"
    r"|^diag$|Agglomerative|linkage|^ward$|distance_matrix|silhouette|Spectral|GaussianProcess"
    r"|^Kernel(PCA|Ridge)$|Propagation$|^(H?DBSCAN|Isomap|KNNImputer|LabelSpreading|MDS|TSNE)$"
)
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
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def could_reach(cell: Cell, namespace: dict[str, Any], room: int) -> bool:
    """Whether a short rehearsal could show that the cell needs most of ``room``."""
    reach = _Reach(namespace)
    reach.walk(cell.tree, 1)
    return not reach.has_own_guard and reach.bytes() * _COPIES > room


class _Reach:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._values = PlainValues(namespace)
        self.has_own_guard = False
        self._words: set[str] = set()
        # Variables whose data is used, and the columns where only those are.
        self._used: dict[str, set[str] | None] = {}
        self._defined: dict[str, ast.AST] = {}
        # What the cell imports, by the name that it is given. It counts only where it is used.
        self._imported: dict[str, str] = {}
        self._followed: set[str] = set()
        self._texts: set[str] = set()
        # The most elements that a call is asked for, and the longest axis.
        self._elements = self._longest = 0.0
        self._pairs = False
        # Whether grouping leaves out the categories that don't occur, as pandas 3 does.
        self._observed = not getattr(sys.modules.get("pandas"), "__version__", "").startswith("2.")

    def bytes(self) -> float:
        variables = [(self._namespace[name], columns) for name, columns in self._used.items()]
        files = self._file_bytes()
        total = self._elements * _ITEM + files + sum(_bytes_of(*pair) for pair in variables)
        shapes = [shape for value, _ in variables if (shape := shape_of(value))]
        # A column vector pairs up with any row that it meets.
        upright = any(len(shape) > 1 and shape[-1] == 1 for shape in shapes)
        if self._pairs or upright or self._groups_by_categories() or self._uses(_PAIRING):
            longest = max(self._longest, files / _ROW_BYTES, *map(max, shapes))
            total += longest * longest * _ITEM / _COPIES * 4
        fine = self._words & _TIME_GRIDS and any(map(_FINE_STEP.fullmatch, self._texts))
        return math.inf if fine and "periods" not in self._words else total

    def walk(self, node: ast.AST, times: float) -> None:
        """``times`` is how many results of this code are kept at once."""
        if ipython_call(node) or self._is_glance(node):
            return
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                self._defined[name] = node
                return
            case ast.Name(name, ast.Load()):
                self._use(name, None, times)
            case ast.Subscript(ast.Name(name), ast.Constant(str(column)), _):
                return self._use(name, column, times)
            case ast.Subscript(_, ast.Tuple(axes)):
                self._pairs |= any(getattr(axis, "value", 0) is None for axis in axes)
            case ast.Assign(targets, value):
                self.walk(value, times)
                for target in targets:
                    self._values.assign(target, self._note(value))
                    self.walk(target, times)
                return
            case ast.Constant(str(text)):
                self._texts.add(text)
            case ast.Attribute(owner, name):
                # `", ".join` and `os.path.join` are no table join.
                if not isinstance(owner, ast.Constant) and getattr(owner, "attr", "") != "path":
                    self._words.add(name)
            case ast.keyword("observed", ast.Constant(observed)):
                self._observed = bool(observed)
            case ast.keyword(str(name)):
                self._words.add(name)
            case ast.alias(name, other_name):
                self._imported[other_name or name] = name
            case ast.Call():
                self._call(node, times)
            case ast.BinOp(left, ast.Mult(), right):
                self._repetition(left, right, times)
            case ast.BinOp(_, ast.MatMult(), _):
                self._pairs = True
            case ast.For(iter=items) if _collects(node):
                times = self._rounds([items], times)
            case ast.For(iter=items):
                self._note(items)
            case _ if isinstance(node, _COMPREHENSIONS):
                times = self._rounds([loop.iter for loop in node.generators], times)
        for child in ast.iter_child_nodes(node):
            self.walk(child, times)

    def _is_glance(self, node: ast.AST) -> bool:
        match node:
            case ast.Attribute(ast.Name(), name):
                return name in _GLANCES
            case ast.Call(ast.Name(name), arguments, []) if name in _GLANCING:
                return all(isinstance(each, ast.Name | ast.Constant) for each in arguments)
            case ast.Expr(ast.Name()):
                return True
        return False

    def _use(self, name: str, column: str | None, times: float) -> None:
        self._words |= {name, self._imported.get(name, name)}
        value: Any = self._namespace.get(name)
        # It may have been imported under another name, or be a model that an earlier cell made.
        named = type(value) is types.FunctionType or issubclass(type(value), type)
        self._words.add((value if named else type(value)).__name__)
        if name in self._namespace:
            columns = self._used.get(name, set())
            self._used[name] = None if columns is None or column is None else {*columns, column}
        if name in self._followed or len(self._followed) > _MOST_FUNCTIONS:
            return
        own = own_functions_of(self._namespace.get(name))
        trees = [self._defined[name]] if name in self._defined else list(map(definition_of, own))
        if trees:
            self._followed.add(name)
        for tree in filter(None, trees):
            for part in ast.iter_child_nodes(tree):
                # A class's methods are taken to be called.
                for inner in part.body if isinstance(part, DEFINITIONS) else [part]:
                    self.walk(inner, times)

    def _note(self, node: ast.expr) -> Any:
        """An expression's value, which is remembered in case it names files."""
        value = self._values.of(node)
        listed = value if type(value) in (list, tuple) else [value]
        if listed and (type(listed[0]) is str or type(listed[0]).__module__.startswith("pathlib")):
            texts = (self._values.of(ast.Constant(item)) for item in listed[:2001])
            self._texts.update(text for text in texts if type(text) is str)
        return value

    def _call(self, call: ast.Call, times: float) -> None:
        name = called_name(call)
        # `guard()` makes a forecast of its own, with its own options.
        self.has_own_guard |= name == "guard"
        if name in _SEEDING or name in _GLANCING:
            return
        if name.endswith("glob") and isinstance(call.func, ast.Attribute):
            self._note(call.func.value)
        given = [self._note(argument) for argument in call.args]
        if name == "reshape" and given in ([-1, 1], [(-1, 1)]):
            self._pairs = True
        if name == "arange" and len(given) > 1 and all(map(is_number, given)):
            given = [(given[1] - given[0]) / (given[2] or 1 if len(given) > 2 else 1)]
        given = [tuple(given)] if name in _AXES else given[2:] if name in _DRAWING else given
        named = tuple(self._values.of(k.value) for k in call.keywords if k.arg in _SIZE_KEYWORDS)
        # A loop's own range is made once.
        self._ask([*given, named], 1 if name == "range" else times)

    def _repetition(self, left: ast.expr, right: ast.expr, times: float) -> None:
        for items, count in ((left, right), (right, left)):
            is_text = isinstance(getattr(items, "value", None), str | bytes)
            if is_text or isinstance(items, ast.List | ast.Tuple | ast.BinOp):
                inner = self._values.of(getattr(items, "right", None))
                if not is_number(self._values.of(items)):
                    self._ask([(self._values.of(count), inner)], times / (_ITEM if is_text else 1))

    def _ask(self, sizes: list[Any], times: float) -> None:
        for size in sizes:
            if axes := _axes(size):
                self._elements = max(self._elements, math.prod(axes) * times)
                self._longest = max(self._longest, *axes)

    def _rounds(self, iterables: list[ast.expr], times: float) -> float:
        for items in iterables:
            times *= max((shape_of(self._note(items)) or (1,))[0], 1)
        self._elements = max(self._elements, times * _OBJECT / _ITEM)
        return times

    def _uses(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self._words))

    def _groups_by_categories(self) -> bool:
        if "groupby" not in self._words or self._observed:
            return False
        frames = (self._namespace[name] for name in self._used)
        blocks = (b for f in frames if type(f).__name__ == "DataFrame" for b in _blocks_of(f))
        return "category" in self._texts or any(b.dtype.name == "category" for b in blocks)

    def _file_bytes(self) -> float:
        if self._uses(_QUERYING):
            return math.inf
        if not self._uses(_READING):
            return 0
        found = file_reach.bytes_in(sorted(self._texts))
        is_remote = any("://" in text for text in self._texts)
        in_memory = self._words & {"StringIO", "BytesIO"}
        if found is None and not is_remote and not in_memory:
            # The path is worked out as the cell runs. A lone `open` is more likely to write.
            return math.inf if any(map(_READING.search, self._words - {"open"})) else 0
        return found or 0


def _blocks_of(frame: Any) -> Any:
    return getattr(vars(frame).get("_mgr"), "blocks", ())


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


def _bytes_of(value: Any, columns: set[str] | None) -> float:
    """Narrow numbers count as float64, which most arithmetic makes of them."""
    size, shape = holdings.size_of(value), shape_of(value)
    if not shape or type(value) in (str, bytes) or hasattr(type(value), "nnz"):
        return size
    numbers = math.prod(shape) * _ITEM
    share = min(len(columns) / max(shape[1], 1), 1) if columns and len(shape) == 2 else 1
    return numbers * share + max(size - numbers, 0)
