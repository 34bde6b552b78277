"""PyTorch on the CPU.

Tensors have their real shapes in a rehearsal. A large one is a blank, which takes no memory, and
an operation on it is only sized. So a batch of any model takes a few milliseconds.
"""

from memguard.adapters import Traits

TRAITS = Traits(memory_is_visible=True, is_compiled=True, spills=("*/libc10.so",))
