"""Reads a robot from URDF."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from scipy.spatial.transform import Rotation

from deftly.errors import InputError, require, require_choice
from deftly.files import StrPath
from deftly.geometry.mesh_io import read_mesh
from deftly.planning import scenes
from deftly.planning.joints import Joint
from deftly.planning.limits import LimitsFile, read_limits
from deftly.planning.robot import Robot
from deftly.planning.robot_xml import Schema, get_attribute, read_robot_xml, validate_element
from deftly.planning.spheres import fit_spheres
from deftly.planning.srdf import Srdf, find_srdf
from deftly.specs import Array

JOINT_KINDS = ("revolute", "continuous", "prismatic", "fixed")
SCHEMA: Schema = {
    "robot": ("name version path", "link* joint* material* transmission* gazebo* ros2_control* mujoco* sensor*"),
    "link": ("name type", "collision* visual* inertial* contact* material* origin"),
    "collision": ("name group", "origin geometry material* contact_coefficients"),
    "geometry": ("", "sphere box cylinder mesh"),
    "sphere": ("radius", ""),
    "box": ("size", ""),
    "cylinder": ("radius length", ""),
    "mesh": ("filename scale", ""),
    "origin": ("xyz rpy", ""),
    "joint": (
        "name type dont_collapse",
        "parent child origin axis limit mimic safety_controller dynamics* calibration*",
    ),
    "parent": ("link", ""),
    "child": ("link", ""),
    "axis": ("xyz", ""),
    "limit": ("lower upper velocity acceleration effort", ""),
    "mimic": ("joint multiplier offset", ""),
    "safety_controller": ("soft_lower_limit soft_upper_limit k_position k_velocity", ""),
}
"""Tags without an entry describe appearance, dynamics or drivers, on which a kinematic plan does not depend."""
ACCELERATION_ATTRIBUTES = ("acceleration", "{http://drake.mit.edu}acceleration")


def load_robot(
    urdf: StrPath, srdf: StrPath | None = None, group: str | None = None, limits: StrPath | None = None
) -> Robot:
    """Load a robot's kinematics, limits and collision geometry. Boxes, cylinders and meshes become spheres.

    Args:
        urdf: The URDF file.
        srdf: The SRDF file. Default: the matching one in the directory of `urdf`, if there is one.
        group: The SRDF group whose joints plans move. Default: the first.
        limits: MoveIt's joint_limits.yaml, for the acceleration limits that URDF lacks.

    Returns:
        The robot, for `Planner` and `train_planner`.

    Raises:
        InputError: A file is malformed or has an unsupported field, or `group` is not one serial chain.
    """
    path = Path(urdf).expanduser()
    root = read_robot_xml(path)
    validate_element(root, SCHEMA, f"{path}:")
    for tag in ("link", "joint"):
        for name, count in Counter(get_attribute(element, "name") for element in root.findall(tag)).items():
            require(count == 1, f"{path} has {count} <{tag}> elements named {name!r}.")
    for link in root.findall("link"):
        require(
            np.allclose(_parse_origin(link), np.eye(4)),
            f"The link {link.get('name')} has its own <origin>. Move it into the <collision> or the <joint>.",
        )
    limits_file = read_limits(limits) if limits else LimitsFile()
    joints = [
        _parse_joint(element, limits_file.joints.get(element.get("name", ""), {})) for element in root.findall("joint")
    ]
    joint_names = [joint.name for joint in joints]
    for name in limits_file.joints:
        require_choice(f"joint in {limits}", name, joint_names)
    for joint in joints:
        if joint.mimic and joint.kind != "fixed":
            require_choice(f"joint in the <mimic> of {joint.name}", joint.mimic[0], joint_names)
            leader = joints[joint_names.index(joint.mimic[0])]
            require(not leader.mimic, f"{joint.name} mimics {leader.name}, itself a mimic joint. Name its leader.")
    spheres = {
        get_attribute(link, "name"): np.concatenate(
            [np.zeros((0, 4)), *(_parse_collision(element, link, path) for element in link.findall("collision"))]
        )
        for link in root.findall("link")
    }
    require(any(map(len, spheres.values())), f"{path} has no collision geometry, so no plan could be checked.")
    parents = {joint.child: joint for joint in joints}
    bases = [name for name in spheres if name not in parents]
    ordered = [joint for joint in joints if joint.parent in bases]
    for joint in ordered:
        ordered += [
            successor for successor in joints if successor.parent == joint.child and len(ordered) <= len(joints)
        ]
    is_tree = len(bases) == 1 and len(ordered) == len(joints) == len(parents) and set(parents) <= set(spheres)
    require(is_tree, f"The links of {path} do not form one tree. Its roots are {', '.join(bases) or 'missing'}.")
    srdf_path = Path(srdf).expanduser() if srdf else find_srdf(path, root.get("name"))
    return Robot(root.get("name"), ordered, spheres, Srdf(srdf_path, ordered, bases[0]), group, limits_file.scaling)


def _parse_attribute(element: Element | None, key: str, *default: float) -> Array:
    """Return the numbers in the attribute `key`, or `default`, whose length they must have."""
    if element is None or key not in element.attrib:
        return np.array(default, float)
    return scenes.parse_numbers(element.attrib[key].split(), len(default), f"{key!r} in <{element.tag}>")


def _parse_origin(element: Element) -> Array:
    origin = element.find("origin")
    position = _parse_attribute(origin, "xyz", 0, 0, 0)
    return scenes.build_pose(position, Rotation.from_euler("xyz", _parse_attribute(origin, "rpy", 0, 0, 0)).as_quat())


def _parse_joint(element: Element, overrides: dict[str, float]) -> Joint:
    """Parse a ``<joint>``. `overrides` are its entries in the limits file."""
    name = get_attribute(element, "name")
    kind = get_attribute(element, "type")
    limit = element.find("limit")
    mimic = element.find("mimic")
    safety_controller = element.find("safety_controller")
    require(
        kind in JOINT_KINDS, f"The joint {name} has the unsupported type {kind!r}. Supported: {', '.join(JOINT_KINDS)}."
    )
    axis = _parse_attribute(element.find("axis"), "xyz", 1, 0, 0)
    urdf_limits = (
        np.array([-np.inf, np.inf])
        if kind == "continuous"
        else np.r_[_parse_attribute(limit, "lower", 0), _parse_attribute(limit, "upper", 0)]
    )
    hard_limits = np.clip([overrides.get("min_position", -np.inf), overrides.get("max_position", np.inf)], *urdf_limits)
    require(
        kind == "fixed" or (axis.any() and hard_limits[0] <= hard_limits[1]),
        f"The joint {name} has a zero axis, or a lower limit above its upper limit.",
    )
    soft_limits = np.r_[
        _parse_attribute(safety_controller, "soft_lower_limit", -2 * np.pi),
        _parse_attribute(safety_controller, "soft_upper_limit", 2 * np.pi),
    ]
    accelerations = [_parse_attribute(limit, key, np.inf)[0] for key in ACCELERATION_ATTRIBUTES]
    acceleration = min(overrides.get("max_acceleration", min(accelerations)), overrides.get("max_deceleration", np.inf))
    require(acceleration > 0, f"The acceleration limit of the joint {name} must be positive, not {acceleration}.")
    return Joint(
        name,
        kind,
        get_attribute(element.find("parent"), "link"),
        get_attribute(element.find("child"), "link"),
        _parse_origin(element),
        axis / (np.linalg.norm(axis) or 1),
        hard_limits,
        np.clip(soft_limits, *hard_limits),
        overrides.get("max_velocity", _parse_attribute(limit, "velocity", 0)[0]),
        acceleration if acceleration < np.inf else None,
        None
        if mimic is None
        else (
            get_attribute(mimic, "joint"),
            _parse_attribute(mimic, "multiplier", 1)[0],
            _parse_attribute(mimic, "offset", 0)[0],
        ),
    )


def _parse_collision(collision: Element, link: Element, urdf: Path) -> Array:
    """Return the ``(S, 4)`` spheres that cover a ``<collision>``, in the frame of `link`."""
    name = get_attribute(link, "name")
    shape = next(collision.iterfind("geometry/*"), Element("none"))
    shape_count = len(collision.findall("geometry/*"))
    require(shape_count <= 1, f"A <geometry> of {name} has {shape_count} shapes. Give each its own <collision>.")
    radius = _parse_attribute(shape, "radius", 0)[0]
    match shape.tag:
        case "sphere":
            spheres = scenes.sphere(name, radius).spheres
        case "box":
            spheres = scenes.box(name, _parse_attribute(shape, "size", 0, 0, 0)).spheres
        case "cylinder":
            spheres = scenes.cylinder(name, _parse_attribute(shape, "length", 0)[0], radius).spheres
        case "mesh":
            mesh = read_mesh(_resolve_mesh_path(get_attribute(shape, "filename"), urdf))
            points = mesh.vertices * _parse_attribute(shape, "scale", 1, 1, 1)
            require(
                np.ptp(points, axis=0).max() < 5,
                f"The mesh of {name} spans 5 units or more, so it is not in meters. Set its scale in the URDF.",
            )
            spheres = fit_spheres(points)
        case tag:
            raise InputError(f"The link {name} has the unsupported collision shape {tag!r}.")
    return np.c_[scenes.transform_points(_parse_origin(collision), spheres[:, :3]), spheres[:, 3]]


def _resolve_mesh_path(uri: str, urdf: Path) -> Path:
    """Find a mesh file. A package may be the directory of `urdf`, one of its ancestors, or a child of those."""
    path = Path(uri.removeprefix("file://").removeprefix("package://"))
    suffixes = [path, Path(*path.parts[1:])] if uri.startswith("package://") else [path]
    for candidate in (directory / suffix for directory in list(urdf.resolve().parents)[:4] for suffix in suffixes):
        if candidate.is_file():
            return candidate
    raise InputError(f"The mesh {uri} was not found from {urdf.parent}.")
