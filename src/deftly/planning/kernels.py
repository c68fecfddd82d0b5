"""Compiled kinematics and distances. Every collision check, cost and gradient derives from `_find_contacts`.

Lengths are in meters, in the frame of the robot's root link. Frames are ``(3, 4)``. Body 0 is the base, and body
j + 1 comprises the links that joint j moves rigidly. Every joint rotates about, or translates along, its body's z axis.
"""

from typing import NamedTuple

import numba
import numpy as np

from deftly.specs import Array

BOX, CYLINDER, POINTS = range(3)
MAX_CONTACTS = 400
LOOKAHEAD_DISTANCE = 0.02
CONTACT_TOLERANCE = 2e-5
"""A smaller distance, in meters, counts as contact. This bounds the number of steps in `is_path_clear`."""
CLEARANCE_RECOVERY_RATE = 0.02
"""Meters of clearance that a path must regain per radian of distance from an endpoint that lacks it."""

compile_kernel = numba.njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
inline_kernel = numba.njit(inline="always", fastmath=True, error_model="numpy")
Vector = tuple[float, float, float]


class Arm(NamedTuple):
    origins: Array
    """``(n, 3, 4)``: the pose of each body in its parent body, at a joint value of 0."""
    is_prismatic: Array
    spheres: Array
    """``(S, 4)``: centers in their body frames, and radii."""
    links: Array
    """``(L, 3)``: each link's body index, and the index range of its spheres."""
    bounding_spheres: Array
    """``(L, 4)``: one per link."""
    link_pairs: Array
    """``(P, 2)``: indices of the links to check for self-collision, the proximal link first."""
    lever_arms: Array
    """``(L, n)``: an upper bound on the displacement of a link's sphere centers per unit of each joint."""


class Obstacles(NamedTuple):
    shapes: Array
    """``(O, 16)``: a flattened frame, half extents, and an inflation radius."""
    kinds: Array
    """``(O, 3)``: the kind; and for `POINTS`, the index range of the points in the obstacle's bounding box."""
    points: Array
    allowed: Array
    """``(L, O)``: whether each link may collide with each obstacle."""


@inline_kernel
def _transform_point(frames: Array, body: int, x: float, y: float, z: float) -> Vector:
    return (
        frames[body, 0, 0] * x + frames[body, 0, 1] * y + frames[body, 0, 2] * z + frames[body, 0, 3],
        frames[body, 1, 0] * x + frames[body, 1, 1] * y + frames[body, 1, 2] * z + frames[body, 1, 3],
        frames[body, 2, 0] * x + frames[body, 2, 1] * y + frames[body, 2, 2] * z + frames[body, 2, 3],
    )


@inline_kernel
def _update_frames(origins: Array, is_prismatic: Array, q: Array, frames: Array) -> None:
    for row in range(3):
        frames[0, row, row] = 1.0
    for j in range(len(q)):
        cos, sin, translation = (1.0, 0.0, q[j]) if is_prismatic[j] else (np.cos(q[j]), np.sin(q[j]), 0.0)
        for row in range(3):
            a, b, c = frames[j, row, 0], frames[j, row, 1], frames[j, row, 2]
            for column in range(4):
                frames[j + 1, row, column] = (
                    a * origins[j, 0, column] + b * origins[j, 1, column] + c * origins[j, 2, column]
                )
            x, y = frames[j + 1, row, 0], frames[j + 1, row, 1]
            frames[j + 1, row, 0] = cos * x + sin * y
            frames[j + 1, row, 1] = cos * y - sin * x
            frames[j + 1, row, 3] += frames[j, row, 3] + translation * frames[j + 1, row, 2]


@compile_kernel
def compute_body_poses(origins: Array, is_prismatic: Array, joints: Array) -> Array:
    """Return the body poses ``(N, n + 1, 4, 4)`` for the joint values ``(N, n)``: forward kinematics."""
    frames = np.zeros((len(joints), len(origins) + 1, 4, 4))
    frames[:, :, 3, 3] = 1
    for row in range(len(joints)):
        _update_frames(origins, is_prismatic, joints[row], frames[row])
    return frames


