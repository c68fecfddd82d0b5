"""A policy with constant output, for tests of the guard, the controller and the dry run."""

import numpy as np

from deftly_runtime import Policy
from deftly_runtime.dataset_statistics import DatasetStatistics, FeatureRange
from deftly_runtime.specs import ActionDim, PolicySpec

DIMS = (ActionDim("elbow", kind="position"), ActionDim("wheel", kind="velocity"), ActionDim("grip", kind="position"))
SPEC = PolicySpec({"state": (2,)}, DIMS, rate=50, n_obs=2, horizon=8, n_executed=4)
STATISTICS = DatasetStatistics(
    low=[-1, 0.2, 0],
    high=[1, 1, 1],
    max_step=[0.1, 1, 1],
    max_tracking_error=[0.2, 1, 1],
    measured_by=[("state", 0), None, ("state", 1)],
    vectors={"state": FeatureRange([-1, 0], [1, 1], 0.5, ["elbow", "grip"], [-0.6, 0.9], [-0.4, 1])},
)
INITIAL_OBSERVATION = {"state": [-0.5, 1.0]}


def predict_constant_chunk(inputs):
    return np.tile(np.float32([0.9, 0.5, 0.0]), (1, 8, 1))


def build_policy(spec=SPEC, statistics=STATISTICS, engine=predict_constant_chunk):
    return Policy(spec, engine, dataset_statistics=lambda: statistics)
