"""A child, forked or spawned, in which a cell can run without changing anything outside it.

It guards against accidents, not hostile code. docs/how-it-works.md describes the layers.
"""

from memguard.sandbox.caps import end_after
from memguard.sandbox.child import allow_memory, extend_time, has_taken, importing, memory_apart
from memguard.sandbox.outcomes import Blocked, BlockedImport, ChildEnding
from memguard.sandbox.seccomp import available
from memguard.sandbox.spawned_child import ask
from memguard.sandbox.spawning import SpawnedChild
from memguard.sandbox.supervisor import run_contained, run_nested
from memguard.sandbox.writes import discarded_writes, record_write, writes_forgotten

__all__ = [
    "Blocked",
    "BlockedImport",
    "ChildEnding",
    "SpawnedChild",
    "allow_memory",
    "ask",
    "available",
    "discarded_writes",
    "end_after",
    "extend_time",
    "has_taken",
    "importing",
    "memory_apart",
    "record_write",
    "run_contained",
    "run_nested",
    "writes_forgotten",
]
