"""The training function that a trainer with `label_column` and `params` stands for.

Ray Train's first version has that function built in. Its second raises an error instead.
"""

from __future__ import annotations

from collections.abc import Collection

from memguard.cells.editing import literal
from memguard.libraries.ray import compat

# The arguments of that form, besides those that every trainer takes.
ARGUMENTS = ("label_column", "params", "num_boost_round")
REJECTED = (
    "This Ray's trainers need a training function in place of `label_column` and `params`, so the "
    "cell would raise an error. Any figure is for the same training with such a function."
)
_FUNCTIONS = {
    "LightGBMTrainer": """\
def {name}(params):
    import lightgbm
    import ray.train.lightgbm

    sets = {{}}
    for name in {datasets}:
        table = ray.train.get_dataset_shard(name).materialize().to_pandas(){normalize}
        sets[name] = lightgbm.Dataset(table.drop(columns={label}), table[{label}])
    network = ray.train.lightgbm.get_network_params()
    lightgbm.train(
        {{"tree_learner": "data_parallel", "pre_partition": True, **params, **network}},
        sets["train"],
        {rounds},
        valid_sets=list(sets.values()),
        valid_names=list(sets),
        callbacks=[ray.train.lightgbm.RayTrainReportCallback()],
    )
""",
    "XGBoostTrainer": """\
def {name}(params):
    import ray.train.xgboost
    import xgboost

    sets = {{}}
    for name in {datasets}:
        table = ray.train.get_dataset_shard(name).materialize().to_pandas()
        sets[name] = xgboost.DMatrix(table.drop(columns={label}), table[{label}])
    xgboost.train(
        params,
        sets["train"],
        {rounds},
        evals=[(data, name) for name, data in sets.items()],
        callbacks=[ray.train.xgboost.RayTrainReportCallback()],
    )
""",
}
_NORMALIZE = "normalize_pandas_for_lightgbm"


def function_for(
    trainer: str,
    name: str = "train",
    datasets: Collection[str] = ("train",),
    label: str = "label",
    rounds: str = "10",
) -> str:
    """The function's source; empty for another trainer. ``label`` and ``rounds`` are code."""
    normalize = ""
    if compat.lightgbm_helpers_include(_NORMALIZE):
        normalize = f"\n        table = ray.train.lightgbm.{_NORMALIZE}(table)"
    return _FUNCTIONS.get(trainer, "").format(
        name=name, datasets=literal(list(datasets)), label=label, rounds=rounds, normalize=normalize
    )
