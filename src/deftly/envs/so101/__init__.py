"""A simulated SO-101 with a front and a wrist camera, in LeRobot's keys and units."""

from dataclasses import dataclass
from functools import partial

from deftly.envs.so101.arm import JOINTS, RATE
from deftly.envs.so101.env import CAMERAS, OBJECT_POSES, STATE, SO101Env
from deftly.envs.so101.scenes import EVALUATION_TEMPLATES, SCENES, TRAINING_TEMPLATES
from deftly.envs.so101.teleoperator import Teleoperator
from deftly.envs.task import Task
from deftly.errors import require_choice, require_extra
from deftly.registry import register_component
from deftly.specs import ActionDim

IMAGE_SHAPE = (120, 160, 3)


@register_component("env", "so101")
@dataclass(frozen=True)
class SO101Config:
    """States and actions are five joint angles in degrees, and the gripper's opening from 0 to 100."""

    def build_task(self, name: str) -> Task:
        require_choice("SO-101 task", name, SCENES)
        require_extra("mujoco", "so101")
        require_extra("so101_nexus", "so101")
        scene = SCENES[name]
        return Task(
            name=f"so101/{name}",
            build_env=partial(SO101Env, name, ()),
            rate=RATE,
            actions=tuple(
                ActionDim(f"{joint}.pos", "%" if joint == "gripper" else "deg", "position") for joint in JOINTS
            ),
            build_expert=partial(Teleoperator, name),
            compute_score=lambda rewards, success: float(rewards.max()),
            observation_aliases={"observation.state": STATE, "observation.environment_state": OBJECT_POSES},
            render_shapes=dict.fromkeys(CAMERAS, IMAGE_SHAPE),
            default_observations=(STATE, *CAMERAS),
            build_shifted_env=partial(SO101Env, name),
            instructions=(scene.instruction,) if scene.instruction else scene.list_instructions(TRAINING_TEMPLATES),
            evaluation_instructions=() if scene.instruction else scene.list_instructions(EVALUATION_TEMPLATES),
        )
