"""Makes the cell's Keras calls on shapes alone, and hands those that run a model to `steps`."""

from __future__ import annotations

import sys
from typing import Any

from memguard.libraries.keras import shapes, steps
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.adapter_failures import checked
from memguard.values.tables import is_table, tables_in
from memguard.words import names

# These need the values of the weights, and take little.
_SKIPPED = names("summary plot_model save save_weights load_weights set_weights clear_session")
_NEEDS_VALUES = names("get_weights load_model numpy")
# These work on NumPy's arrays and on Python's objects, and are measured like any other call.
_PLAIN = ("keras.src.utils.numerical_utils", "keras.src.utils.sequence_utils", "keras.src.legacy")


@checked
def perform(call: Call, context: RunContext) -> Any:
    keras = sys.modules["keras"]
    made = call.function if isinstance(call.function, type) else type(call.receiver)
    is_layer = issubclass(made, getattr(keras, "Layer", ()))
    if not is_layer and (call.library != "keras" or call.module.startswith(_PLAIN)):
        return PASS
    if not hasattr(keras, "StatelessScope"):
        raise CannotRehearse("memguard sizes the models of Keras 3 only")
    if call.name in _SKIPPED:
        return None
    if call.name in ("__getattr__", "__setattr__"):
        return call.run()
    has_data = any(is_table(value) or any(True for _ in tables_in(value)) for value in call.args)
    if is_layer and call.name in steps.STEPS and (has_data or call.name != "__call__"):
        return steps.run_model(call, context)
    if call.name in _NEEDS_VALUES or (has_data and not isinstance(call.function, type)):
        raise CannotRehearse(f"`{call.name}` needs Keras to compute, which a rehearsal doesn't")
    return _built(call, context)


def _built(call: Call, context: RunContext) -> Any:
    """Make a layer, a model or a part of one, and count the weights that it would get."""
    keras = sys.modules["keras"]
    if (
        call.module.startswith("keras.src.applications")
        and "weights" in call.function.__code__.co_varnames
    ):
        # Trained weights would be downloaded, and have the same shapes.
        call = call.with_argument("weights", None)
    layers = [
        each for each in keras.tree.flatten(list(call.operands())) if isinstance(each, keras.Layer)
    ]
    before = shapes.bytes_of([layer.weights for layer in layers])
    with_weights = call.name == "compile" or call.module.startswith(
        ("keras.src.optimizers", "keras.src.metrics")
    )
    result = steps.symbolically(
        context, lambda: shapes.without_computing(call.run, with_weights=with_weights)
    )
    owner = result if isinstance(result, keras.Layer) else call.receiver
    if isinstance(owner, keras.Layer):
        steps.count_weights(owner, context, before)
    return result


def _allows_in_callback(call: Call) -> bool:
    """A layer of the user's may call Keras while shapes are followed. Nothing else may."""
    if call.library != "keras" or call.module.startswith(_PLAIN):
        return False
    if not shapes.is_following():
        raise CannotRehearse("its function needs Keras to compute, which a rehearsal doesn't")
    return True


RULE_SET = RuleSet(perform=perform, allows_in_callback=_allows_in_callback)
