"""Calls that make something of a stated size. The size is scaled, like a variable's length."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.accounts.reserved import RESERVING
from memguard.rehearsal.anatomy import TEXT, is_table, shallow_bytes, shape_of
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Evidence
from memguard.rehearsal.numbers import SCALED, at_full_size, scaled
from memguard.rehearsal.rules import ids
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.samples.scale import ALWAYS_WHOLE
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, names

# Where each function takes its size, if not by keyword.
_SIZE_POSITIONS = {
    0: names(
        "zeros ones empty full ndarray random random_sample standard_normal ranf sample "
        "standard_exponential standard_cauchy"
    ),
    1: names(
        "choice poisson exponential geometric zipf chisquare pareto weibull standard_t rayleigh "
        "power dirichlet standard_gamma logseries"
    ),
    2: names(
        "normal uniform randint integers binomial gamma beta lognormal laplace logistic "
        "multivariate_normal multinomial negative_binomial gumbel wald vonmises f"
    ),
    3: names("triangular hypergeometric"),
    None: names("rvs"),
}
# These go through a `range` without making data of it.
_ITERATING = names("enumerate zip reversed iter len sum sample choice")
_SAMPLE_BYTES = 12_000_000


def scale_shape(shape: Any, item_bytes: float, stage: Stage) -> tuple[Any, ...]:
    """Each length as a number that has both a sample's value and the real one."""
    scale = stage.scale
    lengths = [length if type(length) in SCALED else int(length) for length in shape]
    for full in sorted({n for n in lengths if type(n) is int and n > 0}, reverse=True):
        power = sum(type(n) is int and n == full for n in lengths)
        size = item_bytes * math.prod(lengths)
        first = not any(type(length) in SCALED for length in lengths)
        known = scale.known_rows(full) if full > ALWAYS_WHOLE / 8 else None
        if known or size > _SAMPLE_BYTES or (first and full > ALWAYS_WHOLE):
            rows = scale.rows(full, max(size / full**power, 64 if power == 1 else 1), power=power)
            lengths = [scaled(rows, full) if type(n) is int and n == full else n for n in lengths]
    return tuple(lengths)


def _sized(call: Call, shape: tuple[Any, ...]) -> Ruling:
    full = tuple(at_full_size(length) for length in shape)
    untouched = call.name in RESERVING and call.kwargs.get("dtype") not in (object, "object", "O")
    return Ruling(
        call.run,
        full,
        untouched=untouched and math.prod(full) > 100_000,
        basis="its stated size",
        evidence=Evidence.RULE,
    )


