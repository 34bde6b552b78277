"""Limits that the environment declares and may not enforce: JupyterHub's, SLURM's and Dask's."""

from __future__ import annotations

import os

from memguard.errors import OptionError
from memguard.host import proc
from memguard.host.ceilings import Ceiling
from memguard.host.cluster_processes import dask_worker_limit
from memguard.sizes import parse_size

_MARKERS = {"MEM_LIMIT": "MEM_LIMIT", "SLURM": "SLURM_JOB_ID"}


def declared_totals() -> list[tuple[int, str]]:
    """Each declared limit, with its source."""
    found = (
        (_bytes("MEM_LIMIT", unit=""), "MEM_LIMIT"),
        (_slurm_limit(), "SLURM"),
        (dask_worker_limit(), "the Dask worker"),
    )
    return [(total, source) for total, source in found if total]


def declared_ceilings(used: int) -> list[Ceiling]:
    found = []
    for total, source in declared_totals():
        others = _held_by_others(_MARKERS[source]) if source in _MARKERS else 0
        found.append(Ceiling(total, max(0, total - used - others), source))
    return found


def _slurm_limit() -> int:
    cpus = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK") or "1"
    per_cpu = _bytes("SLURM_MEM_PER_CPU", unit="m") * (int(cpus) if cpus.isdecimal() else 1)
    return _bytes("SLURM_MEM_PER_NODE", unit="m") or per_cpu


def _bytes(variable: str, unit: str) -> int:
    """The size in an environment variable, or 0 if it is unset or garbled.

    It isn't the user's to correct, so a bad one is no error.
    """
    text = os.environ.get(variable, "").strip()
    if not text:
        return 0
    try:
        size = parse_size(text + unit if text.isdecimal() else text)
    except OptionError:
        return 0
    return int(size.amount) if size.kind == "bytes" else 0


def _held_by_others(marker: str) -> int:
    """What other processes hold under the limit that the variable ``marker`` declares.

    The limit covers the outermost ancestor that was started with it, and all below that.
    """
    own = top = os.getpid()
    value = os.environ.get(marker)
    while value and (facts := proc.stat(top)) and proc.variable(facts.parent, marker) == value:
        top = facts.parent
    if top == own:
        return 0
    others = {top, *proc.descendants(top)} - {own, *proc.descendants(own)}
    return proc.used_by(list(others))
