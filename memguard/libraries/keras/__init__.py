"""Keras 3 models, sized from their shapes.

No batch is run. Compiling one takes seconds, and waits for threads that a fork doesn't have.
"""
