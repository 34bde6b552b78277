"""A forked child in which a cell can run without changing anything outside it.

It guards against accidents, not hostile code. docs/containment.md describes the layers.
"""

from memguard.rehearsal.containment.caps import allow_memory
from memguard.rehearsal.containment.child import extend_time, has_taken, importing
from memguard.rehearsal.containment.outcomes import Blocked, Ending
from memguard.rehearsal.containment.seccomp import available
from memguard.rehearsal.containment.supervisor import run_contained, run_nested
from memguard.rehearsal.containment.writes import discarded_writes, writes_forgotten

__all__ = [
    "Blocked",
    "Ending",
    "allow_memory",
    "available",
    "discarded_writes",
    "extend_time",
    "has_taken",
    "importing",
    "run_contained",
    "run_nested",
    "writes_forgotten",
]
