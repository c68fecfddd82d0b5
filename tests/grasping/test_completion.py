"""Shape completion, next-best-view selection, and `deftly reconstruct`."""

import json

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import deftly
from deftly.cli.main import run
from deftly.grasping import Completer, train_completer, views
from deftly.grasping.height_map import HeightMap

CAMERA_AXES = Rotation.from_rotvec([0.7, -0.4, 0.3]).as_matrix()
VIEW_DIRECTION = CAMERA_AXES[:, 2]
CENTER = np.array([0.3, -0.2, 0.5])
MESHES = {"sphere": trimesh.creation.icosphere(3, 0.035), "box": trimesh.creation.box((0.05, 0.08, 0.12))}


def render_mesh(name):
    triangles = MESHES[name].triangles + CENTER
    return views.render_view(triangles, CAMERA_AXES, np.random.default_rng(0)), triangles


def test_target_thickness_of_sphere_is_its_diameter():
    points, triangles = render_mesh("sphere")
    height_map = HeightMap.from_points(points, VIEW_DIRECTION)
    thickness = height_map.decode_thickness(height_map.compute_target(triangles))
    np.testing.assert_allclose(thickness[0, 11:13, 11:13], 0.07, atol=0.003)


@pytest.mark.parametrize("name", MESHES)
@pytest.mark.parametrize("camera", [CENTER - VIEW_DIRECTION, None], ids=["known_camera", "estimated_camera"])
def test_occluded_side_is_completed_and_selected_as_next_view(name, camera):
    points, triangles = render_mesh(name)
    completion = Completer.pretrained().complete(points, camera)
    surface = views.sample_surface(triangles, 4000, np.random.default_rng(0))[0]
    np.testing.assert_array_equal(completion.points[completion.observed], points)
    assert KDTree(completion.points).query(surface)[0].mean() < 0.4 * KDTree(points).query(surface)[0].mean()
    assert KDTree(surface).query(completion.points)[0].mean() < (0.01 if camera is None else 0.005)
    assert not completion.uncertainty[completion.observed].any()
    assert completion.uncertainty[~completion.observed].mean() > 1e-4
    assert completion.next_view @ VIEW_DIRECTION > 0.5


def test_added_points_and_next_view_are_above_floor():
    up = -VIEW_DIRECTION
    completion = Completer.pretrained().complete(render_mesh("sphere")[0], CENTER + up, floor=(CENTER - 0.01 * up, up))
    assert ((completion.points - CENTER) @ up).min() > -0.011
    assert completion.next_view @ up > 0


def test_reconstruct_command_writes_graspable_cloud(tmp_path, capsys):
    source = tmp_path / "view.npy"
    points = render_mesh("box")[0]
    np.save(source, points)
    assert run(["reconstruct", str(source), "--out", str(tmp_path / "whole.ply"), "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["objects"].values()
    assert len(trimesh.load(tmp_path / "whole.ply").vertices) == len(points) + summary["added"]
    np.testing.assert_allclose(summary["centre"], CENTER, atol=0.012)
    assert len(deftly.grasp(tmp_path / "whole.ply").grasps)
    for out, message in ((source, "never changes"), (tmp_path / "whole.stl", "--out extension")):
        with pytest.raises(deftly.InputError, match=message):
            deftly.reconstruct(source, out)
    with pytest.raises(deftly.InputError, match="outside the object"):
        deftly.reconstruct(points, camera=points.mean(0))


def test_trained_completer_loads(tmp_path):
    completer = Completer.load(train_completer(tmp_path, objects=3, steps=2))
    assert np.isfinite(completer.complete(render_mesh("sphere")[0]).points).all()
