"""Models what the allocators hold on to, beyond the memory that is in use.

glibc gives a large block its own mapping, which goes back to the system when it is freed. Smaller
ones come from a heap, which shrinks only from its end: their memory mostly stays, and is reused.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

from memguard.rehearsal.model.findings import ByteRange

LARGEST_IN_HEAP = 32 * 2**20
# For the best, the low and the high guess: ``_Guess.stays``, ``_Guess.fits``, and the share of the
# kernel's free heap that the cell can use. That was probed for large blocks, so most of it can.
_GUESSES = ((0.6, 0.8, 0.9), (0.3, 0.95, 1), (0.85, 0.65, 0.2))
# For the same three: what a reader leaves behind, as a share of what its source says.
_RETAINED_SHARES = (1, 0.5, 1.15)


@dataclass
class _Guess:
    """The state of the heap under one set of assumptions."""

    # The share of freed heap memory that stays resident.
    stays: float
    # The share of spare memory that lies in pieces which a new block fits.
    fits: float
    # Free heap that is resident, and how much of it was there before the cell.
    spare: float
    inherited: float
    in_use: float = 0
    # Left in the heaps of a reader's threads, or in Arrow's allocator. Only a read reuses it.
    stranded: float = 0

    def move_to(self, in_use: float) -> None:
        growth, self.in_use = in_use - self.in_use, in_use
        if growth < 0:
            self.spare -= growth * self.stays
        else:
            self.spare -= min(growth, self.spare * self.fits)

    @property
    def held(self) -> float:
        return self.spare - self.inherited + self.stranded


class Heap:
    """Follows the heap's free memory, as a best, a low and a high guess."""

    def __init__(self, inherited: float) -> None:
        self._guesses = tuple(
            _Guess(stays, fits, inherited * usable, inherited * usable)
            for stays, fits, usable in _GUESSES
        )

    def copy(self) -> Heap:
        other = Heap(0)
        other._guesses = tuple(map(replace, self._guesses))
        return other

    def held(self, in_use: float) -> ByteRange:
        """What is held but not in use, now that the heap's blocks come to ``in_use``."""
        for guess in self._guesses:
            guess.move_to(in_use)
        return ByteRange(*(guess.held for guess in self._guesses))

    def read(self, working: ByteRange, retained: float, *, reusable: bool) -> ByteRange:
        """What is held but not in use while a reader works. It leaves ``retained`` behind."""
        held = []
        for guess, need, share in zip(
            self._guesses, astuple(working), _RETAINED_SHARES, strict=True
        ):
            reused = min(need, guess.spare * guess.fits if reusable else guess.stranded)
            held.append(guess.held - reused)
            if reusable:
                guess.spare = max(guess.spare, retained * share)
            else:
                guess.stranded = max(guess.stranded, retained * share)
        return ByteRange(*held)
