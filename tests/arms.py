"""A small robot with every joint type and collision primitive, as URDF."""

from panda import format_collision, format_joint


def write_hobby_urdf(directory):
    """Write a five-joint arm on a rail, with oblique axes and two coupled fingers. Return the path of the URDF."""
    box = 'box size="0.04 0.04 0.2"'
    cylinder = 'cylinder radius="0.02" length="0.16"'
    links = {"rail": "", "cart": "", "turret": format_collision('sphere radius="0.04"', (0, 0, 0.05))}
    links |= {"upper": format_collision(box, (0, 0, 0.12)), "fore": format_collision(cylinder, (0, 0, 0.1))}
    links |= {name: format_collision('sphere radius="0.015"', (0, 0, 0.03)) for name in ("palm", "left", "right")}
    joints = [
        format_joint("slide", "prismatic", "rail", "cart", (0, 0, 0), axis="1 0 0", low=-0.1, high=0.1),
        format_joint("pan", "continuous", "cart", "turret", (0, 0, 0.05), axis="0 0 -1"),
        format_joint("lift", "revolute", "turret", "upper", (0.01, 0, 0.08), "0.1 0.2 0.3", "0 1 0", -1.6, 1.6),
        format_joint("elbow", "revolute", "upper", "fore", (0, 0, 0.24), axis="0 1 0", low=-2.3, high=2.3),
        format_joint("wrist", "revolute", "fore", "palm", (0, 0, 0.2), axis="0.6 0.8 0", low=-1.5, high=1.5),
        format_joint("finger", "prismatic", "palm", "left", (0, 0, 0.03), axis="0 1 0", low=0, high=0.04),
        format_joint(
            "mimic_finger",
            "prismatic",
            "palm",
            "right",
            (0, 0, 0.03),
            axis="0 -1 0",
            low=0,
            high=0.04,
            more='<mimic joint="finger"/>',
        ),
    ]
    inertia = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    text = "".join(f'<link name="{name}">{inertia}{shapes}</link>' for name, shapes in links.items()) + "".join(joints)
    (directory / "hobby.urdf").write_text(f'<robot name="hobby">{text}</robot>')
    return directory / "hobby.urdf"
