"""Sizes a call that has reached the memory cap, by shrinking whatever sizes it.

That is its largest stated numbers, and the tables and collections that were left whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, MappingView
from dataclasses import replace
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.scaled_numbers import scaled
from memguard.rehearsal.sampling.scale import spread_positions
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import TEXT, is_table, shape_of, tables_in, take_rows

_LEAST_LENGTH, _FIRST_LENGTH = 32, 8
# Lengths within this factor of the longest are shrunk with it.
_ALIKE = 16
# A call is grown until it takes this much, and is made at full size if that takes little more.
_MEASURABLE, _AFFORDABLE = 6e6, 20e6
# While its power is in doubt it is grown further, if the next size would take less than this.
_MOST_PROBED = 48e6
# A power this close to a whole number is that number.
_POWER_TOLERANCE = 0.35
_ERROR, _UNEVEN_ERROR = 1.1, 1.5
_MOST_PARTS = 8
_COLLECTIONS = (list, dict, set, frozenset, MappingView)
_LONG_TEXT = 100_000
# Touching an object copies its page into the rehearsal, so no more of them are touched than this.
_MOST_OBJECTS = 20_000


def perform(call: Call, context: RunContext) -> Any:
    """The result of a smaller call that stands for this one; ``PASS`` if nothing sizes it."""
    if context.log.current not in context.config.capped or isinstance(call.receiver, dict | set):
        return PASS
    longest = max(_lengths(call, context), default=0)
    if longest < _LEAST_LENGTH:
        return PASS
    least = max(longest / _ALIKE, _LEAST_LENGTH)
    share = 2.0 ** -math.floor(math.log2(longest / _FIRST_LENGTH))
    sizes: list[tuple[float, list[int]]] = []
    wanted = _MEASURABLE * max(context.config.factor, 1 / 2)
    of_objects = longest > 4 * _MOST_OBJECTS and any(
        isinstance(value, _COLLECTIONS) and len(value) == longest for value in call.args
    )
    while len(sizes) < 2 or sizes[-1][0] < wanted or _is_in_doubt([size for size, _ in sizes]):
        if of_objects and longest * share > _MOST_OBJECTS / 2:
            break
        share *= 2 if sizes else 1
        if share >= 1:
            return PASS
        try:
            sizes.append(_probe(_smaller(call, share, least, context), context))
            if sizes[-1][0] >= wanted and _has_jumped([size for size, _ in sizes]):
                # A stray block comes once, and would end the search with far too high a power.
                sizes[-1] = min(sizes[-1], _probe(_smaller(call, share, least, context), context))
        except MemoryError:
            raise
        except Exception:
            return PASS  # Its numbers depend on each other.
    (before, axes_before), (size, axes) = sizes[-2:]
    power = _power(before, size)
    is_whole = abs(power - round(power)) < _POWER_TOLERANCE
    ratio = share ** -(round(power) if is_whole else power)
    if size * ratio < _AFFORDABLE and not of_objects:
        return PASS
    full = {
        now: now / share ** round(math.log2(now / then))
        for then, now in zip(axes_before, axes, strict=False)
        if then and now
    }

    def shape(result: Any) -> tuple[float | None, ...]:
        return tuple(map(full.get, shape_of(result) or ()))

    smaller = _smaller(call, share, least, context)
    error_factor = _ERROR if is_whole else _UNEVEN_ERROR
    basis = "tried at smaller sizes and extended"
    return context.measure(
        smaller, SizeOverride(None, shape, error_factor, ratio=ratio, basis=basis)
    )


def _power(before: float, size: float) -> float:
    """The power by which a call's memory has grown in one doubling of its lengths."""
    return math.log2(max(size, 1) / max(before, 1))


def _has_jumped(sizes: list[float]) -> bool:
    """Whether the last doubling's power is over one more than that of the doubling before."""
    earlier = _power(*sizes[-3:-1]) if len(sizes) > 2 else 1
    return len(sizes) > 1 and _power(*sizes[-2:]) > earlier + 1


def _is_in_doubt(sizes: list[float]) -> bool:
    """Whether the last two doublings show no one whole power, as after an allocator's new block."""
    if len(sizes) < 3:
        return False
    earlier, latest = _power(*sizes[-3:-1]), _power(*sizes[-2:])
    affordable = sizes[-1] * 2 ** max(latest, 1) < _MOST_PROBED
    errors = (abs(power - round(latest)) for power in (earlier, latest))
    return affordable and max(errors) >= _POWER_TOLERANCE


def _probe(call: Call, context: RunContext) -> tuple[float, list[int]]:
    """The most that a call takes, and the lengths of the axes of what it makes."""
    with trials.apart(context):
        probe = trials.probe(context, call.run)
        axes = [length for table in tables_in(probe.result) for length in shape_of(table) or ()]
        passing = probe.passing
        del probe
    return passing, axes


def _is_sizing(keyword: str) -> bool:
    return "seed" not in keyword and "state" not in keyword


def _length(value: Any, context: RunContext) -> int:
    """The number, or the length of a table or list that isn't a sample; else 0."""
    if type(value) is int:
        return value
    if context.scaled_shapes.row_ratio(value) != 1:
        return 0
    if isinstance(value, _COLLECTIONS) or (isinstance(value, TEXT) and len(value) > _LONG_TEXT):
        return len(value)
    return (shape_of(value) or (0,))[0] if is_table(value) else 0


def _is_group(value: Any) -> bool:
    return type(value) in (tuple, list) and len(value) <= _MOST_PARTS


def _lengths(call: Call, context: RunContext) -> Iterator[int]:
    named = (value for name, value in call.kwargs.items() if _is_sizing(name))
    for value in (call.receiver, *call.args, *named):
        for part in value if _is_group(value) else (value,):
            yield _length(part, context)


def _some_of(value: Any, full: int, rows: int) -> Any:
    if isinstance(value, TEXT):
        return value[:rows]
    if isinstance(value, dict):
        return dict(itertools.islice(value.items(), rows))
    if isinstance(value, set | frozenset | MappingView):
        return (set if isinstance(value, set | frozenset) else list)(itertools.islice(value, rows))  # type: ignore[arg-type]
    return take_rows(value, spread_positions(full, rows))


def _smaller(call: Call, share: float, least: float, context: RunContext) -> Call:
    """The call with that share of each length that is at least ``least``."""

    def shrink(value: Any) -> Any:
        if _is_group(value):
            return type(value)(map(shrink, value))
        if (full := _length(value, context)) < least:
            return value
        rows = max(1, round(full * share))
        if type(value) is int:
            return scaled(rows, full)
        sample = _some_of(value, full, rows)
        shape = shape_of(sample) or ()
        context.scaled_shapes.remember(sample, ScaledShape(shape, (full, *shape[1:])))
        return sample

    is_operator = any(arg is call.receiver for arg in call.args)
    if not is_operator and (receiver := shrink(call.receiver)) is not call.receiver:
        call = call.on(receiver)
    keywords = {k: shrink(v) if _is_sizing(k) else v for k, v in call.kwargs.items()}
    return replace(call, args=tuple(map(shrink, call.args)), kwargs=keywords)
