"""`deftly grasp` on files and tabletop scenes."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

import deftly
from browser import render_page_text
from deftly.cli.main import run
from deftly.errors import InputError
from deftly.grasping.gripper import PANDA

INTRINSICS = (300.0, 300.0, 159.5, 119.5)
POINTS = trimesh.creation.box([0.04, 0.12, 0.05]).sample(1500, seed=0).astype(np.float32)


def create_scene():
    """Return a noisy top-down depth image with holes, and its mask: a table at 0.7 m, and three blocks.

    Block 3 is wider than the gripper's opening.
    """
    rng = np.random.default_rng(0)
    mask = np.zeros((240, 320), np.uint8)
    mask[60:110, 60:78] = 1
    mask[150:168, 200:250] = 2
    mask[30:110, 180:260] = 3
    depth = np.where(mask, 0.65, 0.7) + rng.normal(0, 0.001, mask.shape)
    depth[rng.random(mask.shape) < 0.1] = 0
    depth[:20] = np.nan
    return depth.astype(np.float32), mask


DEPTH, MASK = create_scene()


def test_grasps_are_above_table_and_on_segmented_objects():
    result = deftly.grasp(DEPTH, intrinsics=INTRINSICS, count=5)
    assert result.labels.max() == 3
    for pose in result.grasps.poses:
        assert trimesh.transform_points(np.r_[PANDA.palm_corners(), PANDA.outline()[:, 1]], pose)[:, 2].max() < 0.7
    for label in (2, 3):  # label 1 is the largest block
        pose = result.grasps.poses[result.objects == label][0]
        x, y, z = pose[:3, 3] + PANDA.pinch_z * pose[:3, 2]
        assert MASK[round(300 * y / z + 119.5), round(300 * x / z + 159.5)] in (1, 2)


def test_command_reads_millimeter_png_mask_and_rgb_image_and_writes_three_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray((1000 * np.nan_to_num(DEPTH)).round().astype(np.uint16)).save("depth.png")
    Image.fromarray(np.uint8(255) * (MASK == 2)).convert("RGB").save("mask.png")
    Image.new("RGB", (320, 240)).save("color.png")
    (tmp_path / "camera.json").write_text(json.dumps({"K": [300, 0, 159.5, 0, 300, 119.5, 0, 0, 1]}), "utf-8-sig")
    command = "grasp depth.png --intrinsics camera.json --mask mask.png --rgb-image color.png --out out --json"
    assert run(command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["poses"] == json.loads((tmp_path / "out/grasps.json").read_text())["poses"]
    assert set(result["objects"]) == {255}
    assert result["frame"].startswith("the camera's")
    assert result["widths"][0] == pytest.approx(0.039, abs=0.008)
    assert Image.open(result["picture"]).width > 500
    assert "<canvas" in (tmp_path / "out/grasps.html").read_text()
    assert "deftly grasps" in render_page_text(tmp_path / "out/grasps.html")


def test_point_cloud_formats_give_identical_grasps(tmp_path):
    header = "# .PCD\r\nFIELDS rgb x y z\r\nSIZE 4 4 4 4\r\nTYPE U F F F\r\nPOINTS 1500\r\nDATA {}\n"
    rows = np.c_[np.zeros(1500, np.float32), POINTS]
    (tmp_path / "a.pcd").write_bytes(header.format("binary").encode() + rows.tobytes())
    np.savetxt(tmp_path / "b.PCD", rows, header=header.format("ascii").strip(), comments="")
    np.save(tmp_path / "c.npy", np.c_[POINTS, POINTS])
    trimesh.PointCloud(POINTS).export(tmp_path / "d.ply")
    expected = deftly.grasp(1000.0 * POINTS.astype(float), units="mm").grasps.poses
    for path in tmp_path.glob("?.*"):
        np.testing.assert_allclose(deftly.grasp(path).grasps.poses, expected, atol=1e-4)
    (tmp_path / "a.pcd").write_bytes((tmp_path / "a.pcd").read_bytes()[:-99])
    with pytest.raises(InputError, match="cannot be read as a PCD"):
        deftly.grasp(tmp_path / "a.pcd")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (1000 * POINTS, {}, "--units mm"),
        (1000 * DEPTH, {"intrinsics": INTRINSICS}, "--units mm"),
        (DEPTH, {}, "needs --intrinsics"),
        (DEPTH, {"intrinsics": "600,600,320,240"}, "this resolution"),
        (DEPTH, {"intrinsics": INTRINSICS, "mask": np.ones((24, 32))}, "The mask has the shape"),
        (DEPTH, {"intrinsics": INTRINSICS, "rgb_image": np.ones((240, 320, 3))}, "8-bit RGB"),
        (0 * DEPTH, {"intrinsics": INTRINSICS}, "only 0 valid"),
        (POINTS, {"target": "the mug"}, "--rgb-image"),
    ],
    ids=range(8),
)
def test_invalid_input_is_rejected(source, options, message):
    with pytest.raises(InputError, match=message):
        deftly.grasp(source, **options)


def test_empty_table_has_no_grasp():
    grasps = deftly.grasp(np.where(MASK, 0, DEPTH), intrinsics=INTRINSICS).grasps
    assert len(grasps) == 0
    assert grasps.reason == "No object was found."


@pytest.mark.realdata
def test_text_target_selects_object_in_real_scene(demos_directory):
    directory = demos_directory.parent / "grasping/rgbd_ucn"
    depth_path = directory / "000000-depth.png"
    options = {"intrinsics": directory / "camera_params.json", "rgb_image": directory / "000000-color.png"}
    result = deftly.grasp(depth_path, **options, target="the white mug")
    centroid = np.argwhere(result.sight.valid_pixels)[result.labels == result.objects[0]].mean(0)
    np.testing.assert_allclose(centroid, [245, 300], atol=25, rtol=0)
    assert "No object in the RGB image" in deftly.grasp(depth_path, **options, target="a banana").grasps.reason