@inline_kernel
def _transform_to_obstacle(shapes: Array, o: int, x: float, y: float, z: float) -> Vector:
    """Return the point's coordinates in the frame of obstacle `o`."""
    x, y, z = x - shapes[o, 3], y - shapes[o, 7], z - shapes[o, 11]
    return (
        shapes[o, 0] * x + shapes[o, 4] * y + shapes[o, 8] * z,
        shapes[o, 1] * x + shapes[o, 5] * y + shapes[o, 9] * z,
        shapes[o, 2] * x + shapes[o, 6] * y + shapes[o, 10] * z,
    )


@inline_kernel
def _compute_squared_box_distance(shapes: Array, o: int, x: float, y: float, z: float) -> float:
    """Return the squared distance to the bounding box of obstacle `o`, without its inflation radius."""
    x, y, z = _transform_to_obstacle(shapes, o, x, y, z)
    x, y, z = max(abs(x) - shapes[o, 12], 0.0), max(abs(y) - shapes[o, 13], 0.0), max(abs(z) - shapes[o, 14], 0.0)
    return x * x + y * y + z * z


@compile_kernel
def _compute_signed_distance(
    shapes: Array, kinds: Array, points: Array, o: int, x: float, y: float, z: float
) -> tuple[float, ...]:
    """Return the signed distance to obstacle `o`, and the three components of its gradient."""
    if kinds[o, 0] == POINTS:
        min_squared = 1e9
        nearest = 0
        for index in range(kinds[o, 1], kinds[o, 2]):
            squared = (x - points[index, 0]) ** 2 + (y - points[index, 1]) ** 2 + (z - points[index, 2]) ** 2
            if squared < min_squared:
                min_squared = squared
                nearest = index
        norm = np.sqrt(min_squared) + 1e-12
        return (
            norm - shapes[o, 15],
            (x - points[nearest, 0]) / norm,
            (y - points[nearest, 1]) / norm,
            (z - points[nearest, 2]) / norm,
        )
    x, y, z = _transform_to_obstacle(shapes, o, x, y, z)
    radial = np.sqrt(x * x + y * y) + 1e-12
    is_cylinder = kinds[o, 0] == CYLINDER
    a, b = (radial - shapes[o, 12], -1e9) if is_cylinder else (abs(x) - shapes[o, 12], abs(y) - shapes[o, 13])
    c = abs(z) - shapes[o, 14]
    distance = max(a, b, c)
    if distance > 0:
        a, b, c = max(a, 0.0), max(b, 0.0), max(c, 0.0)
        distance = np.sqrt(a * a + b * b + c * c)
        a, b, c = a / distance, b / distance, c / distance
    else:
        a, b, c = 1.0 * (a == distance), 1.0 * (b == distance), 1.0 * (c == distance)
    a, b = (a * x / radial, a * y / radial) if is_cylinder else (np.copysign(a, x), np.copysign(b, y))
    c = np.copysign(c, z)
    return (
        distance - shapes[o, 15],
        shapes[o, 0] * a + shapes[o, 1] * b + shapes[o, 2] * c,
        shapes[o, 4] * a + shapes[o, 5] * b + shapes[o, 6] * c,
        shapes[o, 8] * a + shapes[o, 9] * b + shapes[o, 10] * c,
    )


@compile_kernel
def compute_distance_field(obstacles: Obstacles, queries: Array, max_distance: float) -> Array:
    """Return the signed distances ``(N,)`` from `queries` ``(N, 3)`` to the nearest obstacle, up to `max_distance`."""
    shapes, kinds, points, _ = obstacles
    distances = np.full(len(queries), max_distance)
    for row in range(len(queries)):
        x, y, z = queries[row, 0], queries[row, 1], queries[row, 2]
        for o in range(len(shapes)):
            if _compute_squared_box_distance(shapes, o, x, y, z) <= (max(distances[row], 0.0) + shapes[o, 15]) ** 2:
                distances[row] = min(distances[row], _compute_signed_distance(shapes, kinds, points, o, x, y, z)[0])
    return distances


@compile_kernel
def _allocate_buffers(arm: Arm) -> tuple[Array, ...]:
    """Return buffers for frames, sphere centers, bounding sphere centers, link and pair distances, and contacts."""
    return (
        np.zeros((len(arm.origins) + 1, 3, 4)),
        np.empty((len(arm.spheres), 3)),
        np.empty((len(arm.links), 3)),
        np.empty(len(arm.links) + len(arm.link_pairs)),
        np.empty((MAX_CONTACTS + 1, 9)),
    )


