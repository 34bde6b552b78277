"""What a statement binds, and what it changes in place."""

import ast

import pytest

from memguard.cells.bindings import binds, changes_in_place


@pytest.mark.parametrize(
    ("code", "bound", "changed"),
    [
        ("a, (b, *c) = d", "a b c", ""),
        ("df['a'] = other.b = 1", "", "df other"),
        ("df.loc[mask, 'a'] += 1", "", "df"),
        ("del a, df['a']", "a", "df"),
        ("import os.path, numpy as np", "os np", ""),
        ("def f(a):\n    df = 1\n    other['a'] = 1", "f", ""),
        ("class Config:\n    rows = 1", "Config", ""),
        ("a = [last := b for b in c]", "a last", ""),
        ("for a in b:\n    with c as d:\n        e[a] = d", "a d", "e"),
        ("try:\n    pass\nexcept OSError as error:\n    pass", "error", ""),
    ],
)
def test_a_statement_binds_and_changes_names_only_in_its_own_scope(code, bound, changed):
    (statement,) = ast.parse(code).body
    assert binds(statement) == set(bound.split())
    assert changes_in_place(statement) == set(changed.split())
