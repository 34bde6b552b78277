"""Rules for calls that make something of a stated size, which is scaled like any length."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from memguard.host.portable import CHARGES_RESERVATIONS
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.measuring.reserved import RESERVING
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, Evidence
from memguard.rehearsal.model.scaled_numbers import SCALED, at_full_size, scaled
from memguard.rehearsal.sampling.keys import as_column
from memguard.rehearsal.sampling.provenance import Provenance
from memguard.rehearsal.sampling.scale import ALWAYS_WHOLE
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import TEXT, is_table, shallow_bytes, shape_of
from memguard.words import count, names

# These take a `shape`, or a `size` if they draw random numbers.
_SHAPED = (
    "zeros ones empty full ndarray random random_sample standard_normal ranf sample "
    "standard_exponential standard_cauchy choice poisson exponential geometric zipf chisquare "
    "pareto weibull standard_t rayleigh power dirichlet standard_gamma logseries normal uniform "
    "randint integers binomial gamma beta lognormal laplace logistic multivariate_normal "
    "multinomial negative_binomial gumbel wald vonmises f triangular hypergeometric"
)
# These go through a `range` without making data of it.
_ITERATING = names("enumerate zip reversed iter len sum sample choice")
_ARANGE_BOUNDS = ("start", "stop", "step")
_SAMPLE_BYTES = 12_000_000
# A row is taken to cost at least this, since a table may be made of it.
_LEAST_ROW_BYTES = 64
# An array of up to this many items, and fewer bytes than this, count in full.
_SMALL_ARRAY, _SMALL_BYTES = 100_000, 200_000
# Counts that were summed over less than this share of their rows have this error factor.
_MOSTLY_SUMMED, _PARTIAL_SUM_ERROR = 0.9, 1.15
# A longer dict isn't searched for ranges.
_MOST_COLUMNS = 100


def scale_shape(shape: Any, item_bytes: float, context: RunContext) -> tuple[Any, ...]:
    """Each length as a number that has both a sample's value and the real one."""
    scale = context.scale
    lengths = [length if type(length) in SCALED else int(length) for length in shape]
    for full in sorted({n for n in lengths if type(n) is int and n > 0}, reverse=True):
        power = sum(type(n) is int and n == full for n in lengths)
        size = item_bytes * math.prod(lengths)
        first = not any(type(length) in SCALED for length in lengths)
        known = scale.known_rows(full) if full > ALWAYS_WHOLE / 8 else None
        if known or size > _SAMPLE_BYTES or (first and full > ALWAYS_WHOLE):
            rows = scale.rows(
                full, max(size / full**power, _LEAST_ROW_BYTES if power == 1 else 1), power=power
            )
            lengths = [scaled(rows, full) if type(n) is int and n == full else n for n in lengths]
    return tuple(lengths)


def stated_size(call: Call, shape: tuple[Any, ...]) -> SizeOverride:
    """The override for a call that has been given a shape from ``scale_shape``."""
    full = tuple(at_full_size(length) for length in shape)
    untouched = call.name in RESERVING and call.kwargs.get("dtype") not in (object, "object", "O")
    return SizeOverride(
        call.run,
        full,
        untouched=untouched and math.prod(full) > _SMALL_ARRAY,
        basis="its stated size",
        evidence=Evidence.RULE,
    )


def _with_shape(call: Call, context: RunContext) -> Any:
    return with_shape(call, context, "size" if "random" in call.module else "shape")