@inline_kernel
def _append_contact(contacts: Array, count: int, values: tuple[float, ...]) -> int:
    for column in range(9):
        contacts[count, column] = values[column]
    return min(count + 1, MAX_CONTACTS)


@compile_kernel
def _find_contacts(
    arm: Arm, obstacles: Obstacles, q: Array, margin: float, self_margin: float, buffers: tuple[Array, ...]
) -> int:
    """Fill `buffers` for the configuration `q` ``(n,)``, and return the number of contacts.

    A contact is a sphere within `margin` of an obstacle, or within `self_margin` of another link. Its row holds the
    link index; the obstacle index, or -1 minus the other link's index; the distance; the center; and the normal.
    Distances are exact up to the margins, and lower bounds beyond them.
    """
    origins, is_prismatic, spheres, links, bounds, pairs, _ = arm
    shapes, kinds, points, allowed = obstacles
    frames, centers, link_centers, distances, contacts = buffers
    _update_frames(origins, is_prismatic, q, frames)
    count = 0
    for link in range(len(links)):
        body, first, end = links[link, 0], links[link, 1], links[link, 2]
        for s in range(first, end):
            centers[s, 0], centers[s, 1], centers[s, 2] = _transform_point(
                frames, body, spheres[s, 0], spheres[s, 1], spheres[s, 2]
            )
        u, v, w = _transform_point(frames, body, bounds[link, 0], bounds[link, 1], bounds[link, 2])
        link_centers[link, 0], link_centers[link, 1], link_centers[link, 2] = u, v, w
        min_distance = 1.0
        for o in range(len(shapes)):
            squared = _compute_squared_box_distance(shapes, o, u, v, w)
            radius_sum = bounds[link, 3] + shapes[o, 15]
            if squared > (radius_sum + max(min_distance, margin)) ** 2 or allowed[link, o]:
                continue
            if squared > (radius_sum + margin) ** 2:
                min_distance = min(min_distance, np.sqrt(squared) - radius_sum)
                continue
            for s in range(first, end):
                x, y, z = centers[s, 0], centers[s, 1], centers[s, 2]
                radius = spheres[s, 3]
                distance = np.sqrt(_compute_squared_box_distance(shapes, o, x, y, z)) - shapes[o, 15]
                if distance - radius < margin:
                    distance, a, b, c = _compute_signed_distance(shapes, kinds, points, o, x, y, z)
                    if distance - radius < margin:
                        count = _append_contact(
                            contacts, count, (1.0 * link, 1.0 * o, distance - radius, x, y, z, a, b, c)
                        )
                min_distance = min(min_distance, distance - radius)
        distances[link] = min_distance
    return _find_self_contacts(spheres, links, bounds, pairs, self_margin, buffers, count)


@compile_kernel
def _find_self_contacts(
    spheres: Array, links: Array, bounds: Array, pairs: Array, margin: float, buffers: tuple[Array, ...], count: int
) -> int:
    _, centers, link_centers, distances, contacts = buffers
    for pair in range(len(pairs)):
        proximal, distal = pairs[pair, 0], pairs[pair, 1]
        u, v, w = link_centers[distal, 0], link_centers[distal, 1], link_centers[distal, 2]
        bound_distance = np.sqrt(
            (u - link_centers[proximal, 0]) ** 2
            + (v - link_centers[proximal, 1]) ** 2
            + (w - link_centers[proximal, 2]) ** 2
        )
        bound_distance = bound_distance - bounds[proximal, 3] - bounds[distal, 3]
        index = len(links) + pair
        distances[index] = max(bound_distance, margin)
        if bound_distance < margin:
            for s in range(links[proximal, 1], links[proximal, 2]):
                x, y, z = centers[s, 0], centers[s, 1], centers[s, 2]
                padded_radius = spheres[s, 3] + margin
                if (x - u) ** 2 + (y - v) ** 2 + (z - w) ** 2 > (padded_radius + bounds[distal, 3]) ** 2:
                    continue
                for t in range(links[distal, 1], links[distal, 2]):
                    a, b, c = centers[t, 0] - x, centers[t, 1] - y, centers[t, 2] - z
                    if a * a + b * b + c * c < (padded_radius + spheres[t, 3]) ** 2:
                        norm = np.sqrt(a * a + b * b + c * c) + 1e-12
                        distance = norm - spheres[s, 3] - spheres[t, 3]
                        distances[index] = min(distances[index], distance)
                        count = _append_contact(
                            contacts,
                            count,
                            (1.0 * distal, -1.0 - proximal, distance, x, y, z, a / norm, b / norm, c / norm),
                        )
    return count


