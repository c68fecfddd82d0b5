"""Plans a sequence of single-object moves, each of which ends in a collision-free pose on the table."""

import torch
from torch import Tensor

from deftly.arranging.rectangles import compute_overhang, compute_separations


def _find_collisions(poses: Tensor, sizes: Tensor, index: int, candidate_poses: Tensor) -> Tensor:
    """Return ``(K, N)``: the objects that object `index` collides with at each of `candidate_poses` ``(K, 3)``."""
    pairs = [torch.stack([candidate_poses, pose.expand_as(candidate_poses)], 1) for pose in poses]
    collisions = [compute_separations(pair, sizes[[index, other]])[:, 0, 1] <= 0 for other, pair in enumerate(pairs)]
    return torch.stack(collisions, 1) & (torch.arange(len(poses)) != index)


def plan_moves(
    initial_poses: Tensor, target_poses: Tensor, sizes: Tensor, table_size: Tensor
) -> list[tuple[int, Tensor]] | None:
    """Order the moves. If objects block each other's targets cyclically, one first moves to a temporary pose.

    Args:
        initial_poses: ``(N, 3)``: x and y relative to the table's center, in meters, and yaw in radians.
        target_poses: ``(N, 3)``, in the same frame.
        sizes: ``(N, 2)``, in meters.
        table_size: ``(2,)``, in meters.

    Returns:
        The object index and pose of each move, or None if the table has no space for a required temporary pose.
    """
    poses = initial_poses.clone()
    pending = (initial_poses != target_poses).any(1).nonzero()[:, 0].tolist()
    moves = []
    grid = torch.cartesian_prod(*(torch.linspace(-length / 2, length / 2, 40).to(poses) for length in table_size))
    while pending:
        collisions = torch.cat([_find_collisions(poses, sizes, index, target_poses[index, None]) for index in pending])
        if (is_unblocked := ~collisions.any(1)).any():
            index = pending.pop(int(is_unblocked.int().argmax()))
            pose = target_poses[index]
        else:
            index = int(collisions.sum(0).argmax())
            candidates = torch.cat([grid, poses[index, 2].expand(len(grid), 1)], 1)
            hits_current = _find_collisions(poses, sizes, index, candidates).any(1)
            hits_target = _find_collisions(target_poses, sizes, index, candidates).any(1)
            is_on_table = compute_overhang(candidates[:, None], sizes[index, None], table_size)[:, 0] <= 0
            candidates = candidates[~hits_current & ~hits_target & is_on_table]
            if not len(candidates):
                return None
            pose = candidates[(candidates - poses[index]).norm(dim=1).argmin()]
        poses[index] = pose
        moves.append((index, pose))
    return moves
