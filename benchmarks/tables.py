"""Markdown tables, printed a row at a time so that a long run shows its progress."""

from __future__ import annotations


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def megabytes(size: float) -> str:
    return f"{round(size / 1e6):,}"
