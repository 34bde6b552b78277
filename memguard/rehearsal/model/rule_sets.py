"""``RuleSet``: all that one adapter adds to a rehearsal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from memguard import adapters
from memguard.rehearsal.model.calls import Call, Rule
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.payloads import Payload
from memguard.sources import Load

# ``RunContext`` and ``lazy_plans.Engine``, which are in layers that import this one.
Context = Any
Engine = Any
# Batches of a value's real items: the number in each, and their plain values.
Batches = Iterator[tuple[int, list[Any]]]


@dataclass(frozen=True)
class WordStore:
    """A kind of object that is called on texts, and keeps entries for each new word in them."""

    matches: Callable[[object], bool]
    # The attribute that the entries are in, and their number in such an object.
    attribute: str
    length: Callable[[Any], int]
    # The bytes of one entry, and of all that a word comes to take in the long run.
    entry_bytes: float
    word_bytes: float
    # How far off each of those may be, as a share.
    entry_error: float
    word_error: float
    # What a fork copies of the kernel's pages when it uses such an object.
    fork_bytes: ByteRange


@dataclass(frozen=True)
class WorkerCosts:
    """What a library takes in a worker process."""

    library: str
    import_bytes: float
    # The size of one of its objects that is sent to a worker; None for any other value.
    payload: Callable[[Any], Payload | None] = lambda _: None


@dataclass(frozen=True)
class RuleSet:
    """The rules of one library. An adapter's ``rules`` module sets ``RULE_SET`` to one.

    Most need only ``by_name``. The other functions are asked about every call or value, and give
    ``PASS`` or False for one that isn't their library's.
    """

    by_name: Sequence[tuple[str, str, Rule]] = ()
    # Makes a call in place of the library, before memguard asks whether it could see its memory.
    perform: Rule | None = None
    # Prepares a run, given the values of the cell's variables. It must not keep them.
    begin: Callable[[list[Any], Context], None] | None = None
    # For a library that builds queries and computes them later.
    lazy_engine: Engine | None = None
    # What a loop goes over in place of a value.
    iterate: Callable[[Any, Context], Any] | None = None
    # The real items of a value that a loop goes over.
    real_items: Callable[[Any], Callable[[], Batches]] | None = None
    # The library's table from a sample of that many rows of a file.
    sample_of_file: Callable[[Call, Context, Load, int], Any] | None = None
    # Whether a function that the library calls back may make this call as it is.
    allows_in_callback: Callable[[Call], bool] | None = None
    # Whether a call keeps no Python objects, and so can run without tracing, which is faster.
    makes_no_objects: Callable[[Call], bool] | None = None
    word_store: WordStore | None = None
    in_workers: WorkerCosts | None = None


_loaded: tuple[RuleSet, ...] = ()
_modules_then = 0


def rule_sets() -> tuple[RuleSet, ...]:
    """The rules of the libraries imported by now. It is the same tuple until those change."""
    global _loaded, _modules_then
    if len(sys.modules) != _modules_then:
        found = tuple(module.RULE_SET for module in adapters.loaded("rules"))
        _loaded, _modules_then = found if len(found) != len(_loaded) else _loaded, len(sys.modules)
    return _loaded
