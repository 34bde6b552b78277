"""The two evaluators agree on plain arithmetic, and neither makes a huge value."""

import ast

import pytest

from memguard.cells.constants import PlainValues
from memguard.cells.evaluator import OPAQUE
from memguard.libraries.ray.probe_values import ProbeValues

NAMESPACE = {"n": 6, "sizes": {"rows": [10, 20]}, "folder": "data"}
ROUGH, EXACT = PlainValues(NAMESPACE), ProbeValues(NAMESPACE, trusted=False)


def value(evaluator, code):
    return evaluator.value(ast.parse(code, mode="eval").body)


@pytest.mark.parametrize("evaluator", [ROUGH, EXACT])
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("-n + 10**3 // 4", 244),
        ("1 << n", 64),
        ("sizes['rows'][1] * n", 120),
        ("f'{folder}/a' + '.csv'", "data/a.csv"),
        ("n / 0", OPAQUE),
        ("later + 1", OPAQUE),
        ("folder * 10**12", OPAQUE),
        ("10 ** 10**10", OPAQUE),
        ("1 << 10**12", OPAQUE),
    ],
)
def test_an_expression_has_its_value_or_none(evaluator, code, expected):
    assert value(evaluator, code) == expected


def test_only_the_rough_one_gives_a_path_with_an_unknown_part():
    assert value(ROUGH, "f'{folder}/{later}.csv'") == "data/*.csv"
    assert value(EXACT, "f'{folder}/{later}.csv'") is OPAQUE
