"""Samples arrangements with collision guidance, and returns one that passes the geometric checks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deftly.arranging.model import RUN_KIND, ArrangerModel, compute_object_features
from deftly.arranging.moves import plan_moves
from deftly.arranging.parser import ArrangementGoal, parse_instruction
from deftly.arranging.rectangles import compute_half_extents, compute_overhang, compute_separations
from deftly.arranging.scene import Scene
from deftly.arranging.structures import RELATIONS, check_structure
from deftly.diffusion.guides import project_estimate
from deftly.diffusion.types import NoiseLevel
from deftly.errors import InputError, require_range
from deftly.files import StrPath
from deftly.runs.checkpoint import load_weights
from deftly.runs.directory import RunDirectory
from deftly.specs import Array

SAMPLES_PER_ATTEMPT = 48
MAX_ATTEMPTS = 4
MIN_CLEARANCE = 0.004
"""The required distance between objects, in meters. Guidance targets twice this value."""
GUIDANCE_ITERATIONS = 3
"""Number of gradient steps on the collision cost per denoising step."""


@dataclass(frozen=True)
class Arrangement:
    """The result of `arrange`. A pose is x and y in the scene's frame, in meters, and yaw in radians."""

    scene: Scene
    structure: str
    poses: Array
    """``(N, 3)``: the final pose of every object, in the scene's order."""
    moves: list[tuple[int, Array]]
    """Object index and target pose, in execution order. An object that needs a temporary pose appears twice."""

    def to_dict(self) -> dict[str, Any]:
        def serialize_pose(index: int, pose: Array) -> dict[str, Any]:
            item = self.scene.items[index]
            return {"name": item.name, "position": [*pose[:2].tolist(), *item.position[2:]], "yaw": float(pose[2])}

        objects = [
            serialize_pose(index, pose) | {"size": self.scene.items[index].size}
            for index, pose in enumerate(self.poses)
        ]
        moves = [serialize_pose(*move) for move in self.moves]
        return {"version": 1, "units": "metres", "structure": self.structure, "objects": objects, "moves": moves}


class InfeasibleArrangementError(InputError):
    """The objects do not fit on the table. `result` is what ``--json`` prints: no moves, and the reason."""

    @property
    def result(self) -> dict[str, Any]:
        return {"version": 1, "units": "metres", "objects": [], "moves": [], "reason": str(self)}


class ArrangementSampler:
    """Samples and checks poses ``(K, N, 3)`` of all N objects of a scene, for one goal.

    Positions are relative to the table's center. Yaws are offset so that each object's short side is its x axis.
    """

    def __init__(self, scene: Scene, goal: ArrangementGoal) -> None:
        self.goal = goal
        self.table_size = torch.tensor(scene.table.size)
        self.yaw_offsets = torch.tensor(scene.sizes[:, 0] > scene.sizes[:, 1])[:, None] * torch.tensor(
            [0, 0, np.pi / 2]
        )
        """``(N, 3)``: added to the scene's poses to obtain those of this class."""
        self.sizes = torch.tensor(np.sort(scene.sizes, 1)).float()
        self.initial_poses = torch.tensor(scene.poses).float() + self.yaw_offsets
        self.anchor_count = int(goal.structure in RELATIONS)
        self.moved_indices = torch.tensor(goal.object_indices[self.anchor_count :])

    def compute_cost(self, poses: Tensor) -> Tensor:
        """Return ``(K,)``: the sum of squared clearance violations, between objects and at the table's edge."""
        penetration = (2 * MIN_CLEARANCE - compute_separations(poses, self.sizes)[:, self.moved_indices]).relu()
        overhang = (compute_overhang(poses, self.sizes, self.table_size)[:, self.moved_indices] + MIN_CLEARANCE).relu()
        return penetration.square().sum((1, 2)) + overhang.square().sum(1)

    def is_collision_free(self, poses: Tensor) -> Tensor:
        """Return ``(K,)``: whether every moved object is on the table and has `MIN_CLEARANCE`."""
        separations = compute_separations(poses, self.sizes)[:, self.moved_indices]
        overhang = compute_overhang(poses, self.sizes, self.table_size)[:, self.moved_indices]
        return (separations >= MIN_CLEARANCE).flatten(1).all(1) & (overhang <= 0).all(1)

    def satisfies_goal(self, poses: Tensor) -> Tensor:
        indices = self.goal.object_indices
        return check_structure(self.goal.structure, poses[:, indices], self.sizes[indices], self.goal.roles)

    def _expand_to_scene(self, goal_poses: Tensor) -> Tensor:
        """Complete the poses ``(K, M, 3)`` of the goal's objects with the initial poses of all that do not move."""
        scene_poses = self.initial_poses.repeat(len(goal_poses), 1, 1)
        return scene_poses.index_copy(1, self.moved_indices, goal_poses[:, self.anchor_count :])

    def _select_origins(self, local_poses: Tensor, generator: torch.Generator) -> Tensor:
        """Return each structure's origin ``(K, 1, 3)``: its anchor's position, or the cheapest of 8 random ones."""
        count = len(local_poses)
        if self.anchor_count:
            return (self.initial_poses[self.goal.object_indices[0]] * torch.tensor([1, 1, 0])).expand(count, 1, 3)
        half_extents = compute_half_extents(local_poses, self.sizes[self.moved_indices])
        low = -self.table_size / 2 - (local_poses[..., :2] - half_extents).amin(1)
        high = self.table_size / 2 - (local_poses[..., :2] + half_extents).amax(1)
        fractions = torch.rand(8, count, 2, generator=generator)
        fractions[0, ::2] = 0.5
        origins = torch.nn.functional.pad(low + fractions * (high - low), (0, 1))[:, :, None]
        costs = torch.stack([self.compute_cost(self._expand_to_scene(local_poses + origin)) for origin in origins])
        return origins[costs.argmin(0), torch.arange(count)]

    @torch.no_grad()
    def sample(self, model: ArrangerModel, count: int, generator: torch.Generator, guided: bool = True) -> Tensor:
        """Return `count` unchecked arrangements ``(count, N, 3)``, with collision guidance if `guided`."""
        goal = self.goal
        sizes = self.sizes[goal.object_indices].clone()
        if self.anchor_count:
            sizes[0] = 2 * compute_half_extents(self.initial_poses, self.sizes)[goal.object_indices[0]]
        features, pose_scale = (
            torch.tensor(array).float() for array in compute_object_features(goal.structure, sizes.numpy(), goal.roles)
        )
        denoiser = model.diffusion.build_denoiser(features.expand(count, -1, -1))
        noise = torch.randn(count, len(sizes), 3, generator=generator)
        origins = self._select_origins(model.solver.sample(denoiser, noise) * pose_scale, generator)

        def reduce_collisions(clean: Tensor, level: NoiseLevel) -> Tensor:
            for _ in range(GUIDANCE_ITERATIONS):
                with torch.enable_grad():
                    poses = (clean * pose_scale + origins).requires_grad_()
                    (gradient,) = torch.autograd.grad(self.compute_cost(self._expand_to_scene(poses)).sum(), poses)
                clean = clean - 0.15 * gradient / pose_scale
            return clean

        if guided:
            denoiser = project_estimate(denoiser, reduce_collisions)
        return self._expand_to_scene(model.solver.sample(denoiser, noise) * pose_scale + origins)


