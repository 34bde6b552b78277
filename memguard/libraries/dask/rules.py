"""What Dask adds to a rehearsal: its lazy queries, and the block of ``on_dask``."""

from memguard.libraries.dask import lazy
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.lazy_plans import Engine

_ENGINE: Engine = lazy
RULE_SET = RuleSet(perform=lazy.enter_block, lazy_engine=_ENGINE)
