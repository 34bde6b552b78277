"""Tells whether a cell takes a table's rows as a set, whatever their order and their neighbours.

Everything here is a list of what is known to be safe. Any other use may depend on the order.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable

from memguard import adapters
from memguard.cells.bindings import binds, root_name
from memguard.cells.editing import keyword
from memguard.cells.parsing import ipython_call
from memguard.fixes.chunking.writes import path_of
from memguard.fixes.expressions import is_frame_attribute
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.side_effects import changes_nothing
from memguard.fixes.variables import assigned_name
from memguard.words import names

_TOTALS = names(
    "sum prod mean average median min max std var sem skew count size nunique any all quantile "
    "percentile nansum nanmean nanmedian nanmin nanmax nanstd count_nonzero corr cov corrcoef"
)
_TESTS = names("isna notna isnull notnull isin between isnan isfinite contains startswith endswith")
_METHODS = _TOTALS | _TESTS | names(
    "abs round clip copy astype add sub mul div truediv floordiv mod pow eq ne lt le gt ge dot "
    "where mask fillna replace dropna drop rename query eval select_dtypes to_frame to_numpy "
    "tolist to_list to_dict toarray item set_index reset_index sort_values sort_index nlargest "
    "nsmallest sample groupby value_counts unique describe info memory_usage mode melt explode "
    "stack unstack pivot pivot_table add_prefix add_suffix hist drop_duplicates merge join items"
)  # fmt: skip
# With these, a method fills gaps from the next row, or keeps the first of several.
_ORDERING_OPTIONS = names("method limit keep")
_WITH_FUNCTIONS = names("agg aggregate transform apply map progress_apply progress_map assign pipe")
_FUNCTIONS = {
    "builtins": names("print len int float str round abs format list set sorted sum min max"),
    "IPython": names("display"),
    "numpy": _TOTALS | names(
        "array asarray ascontiguousarray copy where select clip round nan_to_num isin unique sort "
        "hstack vstack stack column_stack concatenate dot outer norm lstsq solve inv pinv svd eigh "
        "histogram histogram2d bincount digitize zeros ones full empty zeros_like ones_like"
    ),
    "pandas": names(
        "DataFrame Series concat merge get_dummies crosstab pivot_table melt cut qcut isna notna "
        "to_datetime to_timedelta to_numeric"
    ),
}  # fmt: skip
_OF_MODELS = names("fit fit_transform fit_predict transform predict predict_proba score")
_SEQUENCE_TOOLS = names("TimeSeriesSplit FunctionTransformer")
_ATTRIBUTES = names("values loc iloc str dt cat shape size nbytes")
_NOT_ROWS = names("columns dtypes dtype ndim")
_RANKINGS = names("sort_values value_counts nlargest nsmallest")


class _MayMatter(Exception):
    """The cell does something with the rows that isn't known to be safe."""


def order_may_matter(script: Script, variables: Iterable[str], load: ast.Call | None) -> bool:
    """Whether the cell may depend on the order of the rows in ``variables``, or from ``load``."""
    try:
        _RowUses(script, variables, load).follow()
    except _MayMatter:
        return True
    return False


