"""The top level of run.json, and the comparison of two runs' inputs. Needs no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from deftly.errors import require

FORMAT_VERSION = 2
MANIFEST_KEYS = {"version", "kind", "config", "model"}
FINGERPRINT = "fingerprint"
"""In `config`, the part of the data's identity that release 0.1.0 did not store. It is compared only if stored."""
DATA_OPTIONS = "data_options"
"""In the `config` of a derived run, how its source selected the data. The source's digest implies it."""


def validate_manifest(manifest: Any, path: Path) -> dict[str, Any]:
    """Return `manifest`. Raises `InputError` unless it has exactly the keys of the current version."""
    require(isinstance(manifest, dict) and "version" in manifest, f"{path} does not describe a deftly run.")
    require(
        manifest["version"] == FORMAT_VERSION,
        f"{path.parent} has format version {manifest['version']}; this deftly reads up to {FORMAT_VERSION}. "
        "Upgrade deftly.",
    )
    require(
        set(manifest) >= MANIFEST_KEYS and isinstance(manifest["config"], dict),
        f"{path} does not describe a deftly run.",
    )
    unknown_keys = ", ".join(sorted(set(manifest) - MANIFEST_KEYS))
    require(not unknown_keys, f"{path} has the unknown key {unknown_keys}. Remove it, or upgrade deftly.")
    return manifest


def to_json_value(value: Any) -> Any:
    """Convert dataclasses and tuples to the dicts and lists that reading them back from JSON gives."""
    return json.loads(msgspec.json.encode(value))


def find_differences(stored: dict[str, Any], requested: dict[str, Any]) -> Iterator[str]:
    """Yield a description of each value in which two configs differ. A key that is not stored counts as unset."""
    for key in stored | requested:
        if key == DATA_OPTIONS or (key == FINGERPRINT and key not in stored):
            continue
        stored_value = stored.get(key)
        requested_value = requested.get(key)
        if isinstance(requested_value, dict) and isinstance(stored_value, dict | None):
            yield from find_differences(stored_value or {}, requested_value)
        elif stored_value != requested_value and (key in stored or requested_value not in ([], 0)):
            yield f"{key} was {stored_value}, now {requested_value}"
