"""Cells whose tables are left to a lazy engine until they are small."""