@compile_kernel
def compute_link_distances(arm: Arm, obstacles: Obstacles, joints: Array, margin: float) -> tuple[Array, Array]:
    """Compute the distances of the configurations `joints` ``(N, n)``. They are exact up to `margin`.

    Returns:
        ``(N, L + P)`` distances of each link from the obstacles, then between the links of each pair; and ``(N, 3)``,
        the first three columns of each configuration's deepest contact.
    """
    buffers = _allocate_buffers(arm)
    distances = np.empty((len(joints), len(buffers[3])))
    deepest_contacts = np.full((len(joints), 3), margin)
    for row in range(len(joints)):
        count = _find_contacts(arm, obstacles, joints[row], margin, margin, buffers)
        if count:
            deepest_contacts[row] = buffers[4][buffers[4][:count, 2].argmin(), :3]
        distances[row] = buffers[3]
    return distances, deepest_contacts


@inline_kernel
def _compute_jacobian_column(frames: Array, is_prismatic: Array, j: int, x: float, y: float, z: float) -> Vector:
    """Return the derivative of the point's position with respect to joint `j`."""
    a, b, c = frames[j + 1, 0, 2], frames[j + 1, 1, 2], frames[j + 1, 2, 2]
    x, y, z = x - frames[j + 1, 0, 3], y - frames[j + 1, 1, 3], z - frames[j + 1, 2, 3]
    return (a, b, c) if is_prismatic[j] else (b * z - c * y, c * x - a * z, a * y - b * x)


@compile_kernel
def compute_penetration(
    arm: Arm, obstacles: Obstacles, joints: Array, margin: float, self_margin: float
) -> tuple[Array, ...]:
    """Compute half the sum of the squared violations of `margin` and `self_margin`, for `joints` ``(N, n)``.

    Returns:
        The costs ``(N,)``, their gradients ``(N, n)``, and their Gauss-Newton Hessians ``(N, n, n)``.
    """
    row_count, joint_count = joints.shape
    buffers = _allocate_buffers(arm)
    links = arm.links
    is_prismatic = arm.is_prismatic
    frames = buffers[0]
    contacts = buffers[4]
    jacobian = np.empty(joint_count)
    costs = np.zeros(row_count)
    gradients = np.zeros((row_count, joint_count))
    hessians = np.zeros((row_count, joint_count, joint_count))
    for row in range(row_count):
        for i in range(_find_contacts(arm, obstacles, joints[row], margin, self_margin, buffers)):
            is_self_contact = contacts[i, 1] < 0
            end = links[int(contacts[i, 0]), 0]
            first, depth = (links[-1 - int(contacts[i, 1]), 0], self_margin) if is_self_contact else (0, margin)
            depth -= contacts[i, 2]
            costs[row] += depth * depth / 2
            for j in range(first, end):
                x, y, z = _compute_jacobian_column(
                    frames, is_prismatic, j, contacts[i, 3], contacts[i, 4], contacts[i, 5]
                )
                jacobian[j] = x * contacts[i, 6] + y * contacts[i, 7] + z * contacts[i, 8]
                gradients[row, j] -= depth * jacobian[j]
                for k in range(first, j + 1):
                    hessians[row, k, j] = hessians[row, j, k] = hessians[row, j, k] + jacobian[j] * jacobian[k]
    return costs, gradients, hessians


