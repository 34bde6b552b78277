"""One guarded run, start to finish. The magic, the always-on mode and ``guard()`` all use it."""

from memguard.run.blocks import guard
from memguard.run.lifecycle import Run, last_report
from memguard.run.options import Options
from memguard.run.spills import spill
from memguard.watch import Live

__all__ = ["Live", "Options", "Run", "guard", "last_report", "spill"]
