"""What the rewrites know of pandas' and NumPy's expressions, whichever engine they aim at."""

from __future__ import annotations

import ast
import re
from typing import Any

from memguard.fixes.script import Script
from memguard.words import names

TEXT_METHODS = names(
    "lower upper title capitalize casefold strip lstrip rstrip contains startswith endswith match "
    "fullmatch replace slice zfill pad removeprefix removesuffix isdigit isnumeric isalpha"
)
TIME_PARTS = names(
    "year month day hour minute second dayofweek day_of_week weekday dayofyear day_of_year "
    "quarter days seconds"
)
UFUNCS = names(
    "log log1p log2 log10 exp expm1 sqrt square abs absolute fabs sign floor ceil rint round sin "
    "cos tan arcsin arccos arctan arctan2 radians degrees deg2rad hypot minimum maximum power "
    "isnan isfinite isinf clip"
)
# Calls that give the same value every time, and change nothing.
_STEADY = names(
    "Timestamp Timedelta datetime date timedelta datetime64 to_datetime to_timedelta int float str "
    "len list set tuple range dict zip sorted abs round min max sum mean median std quantile "
    "unique tolist keys set_index to_dict log sqrt lower upper strip split join Path"
) | (UFUNCS - {"power"})  # Random generators have a `power` too.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMERIC = re.compile(r"(u?int|float|bool)", re.IGNORECASE)


def is_numeric(dtype: str) -> bool:
    return bool(_NUMERIC.match(dtype)) and not dtype.startswith("interval")


def is_steady(node: ast.AST) -> bool:
    """Whether an expression can be worked out again for each chunk."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.NamedExpr | ast.Await | ast.Yield | ast.Lambda):
            return False
        if isinstance(inner, ast.Call):
            called = getattr(inner.func, "attr", getattr(inner.func, "id", ""))
            now = any(getattr(given, "value", None) in ("now", "today") for given in inner.args)
            if called not in _STEADY or now:
                return False
    return True


def ufunc_at(script: Script, node: ast.expr) -> Any:
    """The ufunc that an expression names, if it gives one value for each element; else None."""
    function = script.lookup(node)
    if type(function).__name__ != "ufunc" or function.signature or function.nout != 1:
        return None
    # It rounds integers, which a null in another chunk would have made floats.
    return None if function.__name__ == "reciprocal" else function


def is_column(script: Script, node: ast.Attribute, label: str) -> bool:
    observation = script.seen(node)
    table = observation.operands[0] if observation and observation.operands else None
    return table is not None and label in table.columns and not is_frame_attribute(label)


def is_frame_attribute(label: str) -> bool:
    import pandas as pd

    return hasattr(pd.DataFrame, label)


def are_iso_dates(column: Any) -> bool:
    """Whether pandas would guess the same format from any of a column's first texts."""
    dates = column.dropna()
    return len(dates) > 0 and all(_ISO_DATE.match(str(date)) for date in dates)


def iso_format(column: Any) -> str:
    """The one format that pandas guesses from each of a column's ISO dates; else empty."""
    from pandas.tseries.api import guess_datetime_format

    dates = column.dropna() if are_iso_dates(column) else ()
    formats = {guess_datetime_format(str(date)) for date in dates}
    return (formats.pop() or "") if len(formats) == 1 else ""
