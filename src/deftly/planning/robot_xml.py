"""Parses URDF and SRDF files, and refuses by name every element or attribute that their schemas do not list."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from deftly.errors import InputError, require

MAX_BYTES = 20_000_000
Schema = Mapping[str, tuple[str, str]]
"""For each tag: its attributes and its child tags, separated by spaces. A child that may repeat ends with ``*``.

A key of the form ``parent/tag`` takes precedence. The content of a child tag with no entry is not validated.
"""


def read_robot_xml(path: Path) -> Element:
    """Return the ``<robot>`` element of the file at `path`."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 10**6} MB.")
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None
    require(root.tag == "robot", f"{path} does not describe a robot: its root element is <{root.tag}>.")
    require(
        not any("xacro}" in element.tag for element in root.iter()),
        f"{path} is a xacro file. Expand it with xacro first.",
    )
    return root


def get_attribute(element: Element | None, key: str) -> str:
    if element is None or key not in element.attrib:
        raise InputError(
            f"The robot description lacks the attribute {key!r}" + ("." if element is None else f" in <{element.tag}>.")
        )
    return element.attrib[key]


def validate_element(element: Element, schema: Schema, location: str, parent_tag: str = "") -> None:
    """Raise `InputError` if `element` or a descendant violates `schema`. XML namespaces mark other tools' data."""
    entry = schema.get(f"{parent_tag}/{element.tag}") or schema.get(element.tag)
    if entry is None:
        return
    attributes, children = (names.split() for names in entry)
    location += f" <{element.tag} name={element.get('name')!r}>" if "name" in element.attrib else f" <{element.tag}>"
    for name in element.attrib:
        require(
            name in attributes or name.startswith("{"),
            f"{location} has the unsupported attribute {name!r}. Supported: {', '.join(attributes) or 'none'}.",
        )
    for tag, count in Counter(child.tag for child in element).items():
        if not tag.startswith("{") and f"{tag}*" not in children:
            supported = ", ".join(children).replace("*", "") or "none"
            require(tag in children, f"{location} has the unsupported element <{tag}>. Supported: {supported}.")
            require(count == 1, f"{location} has {count} <{tag}> elements; at most one is allowed.")
    for child in element:
        validate_element(child, schema, location, element.tag)