def with_shape(call: Call, context: RunContext, keyword: str) -> Any:
    """Scale the argument that gives the result's shape."""
    # `np.power` has the name of a distribution, but no shape.
    size = call.optional_argument(keyword)
    if size is None:
        return PASS
    shape = scale_shape(size if np.iterable(size) else (size,), 8, context)
    call = call.with_argument(keyword, shape)
    if call.name == "choice" and not call.argument("replace", True):
        population = call.argument("a")
        if type(population) is int and type(shape[0]) in SCALED:
            call = call.with_argument("a", max(shape[0], population * shape[0] // shape[0].full))
        elif (have := population if isinstance(population, int) else len(population)) < math.prod(
            shape
        ):
            call = call.with_argument("replace", have > 0)
    return stated_size(call, shape)


def _with_lengths(call: Call, context: RunContext) -> Any:
    """Scale lengths that are separate arguments, as in `rand(n, 3)` and `eye(n)`."""
    lengths = [value for value in call.args if isinstance(value, int | np.integer)]
    if call.name in ("eye", "tri"):
        lengths = lengths[:2]
    if not lengths:
        return PASS
    square = call.name in ("eye", "identity", "tri") and len(lengths) == 1
    shape = scale_shape(lengths * (2 if square else 1), 8, context)
    smaller = replace(call, args=(*shape[: len(lengths)], *call.args[len(lengths) :]))
    return stated_size(smaller, shape)


def _indices(call: Call, context: RunContext) -> Any:
    if call.argument("sparse"):
        return PASS
    lengths = call.argument("dimensions")
    shape = scale_shape(lengths, 8 * len(lengths), context)
    return stated_size(call.with_argument("dimensions", shape), (len(shape), *shape))


def _triangle(call: Call, context: RunContext) -> Any:
    side, _ = scale_shape((call.argument("n"),) * 2, 8, context)
    pairs = at_full_size(side) * (at_full_size(side) + 1) / 2
    return SizeOverride(call.with_argument("n", side).run, (pairs,), by_result=True)


def _arange(call: Call, context: RunContext) -> Any:
    given = [call.argument(name) for name in _ARANGE_BOUNDS]
    if given[1] is None:
        given[:2] = 0, given[0]
    given = [0 if given[0] is None else given[0], given[1], 1 if given[2] is None else given[2]]
    start, stop, step = map(at_full_size, given)
    if not all(isinstance(bound, numbers.Real) for bound in (start, stop, step)) or not step:
        return PASS
    full = max(0, math.ceil((stop - start) / step))
    guide = next((bound for bound in given if type(bound) in SCALED), None)
    if guide is not None and step == 1:
        return SizeOverride(shape=(full,))
    (rows,) = scale_shape((full,), 8, context)
    if guide is not None:
        share = guide / max(guide.full, 1)
        return SizeOverride(
            lambda: (np.arange(start, stop, step)[:rows] * share).astype(type(start + step)),
            (full,),
        )
    rest = {name: value for name, value in call.kwargs.items() if name not in _ARANGE_BOUNDS}
    if rows == full:
        return PASS
    end = (
        start + (rows - 0.5) * step
        if isinstance(step + start + stop, float)
        else start + rows * step
    )
    return SizeOverride(
        lambda: call.function(start, end, step, *call.args[3:], **rest),
        (full,),
        basis="its stated size",
        evidence=Evidence.RULE,
    )


def with_count(call: Call, context: RunContext, keyword: str, row_bytes: float = 8) -> Any:
    """Scale the argument that says how many rows to make."""
    number = call.argument(keyword)
    if not isinstance(number, int | np.integer):
        return PASS
    shape = scale_shape((number,), row_bytes, context)
    return stated_size(call.with_argument(keyword, shape[0]), shape)


def _range_index(call: Call, context: RunContext) -> Any:
    start, stop = call.argument("start"), call.argument("stop")
    if stop is None:
        return with_count(call, context, "start")
    return with_count(call, context, "stop") if start in (None, 0, 1) else PASS


def _like(call: Call, context: RunContext) -> Any:
    # NumPy writes the zeros of `zeros_like` out, which `zeros` doesn't.
    return SizeOverride(untouched=call.name in RESERVING)


def _repeat(call: Call, context: RunContext) -> Any:
    """Scale the repeats of `np.tile`, `np.repeat` and the `repeat` methods."""
    method = call.receiver is not None
    values = call.receiver if method else call.first_argument()
    keyword = "reps" if call.name == "tile" else "repeats"
    times = call.argument(keyword)
    if call.name == "tile" and type(times) is list:
        times = tuple(times)
    scaled_shape = context.scaled_shapes.of(values) or ScaledShape((1,), (1,))
    if not isinstance(times, int | np.integer | tuple):
        return _repeat_each(call, times, context)
    repeats = times if isinstance(times, tuple) else (times,)
    size = max(scaled_shape.cells * 8, shallow_bytes(values) if is_table(values) else 0)
    axis = call.optional_argument("axis")
    flat = call.name == "repeat" and axis is None
    if (
        (flat or len(scaled_shape.sample) == len(repeats) == 1)
        and not scaled_shape.scaled
        and type(repeats[0]) is int
    ):
        # As long as the other samples of the result's length, so that they make a table together.
        (rows,) = scale_shape((scaled_shape.cells * repeats[0],), 8, context)
        enough = call.with_argument(keyword, math.ceil(rows / max(scaled_shape.cells, 1)))
        if rows < scaled_shape.cells and call.name == "repeat":
            enough = call.with_argument(keyword, 1)
        made = enough.run()
        return SizeOverride(lambda: made[: int(rows)].copy(), (at_full_size(rows),))
    fewer = scale_shape(repeats, size, context)
    ratios = [at_full_size(number) / max(number, 1) for number in fewer]

    def shape(result: Any) -> tuple[float, ...]:
        lengths = shape_of(result) or ()
        own = (
            [scaled_shape.ratio] if flat else [full / max(n, 1) for n, full in scaled_shape.axes()]
        )
        added = [1.0] * len(lengths)
        if call.name == "tile":
            added[len(lengths) - len(ratios) :] = ratios
        else:
            added[axis or 0] = ratios[0]
        own = [1.0] * (len(lengths) - len(own)) + own
        return tuple(n * a * b for n, a, b in zip(lengths, own, added, strict=True))

    return SizeOverride(
        call.with_argument(keyword, fewer if isinstance(times, tuple) else fewer[0]).run,
        shape,
    )


def _repeat_each(call: Call, times: Any, context: RunContext) -> Any:
    """Size a `repeat` that has a count for each row by the sum of the real counts."""
    column = as_column(times)
    if column is None or call.name == "tile":
        return PASS
    sums, share = context.keys.reduce(column, "sum", lambda part: float(part.sum()))
    rows = sum(sums) / share
    most = context.scale.derived_rows(rows, 8)
    if column.sum() > 2 * most:
        fewer = np.diff(np.floor(np.cumsum(column.to_numpy()) * (most / column.sum())), prepend=0)
        call = call.with_argument("repeats", fewer.astype(np.int64))
    return SizeOverride(
        call.run,
        (rows,),
        1 if share > _MOSTLY_SUMMED else _PARTIAL_SUM_ERROR,
        cause=f"the counts add up to {count(rows)} rows",
    )


def _multiply(call: Call, context: RunContext) -> Any:
    """Scale `[0] * n` and `"x" * n`."""
    items, times = call.args if isinstance(call.args[1], int | np.integer) else call.args[::-1]
    if not isinstance(items, (list, tuple, *TEXT)) or not isinstance(times, int | np.integer):
        return PASS
    in_bytes = isinstance(items, TEXT)
    if (
        items
        and not in_bytes
        and type(times) is int
        and context.scaled_shapes.row_ratio(items) == 1
    ):
        # As long as the other samples of the result's length, so that they make a table together.
        (length,) = scale_shape((len(items) * max(times, 0),), 8, context)
        if length >= len(items):
            return _by_formula(
                call, context, lambda: _cycled(items, int(length)), at_full_size(length), 8
            )
    (fewer,) = scale_shape((times,), len(items) * (1 if in_bytes else 8), context)
    rows = context.scaled_shapes.rows_of(items) * at_full_size(fewer) or len(items) * at_full_size(
        fewer
    )
    return _by_formula(call, context, lambda: items * int(fewer), rows, 1 if in_bytes else 8)


def _cycled(items: Any, length: int) -> Any:
    rounds, rest = divmod(length, len(items))
    return items * rounds + items[:rest] if rest else items * rounds


def _bytes(call: Call, context: RunContext) -> Any:
    size = call.first_argument()
    if not isinstance(size, int) or at_full_size(size) < _SMALL_BYTES:
        return PASS
    (fewer,) = scale_shape((size,), 1, context)
    # `bytes(n)` is only reserved, but `bytearray(n)` is written.
    counts = call.name != "bytes" or CHARGES_RESERVATIONS
    return _by_formula(call, context, lambda: call.function(int(fewer)), at_full_size(size), counts)


def _by_formula(
    call: Call, context: RunContext, make: Any, length: float, item_bytes: float
) -> Any:
    made = context.measure(call, SizeOverride(make, (length,), ratio=1, untouched=not item_bytes))
    context.scaled_shapes.remember(made, ScaledShape((len(made),), (length,)))
    # What is only reserved takes nothing, although its sample has been counted.
    rest = (length - len(made)) * item_bytes if item_bytes else -len(made)
    context.ledger.drop_unseen(id(made))
    context.ledger.add_unseen(ByteRange.within(rest), made)
    context.add_working_memory(
        ByteRange(), f"makes {count(length)} items", "its stated size", rest, Evidence.RULE
    )
    return made


def with_short_ranges(call: Call, context: RunContext) -> Call:
    """The call with a sample of each long `range` that it would turn into data."""

    def shorten(value: Any) -> Any:
        if (
            type(value) is dict
            and len(value) < _MOST_COLUMNS
            and any(type(v) is range for v in value.values())
        ):
            return {key: shorten(item) for key, item in value.items()}
        if (
            type(value) is not range
            or context.scaled_shapes.knows(value)
            or len(value[: ALWAYS_WHOLE + 1]) <= ALWAYS_WHOLE
        ):
            return value
        short = value[: context.scale.rows(len(value), _LEAST_ROW_BYTES)]
        context.scaled_shapes.remember(short, ScaledShape((len(short),), (len(value),)))
        context.scaled_shapes.mark(short, Provenance.ROW_NUMBERS)
        return short

    if call.library in ("tqdm", "itertools") or call.name in _ITERATING:
        return call
    if not any(type(value) in (range, dict) for value in call.operands()):
        return call
    return replace(
        call,
        args=tuple(map(shorten, call.args)),
        kwargs={k: shorten(v) for k, v in call.kwargs.items()},
    )


RULES: Rules = [
    ("numpy", _SHAPED, _with_shape),
    ("numpy", "rand randn eye identity tri permutation", _with_lengths),
    ("numpy", "triu_indices tril_indices", _triangle),
    ("numpy", "indices", _indices),
    ("numpy", "arange", _arange),
    ("numpy", "linspace logspace geomspace", partial(with_count, keyword="num")),
    ("numpy", "empty_like", _like),
    ("numpy pandas", "tile repeat", _repeat),
    ("pandas", "RangeIndex", _range_index),
    ("random", "choices sample", partial(with_count, keyword="k")),
    ("builtins", "__mul__", _multiply),
    ("builtins os posix", "bytes bytearray urandom", _bytes),
]
