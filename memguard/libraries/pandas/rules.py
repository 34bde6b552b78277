"""pandas' rules, in the order in which they are tried."""

from memguard.libraries.pandas import (
    applied,
    distinct,
    group_loops,
    groups,
    joins,
    reshaping,
    times,
)
from memguard.rehearsal.model.rule_sets import RuleSet

_MODULES = (times, joins, groups, reshaping, distinct, applied)
RULE_SET = RuleSet(
    [rule for module in _MODULES for rule in module.RULES], iterate=group_loops.iterate
)
