"""Saving the variables of a kernel that is lost, and loading them in the next.

``handlers`` are the signal handlers that halt the kernel's threads, at the word of the watcher
(``watch/rescuer.py``), and that start the ``saver``. That writes each variable with the
``pickler``, which needs almost no memory, into a folder of the ``store``. ``loading`` reads them
back. docs/how-it-works.md has the reasons.
"""
