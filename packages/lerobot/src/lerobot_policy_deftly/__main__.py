"""Writes the directory that LeRobot's commands take as --policy.path."""

import argparse
import shutil
import tempfile
from pathlib import Path

from lerobot.configs import FeatureType, PolicyFeature

from deftly_runtime.errors import DeftlyError, require, require_choice
from lerobot_policy_deftly import DeftlyConfig
from lerobot_policy_deftly.modeling_deftly import load_unguarded_policy
from lerobot_policy_deftly.processor_deftly import make_deftly_pre_post_processors


def write_policy_directory(source: str, output_directory: Path, keys: dict[str, str]) -> None:
    require(not output_directory.exists(), f"{output_directory} exists. Choose another directory.")
    spec = load_unguarded_policy(source).spec
    # Datasets that deftly writes store these short names under LeRobot's keys.
    cameras = [name for name, modality in spec.modalities.items() if modality.kind == "image" and "." not in name]
    default_keys = {name: f"observation.images.{name}" for name in cameras} | {"state": "observation.state"}
    keys = {name: key for name, key in default_keys.items() if name in spec.observations} | keys
    config = DeftlyConfig(keys=keys)
    for name in keys:
        require_choice("observation", name, spec.observations)
    for name, shape in spec.observations.items():
        kind = spec.modalities[name].kind if name in spec.modalities else None
        if kind != "text":
            feature = (FeatureType.VISUAL, (3, *shape[:2])) if kind == "image" else (FeatureType.STATE, shape)
            config.input_features[keys.get(name, name)] = PolicyFeature(*feature)
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, (len(spec.actions),))}
    config.action_feature_names = [dim.name for dim in spec.actions]
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        directory = Path(temporary_directory) / "policy"
        directory.mkdir()
        if "://" in source:
            config.source = source
        else:
            shutil.copyfile(Path(source).expanduser(), directory / config.source)
        for component in (config, *make_deftly_pre_post_processors(config)):
            component.save_pretrained(directory)
        directory.rename(output_directory)


parser = argparse.ArgumentParser("python -m lerobot_policy_deftly", description=__doc__)
parser.add_argument("source", help="a file from deftly export, or the ws:// address of deftly serve")
parser.add_argument("out", type=Path, help="the directory to create")
parser.add_argument(
    "--keys", nargs="+", default=[], metavar="DEFTLY_KEY=LEROBOT_KEY", help="such as img=observation.image"
)
args = parser.parse_args()
try:
    write_policy_directory(args.source, args.out, dict(pair.partition("=")[::2] for pair in args.keys))
except (DeftlyError, OSError) as error:
    parser.exit(2, f"Error: {error}\n")