class _RowUses:
    """Follows everything that is made from the rows, into the functions that the cell shows too."""

    def __init__(self, script: Script, variables: Iterable[str], load: ast.Call | None) -> None:
        self._script, self._load = script, load
        self._definitions = {n.name: n for n in script.parents if isinstance(n, ast.FunctionDef)}
        # Variables that are made from the rows, and functions that return such a value.
        self._names = set(variables)
        self._giving: set[str] = set()

    def follow(self) -> None:
        known = -1
        while known < (known := len(self._names) + len(self._giving)):
            for node in self._script.nodes():
                if isinstance(node, ast.expr) and self._is_source(node):
                    self._follow(node)

    def _is_source(self, node: ast.expr) -> bool:
        script = self._script
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            unseen = node.id not in self._definitions and node.id not in self._names
            _require(not (unseen and any(script.flow.may_read(node, n) for n in self._names)))
            _require(node.id not in self._giving or self._call_of(node) is not None)
            return node.id in self._names
        if ipython_call(node):
            _require(not script.flow.reads(node) & self._names)
        called = getattr(getattr(node, "func", None), "id", "")
        return node is self._load or called in self._giving

    def _call_of(self, node: ast.AST) -> ast.Call | None:
        parent = self._script.parents[node]
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def _follow(self, node: ast.AST) -> None:
        """Check what is done with a value that is made from the rows."""
        script = self._script
        match parent := script.parents[node]:
            case ast.Expr() | ast.Assert() | ast.FormattedValue() | ast.If():
                pass
            case ast.Assign(targets):
                self._names |= {name for target in targets for name in _roots(target)}
            case ast.AugAssign(target) | ast.AnnAssign(target) | ast.NamedExpr(target):
                self._names |= _roots(target)
                if isinstance(parent, ast.NamedExpr):
                    self._follow(parent)
            case ast.Return():
                self._giving.add(script.flow.scope_of(parent).name)
            case ast.For(target) | ast.comprehension(target) if parent.iter is node:
                _require(_is_not_row_by_row(node))
                self._names |= binds(target)
            case ast.Lambda():
                self._follow_result_of(parent)
            case ast.Attribute():
                self._attribute(parent)
            case ast.Subscript(owner, key):
                _require(self._picks(parent) if owner is node else self._is_mask(key))
                if not (_is_shape(owner) and script.constant(key) != 0):
                    self._follow_unless_stored(parent)
            case ast.Tuple() if isinstance(script.parents[parent], ast.Subscript):
                _require(self._is_mask(node))
                self._follow_unless_stored(script.parents[parent])
            case ast.Call() if parent.func is not node:
                self._argument(parent, node)
            case ast.keyword():
                self._argument(script.parents[parent], parent)
            case _:
                combining = ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp | ast.IfExp
                holding = ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp
                _require(isinstance(parent, combining | holding))
                self._follow(parent)

    def _follow_unless_stored(self, node: ast.AST) -> None:
        if isinstance(getattr(node, "ctx", None), ast.Load):
            self._follow(node)
        else:
            self._names |= _roots(node)

    def _follow_result_of(self, function: ast.Lambda) -> None:
        given = self._script.parents[function]
        call = self._script.parents[given] if isinstance(given, ast.keyword) else given
        _require(getattr(getattr(call, "func", None), "attr", "") in _WITH_FUNCTIONS)
        self._follow(call)

    def _attribute(self, node: ast.Attribute) -> None:
        script, name = self._script, node.attr
        call, owner = self._call_of(node), getattr(node.value, "attr", "")
        if owner in ("str", "dt", "cat"):
            _require(name not in ("cat", "freq", "tz_localize"))
        elif call:
            _require(self._is_safe_method(call, node))
        elif name == "T":
            _require(isinstance(getattr(script.parents[node], "op", None), ast.MatMult))
        elif name in _NOT_ROWS:
            return
        else:  # Any other attribute is a column, unless tables or arrays have it themselves.
            _require(name in _ATTRIBUTES or not (is_frame_attribute(name) or name == "flat"))
        if call:
            self._follow(call)
        else:
            self._follow_unless_stored(node)

    def _is_safe_method(self, call: ast.Call, method: ast.Attribute) -> bool:
        script, name = self._script, method.attr
        given = [*call.args, *(option.value for option in call.keywords)]
        if any(option.arg in (None, *_ORDERING_OPTIONS) for option in call.keywords):
            return False
        if name in _OF_MODELS and self._is_learning(call):
            return True
        if name in _WITH_FUNCTIONS:
            return all(self._is_safe_function(call, name, function) for function in given)
        if name in ("head", "tail"):
            return self._is_shown(call) or _method_of(method.value) in _RANKINGS
        if name in ("reshape", "ravel", "flatten", "argmax", "argmin", "argsort"):
            return self._stays_within_rows(call, name)
        if name in ("to_csv", "to_parquet"):
            # A sample must not take the place of a whole table.
            target = path_of(script, call.args[0]) if call.args else ""
            return bool(target) and not os.path.exists(os.path.expanduser(target))
        if name in ("query", "eval"):
            text = script.constant(given[0]) if given else None
            return isinstance(text, str) and not any(m in text for m in ("index", ").", "()"))
        if name == "drop":
            return keyword(call, "columns") is not None or self._is_across(call)
        if name == "drop_duplicates":
            return not given
        return name in _METHODS and self._has_safe_options(call, name)

    def _has_safe_options(self, call: ast.Call, name: str) -> bool:
        if name in ("merge", "join"):
            # A table is joined with itself to find a row's neighbours.
            observation = self._script.seen(call)
            tables = [table for table in (observation.operands if observation else ()) if table]
            return bool(observation) and len({table.shape[0] for table in tables}) == len(tables)
        if name in ("pivot_table", "crosstab"):
            function = call.args[3] if len(call.args) > 3 else keyword(call, "aggfunc")
            return function is None or self._is_safe_function(call, "agg", function)
        # A groupby may be handed the bins of a time, as `resample` makes them.
        inner = (node for given in (*call.args, *call.keywords) for node in ast.walk(given))
        return all(self._script.function(node) != "pandas.Grouper" for node in inner)

    def _is_safe_function(self, call: ast.Call, method: str, node: ast.expr) -> bool:
        """Whether a method such as `agg` or `apply` is given something that ignores the order."""
        script = self._script
        function = node if isinstance(node, ast.Lambda) else self._definitions.get(_id(node))
        if function and self._goes_row_by_row(call, method):
            return changes_nothing(script, node)
        if function:
            self._names |= binds(function.args)
            return True
        if method == "assign" or (method == "map" and not callable(script.lookup(node))):
            return not callable(script.lookup(node))
        if script.function(node):
            return self._is_listed(node)
        return _are_totals(script.constant(node)) or self._is_across(call, node)

    def _goes_row_by_row(self, call: ast.Call, method: str) -> bool:
        observation = self._script.seen(call)
        table = observation.operands[0] if observation and observation.operands else None
        grouped = any(getattr(node, "attr", "") == "groupby" for node in ast.walk(call.func))
        if grouped or not table or not method.endswith(("apply", "map")):
            return False
        return table.kind == "pandas.Series" or method.endswith("map") or self._is_across(call)

    def _is_across(self, call: ast.Call, option: ast.expr | None = None) -> bool:
        axis = keyword(call, "axis")
        return option in (None, axis) and self._script.constant(axis) in (1, -1, "columns")

    def _stays_within_rows(self, call: ast.Call, name: str) -> bool:
        observation = self._script.seen(call)
        table = observation.operands[0] if observation and observation.operands else None
        if name.startswith("arg"):
            return self._is_across(call) and table is not None and len(table.shape) > 1
        result = observation.result if observation else None
        return bool(table and result and table.shape[:1] == result.shape[:1])

    def _is_shown(self, node: ast.expr) -> bool:
        parent = self._script.parents[node]
        shower = _id(getattr(parent, "func", parent))
        return isinstance(parent, ast.Expr) or shower in ("print", "display")

    def _picks(self, node: ast.Subscript) -> bool:
        """Whether a subscript picks columns, or rows by a test of their own values."""
        script, key = self._script, node.slice
        accessor = getattr(node.value, "attr", "")
        if accessor in ("str", "shape"):
            return True
        if isinstance(key, ast.Tuple):
            # In `X[:, None]` the rows stay where they are; in `X[None, :]` they become columns.
            first, *rest = key.elts
            if ast.unparse(first) == "None":
                return all(ast.unparse(part) in (":", "None", "...") for part in rest)
            return ast.unparse(first) in (":", "...") or self._is_mask(first)
        if self._is_mask(key) or ast.unparse(key) == ":":
            return True
        if accessor in ("loc", "iloc") or isinstance(key, ast.Slice):
            return False
        labels, observation = script.constant(key), script.seen(node)
        table = observation.operands[0] if observation and observation.operands else None
        if table and table.kind == "pandas.DataFrame":
            return script.result(key) is None
        if isinstance(node.ctx, ast.Store) and isinstance(key, ast.JoinedStr):
            return True
        return all(isinstance(one, str) for one in (labels if type(labels) is list else [labels]))

    def _is_mask(self, node: ast.AST) -> bool:
        """Whether it is a test of the rows' own values, and not one of their positions."""
        match node:
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
                return self._is_mask(left) and self._is_mask(right)
            case ast.UnaryOp(ast.Invert(), operand):
                return self._is_mask(operand)
            case ast.Name(name):
                made = [n for n in self._script.nodes() if assigned_name(n) == name]
                values = [getattr(statement, "value", node) for statement in made]
                plain = [v for v in values if name not in self._script.flow.reads(v)]
                return bool(made) and plain == values and all(map(self._is_mask, plain))
        result = self._script.result(node)
        is_test = isinstance(node, ast.Compare) or _method_of(node) in _TESTS
        own = bool(self._script.flow.reads(node) & self._names)
        return own and (is_test or (result is not None and result.dtypes == ("bool",)))

    def _argument(self, call: ast.AST, given: ast.AST) -> None:
        assert isinstance(call, ast.Call)
        script, method = self._script, getattr(call.func, "attr", "")
        if definition := self._definitions.get(_id(call.func)):
            parameters = [arg.arg for arg in (*definition.args.posonlyargs, *definition.args.args)]
            place = call.args.index(given) if given in call.args else len(parameters)
            name = getattr(given, "arg", None) or next(iter(parameters[place:]), "")
            _require(name in binds(definition.args) and not definition.decorator_list)
            self._names.add(name)
            return
        if self._is_learning(call):
            pass
        elif script.function(call.func):
            name = script.function(call.func).partition(".")[2]
            _require(self._is_listed(call.func) and self._has_safe_options(call, name))
        elif method == "append":
            self._names |= _roots(call.func)
        elif method == "reshape":
            _require(self._stays_within_rows(call, method))
        else:
            _require(isinstance(call.func, ast.Attribute) and method in _METHODS | _WITH_FUNCTIONS)
            _require(self._has_safe_options(call, method))
        self._follow(call)

    def _is_listed(self, function: ast.expr) -> bool:
        library, _, name = self._script.function(function).partition(".")
        value, numpy = self._script.lookup(function), sys.modules.get("numpy")
        known = _FUNCTIONS | dict(adapters.listed("rewrites", "IGNORE_ROW_ORDER"))
        return name in known.get(library, ()) or isinstance(value, getattr(numpy, "ufunc", ()))

    def _is_learning(self, call: ast.Call) -> bool:
        """Whether it fits, applies or scores a model that takes each row as an example."""
        script, observation = self._script, self._script.seen(call)
        library = script.function(call.func).partition(".")[0]
        if not library and getattr(call.func, "attr", "") in _OF_MODELS and observation:
            library = observation.library
        if library not in adapters.listed("rewrites", "LEARNERS"):
            return False
        for node in script.nodes():
            value = script.lookup(node)
            kinds = {script.function(node).partition(".")[2], type(value).__name__}
            _require(not kinds & _SEQUENCE_TOOLS)
        shuffle, folds = keyword(call, "shuffle"), keyword(call, "cv")
        numbered = folds is None or type(script.constant(folds)) is int
        drawn = "KFold" in type(script.lookup(folds)).__name__ if folds else False
        named = "KFold" in script.function(getattr(folds, "func", call))
        return (shuffle is None or script.constant(shuffle) is True) and (
            numbered or drawn or named
        )


def _require(is_safe: bool) -> None:
    if not is_safe:
        raise _MayMatter


def _id(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _method_of(node: ast.AST) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


def _is_shape(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "shape"


def _roots(target: ast.AST) -> set[str]:
    """The variables that an assignment gives a value, or a part of one."""
    if isinstance(target, ast.Tuple | ast.List):
        return set().union(*map(_roots, target.elts))
    return binds(target) or set(filter(None, [root_name(target)]))


def _is_not_row_by_row(source: ast.AST) -> bool:
    """Whether a loop goes over whole tables, groups or distinct values."""
    return isinstance(source, ast.List | ast.Tuple) or _method_of(source) in ("groupby", "unique")


def _are_totals(plan: object) -> bool:
    """Whether an argument of `agg` names only totals: alone, in a list or dict, or by column."""
    match plan:
        case dict():
            return all(map(_are_totals, plan.values()))
        case list():
            return all(map(_are_totals, plan))
        case tuple((_, function)):
            return _are_totals(function)
    return plan is not UNKNOWN and plan in _TOTALS