def load_model(run: StrPath | None = None) -> ArrangerModel:
    """Load a finished run of `train_arranger`, or the pretrained model for None."""
    directory = RunDirectory(run or Path(__file__).with_name("pretrained"))
    directory.read_finished_model(RUN_KIND)
    model = ArrangerModel()
    load_weights(directory.weights, model)
    return model.eval().requires_grad_(False)


def arrange(
    scene: StrPath | dict[str, Any], prompt: str, *, model: StrPath | None = None, seed: int = 0
) -> Arrangement:
    """Compute target poses that satisfy an instruction, and a collision-free order of moves.

    Args:
        scene: A JSON file or an equivalent dict, with the table's size and each object's name, size, position and
            yaw, in meters and radians.
        prompt: The instruction, in English. Objects that it does not name keep their poses.
        model: A run of `deftly.arranging.training.train_arranger`. Default: the pretrained model.
        seed: The seed of the sampler.

    Returns:
        The final pose of every object and the moves, in the scene's frame.

    Raises:
        InputError: The scene is invalid, the instruction is unsupported, or the objects do not fit on the table.
    """
    require_range("seed", seed, 0, 2**32 - 1)
    parsed_scene = Scene.read(scene)
    arranger = load_model(model)
    generator = torch.Generator().manual_seed(seed)
    goal = parse_instruction(prompt, [item.name for item in parsed_scene.items], arranger.reader)
    sampler = ArrangementSampler(parsed_scene, goal)
    table_center = np.array([*parsed_scene.table.centre, 0])
    for _ in range(MAX_ATTEMPTS):
        poses = sampler.sample(arranger, SAMPLES_PER_ATTEMPT, generator)
        poses = poses[sampler.is_collision_free(poses) & sampler.satisfies_goal(poses)]
        # Sort by collision cost, then by distance from the table's center.
        sort_keys = 1e5 * sampler.compute_cost(poses) + poses[:, sampler.moved_indices, :2].mean(1).norm(dim=1)
        for target_poses in poses[sort_keys.argsort()][:4]:
            moves = plan_moves(sampler.initial_poses, target_poses, sampler.sizes, sampler.table_size)
            if moves is None:
                continue
            scene_moves = [
                (index, (pose - sampler.yaw_offsets[index]).double().numpy() + table_center) for index, pose in moves
            ]
            final_poses = parsed_scene.poses + table_center
            for index, pose in scene_moves:
                final_poses[index] = pose
            return Arrangement(parsed_scene, goal.structure, final_poses, scene_moves)
    names = ", ".join(parsed_scene.items[index].name for index in sampler.moved_indices)
    raise InfeasibleArrangementError(
        f"Found no collision-free arrangement of {names} with the structure {goal.structure!r} that fits on the table. "
        "Name fewer objects, or remove some from the table."
    )
