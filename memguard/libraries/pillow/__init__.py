"""Pillow's images."""
