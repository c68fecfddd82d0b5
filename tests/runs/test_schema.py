"""The stored schema of a policy, and manifests that do not follow it."""

import json
import shutil
from dataclasses import dataclass, fields

import pytest

import deftly
from deftly.policies.schema import POLICY_SCHEMA
from deftly.runs.records import Schema


def test_schema_lists_every_field():
    for record_class in POLICY_SCHEMA.records:
        names = {field.name for field in fields(record_class) if field.compare}
        assert set(POLICY_SCHEMA.get_fields(record_class).values()) == names


def test_stored_key_is_independent_of_the_field_name():
    @dataclass(frozen=True)
    class Renamed:
        new_name: int

    schema = Schema({Renamed: "stored_name=new_name"}, {})
    assert schema.encode(Renamed(3)) == {"stored_name": 3}
    assert schema.decode({"stored_name": 3}, Renamed, "record") == Renamed(3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "format version 3.*Upgrade deftly"),
        (lambda manifest: manifest["model"]["policy"].update(type="os.system"), "unknown type 'os.system'"),
        (
            lambda manifest: manifest["model"]["policy"]["network"].update(heads=4),
            r"policy\.network: unknown key `heads`",
        ),
        (
            lambda manifest: manifest["model"]["policy"]["horizons"].update(n_obs="2"),
            r"horizons\.n_obs: Expected `int`",
        ),
        (lambda manifest: manifest["model"]["policy"].pop("sampling"), "sampling"),
        (lambda manifest: manifest["model"]["policy"]["network"].update(backbone="os.system"), "Unknown backbone"),
        (lambda manifest: manifest.update(version=1), "does not describe a deftly run"),
    ],
)
def test_invalid_manifest_is_refused_with_its_cause(reach_run, tmp_path, edit, message):
    run = shutil.copytree(reach_run, tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    edit(manifest)
    (run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(deftly.InputError, match=message):
        deftly.load(run, compiled=False)
