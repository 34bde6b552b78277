"""PyTorch's place in a rehearsal. The modules that import it are loaded only here."""

from __future__ import annotations

from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.rule_sets import RuleSet


def _begin(values: list[Any], context: RunContext) -> None:
    from memguard.libraries.torch.operators import Operators

    Operators.of(context).storages.count_existing(values)


def _perform(call: Call, context: RunContext) -> Any:
    from memguard.libraries.torch import calls

    return calls.perform(call, context)


def _iterate(iterable: Any, context: RunContext) -> Any:
    from memguard.libraries.torch import calls

    return calls.iterate(iterable, context)


RULE_SET = RuleSet(begin=_begin, perform=_perform, iterate=_iterate)
