"""What this adapter's rules tell its rewrites."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tokenized:
    """A tokenizer is called on a list of texts, or on two."""
