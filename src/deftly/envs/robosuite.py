"""robosuite's tasks (Zhu et al. 2020) with a Panda arm, and with robomimic's observation keys."""

import importlib.util
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from deftly.envs.rendering import MujocoCameras
from deftly.envs.task import Task
from deftly.errors import require, require_choice
from deftly.registry import register_component
from deftly.specs import Array

MAX_EPISODE_STEPS = 400
CAMERAS = ("agentview", "frontview", "robot0_eye_in_hand")


def _import_robosuite() -> Any:
    require(
        importlib.util.find_spec("robosuite"),
        "This requires robosuite, which pins NumPy 1 but runs on NumPy 2. In deftly's checkout, run: "
        "pip install '.[robosuite]' && pip install --no-deps robosuite",
    )
    logging.getLogger("robosuite_logs").disabled = True  # it warns about missing optional packages
    import robosuite

    return robosuite


class _RobosuiteEnv(gymnasium.Env):
    def __init__(self, name: str, render: bool) -> None:
        self.simulator = _import_robosuite().make(
            name,
            robots=["Panda"] * (1 + name.startswith("TwoArm")),
            has_offscreen_renderer=False,
            use_camera_obs=False,
            ignore_done=True,
        )
        self.action_space = gymnasium.spaces.Box(*np.array(self.simulator.action_spec, np.float32))
        self.name = name

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        # Reseed in place, because the placement samplers share this generator.
        self.simulator.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self.step_count = 0
        return self._rename_keys(self.simulator.reset()), {}

    def step(self, action: Array) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, _, _ = self.simulator.step(action)
        self.step_count += 1
        info = {"success": self.simulator._check_success()}
        return self._rename_keys(observation), reward, False, self.step_count >= MAX_EPISODE_STEPS, info

    def _rename_keys(self, observation: dict[str, Array]) -> dict[str, Array]:
        return {"object" if key == "object-state" else key: value for key, value in observation.items()}

    def render_observation(self, key: str, shape: tuple[int, ...]) -> Array:
        # Each reset builds a new model. Geom group 0 contains the collision geometry.
        cameras = MujocoCameras(
            self.name, self.simulator.sim.model._model, self.simulator.sim.data._data, hidden_group=0
        )
        return cameras.render_image(key.removesuffix("_image"), *shape[:2])

    def render(self) -> Any:
        return self.render_observation("frontview", (256, 256, 3))


@register_component("env", "robosuite")
@dataclass(frozen=True)
class RobosuiteConfig:
    """Task names are robosuite's class names, such as ``Lift``."""

    def build_task(self, name: str) -> Task:
        require_choice("robosuite task", name, list(_import_robosuite().ALL_ENVIRONMENTS))
        shapes: dict[str, tuple[int, ...]] = {f"{camera}_image": (84, 84, 3) for camera in CAMERAS}
        return Task(f"robosuite/{name}", partial(_RobosuiteEnv, name), rate=20.0, render_shapes=shapes)
