"""Writes a URDF of Franka's Panda from the manufacturer's published dimensions, with approximate collision spheres."""

import numpy as np

HALF_PI = np.pi / 2
# Each joint's origin in its parent link in meters, then its roll, lower limit and upper limit in radians.
JOINTS = [
    ((0, 0, 0.333), 0, -2.8973, 2.8973),
    ((0, 0, 0), -HALF_PI, -1.7628, 1.7628),
    ((0, -0.316, 0), HALF_PI, -2.8973, 2.8973),
    ((0.0825, 0, 0), HALF_PI, -3.0718, -0.0698),
    ((-0.0825, 0.384, 0), -HALF_PI, -2.8973, 2.8973),
    ((0, 0, 0), HALF_PI, -0.0175, 3.7525),
    ((0.088, 0, 0), HALF_PI, -2.8973, 2.8973),
]
READY = np.array([0, -0.785, 0, -2.356, 0, 1.571, 0.785])


def format_collision(geometry, xyz=(0, 0, 0)):
    return f'<collision><origin xyz="{" ".join(map(str, xyz))}"/><geometry><{geometry}/></geometry></collision>'


def format_joint(name, joint_type, parent, child, xyz, rpy="0 0 0", axis="0 0 1", low=-3, high=3, more=""):
    return f"""<joint name="{name}" type="{joint_type}"><parent link="{parent}"/><child link="{child}"/>{more}
      <origin xyz="{" ".join(map(str, xyz))}" rpy="{rpy}"/><axis xyz="{axis}"/>
      <limit lower="{low}" upper="{high}" velocity="2" effort="9"/></joint>"""


def write_urdf(directory):
    """Write panda.urdf in `directory`, and return its path."""
    elements = ['<link name="link0"/>']
    for index, (xyz, roll, low, high) in enumerate(JOINTS, 1):
        next_origin = JOINTS[index][0] if index < 7 else (0, 0, 0.07)
        centers = np.linspace(0, next_origin, 6)[:-1] if any(next_origin) else []
        spheres = [format_collision('sphere radius="0.04"', center) for center in centers]
        link = f"link{index}"
        elements.append(f'<link name="{link}">{"".join(spheres)}</link>')
        elements.append(
            format_joint(f"joint{index}", "revolute", f"link{index - 1}", link, xyz, f"{roll} 0 0", low=low, high=high)
        )
    palm = [format_collision('sphere radius="0.03"', (0, y, 0.035)) for y in np.linspace(-0.075, 0.075, 6)]
    fingers = [
        format_collision('sphere radius="0.008"', (0, y, z)) for y in (-0.048, 0.048) for z in (0.075, 0.09, 0.104)
    ]
    elements.append(f'<link name="panda_hand">{"".join(palm + fingers)}</link>')
    elements.append(format_joint("flange", "fixed", "link7", "panda_hand", (0, 0, 0.107), f"0 0 {-np.pi / 4}"))
    (directory / "panda.urdf").write_text(f'<robot name="panda">{"".join(elements)}</robot>')
    return directory / "panda.urdf"
