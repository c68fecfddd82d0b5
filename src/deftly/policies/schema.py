"""Version 2 of a policy's stored description: every key of `model` in run.json. Needs no torch.

Changing a key here needs a new format version, and a migration in `deftly.runs`.
"""

from deftly.data.selectors import Selector
from deftly.diffusion.config import ModelConfig, SamplingConfig
from deftly.features.config import HorizonSpec
from deftly.hub import PretrainedModel
from deftly.models.backbones.config import NetworkSpec
from deftly.policies.config import DiffusionPolicyConfig, ResolvedPolicyConfig
from deftly.policies.ensemble_configs import ConsensusConfig, EnsembleConfig, TaskRouterConfig
from deftly.policies.external_configs import ExportedPolicyConfig, LeRobotPolicyConfig
from deftly.policies.wrapper_configs import (
    BestOfNConfig,
    DecisionDiffuserConfig,
    DiffuserConfig,
    HierarchicalConfig,
    HighLevelSpec,
    NoiseSteeringConfig,
)
from deftly.runs.records import Schema
from deftly.specs import ActionDim, ModalitySpec
from deftly.transforms.feature_spec import FeatureSpec, Geometry, Offset, Rotation, TerminalStateFeature
from deftly.transforms.sensor_spec import SensorSpec

POLICY_SCHEMA = Schema(
    tags={
        "diffusion": DiffusionPolicyConfig,
        "diffuser": DiffuserConfig,
        "decision_diffuser": DecisionDiffuserConfig,
        "best_of_n": BestOfNConfig,
        "noise_steering": NoiseSteeringConfig,
        "hierarchical": HierarchicalConfig,
        "ensemble": EnsembleConfig,
        "consensus": ConsensusConfig,
        "task_router": TaskRouterConfig,
        "exported": ExportedPolicyConfig,
        "lerobot": LeRobotPolicyConfig,
    },
    records={
        ResolvedPolicyConfig: "policy notes initial_state_hashes episode_hashes data_paths",
        DiffusionPolicyConfig: "features horizons network diffusion sampling transforms attends_to_tokens algorithm",
        DiffuserConfig: "base value_weight",
        DecisionDiffuserConfig: "base",
        BestOfNConfig: "base candidates",
        NoiseSteeringConfig: "base",
        HierarchicalConfig: "base high_level",
        EnsembleConfig: "members weights",
        ConsensusConfig: "members weights candidates",
        TaskRouterConfig: "members instructions lora_ranks text_sensor",
        ExportedPolicyConfig: "name features metadata",
        LeRobotPolicyConfig: "name features metadata sampler sampling_steps",
        HighLevelSpec: "kind size subgoal goal source landmarks skill_count skill_horizon",
        HorizonSpec: "n_obs horizon n_executed max_delay",
        NetworkSpec: "backbone width depth",
        ModelConfig: "process prediction condition_dropout loss distilled",
        SamplingConfig: "sampler sampling_steps grid eta noise_scale guidance",
        FeatureSpec: (
            "observations action actions rate state_geometry action_geometry frame relative_state_indices "
            "measured_state_indices history_dropout terminal_state_features velocities state_noise sensors "
            "noise_samples uses_so3 offsets ignored angle_centers kinds_declared"
        ),
        Selector: "name key source_shape dims",
        ActionDim: "name unit kind",
        Geometry: "angles points vectors poses rotations degrees",
        Rotation: "columns form reference",
        TerminalStateFeature: "column center width",
        Offset: "target origin width",
        SensorSpec: (
            "name key shape modality input_kind encoder preprocessed_shape size frames model is_vision_language "
            "intrinsics bounds origin is_goal flips augment scene_augment takes_instruction"
        ),
        ModalitySpec: "kind typical frames",
        PretrainedModel: "name digest",
    },
)
