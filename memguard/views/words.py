"""Figures as every view words them."""

from __future__ import annotations

from memguard.sizes import MB, format_size


def format_growth(size: int) -> str:
    """Below a megabyte, a figure is only the kernel's own comings and goings."""
    return format_size(size) if size >= MB else "under 1 MB"


def format_seconds(seconds: float) -> str:
    if seconds < 0.995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