@compile_kernel
def is_path_clear(
    arm: Arm,
    obstacles: Obstacles,
    path: Array,
    paddings: Array,
    endpoints: Array,
    endpoint_clearances: Array,
    clearance: float,
) -> bool:
    """Return whether every point of the polyline `path` ``(K, n)`` is collision-free, by conservative advancement.

    The required distance from obstacles is `clearance`, except near the two `endpoints` ``(2, n)``, where it rises
    from their `endpoint_clearances` ``(2,)``. Segment i must exceed its required distances by `paddings[i]`.
    """
    links = arm.links
    pairs = arm.link_pairs
    lever_arms = arm.lever_arms
    buffers = _allocate_buffers(arm)
    distances = buffers[3]
    q = np.empty(path.shape[1])
    speeds = np.zeros(len(buffers[3]))
    for segment in range(len(path) - 1):
        speeds[:] = 0
        fraction = 0.0
        padding = paddings[segment]
        for j in range(len(q)):
            delta = abs(path[segment + 1, j] - path[segment, j])
            for link in range(len(links)):
                speeds[link] += delta * (lever_arms[link, j] + CLEARANCE_RECOVERY_RATE)
            for pair in range(len(pairs)):
                speeds[len(links) + pair] += delta * lever_arms[pairs[pair, 1], j] * (j >= links[pairs[pair, 0], 0])
        while fraction <= 1:
            squared_to_start = squared_to_goal = 0.0
            for j in range(len(q)):
                q[j] = path[segment, j] + fraction * (path[segment + 1, j] - path[segment, j])
                squared_to_start = squared_to_start + (q[j] - endpoints[0, j]) ** 2
                squared_to_goal = squared_to_goal + (q[j] - endpoints[1, j]) ** 2
            required = min(
                clearance,
                endpoint_clearances[0] + CLEARANCE_RECOVERY_RATE * np.sqrt(squared_to_start),
                endpoint_clearances[1] + CLEARANCE_RECOVERY_RATE * np.sqrt(squared_to_goal),
            )
            _find_contacts(
                arm, obstacles, q, required + padding + LOOKAHEAD_DISTANCE, padding + LOOKAHEAD_DISTANCE, buffers
            )
            step = 2.0
            for index in range(len(distances)):
                slack = distances[index] - padding - required * (index < len(links))
                if slack < CONTACT_TOLERANCE:
                    return False
                step = min(step, slack / (speeds[index] + 1e-12))
            fraction += step
    return True


@compile_kernel
def solve_ik(arm: Arm, body: int, target: Array, seeds: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Run damped least squares from each of `seeds` ``(N, n)``, to move `body` to the pose `target` ``(4, 4)``.

    Returns:
        Joint values ``(N, n)`` between `lower` and `upper`, and their residual errors ``(N,)`` in meters plus radians.
    """
    joints = seeds.copy()
    errors = np.empty(len(seeds))
    joint_count = seeds.shape[1]
    frames = np.zeros((joint_count + 1, 3, 4))
    jacobian = np.zeros((6, joint_count))
    error = np.empty(6)
    for row, q in enumerate(joints):
        for _ in range(60):
            _update_frames(arm.origins, arm.is_prismatic, q, frames)
            pose = frames[body]
            trace = 0.0
            for i in range(3):
                j = (i + 1) % 3
                k = (i + 2) % 3
                error[i] = target[i, 3] - pose[i, 3]
                error[3 + i] = 0.0
                for axis in range(3):
                    error[3 + i] += (pose[j, axis] * target[k, axis] - pose[k, axis] * target[j, axis]) / 2
                    trace += pose[i, axis] * target[i, axis]
            sine = np.sqrt(error[3] ** 2 + error[4] ** 2 + error[5] ** 2) + 1e-12
            angle = np.arctan2(sine, (trace - 1) / 2)
            errors[row] = np.sqrt(error[0] ** 2 + error[1] ** 2 + error[2] ** 2) + angle
            if errors[row] < 1e-6:
                break
            error[3:] *= 0.3 * angle / sine
            for j in range(body):
                jacobian[0, j], jacobian[1, j], jacobian[2, j] = _compute_jacobian_column(
                    frames, arm.is_prismatic, j, pose[0, 3], pose[1, 3], pose[2, 3]
                )
                descent = 0.0
                for i in range(3):
                    jacobian[3 + i, j] = 0.3 * frames[j + 1, i, 2] * (not arm.is_prismatic[j])
                    descent += jacobian[i, j] * error[i] + jacobian[3 + i, j] * error[3 + i]
                if (q[j] <= lower[j] and descent < 0) or (q[j] >= upper[j] and descent > 0):
                    jacobian[:, j] = 0
            damping = (0.05 * (error @ error) + 1e-6) * np.eye(6)
            q[:] = np.minimum(
                np.maximum(q + np.linalg.solve(jacobian @ jacobian.T + damping, error) @ jacobian, lower), upper
            )
    return joints, errors
