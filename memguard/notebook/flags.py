"""The flags of ``%%memguard``."""

from __future__ import annotations

import argparse
import difflib
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from IPython.core.error import UsageError

from memguard import settings
from memguard.errors import OptionError
from memguard.run import Options
from memguard.sizes import FORMS, MB, parse_size

_FLAGS = "[--force] [--fix] [--spill] [--watch-only] [--rehearse SECONDS]"
USAGE = f"%%memguard [--limit SIZE] [--dry-run] {_FLAGS}"
ON_USAGE = f"%memguard on [--limit SIZE] {_FLAGS}"
_SWITCHES = ("--dry-run", "--force", "--fix", "--spill", "--watch-only")


class _FlagParser(argparse.ArgumentParser):
    """An argument parser that raises ``OptionError`` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}.")


_parser = _FlagParser(add_help=False, allow_abbrev=False)
# More than one word, since a size may be written "1.5 GiB".
_parser.add_argument("--limit", nargs="*")
_parser.add_argument("--rehearse", nargs="?", const="")
for _switch in _SWITCHES:
    _parser.add_argument(_switch, action="store_true")


def parse(line: str, usage: str = USAGE) -> Options:
    """Read the rest of the header line, or raise a ``UsageError`` that shows the right form."""
    try:
        return _parse(shlex.split(line, comments=True), usage.partition(" [")[0])
    except ValueError as error:  # an OptionError, or an unclosed quote
        raise UsageError(f"{error}\nUsage: {usage}") from None


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise UsageError(str(error)) from None


def header_for_fix(options: Options) -> str:
    """The header for a cell that holds a fix: the same limit, but nothing to force or rewrite."""
    words = ["%%memguard"]
    if options.limit is not None:
        words += ["--limit", str(options.limit)]
    if options.spill:
        words.append("--spill")
    if options.watch_only:
        words.append("--watch-only")
    if options.rehearse is not None:
        words += ["--rehearse", f"{options.rehearse:g}"]
    return " ".join(words)


def _parse(words: list[str], command: str) -> Options:
    found, unknown = _parser.parse_known_args(words)
    if unknown:
        raise OptionError(f"{command} doesn't take {unknown[0]!r}.{_likely_slip(unknown[0])}")
    if found.limit == []:
        raise OptionError(f"--limit needs a size. Write it like {FORMS}.")
    if found.limit:
        found.limit = " ".join(found.limit)
        size = parse_size(found.limit)
        if found.limit[-1].isdigit() and size.amount < MB:
            raise OptionError(
                f"--limit {found.limit} would be {size.amount} bytes. Give it a unit, as in"
                f" --limit {found.limit}MB or --limit {found.limit}GB."
            )
    if found.rehearse is not None:
        found.rehearse = settings.parse_seconds(found.rehearse, "--rehearse")
    return Options(**vars(found))


def _likely_slip(word: str) -> str:
    if word.lstrip("+-")[:1].isdigit():
        return f" A limit is given as --limit SIZE, where SIZE is like {FORMS}."
    flag = "--" + word.lstrip("-").partition("=")[0].lower()
    close = difflib.get_close_matches(flag, [*_SWITCHES, "--limit", "--rehearse"], 1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
