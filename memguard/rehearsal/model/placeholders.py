"""Values that take the place of what a rehearsal doesn't make: a figure, or a pickle's contents."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from typing import NoReturn

from memguard.rehearsal.model.findings import CannotRehearse
from memguard.words import names

_GLANCES = names("head tail shape columns dtypes dtype ndim info keys index name size nbytes")


class StandIn:
    """Takes the place of a pool or one of its parts. Its methods are called as they are."""


class DisplayPlaceholder:
    """Something that exists only to be displayed. Whatever is done to it does nothing."""

    def _same(self, *_: object, **__: object) -> DisplayPlaceholder:
        return self

    __call__ = __getitem__ = __setitem__ = __enter__ = __add__ = __radd__ = __sub__ = _same
    __mul__ = __rmul__ = __truediv__ = __or__ = __and__ = _same

    def __getattr__(self, name: str) -> DisplayPlaceholder:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __format__(self, _: str) -> str:
        return ""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[DisplayPlaceholder]:
        # As many as the caller unpacks, as in `fig, (left, right) = plt.subplots(1, 2)`.
        frame = sys._getframe(1)
        operation, wanted = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        return iter([self] * (wanted if dis.opname[operation] == "UNPACK_SEQUENCE" else 1))


class UndrawnPlot(DisplayPlaceholder):
    """A figure, or one of its parts or methods, in a run that doesn't draw."""

    def __init__(self, name: str = "") -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> DisplayPlaceholder:
        if name.startswith("__"):
            raise AttributeError(name)
        return UndrawnPlot(name)


class Unopened:
    """A value whose size is known but whose contents are not. It can only be glanced at."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise CannotRehearse(self.reason)

    __getitem__ = __setitem__ = __iter__ = __len__ = __bool__ = __array__ = refuse

    def __getattr__(self, name: str) -> DisplayPlaceholder:
        if name.startswith("__"):
            raise AttributeError(name)
        return DisplayPlaceholder() if name in _GLANCES else self.refuse()
