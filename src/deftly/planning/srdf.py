"""Reads planning groups and disabled collision pairs from SRDF."""

from pathlib import Path
from xml.etree.ElementTree import Element

from deftly.errors import require, require_choice
from deftly.planning.joints import Joint, find_chain
from deftly.planning.robot_xml import Schema, get_attribute, read_robot_xml, validate_element

MAX_JOINTS = 16
SCHEMA: Schema = {
    "robot": (
        "name",
        "group* passive_joint* virtual_joint* disable_collisions* enable_collisions* disable_default_collisions* "
        "group_state* end_effector*",
    ),
    "robot/group": ("name", "chain* joint* link* group* passive_joint*"),
    "chain": ("base_link tip_link", ""),
    "virtual_joint": ("name type parent_frame child_link", ""),
    "disable_default_collisions": ("link reason", ""),
    **dict.fromkeys(("joint", "link", "group", "passive_joint"), ("name", "")),
    **dict.fromkeys(("disable_collisions", "enable_collisions"), ("link1 link2 reason", "")),
}
"""Tags without an entry only define names, which a request has no field to refer to."""


def find_srdf(urdf: Path, robot_name: str | None) -> Path | None:
    """Return the SRDF in the directory of `urdf` that matches its file name, or else `robot_name`."""
    paths = sorted(urdf.parent.glob("*.srdf"))
    matches = (
        [path for path in paths if path.stem == urdf.stem]
        or [path for path in paths if urdf.stem.startswith(path.stem)]
        or [path for path in paths if read_robot_xml(path).get("name") == robot_name]
    )
    require(len(matches) <= 1, f"Several SRDF files in the directory of {urdf} match it. Select one with --srdf.")
    return matches[0] if matches else None


class Srdf:
    """The semantics of the tree of `joints`, parents first, with the root link `base`. Empty if `path` is None."""

    def __init__(self, path: Path | None, joints: list[Joint], base: str) -> None:
        self.path = path
        self.joints = joints
        self.base = base
        self.links = [base, *(joint.child for joint in joints)]
        self.root = read_robot_xml(path) if path else Element("robot")
        validate_element(self.root, SCHEMA, f"{path}:")
        self.groups: dict[str, Element] = {}
        for element in self.root.findall("group"):
            name = get_attribute(element, "name")
            require(name not in self.groups, f"{path} defines the group {name!r} twice.")
            self.groups[name] = element
        default_links = {get_attribute(element, "link") for element in self.root.findall("disable_default_collisions")}
        default_pairs = {frozenset((link, other)) for link in default_links for other in self.links}
        self.disabled_pairs = default_pairs - self._read_pairs("enable_collisions")
        self.disabled_pairs |= self._read_pairs("disable_collisions")

    def _read_pairs(self, tag: str) -> set[frozenset[str]]:
        return {
            frozenset((get_attribute(element, "link1"), get_attribute(element, "link2")))
            for element in self.root.findall(tag)
        }

    def resolve_arm(self, group: str | None) -> tuple[str, list[Joint]]:
        """Return the tip link and the active joints, root first, of `group`: by default, the first that has any.

        Raises:
            InputError: The group is unknown, refers to unknown names, or is not one serial chain.
        """
        passive = {get_attribute(element, "name") for element in self.root.iter("passive_joint")}
        active = [joint for joint in self.joints if joint.kind != "fixed" and joint.name not in passive]
        if group is None:
            group = next((name for name in self.groups if self._collect_members(name) & set(active)), None)
        if group is None:
            tip = self._find_default_tip()
            arm = [joint for joint in find_chain(self.joints, tip) if joint in active]
        else:
            members = self._collect_members(group)
            arm = [joint for joint in active if joint in members]
            tips = [get_attribute(chain, "tip_link") for chain in self.groups[group].findall("chain")]
            tips += [joint.child for joint in reversed(self.joints) if joint in members]
            tips = [link for link in tips if set(arm) <= set(find_chain(self.joints, link))]
            require(tips, f"The group {group!r} is not one serial chain of joints. Choose another with --group.")
            tip = tips[0]
        require(
            1 <= len(arm) <= MAX_JOINTS, f"The arm up to {tip} has {len(arm)} joints; it must have 1 to {MAX_JOINTS}."
        )
        return tip, arm

    def _collect_members(self, group: str) -> set[Joint]:
        """Return the joints of `group` and of its subgroups, fixed and passive ones included."""
        members: set[Joint] = set()
        names = [group]
        for name in names:
            require_choice("group", name, self.groups)
            for element in self.groups[name]:
                if element.tag == "group" and get_attribute(element, "name") not in names:
                    names.append(get_attribute(element, "name"))
                elif element.tag in ("chain", "joint", "link"):
                    members.update(self._resolve_member(element, name))
        return members

    def _resolve_member(self, element: Element, group: str) -> list[Joint]:
        """Return the joints that a ``<chain>``, ``<joint>`` or ``<link>`` adds to `group`."""
        if element.tag == "chain":
            tip = get_attribute(element, "tip_link")
            require_choice(f"tip_link in the group {group!r}:", tip, self.links)
            chain = find_chain(self.joints, tip)
            base = element.get("base_link", self.base)
            require_choice(f"base_link in the group {group!r}:", base, self.links)
            base_chain = find_chain(self.joints, base)
            require(
                all(joint.kind == "fixed" or joint in chain for joint in base_chain),
                f"In the group {group!r}, base_link {base!r} is not an ancestor of tip_link {tip!r}.",
            )
            return [joint for joint in chain if joint not in base_chain]
        name = get_attribute(element, "name")
        if element.tag == "link":
            require_choice(f"link in the group {group!r}:", name, self.links)
            return [joint for joint in self.joints if joint.child == name]
        virtual_types = {joint.get("name", ""): joint.get("type") for joint in self.root.findall("virtual_joint")}
        require_choice(f"joint in the group {group!r}:", name, [*(joint.name for joint in self.joints), *virtual_types])
        require(
            virtual_types.get(name, "fixed") == "fixed",
            f"The group {group!r} has the {virtual_types.get(name)} virtual joint {name!r}. The base cannot move.",
        )
        return [joint for joint in self.joints if joint.name == name]

    def _find_default_tip(self) -> str:
        """Descend until the movable joints branch, as fingers do, or to the end of an unbranched chain of links."""
        movable = {joint.child for joint in self.joints if joint.kind != "fixed"}
        for joint in reversed(self.joints):
            if joint.child in movable:
                movable.add(joint.parent)
        link = self.base
        while True:
            children = [joint.child for joint in self.joints if joint.parent == link]
            candidates = [child for child in children if child in movable] or children
            if len(candidates) != 1:
                return link
            link = candidates[0]
