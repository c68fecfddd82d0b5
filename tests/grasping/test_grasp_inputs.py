"""Voxel keys, camera files, depth scales and masks; and the output files of commands that return no result."""

import itertools
import json

import numpy as np
import pytest

import deftly
from deftly.cli.commands import parse_command
from deftly.cli.main import run
from deftly.errors import DeftlyError, InputError
from deftly.grasping.clouds import compute_voxels
from deftly.grasping.inputs import load_observation
from deftly.reports.outputs import replace_outputs

CAMERA = {"fx": 60.0, "fy": 60.0, "cx": 32.0, "cy": 24.0}
CAMERA_MATRIX = [60, 0, 32, 0, 60, 24, 0, 0, 1]
DEPTH = np.full((48, 64), 4000, np.uint16)


@pytest.mark.parametrize("outlier", [100.0, 2.0**21, 2.0**40, 1e30])
def test_each_occupied_cell_is_one_voxel(outlier):
    centers = np.array([*itertools.product(np.arange(-7.5, 8), repeat=3), [outlier] * 3, [-outlier] * 3])
    means, voxel_indices = compute_voxels(np.concatenate([centers, centers]), 1.0)
    assert len(means) == len(centers)
    np.testing.assert_array_equal(means[voxel_indices[: len(centers)]], centers)


def test_voxel_prefix_is_a_uniform_sample():
    means = compute_voxels(np.array(list(itertools.product(np.arange(-7.5, 8), repeat=3))), 1.0)[0]
    assert np.bincount((means[:256] > 0) @ [1, 2, 4], minlength=8).min() > 16


@pytest.mark.parametrize(
    ("fields", "depth", "options", "expected"),
    [
        ({}, DEPTH, {}, 4),
        ({}, DEPTH, {"depth_scale": 0.00025}, 1),
        ({"depth_scale": 0.0001}, DEPTH, {}, 0.4),
        ({"depth_scale": 0.1}, DEPTH, {}, 0.4),
        ({"depth_scale": 1.0}, DEPTH, {"units": "mm"}, 4),
        ({"depth_scale": 5000}, DEPTH, {}, 0.8),
        ({"depth_scale": 0.01}, DEPTH, {"depth_scale": 1e-5}, 0.04),
        ({"depth_scale": 0.001}, DEPTH / 2000, {"depth_scale": 1}, 2),
        ({"width": 64, "height": 48, "model": "distortion.brown_conrady", "coeffs": [0.0] * 5}, DEPTH, {}, 4),
        ({"k": CAMERA_MATRIX, "d": [], "r": np.eye(3), "binning_x": 0, "roi": {"width": 0}}, DEPTH, {}, 4),
    ],
)
def test_depth_is_scaled_to_meters(fields, depth, options, expected):
    points = load_observation(depth, CAMERA | fields, None, None, **{"units": None} | options).points
    np.testing.assert_allclose(points[:, 2], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"width": 60}, {}, "width is 60"),
        ({"img_height": 50}, {}, "height is 50"),
        ({"depth_scale": 0.01}, {}, "ambiguous"),
        ({"depth_scale": 0}, {}, "positive"),
        ({"depth_scale": 0.0001}, {"units": "mm"}, "contradicts"),
        ({"depth_scale": 0.0001}, {"depth_scale": 0.001}, "contradicts"),
        ({"depthscale": 0.0001}, {}, "'depthscale'"),
        ({"coeffs": [0.1, 0, 0, 0, 0]}, {}, "'coeffs'"),
        ({"k1": -0.2}, {}, "'k1'"),
        ({"distortion_model": "equidistant"}, {}, "equidistant"),
        ({"ppx": 30}, {}, "different values for cx"),
        ({"K": [60, 1, *CAMERA_MATRIX[2:]]}, {}, "skew"),
        ({"K": [70, *CAMERA_MATRIX[1:]]}, {}, "fx differs"),
        ({"P": [50, 0, 32, 0, 0, 50, 24, 0, 0, 0, 1, 0]}, {}, "rectified"),
        ({"binning_x": 2}, {}, "binning_x"),
        ({"roi": {"x_offset": 4}}, {}, "x_offset"),
        ({}, {"depth_scale": 1000}, "meters per depth value"),
        ({}, {"depth_scale": 0.001, "units": "mm"}, "not both"),
        ({}, {"mask": np.full(DEPTH.shape, 0.5)}, "integers"),
        ({}, {"mask": np.tile([256, 0, 0], (*DEPTH.shape, 1))}, "8 bits"),
    ],
)
def test_unsupported_camera_input_is_rejected(fields, options, message):
    for function in (deftly.grasp, deftly.reconstruct):
        with pytest.raises(InputError, match=message):
            function(DEPTH, intrinsics=CAMERA | fields, **options)


def test_scale_of_float_depth_must_be_explicit():
    with pytest.raises(InputError, match="--depth-scale"):
        deftly.grasp(DEPTH / 1000, intrinsics=CAMERA | {"depth_scale": 0.001})


@pytest.mark.parametrize(("command", "out", "key"), [("grasp", "", "poses"), ("reconstruct", "whole.ply", "objects")])
def test_empty_scene_is_an_error_that_deletes_only_previous_outputs(tmp_path, command, out, key):
    np.save(tmp_path / "depth.npy", DEPTH)
    for name in ["grasps.txt", *([out] if out else ["grasps.json", "grasps.png", "grasps.html"])]:
        (tmp_path / name).touch()
    arguments = [str(tmp_path / "depth.npy"), "--intrinsics", "60,60,32,24", "--depth-scale", "0.0001"]
    arguments += ["--out", str(tmp_path / out)]
    with pytest.raises(DeftlyError, match="No object was found") as error:
        parse_command(command, "", arguments)()
    assert len(json.loads(json.dumps(error.value.result))[key]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["depth.npy", "grasps.txt"]
    assert run([command, *arguments]) == 1


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("grasp missing.pcd --out .", "grasps.json"),
        ("reconstruct missing.pcd --out whole.npz", "whole.npz"),
        ("arrange missing.json --prompt row --out .", "arrangement.json"),
        ("plan --robot missing --scene missing --request missing --out .", "plan.html"),
    ],
)
def test_rejected_input_deletes_previous_output(tmp_path, monkeypatch, arguments, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    assert run(arguments.split()) == 2
    assert list(tmp_path.iterdir()) == []


def test_input_with_an_output_name_is_not_deleted(tmp_path, capsys):
    (scene := tmp_path / "arrangement.json").write_text("{}")
    assert run(["arrange", str(scene), "--prompt", "row", "--out", str(tmp_path)]) == 2
    assert "is an input" in capsys.readouterr().err
    assert scene.read_text() == "{}"


def test_failure_after_a_write_deletes_the_output(tmp_path):
    with pytest.raises(OSError, match="disk full"), replace_outputs([tmp_path / "plan.json"], ["long prompt" * 100]):
        (tmp_path / "plan.json").touch()
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == []
