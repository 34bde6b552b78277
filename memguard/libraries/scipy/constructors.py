"""Sizes the sparse matrices and random draws that are made at a stated size."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.rules import ids
from memguard.rehearsal.rules.constructors import scale_shape, stated_size, with_shape

# A sparse matrix's entry: its value and its index.
_ENTRY_BYTES = 12


def _sparse(call: Call, context: RunContext) -> Any:
    if call.name in ("random", "rand") and len(call.args) >= 2:
        shape = scale_shape(call.args[:2], _ENTRY_BYTES * call.argument("density", 0.01), context)
        override = stated_size(replace(call, args=(*shape, *call.args[2:])), shape)
        override.ratio = math.prod(at_full_size(n) / n for n in shape)
        return override
    given = call.first_argument()
    if type(given) is not tuple or len(given) != 2 or np.isscalar(given[1]) or len(given[1]) != 2:
        return PASS
    size, error_factor = call.argument("shape"), 1.0
    if size is None:
        size, errors = zip(*(ids.places_for(axis, context) for axis in given[1]), strict=True)
        error_factor = math.prod(errors)
    # Small enough to be made dense, with each entry brought within it.
    shape = scale_shape(size, 4, context)
    places = tuple(np.asarray(axis) % max(n, 1) for axis, n in zip(given[1], shape, strict=True))
    smaller = call.with_argument("arg1", (given[0], places)).with_argument("shape", shape)
    override = stated_size(smaller, shape)
    override.ratio, override.error_factor = context.scaled_shapes.row_ratio(given[0]), error_factor
    return override


RULES: Rules = [
    ("scipy", "rvs", partial(with_shape, keyword="size")),
    (
        "scipy",
        "random rand csr_matrix csc_matrix coo_matrix csr_array csc_array coo_array",
        _sparse,
    ),
]