def _with_shape(call: Call, stage: Stage) -> Any:
    position = next(
        (place for place, listed in _SIZE_POSITIONS.items() if call.name in listed), None
    )
    keyword = "size" if "random" in call.module or call.name == "rvs" else "shape"
    size = call.argument(position, keyword)
    if size is None or (call.library == "scipy") != (call.name == "rvs"):
        return PASS
    shape = scale_shape(size if isinstance(size, tuple | list) else (size,), 8, stage)
    call = call.with_argument(position, keyword, shape)
    if call.name == "choice" and not call.argument(2, "replace", True):
        population = call.argument(0, "a")
        if type(population) is int and type(shape[0]) in SCALED:
            call = call.with_argument(0, "a", max(shape[0], population * shape[0] // shape[0].full))
        elif (have := population if isinstance(population, int) else len(population)) < math.prod(
            shape
        ):
            call = call.with_argument(2, "replace", have > 0)
    return _sized(call, shape)


def _with_lengths(call: Call, stage: Stage) -> Any:
    """`rand(n, 3)`, `eye(n)` and `permutation(n)`."""
    lengths = [value for value in call.args if isinstance(value, int | np.integer)]
    if not lengths or (call.name == "eye" and len(lengths) > 2):
        return PASS
    square = call.name in ("eye", "identity", "tri") and len(lengths) == 1
    shape = scale_shape(lengths * (2 if square else 1), 8, stage)
    smaller = replace(call, args=(*shape[: len(lengths)], *call.args[len(lengths) :]))
    return _sized(smaller, shape)


def _indices(call: Call, stage: Stage) -> Any:
    if call.argument(2, "sparse"):
        return PASS
    lengths = call.argument(0, "dimensions")
    shape = scale_shape(lengths, 8 * len(lengths), stage)
    return _sized(call.with_argument(0, "dimensions", shape), (len(shape), *shape))


def _triangle(call: Call, stage: Stage) -> Any:
    side, _ = scale_shape((call.args[0],) * 2, 8, stage)
    pairs = at_full_size(side) * (at_full_size(side) + 1) / 2
    return Ruling(call.with_argument(0, "n", side).run, (pairs,), by_result=True)


def _arange(call: Call, stage: Stage) -> Any:
    bounds = [at_full_size(bound) for bound in call.args[:3]]
    start, stop, step = (
        [0, *bounds, 1] if len(bounds) == 1 else [*bounds, call.kwargs.get("step", 1)][:3]
    )
    full = max(0, math.ceil((stop - start) / step))
    guide = next((bound for bound in call.args if type(bound) in SCALED), None)
    if guide is not None and step == 1:
        return Ruling(shape=(full,))
    (rows,) = scale_shape((full,), 8, stage)
    if guide is not None:
        share = guide / max(guide.full, 1)
        return Ruling(
            lambda: (np.arange(start, stop, step)[:rows] * share).astype(type(start + step)),
            (full,),
        )
    rest = {name: value for name, value in call.kwargs.items() if name != "step"}
    if rows == full:
        return PASS
    end = (
        start + (rows - 0.5) * step
        if isinstance(step + start + stop, float)
        else start + rows * step
    )
    return Ruling(
        lambda: call.function(start, end, step, *call.args[3:], **rest),
        (full,),
        basis="its stated size",
        evidence=Evidence.RULE,
    )


def _counted(position: int | None, keyword: str, row_bytes: int = 8) -> Any:
    def rule(call: Call, stage: Stage) -> Any:
        number = call.argument(position, keyword)
        if not isinstance(number, int | np.integer):
            return PASS
        width = call.kwargs.get("n_features", 20) if keyword == "n_samples" else 1
        shape = scale_shape((number,), row_bytes * width, stage)
        return _sized(call.with_argument(position, keyword, shape[0]), shape)

    return rule


def _like(call: Call, stage: Stage) -> Any:
    # NumPy writes the zeros of `zeros_like` out, which `zeros` doesn't.
    return Ruling(untouched=call.name == "empty_like")


def _repeat(call: Call, stage: Stage) -> Any:
    """`np.tile`, `np.repeat` and the `repeat` methods."""
    method = call.receiver is not None
    values = call.receiver if method else call.argument(0, "a", call.kwargs.get("A"))
    position, keyword = 0 if method else 1, "reps" if call.name == "tile" else "repeats"
    times = call.argument(position, keyword)
    extent = stage.extents.of(values) or Extent((1,), (1,))
    if not isinstance(times, int | np.integer | tuple):
        return _repeat_each(call, times, position, stage)
    repeats = times if isinstance(times, tuple) else (times,)
    size = max(extent.cells * 8, shallow_bytes(values) if is_table(values) else 0)
    axis = call.argument(position + 1, "axis")
    flat = call.name == "repeat" and axis is None
    if (
        (flat or len(extent.sample) == len(repeats) == 1)
        and not extent.scaled
        and type(repeats[0]) is int
    ):
        # As long as the other samples of the result's length, so that they make a table together.
        (rows,) = scale_shape((extent.cells * repeats[0],), 8, stage)
        enough = call.with_argument(position, keyword, math.ceil(rows / max(extent.cells, 1)))
        if rows < extent.cells and call.name == "repeat":
            enough = call.with_argument(position, keyword, 1)
        made = enough.run()
        return Ruling(lambda: made[: int(rows)].copy(), (at_full_size(rows),))
    fewer = scale_shape(repeats, size, stage)
    ratios = [at_full_size(number) / max(number, 1) for number in fewer]

    def shape(result: Any) -> tuple[float, ...]:
        lengths = shape_of(result) or ()
        own = [extent.ratio] if flat else [full / max(n, 1) for n, full in extent.axes()]
        added = [1.0] * len(lengths)
        if call.name == "tile":
            added[len(lengths) - len(ratios) :] = ratios
        else:
            added[axis or 0] = ratios[0]
        own = [1.0] * (len(lengths) - len(own)) + own
        return tuple(n * a * b for n, a, b in zip(lengths, own, added, strict=True))

    return Ruling(
        call.with_argument(position, keyword, fewer if isinstance(times, tuple) else fewer[0]).run,
        shape,
    )


def _repeat_each(call: Call, times: Any, position: int, stage: Stage) -> Any:
    """A count for each row."""
    column = as_column(times)
    if column is None or call.name == "tile":
        return PASS
    sums, share = stage.keys.reduce(column, "sum", lambda part: float(part.sum()))
    rows = sum(sums) / share
    most = stage.scale.derived_rows(rows, 8)
    if column.sum() > 2 * most:
        thinned = np.diff(np.floor(np.cumsum(column.to_numpy()) * (most / column.sum())), prepend=0)
        call = call.with_argument(position, "repeats", thinned.astype(np.int64))
    return Ruling(
        call.run,
        (rows,),
        1 if share > 0.9 else 1.15,
        cause=f"the counts add up to {count(rows)} rows",
    )


def _multiply(call: Call, stage: Stage) -> Any:
    """`[0] * n` and `"x" * n`."""
    items, times = call.args if isinstance(call.args[1], int | np.integer) else call.args[::-1]
    if not isinstance(items, (list, tuple, *TEXT)) or not isinstance(times, int | np.integer):
        return PASS
    in_bytes = isinstance(items, TEXT)
    if items and not in_bytes and type(times) is int and stage.extents.row_ratio(items) == 1:
        # As long as the other samples of the result's length, so that they make a table together.
        (length,) = scale_shape((len(items) * max(times, 0),), 8, stage)
        if length >= len(items):
            return _by_formula(
                call, stage, lambda: _cycled(items, int(length)), at_full_size(length), 8
            )
    (fewer,) = scale_shape((times,), len(items) * (1 if in_bytes else 8), stage)
    rows = stage.extents.rows_of(items) * at_full_size(fewer) or len(items) * at_full_size(fewer)
    return _by_formula(call, stage, lambda: items * int(fewer), rows, 1 if in_bytes else 8)


def _cycled(items: Any, length: int) -> Any:
    rounds, rest = divmod(length, len(items))
    return items * rounds + items[:rest] if rest else items * rounds


def _bytes(call: Call, stage: Stage) -> Any:
    size = call.argument(0, "source")
    if not isinstance(size, int) or at_full_size(size) < 200_000:
        return PASS
    (fewer,) = scale_shape((size,), 1, stage)
    # `bytes(n)` is only reserved, but `bytearray(n)` is written.
    return _by_formula(
        call, stage, lambda: call.function(int(fewer)), at_full_size(size), call.name != "bytes"
    )


def _by_formula(call: Call, stage: Stage, make: Any, length: float, item_bytes: float) -> Any:
    made = stage.measure(call, Ruling(make, (length,), ratio=1, untouched=not item_bytes))
    stage.extents.remember(made, Extent((len(made),), (length,)))
    # What is only reserved takes nothing, although its sample has been counted.
    rest = (length - len(made)) * item_bytes if item_bytes else -len(made)
    stage.ledger.drop_unseen(id(made))
    stage.ledger.add_unseen(Amount.within(rest), made)
    stage.use_briefly(
        Amount(), f"makes {count(length)} items", "its stated size", rest, Evidence.RULE
    )
    return made


def with_short_ranges(call: Call, stage: Stage) -> Call:
    """A long `range` that a library would turn into data is scaled like any other length."""

    def shorten(value: Any) -> Any:
        if (
            type(value) is dict
            and len(value) < 100
            and any(type(v) is range for v in value.values())
        ):
            return {key: shorten(item) for key, item in value.items()}
        if (
            type(value) is not range
            or stage.extents.knows(value)
            or len(value[: ALWAYS_WHOLE + 1]) <= ALWAYS_WHOLE
        ):
            return value
        short = value[: stage.scale.rows(len(value), 64)]
        stage.extents.remember(short, Extent((len(short),), (len(value),)))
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


def _sparse(call: Call, stage: Stage) -> Any:
    if call.name in ("random", "rand") and len(call.args) >= 2:
        shape = scale_shape(call.args[:2], 12 * call.argument(2, "density", 0.01), stage)
        ruling = _sized(replace(call, args=(*shape, *call.args[2:])), shape)
        ruling.ratio = math.prod(at_full_size(n) / n for n in shape)
        return ruling
    given, size = call.argument(0, "arg1"), call.argument(1, "shape")
    if type(given) is not tuple or len(given) != 2 or np.isscalar(given[1]) or len(given[1]) != 2:
        return PASS
    doubt = 1.0
    if size is None:
        size, doubts = zip(*(ids.places_for(axis, stage) for axis in given[1]), strict=True)
        doubt = math.prod(doubts)
    # Small enough to be made dense, with each entry brought within it.
    shape = scale_shape(size, 4, stage)
    places = tuple(np.asarray(axis) % max(n, 1) for axis, n in zip(given[1], shape, strict=True))
    smaller = call.with_argument(0, "arg1", (given[0], places)).with_argument(1, "shape", shape)
    ruling = _sized(smaller, shape)
    ruling.ratio, ruling.doubt = stage.extents.row_ratio(given[0]), doubt
    return ruling


RULES: Rules = [
    (
        "numpy scipy",
        " ".join(name for listed in _SIZE_POSITIONS.values() for name in listed),
        _with_shape,
    ),
    ("numpy", "rand randn eye identity tri permutation", _with_lengths),
    ("numpy", "triu_indices tril_indices", _triangle),
    ("numpy", "indices", _indices),
    ("numpy", "arange", _arange),
    ("numpy", "linspace logspace geomspace", _counted(2, "num")),
    ("numpy", "empty_like", _like),
    ("numpy pandas", "tile repeat", _repeat),
    ("pandas", "RangeIndex", _counted(0, "stop")),
    ("random", "choices sample", _counted(None, "k")),
    (
        "sklearn",
        "make_classification make_regression make_blobs make_moons",
        _counted(0, "n_samples"),
    ),
    ("sklearn", "resample", _counted(None, "n_samples")),
    ("builtins", "__mul__", _multiply),
    ("builtins os posix", "bytes bytearray urandom", _bytes),
    (
        "scipy",
        "random rand csr_matrix csc_matrix coo_matrix csr_array csc_array coo_array",
        _sparse,
    ),
]
