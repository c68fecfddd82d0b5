"""The exported graph includes normalization, so LeRobot's processors only rename and batch."""

from typing import Any

from lerobot import processor


def make_deftly_pre_post_processors(config: Any, dataset_stats: Any = None) -> tuple[Any, Any]:
    steps = [
        processor.RenameObservationsProcessorStep(rename_map={}),
        processor.AddBatchDimensionProcessorStep(),
        processor.DeviceProcessorStep(device="cpu"),
    ]
    preprocessor = processor.PolicyProcessorPipeline(steps=steps, name="policy_preprocessor")
    postprocessor = processor.PolicyProcessorPipeline(
        steps=[processor.DeviceProcessorStep(device="cpu")],
        name="policy_postprocessor",
        to_transition=processor.policy_action_to_transition,
        to_output=processor.transition_to_policy_action,
    )
    return preprocessor, postprocessor
