"""Receives the calls of instrumented code, with one method for each kind of expression."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Sized, ValuesView
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from memguard.cells.functions import REHEARSED_FILE
from memguard.records import NO_KNOWN_END
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import waiting
from memguard.rehearsal.loops.filling import Building, BuildingInProgress, finish_building
from memguard.rehearsal.loops.for_loops import FirstItem, ForLoop
from memguard.rehearsal.loops.keys_seen import KeysSeen
from memguard.rehearsal.loops.paths import SizeCuts
from memguard.rehearsal.loops.rounds import Rounds, lengths_of
from memguard.rehearsal.loops.while_loops import WhileLoop
from memguard.rehearsal.measuring import reserved
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.model.placeholders import DisplayPlaceholder, UndrawnPlot, Unopened
from memguard.rehearsal.model.scaled_numbers import SCALED, calculate, plain
from memguard.rehearsal.rules import dispatch, iteration
from memguard.rehearsal.sampling.provenance import Provenance, provenance_of_call
from memguard.rehearsal.tracing import handlers, rows
from memguard.rehearsal.tracing.callees import Callees
from memguard.values.tables import CONTAINERS, is_table
from memguard.words import names

_NUMBERS = frozenset({int, float, bool, complex})
_SCALARS = _NUMBERS | {np.dtype(code).type for code in "?bhilqBHILQefd"}
_QUICK_RECEIVERS = frozenset({str, bytes, list, dict, set, tuple, re.Pattern, re.Match, float, int})
_QUICK_FUNCTIONS = frozenset({int, float, str, bool, abs, round, ord, chr, len, isinstance, hash})
# These hold all the items of an iterator at once; the others take them one by one.
_COLLECTING = names(
    "list tuple sorted set frozenset dict Counter deque concat concat_tables DataFrame Series "
    "from_records fromiter join extend update from_batches"
)
# These keep only the items whose keys are new.
_KEYED = (set, frozenset, dict, collections.Counter)
_MOST_STAGES = 24
_LONG_FILTER = 200_000
_STREAMING = names("sum min max any all next reduce writelines writerows")
_COMPARISONS = names("lt le gt ge eq ne")
# A product of a sequence and a number is made directly up to this many characters or items.
_SHORT_TEXT, _SHORT_SEQUENCE = 200_000, 4000
# The methods of a longer dict or text are measured.
_LONGEST_QUICK: dict[type, int] = {dict: 64, str: 1_000_000, bytes: 1_000_000}
_LARGEST_EXPONENT = 10**6


def _is_short(factors: tuple[Any, ...]) -> bool:
    """Whether a sequence times a number makes little."""
    size = math.prod(len(part) if isinstance(part, Sized) else abs(part) for part in factors)
    return bool(
        size
        <= (
            _SHORT_TEXT
            if any(isinstance(part, str | bytes) for part in factors)
            else _SHORT_SEQUENCE
        )
    )


class Leave(BaseException):
    """A `return` in the body of a function that is being forecast."""


class _Key:
    """Gives back its subscript, so that slices can be passed as arguments."""

    def __getitem__(self, key: Any) -> Any:
        return key


class _Target:
    """Stands for the object in `frame[key] = value` and `frame.name = value`."""

    store: Callable[..., Any]

    def __init__(self, store: Callable[..., Any]) -> None:
        vars(self)["store"] = store

    def __setitem__(self, key: Any, value: Any) -> None:
        self.store(operator.setitem, key, value)

    def __delitem__(self, key: Any) -> None:
        self.store(operator.delitem, key)

    def __setattr__(self, name: str, value: Any) -> None:
        self.store(setattr, name, value)

    def __delattr__(self, name: str) -> None:
        self.store(delattr, name)


class Tracer:
    """Does plain Python directly, and hands every other call and operator to the rules."""

    key = _Key()

    def __init__(self, context: RunContext) -> None:
        self._context = context
        context.call = self.call
        self._meter = context.meter
        self._knows = context.scaled_shapes.knows
        self._callees = Callees(self, context)
        self._buildings: list[Building] = []
        # Calls in a function that a library calls for every row, which have been vetted once.
        self._cleared: set[int] = set()
        self._whiles: dict[int, WhileLoop] = {}
        # Sleeps and readings of the clock so far, and their number when each loop last came round.
        self._waits = 0
        self._waits_by_loop: dict[int, int] = {}
        self._cuts = context.state_of(SizeCuts)
        # Of what each loop last went over, for the comprehension that it feeds.
        self._loop_provenance: dict[int, Provenance] = {}
        self._conditions_on_data = 0
        # How many of the blocks that are running would catch a `MemoryError`.
        self._catching = 0
        # A bare `except:` in the cell may swallow this, so it is raised again at the next step.
        self.halted: CannotRehearse | None = None

    def reset(self) -> None:
        """Forget the last top-level statement's state."""
        self.halted = None
        self._context.log.certain = self._context.log.certain_in_cell
        self._buildings.clear()
        self._whiles.clear()
        self._waits_by_loop.clear()
        self._catching = 0
        self._meter.callback_provenance = Provenance.NONE

    def statement(self, index: int) -> None:
        log = self._context.log
        if self.halted:
            raise self.halted
        log.statements_run.add(index)
        if index != log.current:
            step = log.findings.sizings.get(index)
            # In a loop, a look at memory after every statement would cost more than the rounds.
            if step is None or not self._context.loop_lengths:
                self._context.close_statement()
            log.current = index

    def show(self, value: Any) -> None:
        """Display the cell's last value."""
        if is_table(value):
            self.call(0, print, value)

    def halt(self, reason: str) -> NoReturn:
        self.halted = CannotRehearse(reason)
        raise self.halted

    def leave(self, _: Any) -> NoReturn:
        raise Leave

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        self._catching += 1
        try:
            yield
        finally:
            self._catching = max(self._catching - 1, 0)

    def call(self, site: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if site in self._cleared and self._meter.busy:
            return function(*args, **kwargs)
        self._waits += waiting.waits(function)
        if not kwargs and len(args) <= 2 and self._is_quick(function, args):
            if self._meter.busy:
                self._cleared.add(site)
            return function(*args)
        if not args and not kwargs and rows.is_small_total(function, self._context):
            return function()
        if isinstance(function, UndrawnPlot):
            return self._perform(
                Call(site, function, "", function.__name__, function, args, kwargs)
            )
        if isinstance(function, DisplayPlaceholder):
            return function
        if isinstance(function, functools.partial):
            merged = {**function.keywords, **kwargs}
            return self.call(site, function.func, *function.args, *args, **merged)
        for first in () if self._meter.busy else self._meter.first_rounds:
            self._context.tracing.run(False, first.saw, self._callees.in_place_of(function), args)
        if own := self._callees.instrumented(function):
            return own(*args, **kwargs)
        call = Call.of(site, function, args, kwargs)
        self._cuts.note(call)
        if call.name.startswith("concat") and args and isinstance(args[0], ValuesView):
            call = replace(call, args=(list(args[0]), *args[1:]))
        if call.name in ("query", "eval") and call.library == "pandas":
            frame = sys._getframe(1)
            call.kwargs.setdefault("local_dict", dict(frame.f_locals))
            call.kwargs.setdefault("global_dict", frame.f_globals)
        if call.name == "pipe" and is_table(call.receiver) and args and callable(args[0]):
            return self.call(site, args[0], call.receiver, *args[1:], **kwargs)
        if function is map and len(args) > 1 and not self._meter.busy:
            if len(args) == 2:
                single = self._mapped(site, iteration.iterate(args[1], self._context))
                return (self.call(site, args[0], item) for item in single)
            pairs = self.call(site, zip, *args[1:])
            return (self.call(site, args[0], *items) for items in self._mapped(site, pairs))
        if function is functools.reduce and not self._meter.busy and _are_stages(args[1:2]):
            return function(functools.partial(self.call, site, args[0]), *args[1:], **kwargs)
        if function is filter and len(args) == 2 and self._is_worth_following(args[1]):
            test = bool if args[0] is None else args[0]
            return (item for item in self._mapped(site, args[1]) if self.call(site, test, item))
        if not self._meter.busy and any(map(self._is_lazy, args)):
            if call.name in _STREAMING:
                return self._stream(call)
            if any(function is kind for kind in (list, *_KEYED)) and len(args) == 1 and not kwargs:
                self._context.counted_groups |= function is collections.Counter
                return self._collect(site, args[0], function)
            if call.name in _COLLECTING:
                collected = [self._collect(site, a) if self._is_lazy(a) else a for a in args]
                call = Call.of(site, function, tuple(collected), call.kwargs)
        return self._perform(call)

    def _is_worth_following(self, items: Any) -> bool:
        """Whether a `filter` is to be a loop that can be cut short."""
        if self._meter.busy:
            return False
        count, total = lengths_of(items, self._context.scaled_shapes)
        return total is not None and (total != count or total > _LONG_FILTER)

    def _is_quick(self, function: Any, args: tuple[Any, ...]) -> bool:
        """Whether this is plain Python on plain values, whose memory the next measurement sees."""
        if type(function) is types.BuiltinFunctionType:
            receiver = function.__self__
            if type(receiver) in _QUICK_RECEIVERS:
                if function.__name__ in ("append", "add", "get", "setdefault"):
                    return True
                longest = _LONGEST_QUICK.get(type(receiver))
                if self._knows(receiver) or (longest and len(receiver) > longest):  # type: ignore[arg-type]
                    return False
                return all(self._is_plain(arg) for arg in args)
            if receiver is not math and function not in _QUICK_FUNCTIONS:
                return False
        elif type(function) is not type or function not in _QUICK_FUNCTIONS:
            return False
        return all(self._is_plain(arg) for arg in args)

    def _is_plain(self, value: Any) -> bool:
        kind = type(value)
        return kind in _NUMBERS or (kind in _QUICK_RECEIVERS and not self._knows(value))

    def _is_lazy(self, value: Any) -> bool:
        lazy = isinstance(value, types.GeneratorType | Rounds | filter) or hasattr(
            type(value), "readline"
        )
        return lazy or type(value).__module__ in ("itertools", "_csv", "csv")

    def _mapped(self, site: int, items: Any) -> Iterator[Any]:
        yield from ForLoop(self._context, self._buildings, site, (), produces=True).run(items)

    def _collect(self, site: int, items: Any, container: Any = list) -> Any:
        underway = self.begin_building(container in _KEYED)
        home = getattr(getattr(items, "gi_code", None), "co_filename", "")
        instrumented = home in (REHEARSED_FILE, __file__)
        items = items if instrumented else self._mapped(site, items)
        if draws := underway.building.draws:
            items = map(draws.pair if container is dict else draws.key, items)
        try:
            return self.built(site, underway, container(items))
        finally:
            underway.end()

    def _stream(self, call: Call) -> Any:
        """Run a call that takes items one by one. The code that makes them is measured."""
        kind = FirstItem if call.name == "next" else Building
        underway = BuildingInProgress(kind(keeps_items=False), self._buildings)
        try:
            if call.name == "next":
                return call.run()
            lazy = [self._mapped(call.site, a) if isinstance(a, Rounds) else a for a in call.args]
            return call.function(*lazy, **call.kwargs)
        finally:
            underway.end()

    def _perform(self, call: Call) -> Any:
        if self.halted:
            raise self.halted
        try:
            if self._meter.busy:
                self._meter.callback_provenance |= provenance_of_call(call.name)
                return dispatch.perform_in_callback(call, self._context, self._cleared)
            if self._catching:
                refusing = handlers.perform_or_refuse
                return self._context.tracing.run(
                    False, refusing, call, self._context, dispatch.perform
                )
            return self._context.tracing.run(False, dispatch.perform, call, self._context)
        except CannotRehearse as halt:
            self.halted = halt
            raise
        except handlers.SystemRefusal:
            raise
        except MemoryError as error:
            self.halted = CannotRehearse("the rehearsal ran out of memory")
            # The cause gives the step a lower bound, which an array that stays untouched is not.
            raise self.halted from (None if call.name in reserved.RESERVING else error)

    def _dunder(self, site: int, function: Any, name: str, *operands: Any) -> Any:
        if self._meter.busy:
            return function(*map(plain, operands))
        receiver = next((value for value in operands if is_table(value)), operands[0])
        if "item" in name or "attr" in name:
            receiver = operands[0]
        call = Call(site, function, type(receiver).__module__, name, receiver, operands, {})
        return self._perform(call)

    def operate(self, site: int, name: str, *operands: Any) -> Any:
        function = getattr(operator, f"__{name}__")
        left, right = type(operands[0]), type(operands[-1])
        if name in _COMPARISONS and (left is float or issubclass(left, np.generic)):
            self._conditions_on_data += 1
        if left in _NUMBERS and right in _NUMBERS:
            if (
                name in ("pow", "lshift", "ipow")
                and right is int
                and operands[1] > _LARGEST_EXPONENT
            ):
                self.halt("it computes a very large number")
            return function(*operands)
        if left in _SCALARS and right in _SCALARS:
            return function(*operands)
        if all(type(operand) in SCALED or type(operand) in _NUMBERS for operand in operands):
            return calculate(getattr(operator, name, function), *operands)
        if all(map(self._is_plain, operands)) and ("mul" not in name or _is_short(operands)):
            return function(*operands)
        if any(isinstance(operand, os.PathLike | DisplayPlaceholder) for operand in operands):
            return function(*operands)
        return self._dunder(site, function, f"__{name}__", *operands)

    def item(self, site: int, container: Any, key: Any) -> Any:
        if type(container) in _QUICK_RECEIVERS and not self._knows(container):
            return container[key]
        if isinstance(container, dict | DisplayPlaceholder | Unopened):
            return container[key]
        if rows.is_row(container, key, self._context):
            return self._context.tracing.run(False, rows.row, container, key, self._context)
        return self._dunder(site, operator.getitem, "__getitem__", container, key)

    def attribute(self, site: int, value: Any, name: str) -> Any:
        if (
            is_table(value)
            or self._knows(value)
            or type(value).__module__.startswith("pandas.core")
        ):
            return self._dunder(site, getattr, "__getattr__", value, name)
        return getattr(value, name)

    def target(self, site: int, container: Any) -> Any:
        if isinstance(container, CONTAINERS) and not (
            type(container) is list and self._knows(container)
        ):
            return container

        def store(function: Any, *arguments: Any) -> None:
            if is_table(container) or self._knows(container) or function is operator.setitem:
                self._dunder(site, function, f"__{function.__name__}__", container, *arguments)
            else:
                function(container, *arguments)

        return _Target(store)

    def update(self, site: int, container: Any, key: Any, name: str, value: Any) -> None:
        current = self.item(site, container, key)
        self.target(site, container)[key] = self.operate(site, name, current, value)

    def loop(self, site: int, iterable: Any, *watched: Callable[[], Any]) -> Any:
        if self._meter.busy:
            return iterable
        self._loop_provenance[site] = self._context.scaled_shapes.provenance_of(iterable)
        iterable = iteration.iterate(iterable, self._context)
        produces = self._context.sites[site].produces
        return ForLoop(self._context, self._buildings, site, watched, produces=produces).run(
            iterable
        )

    def conditions(self) -> int:
        return self._conditions_on_data

    def branch(self, conditions_before: int, test: Any, *is_large: bool) -> bool:
        """Take an `if` around a large step, and note if the sample's values may have misled it."""
        taken, context = bool(test), self._context
        if self._conditions_on_data > conditions_before and context.scaled_shapes.any_scaled:
            if is_large[taken]:
                context.log.sizing().unknown = "it goes by values that a sample may not have"
            if is_large[not taken]:
                context.log.certain = min(context.log.certain, context.growth().low)
        return taken

    def again(self, site: int) -> None:
        """Count a round of a `while` loop, and stop one that has no known end."""
        if not self._meter.busy:
            loop = self._whiles.get(site) or self._whiles.setdefault(site, WhileLoop(self._context))
            if not loop.may_go_on(self._conditions_on_data):
                self.halt(f"it is {NO_KNOWN_END}")

    def may_wait(self, site: int, is_while: bool) -> None:
        """Begin a round of a loop that a call ends. If it waits, its rounds can't be counted."""
        has_waited = self._waits > self._waits_by_loop.setdefault(site, self._waits)
        if has_waited and not self._meter.busy:
            if is_while:
                self.halt(f"it waits or goes by the clock, which makes it {NO_KNOWN_END}")
            self._context.tracing.run(False, self._context.mark_rest_as_guessed)

    def begin_building(self, keyed: bool = False) -> BuildingInProgress:
        draws = KeysSeen() if keyed and not self._meter.busy else None
        return BuildingInProgress(Building(keeps_items=True, draws=draws), self._buildings)

    def drawn(self, key: Any) -> Any:
        """Note a key of the set or dict comprehension that is running."""
        draws = None if self._meter.busy else self._buildings[-1].draws
        return draws.key(key) if draws else key

    def built(self, _: int, underway: BuildingInProgress, result: Any) -> Any:
        underway.end()
        if underway.building.loops:
            finish_building(self._context, underway.building, result)
        for site in underway.building.loops.keys() & self._loop_provenance.keys():
            self._context.scaled_shapes.mark(result, self._loop_provenance[site])
        return result


def _are_stages(given: tuple[Any, ...]) -> bool:
    """Whether `reduce` is given so few items, such as tables to merge, that each is followed."""
    return any(type(items) in (list, tuple) and len(items) <= _MOST_STAGES for items in given)
