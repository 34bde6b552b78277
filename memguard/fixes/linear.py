"""Sums of whole-number terms, so that a rewrite can turn `i + n - i` into `n`."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from memguard.fixes.script import Script


@dataclass(frozen=True)
class Linear:
    """A number, plus a multiple of each of some expressions, which are kept as their text."""

    number: int
    terms: dict[str, int]

    @classmethod
    def of(cls, script: Script, node: ast.expr) -> Linear:
        match node:
            case ast.Constant(int(number)):
                return cls(number, {})
            case ast.BinOp(left, ast.Add(), right):
                return cls.of(script, left) + cls.of(script, right)
            case ast.BinOp(left, ast.Sub(), right):
                return cls.of(script, left) - cls.of(script, right)
        return cls(0, {script.atom(node): 1})

    def __add__(self, other: Linear) -> Linear:
        terms = {t: self.terms.get(t, 0) + other.terms.get(t, 0) for t in self.terms | other.terms}
        return Linear(self.number + other.number, {t: n for t, n in terms.items() if n})

    def __sub__(self, other: Linear) -> Linear:
        return self + Linear(-other.number, {t: -n for t, n in other.terms.items()})

    def __str__(self) -> str:
        parts = [(n, t if abs(n) == 1 else f"{abs(n)} * {t}") for t, n in self.terms.items()]
        parts += [(self.number, str(abs(self.number)))] * bool(self.number)
        parts.sort(key=lambda part: part[0] < 0)
        text = "".join(f" {'-' if n < 0 else '+'} {term}" for n, term in parts)
        return ("-" * text.startswith(" -") + text[3:]) or "0"
