"""One module a rewrite. Each takes the cell's script and yields what it proposes."""

from __future__ import annotations

from memguard.fixes.proposal import Rewrite
from memguard.fixes.rewrites import lean_reads, many_reads

# Rewrites that can keep the result, in order of preference.
KEEPING: tuple[Rewrite, ...] = (
    many_reads.propose,
    lean_reads.propose,
)
# Rewrites that always change it. The last is never added to another.
CHANGING: tuple[Rewrite, ...] = ()
