"""The IPython extension: the magics, their settings, and the cards they show."""

from memguard.notebook.extension import dashboard, load_ipython_extension, unload_ipython_extension

__all__ = ["dashboard", "load_ipython_extension", "unload_ipython_extension"]
