"""What is said of rescued variables: that they are there, and what a restore did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memguard.rescue.index import Index
from memguard.rescue.restoring import Restoration
from memguard.rescue.store import MOST_DAYS
from memguard.sizes import format_size
from memguard.views.model import Card
from memguard.views.words import listed, on_date

_MOST_NAMES, _MOST_OFFERED = 40, 3


def offer(rescue: Index) -> str:
    """A sentence on what was saved, with the largest variables."""
    waiting = [each for each in rescue.saved() if each.waiting]
    unsaved = sum(len(each.names) for each in rescue.variables.values() if each.failure)
    if not waiting:
        return "None of its variables could be saved: `%memguard restore` says why."
    waiting.sort(key=lambda each: (each.is_definition, -each.size))
    names = [name for each in waiting for name in each.waiting]
    size, verb = format_size(sum(each.size for each in waiting)), "were" if names[1:] else "was"
    lost = f" {unsaved} could not be saved." * bool(unsaved)
    return (
        f"{_listed(names, _MOST_OFFERED)} {verb} saved ({size}):"
        f" `%memguard restore` brings {'them' if names[1:] else 'it'} back.{lost}"
    )


def outcome(rescue: Index, result: Restoration, remarks: tuple[str, ...]) -> Card:
    count = len(result.restored)
    title = f"Restored {count} variable{'s' * (count != 1)}" if count else "Nothing was restored"
    saved = f"saved {on_date(rescue.time)}".rstrip()
    summary = f"{format_size(result.size)}, {saved}." if count else f"from what was {saved}."
    is_whole = count and not (result.unsaved or result.unloadable)
    notes = (*_notes(rescue, result), *remarks)
    return Card(title, summary, "good" if is_whole else "warning", notes=notes)


def _notes(rescue: Index, result: Restoration) -> Iterator[str]:
    if result.restored:
        yield f"Back again: {_listed(result.restored)}."
    if result.doubtful:
        why = (
            "it isn't known what the kernel was working on"
            if rescue.in_use is None
            else "the statement that was running had access to them"
        )
        yield f"May be half changed: {_listed(result.doubtful)}. Check these, since {why}."
    for other in dict.fromkeys(result.parted_from.values()):
        names = [name for name in result.parted_from if result.parted_from[name] == other]
        yield (
            f"What {_listed(names)} shared with `{other}` is now a separate copy, since they"
            " weren't restored together."
        )
    for lead, failures in (("Not saved", result.unsaved), ("Not restored", result.unloadable)):
        for reason in dict.fromkeys(failures.values()):
            names = [name for name in failures if failures[name] == reason]
            yield f"{lead}: {_listed(names)} ({reason})."
    if result.taken:
        yield (
            f"Left as they are, since these names are in use: {_listed(result.taken)}."
            f" `%memguard restore {result.taken[0]}` replaces one."
        )
    if result.taken or result.unloadable:
        yield f"What wasn't restored stays for up to {MOST_DAYS} days, in {rescue.folder}."
    for folder in result.added_to_path:
        yield f"{folder} is on `sys.path` again, since a variable needs a module from there."


def _listed(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    return listed([f"`{name}`" for name in names], most)
