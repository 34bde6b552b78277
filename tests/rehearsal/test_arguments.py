"""Rules find a call's arguments by name."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import numpy as np
import pandas as pd
import pytest

from memguard.rehearsal.model.calls import Call, CannotTell


def call_of(function: Any, *args: Any, **kwargs: Any) -> Call:
    return Call.of(0, function, args, kwargs)


def test_an_argument_is_found_by_position_or_by_keyword() -> None:
    assert call_of(np.linspace, 0, 1, 7).argument("num") == 7
    assert call_of(np.linspace, 0, 1, num=7).argument("num") == 7
    assert call_of(np.linspace, 0, 1).argument("num", 50) == 50


def test_an_argument_is_replaced_where_it_was_given() -> None:
    assert call_of(np.linspace, 0, 1, 7).with_argument("num", 3).args == (0, 1, 3)
    assert call_of(np.linspace, 0, 1).with_argument("num", 3).kwargs == {"num": 3}


def test_a_method_and_its_function_take_the_same_name() -> None:
    frame = pd.DataFrame({"a": [1]})
    assert call_of(frame.pivot_table, "v", "i").argument("index") == "i"
    assert call_of(pd.pivot_table, frame, "v", "i").argument("index") == "i"


def test_a_function_without_a_signature_is_declared() -> None:
    assert call_of(np.zeros, 5, "f4").argument("shape") == 5
    assert call_of(np.ones(2).repeat, 3, 0).argument("axis") == 0
    assert call_of(open, "notes.txt", "w").argument("mode") == "w"


def test_a_parameter_may_have_several_names() -> None:
    assert call_of(pd.Series([1]).map, str).argument(("func", "arg")) is str
    assert call_of(np.tile, A=[1], reps=2).first_argument() == [1]


@pytest.mark.parametrize("function", [np.identity, max, lambda *args, **kwargs: None])
def test_a_name_that_cant_be_bound_cant_be_told(function: Any) -> None:
    with pytest.raises(CannotTell):
        call_of(function, 3).argument("size")
    assert call_of(function, 3).optional_argument("size", 1) == 1


def test_a_signature_keeps_no_receiver_alive() -> None:
    frame = pd.DataFrame({"a": [1]})
    alive = weakref.ref(frame)
    assert call_of(frame.nlargest, 3, "a").argument("n") == 3
    del frame
    gc.collect()
    assert alive() is None
