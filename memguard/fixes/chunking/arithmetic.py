"""Tells which of NumPy's functions and arrays work on a chunk's rows one by one."""

from __future__ import annotations

import ast
import re

from memguard.cells.editing import argument
from memguard.fixes.chunking.state import RowState
from memguard.fixes.expressions import ufunc_at
from memguard.words import names

# They aren't ufuncs, but go by element too.
_BY_ELEMENT = names("numpy.clip numpy.round numpy.around builtins.abs builtins.round")
_OPTIONS = names("a_min a_max min max decimals ndigits")
# pandas makes a null or an infinity where these divide integers by zero.
_DIVIDING = names("floor_divide remainder fmod")
# A nullable column gives an array of another dtype in a chunk that has a null.
_PLAIN_NUMBERS = re.compile(r"(u?int|float)\d+|bool")


def goes_by_element(rows: RowState, call: ast.Call) -> bool:
    """Whether a call of a function works out each row from that row alone."""
    function, ufunc = rows.script.function(call.func), ufunc_at(rows.script, call.func)
    if ufunc:
        rows.wavering |= ufunc.__name__ in _DIVIDING
        return len(call.args) == ufunc.nin and not call.keywords and rows.combines(call, call.args)
    if function in _BY_ELEMENT:
        rows.wavering |= function == "numpy.clip"
        known = len(call.args) <= 3 and all(option.arg in _OPTIONS for option in call.keywords)
        return known and rows.combines(call, call.args, [o.value for o in call.keywords])
    if function == "numpy.where":
        return len(call.args) == 3 and rows.combines(call, call.args)
    return function == "numpy.select" and rows.combines(call, [], choices_of(call, tests=True))


def choices_of(call: ast.Call, *, tests: bool = False) -> list[ast.expr]:
    """The values that ``np.select`` picks from, and perhaps its tests. Empty if they are hidden."""
    conditions, values = argument(call, 0, "condlist"), argument(call, 1, "choicelist")
    if not isinstance(conditions, ast.List) or not isinstance(values, ast.List):
        return []
    default = argument(call, 2, "default")
    return [*conditions.elts * tests, *values.elts, *filter(None, [default])]


def is_array_of(rows: RowState, column: ast.expr) -> bool:
    """Whether ``column.values`` has the same dtype in every chunk that the column has."""
    size = rows.size_of(column) if rows.holds(column) else None
    return bool(size and size.kind == "pandas.Series" and _PLAIN_NUMBERS.fullmatch(size.dtypes[0]))
