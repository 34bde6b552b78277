"""Cuts a fit short and keeps it off the disk. Its memory is measured like any other call's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.words import names

_ROUNDS = names("iterations n_estimators num_boost_round num_trees")
_FEW_ROUNDS = 2


def _fit(call: Call, context: RunContext) -> Any:
    model = call.receiver
    if not hasattr(model, "get_params") or model.is_fitted():
        return PASS
    rounds = next(iter(_ROUNDS & model.get_params().keys()), "iterations")
    model.set_params(**{rounds: _FEW_ROUNDS}, allow_writing_files=False, thread_count=1)
    return SizeOverride(replace(call, kwargs={**call.kwargs, "plot": False}).run)


RULE_SET = RuleSet([("catboost", "fit", _fit)])
