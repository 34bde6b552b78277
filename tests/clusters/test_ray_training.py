"""A Ray Train worker is sized by the calls in its function, not by the words in it."""

import ast

import pyarrow as pa
import pytest

from memguard.libraries.ray.flows import OperatorOutput
from memguard.libraries.ray.pipelines import TrainObject, loop_of
from memguard.libraries.ray.training import TrainingDataset, job_of

SCHEMA = pa.schema([("a", pa.float32()), ("b", pa.float32()), ("label", pa.int8())])
SHARDS = (TrainingDataset("train", OperatorOutput(total=9e8, rows=1e8, schema=SCHEMA), True),)


def job(code):
    return job_of("DataParallelTrainer", ast.parse(f"t = shard.to_pandas()\n{code}"), SHARDS, {}, 1)


@pytest.mark.parametrize(
    ("code", "booster"),
    [
        ("lgb.train(t)", "LightGBM"),
        ("import lightgbm as gbm\ngbm.train(t)", "LightGBM"),
        ("from xgboost import train\nlgb = 1\ntrain(t)", "XGBoost"),
    ],
)
def test_the_booster_is_the_one_that_is_called(code, booster):
    assert job(code).booster == booster


@pytest.mark.parametrize(
    ("plain", "named", "called"),
    [
        ("xgb.train(t)", "isinstance(t, xgb.DMatrix)", "xgb.DMatrix(t)"),
        ("lgb.train(t)", "normalize_pandas_for_lightgbm", "normalize_pandas_for_lightgbm(t)"),
        ("lgb.train(t)", "normalize_pandas_for_lightgbm", "t.pipe(normalize_pandas_for_lightgbm)"),
    ],
)
def test_a_copy_counts_only_where_it_is_made(plain, named, called):
    sizes = [job(f"{line}\n{plain}").worker(2) for line in ("", named, called)]
    assert sizes[0] == sizes[1] < sizes[2]


@pytest.mark.parametrize("booster", ["LightGBM", "XGBoost"])
def test_a_trainer_without_a_function_is_sized_by_the_built_in_one(booster):
    trainer = TrainObject(f"{booster}Trainer", {"label_column": "label"})
    assert job_of(trainer.kind, loop_of(trainer), SHARDS, {}, 1).booster == booster
