"""What the hooked code calls: one method for each kind of expression."""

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

from memguard.rehearsal import rules, vetting
from memguard.rehearsal.accounts import reserved
from memguard.rehearsal.anatomy import CONTAINERS, is_table
from memguard.rehearsal.calls import Call
from memguard.rehearsal.findings import Halt
from memguard.rehearsal.functions import REHEARSED_FILE
from memguard.rehearsal.hooks import handlers
from memguard.rehearsal.hooks.callees import Callees
from memguard.rehearsal.numbers import SCALED, calculate, plain
from memguard.rehearsal.repeats.draws import Draws
from memguard.rehearsal.repeats.filling import Building, Underway, finish_building
from memguard.rehearsal.repeats.loops import Loop
from memguard.rehearsal.repeats.rounds import Rounds, lengths_of
from memguard.rehearsal.repeats.while_loops import WhileLoop
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Shown, Unopened
from memguard.rehearsal.words import names

_NUMBERS = frozenset({int, float, bool, complex})
_QUICK_RECEIVERS = frozenset({str, bytes, list, dict, set, tuple, re.Pattern, re.Match, float, int})
_QUICK_FUNCTIONS = frozenset({int, float, str, bool, abs, round, ord, chr, len, isinstance, hash})
# These hold all the items of an iterator at once; the others take them one by one.
_COLLECTING = names(
    "list tuple sorted set frozenset dict Counter deque concat concat_tables DataFrame Series "
    "from_records fromiter join extend update from_batches"
)
# These keep only the items whose keys are new.
_KEYED = (set, frozenset, dict, collections.Counter)
_LONG_FILTER = 200_000
_STREAMING = names("sum min max any all next reduce writelines writerows")
_COMPARISONS = names("lt le gt ge eq ne")


def _is_short(factors: tuple[Any, ...]) -> bool:
    """Whether a sequence times a number makes little."""
    size = math.prod(len(part) if isinstance(part, Sized) else abs(part) for part in factors)
    return bool(
        size <= (200_000 if any(isinstance(part, str | bytes) for part in factors) else 4000)
    )


def _is_loaded(path: str) -> bool:
    """Whether importing this module, or this name from a module, would load nothing."""
    parent, _, name = path.rpartition(".")
    return path in sys.modules or (
        parent in sys.modules and (name == "*" or name in vars(sys.modules[parent]))
    )


class Leave(BaseException):
    """A `return` in the body of a function that is being forecast."""


