"""Measures the samples' memory, and keeps count of what it comes to at full size."""