class _Key:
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
    key = _Key()

    def __init__(self, stage: Stage, namespace: dict[str, Any]) -> None:
        self._stage = stage
        stage.call = self.call
        self._meter = stage.meter
        self._knows = stage.extents.knows
        self._forked = stage.direction.forked
        self._callees = Callees(self, stage, namespace)
        self._buildings: list[Building] = []
        # Calls in a function that a library calls for every row, which have been vetted once.
        self._cleared: set[int] = set()
        self._whiles: dict[int, WhileLoop] = {}
        self._conditions_on_data = 0
        # How many of the blocks that are running would catch a `MemoryError`.
        self._catching = 0
        # A bare `except:` in the cell may swallow this, so it is raised again at the next step.
        self.halted: Halt | None = None

    def reset(self) -> None:
        """Before each top-level statement."""
        self.halted = None
        self._stage.log.certain = self._stage.log.certain_in_cell
        self._buildings.clear()
        self._whiles.clear()
        self._catching = 0

    def statement(self, index: int) -> None:
        log = self._stage.log
        if self.halted:
            raise self.halted
        log.statements_run.add(index)
        if index != log.current:
            sizing = log.findings.sizings.get(index)
            # In a loop, a look at memory after every statement would cost more than the rounds.
            if sizing is None or not self._stage.loop_lengths:
                self._stage.close_statement()
            log.current = index

    def halt(self, reason: str) -> NoReturn:
        self.halted = Halt(reason)
        raise self.halted

    def leave(self, _: Any) -> NoReturn:
        raise Leave

    def may_import(self, *paths: str) -> bool:
        missing = [path for path in paths if not _is_loaded(path)]
        if missing and not self._forked:
            self.halt(f"importing `{missing[0]}` can't be tried without containment")
        return True

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        self._catching += 1
        try:
            yield
        finally:
            self._catching = max(self._catching - 1, 0)

    def may_use(self, name: str) -> bool:
        if name in ("eval", "exec") or (name != "super" and not self._forked):
            self.halt(f"it uses `{name}`")
        return True

    def decorator(self, decorator: Any) -> Any:
        if not self._forked and decorator not in (staticmethod, classmethod, property):
            return lambda function: self.call(0, decorator, function)
        return decorator

    def call(self, site: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if site in self._cleared and self._meter.busy:
            return function(*args, **kwargs)
        if not kwargs and len(args) <= 2 and self._is_quick(function, args):
            if self._forked and self._meter.busy:
                self._cleared.add(site)
            return function(*args)
        if isinstance(function, Shown):
            return function
        if isinstance(function, functools.partial):
            merged = {**function.keywords, **kwargs}
            return self.call(site, function.func, *function.args, *args, **merged)
        for first in () if self._meter.busy else self._meter.first_rounds:
            self._stage.tracing.run(False, first.saw, self._callees.in_place_of(function), args)
        if own := self._callees.hooked(function):
            return own(*args, **kwargs)
        call = Call.of(site, function, args, kwargs)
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
                single = self._mapped(site, rules.iterate(args[1], self._stage))
                return (self.call(site, args[0], item) for item in single)
            pairs = self.call(site, zip, *args[1:])
            return (self.call(site, args[0], *items) for items in self._mapped(site, pairs))
        if function is filter and len(args) == 2 and self._is_worth_following(args[1]):
            test = bool if args[0] is None else args[0]
            return (item for item in self._mapped(site, args[1]) if self.call(site, test, item))
        call = self._callees.with_safe_callbacks(call)
        if not self._meter.busy and any(map(self._is_lazy, args)):
            if call.name in _STREAMING:
                return self._stream(call)
            if any(function is kind for kind in (list, *_KEYED)) and len(args) == 1 and not kwargs:
                self._stage.counted_groups |= function is collections.Counter
                return self._collect(site, args[0], function)
            if call.name in _COLLECTING:
                collected = [self._collect(site, a) if self._is_lazy(a) else a for a in args]
                call = Call.of(site, function, tuple(collected), call.kwargs)
        return self._perform(call)

    def _is_worth_following(self, items: Any) -> bool:
        """Whether a `filter` is to be a loop that can be cut short. A search must not be."""
        if self._meter.busy or "next" in self._stage.words:
            return False
        count, total = lengths_of(items, self._stage.extents)
        return total is not None and (total != count or total > _LONG_FILTER)

    def _is_quick(self, function: Any, args: tuple[Any, ...]) -> bool:
        """Plain Python on plain values, whose memory is seen at the next measurement."""
        if type(function) is types.BuiltinFunctionType:
            receiver = function.__self__
            if type(receiver) in _QUICK_RECEIVERS:
                if function.__name__ in ("append", "add", "get", "setdefault"):
                    return True
                if self._knows(receiver) or (type(receiver) is dict and len(receiver) > 64):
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
        yield from Loop(self._stage, self._buildings, site, (), produces=True).run(items)

    def _collect(self, site: int, items: Any, container: Any = list) -> Any:
        underway = self.begin_building(container in _KEYED)
        home = getattr(getattr(items, "gi_code", None), "co_filename", "")
        hooked = home in (REHEARSED_FILE, __file__)
        items = items if hooked else self._mapped(site, items)
        if draws := underway.building.draws:
            items = map(draws.pair if container is dict else draws.key, items)
        try:
            return self.built(site, underway, container(items))
        finally:
            underway.end()

    def _stream(self, call: Call) -> Any:
        """The items are made by the cell's own code, which is measured step by step."""
        if not self._forked:
            vetting.require_pure(call)
        underway = self.begin_building(keeps_items=False)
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
                return rules.aside(call, self._stage, self._cleared)
            if self._catching:
                refusing = handlers.perform_or_refuse
                return self._stage.tracing.run(False, refusing, call, self._stage, rules.perform)
            return self._stage.tracing.run(False, rules.perform, call, self._stage)
        except Halt as halt:
            self.halted = halt
            raise
        except handlers.SystemRefusal:
            raise
        except MemoryError as error:
            self.halted = Halt("the rehearsal ran out of memory")
            # The cause gives the step a lower bound, which an array that stays untouched is not.
            raise self.halted from (None if call.name in reserved.RESERVING else error)

    def _dunder(self, site: int, function: Any, name: str, *operands: Any) -> Any:
        if self._meter.busy and self._forked:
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
            if name in ("pow", "lshift", "ipow") and right is int and operands[1] > 10**6:
                self.halt("it computes a very large number")
            return function(*operands)
        if all(type(operand) in SCALED or type(operand) in _NUMBERS for operand in operands):
            return calculate(getattr(operator, name, function), *operands)
        if all(map(self._is_plain, operands)) and ("mul" not in name or _is_short(operands)):
            return function(*operands)
        if any(isinstance(operand, os.PathLike | Shown) for operand in operands):
            return function(*operands)
        return self._dunder(site, function, f"__{name}__", *operands)

    def item(self, site: int, container: Any, key: Any) -> Any:
        if type(container) in _QUICK_RECEIVERS and not self._knows(container):
            return container[key]
        if isinstance(container, dict | Shown | Unopened):
            return container[key]
        return self._dunder(site, operator.getitem, "__getitem__", container, key)

    def attribute(self, site: int, value: Any, name: str) -> Any:
        if (
            is_table(value)
            or self._knows(value)
            or type(value).__module__.startswith("pandas.core")
        ):
            return self._dunder(site, getattr, "__getattr__", value, name)
        found = getattr(value, name)
        shared = isinstance(value, types.ModuleType | type | types.FunctionType)
        if not self._forked and shared and not vetting.is_constant(found):
            if found is os.environ:
                return dict(found)
            self.halt(f"`{name}` might be changed, and the rehearsal isn't contained here")
        return found

    def target(self, site: int, container: Any) -> Any:
        if isinstance(container, CONTAINERS) and not (
            type(container) is list and self._knows(container)
        ):
            return container

        def store(function: Any, *arguments: Any) -> None:
            if not self._forked and (
                callable(container) or isinstance(container, types.ModuleType)
            ):
                self.halt("it changes a module or class, and the rehearsal isn't contained here")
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
        iterable = rules.iterate(iterable, self._stage)
        produces = self._stage.sites[site].produces
        return Loop(self._stage, self._buildings, site, watched, produces=produces).run(iterable)

    def conditions(self) -> int:
        return self._conditions_on_data

    def branch(self, conditions_before: int, test: Any, *weighty: bool) -> bool:
        """An `if` that guards a large step. The sample's values may take it the wrong way."""
        taken, stage = bool(test), self._stage
        if self._conditions_on_data > conditions_before and stage.extents.any_scaled:
            if weighty[taken]:
                stage.log.sizing().unknown = "it goes by values that a sample may not have"
            if weighty[not taken]:
                stage.log.certain = min(stage.log.certain, stage.growth().low)
        return taken

    def again(self, site: int) -> None:
        """One more round of a `while` loop."""
        if not self._meter.busy:
            loop = self._whiles.get(site) or self._whiles.setdefault(site, WhileLoop(self._stage))
            if not loop.may_go_on(self._conditions_on_data):
                self.halt("it is a loop with no known end")
        self._stage.clock.check()

    def begin_building(self, keyed: bool = False, *, keeps_items: bool = True) -> Underway:
        draws = Draws() if keyed and not self._meter.busy else None
        return Underway(Building(keeps_items, draws=draws), self._buildings)

    def drawn(self, key: Any) -> Any:
        """A key of the set or dict comprehension that is running."""
        draws = None if self._meter.busy else self._buildings[-1].draws
        return draws.key(key) if draws else key

    def built(self, _: int, underway: Underway, result: Any) -> Any:
        underway.end()
        if underway.building.loops:
            finish_building(self._stage, underway.building, result)
        return result
