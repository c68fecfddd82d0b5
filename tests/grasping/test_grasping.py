"""The physics test, the three generators, and the pretrained grasper."""

import numpy as np
import pytest
import roma
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deftly.errors import InputError
from deftly.grasping import Grasper, Gripper, shapes, train_grasper, views
from deftly.grasping.clouds import CanonicalCloud
from deftly.grasping.collisions import count_contacts
from deftly.grasping.config import GrasperConfig
from deftly.grasping.file_io import read_acronym
from deftly.grasping.gripper import PANDA
from deftly.grasping.model import GraspModel
from deftly.grasping.networks import POSE_SPACE
from deftly.grasping.physics import COLLIDED, DROPPED, HELD, ShakeTest
from toys import optimize_model


def create_body(mesh, mass=0.2):
    return shapes.Body(np.array(mesh.triangles), [np.array(mesh.vertices)], mass)


BAR = create_body(trimesh.creation.box([0.04, 0.16, 0.06]))
BAR_POINTS = views.render_random_view(BAR.triangles, np.random.default_rng(0))


def create_pose(x=0.0, y=0.0, z=-0.1):
    return trimesh.transformations.translation_matrix([x, y, z])


def compute_pinch_points(poses):
    return poses[..., :3, 3] + PANDA.pinch_z * poses[..., :3, 2]


@pytest.fixture(scope="module")
def grasper():
    return Grasper.pretrained()


def test_shake_test_detects_collisions_and_the_friction_limit():
    poses = [create_pose(), create_pose(x=0.025), create_pose(z=-0.08), create_pose(z=-0.2)]
    assert ShakeTest(BAR, PANDA)(poses).tolist() == [HELD, COLLIDED, COLLIDED, DROPPED]
    cube = trimesh.creation.box([0.04] * 3)  # two fingers at 40 N hold 4.1 kg under 2 g
    assert [ShakeTest(create_body(cube, mass), PANDA)([create_pose(z=-0.09)])[0] for mass in (2, 7)] == [HELD, DROPPED]


def test_point_collision_check_matches_mujoco():
    rng = np.random.default_rng(0)
    poses = views.sample_antipodal_grasps(BAR.triangles, PANDA, 600, rng)
    collides = count_contacts(views.sample_surface(BAR.triangles, 20_000, rng)[0], poses, PANDA)[:, 0] > 0
    assert 0.2 < collides.mean() < 0.8
    assert (collides == (ShakeTest(BAR, PANDA)(poses, 0) == COLLIDED)).mean() > 0.98


@pytest.mark.realdata
def test_shake_test_matches_most_acronym_labels(demos_directory):
    mesh, mass, poses, labels = read_acronym(next(demos_directory.parent.glob("grasping/acronym/examples/grasps/Mug*")))
    successes = ShakeTest(shapes.decompose_mesh(mesh, mass), PANDA)(poses[:200]) == HELD
    assert (successes == labels[:200]).mean() > 0.7
    assert successes[labels[:200]].mean() > 0.85


def test_rendered_sphere_is_a_hemisphere():
    triangles = np.array(trimesh.creation.icosphere(3, 0.03).triangles)
    points = views.render_random_view(triangles, np.random.default_rng(1), noise_std=0)
    assert len(points) == pytest.approx(np.pi * 10**2, rel=0.05)
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), 0.03, atol=3e-4)
    assert (points @ points.mean(0) > -1e-4).all()


def test_pretrained_grasps_hold_on_novel_objects(grasper):
    meshes = [
        trimesh.creation.capsule(0.1, 0.025),
        trimesh.creation.cylinder(0.033, 0.11),
        trimesh.creation.box([0.12, 0.05, 0.17]),
    ]
    success_count = 0
    for seed, body in enumerate(map(create_body, meshes)):
        grasps = grasper.generate(views.render_random_view(body.triangles, np.random.default_rng(seed)), count=10)
        assert (np.diff(grasps.scores) <= 0).all()
        assert grasps.widths.max() < PANDA.width
        success_count += (ShakeTest(body, PANDA)(grasps.poses) == HELD).sum()
    assert success_count >= 25


def test_grasps_are_distinct_with_orthonormal_rotations(grasper):
    poses = grasper.generate(BAR_POINTS, 100).poses
    rotations = poses[:, :3, :3]
    np.testing.assert_allclose(rotations @ rotations.swapaxes(1, 2), np.tile(np.eye(3), (100, 1, 1)), atol=1e-9)
    np.testing.assert_allclose(np.linalg.det(rotations), 1)
    first, second = np.triu_indices(100, 1)
    angles = Rotation.from_matrix(rotations[first].swapaxes(1, 2) @ rotations[second]).magnitude()
    distances = np.linalg.norm(poses[first, :3, 3] - poses[second, :3, 3], axis=1)
    assert ((angles >= np.radians(15)) | (distances >= 0.01)).all()


@pytest.mark.parametrize("seed", range(3))
def test_grasps_are_equivariant(grasper, seed):
    rotation = trimesh.transformations.random_rotation_matrix(np.random.default_rng(seed).random(3))
    transform = rotation @ create_pose(3, -2, 1)
    expected = transform @ grasper.generate(BAR_POINTS).poses
    actual = grasper.generate(trimesh.transform_points(BAR_POINTS, transform)).poses
    np.testing.assert_allclose(expected, actual, atol=1e-3)


def test_flow_is_equivariant_without_canonicalization(grasper):
    cloud = torch.from_numpy(CanonicalCloud.from_points(BAR_POINTS, PANDA).values)
    initial_poses = POSE_SPACE.map_gaussian(torch.randn(1, 9, 7))
    quaternion = roma.rotvec_to_unitquat(torch.tensor([0.3, -2.0, 1.0]))
    matrix = roma.unitquat_to_rotmat(quaternion)
    is_point = cloud[:, :1] < 50
    rotated_cloud = torch.where(is_point, (cloud.view(-1, 2, 3) @ matrix.T).view(-1, 6), cloud)

    def rotate_poses(poses):
        return torch.cat([poses[..., :3] @ matrix.T, roma.quat_product(quaternion.expand(1, 9, 4), poses[..., 3:])], -1)

    sample_poses = grasper.model.generator.sample_poses
    actual = sample_poses(rotated_cloud[None], rotate_poses(initial_poses), None)
    expected = rotate_poses(sample_poses(cloud[None], initial_poses, None))
    assert POSE_SPACE.compute_tangent(actual, expected).abs().median() < 1e-3


@given(st.sampled_from([0, 1e-7, 1e-3, np.pi - 1e-3, np.pi - 1e-6, np.pi]), st.integers(0, 99))
def test_gradients_are_finite_near_angles_zero_and_pi(angle, seed):
    generator = torch.Generator().manual_seed(seed)
    start = POSE_SPACE.map_gaussian(torch.randn(7, generator=generator)).requires_grad_()
    tangent = (angle * torch.nn.functional.normalize(torch.randn(2, 3, generator=generator))).flatten().requires_grad_()
    round_trip = POSE_SPACE.compute_tangent(POSE_SPACE.apply_tangent(start, tangent), start)
    assert round_trip[3:].norm().item() == pytest.approx(angle, abs=2e-3)
    gradients = torch.autograd.grad(round_trip.square().sum() + round_trip.sum(), (start, tangent))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_grasps_satisfy_constraints_and_avoid_obstacles(grasper):
    assert grasper.generate(BAR_POINTS, approach=[0, 1, 0], tolerance=20).poses[:, 1, 2].min() > np.cos(np.radians(20))
    poses = grasper.generate(BAR_POINTS, region=[0, 0.05, 0, 0.02]).poses
    assert np.linalg.norm(compute_pinch_points(poses) - [0, 0.05, 0], axis=1).max() <= 0.02
    floor = np.c_[np.mgrid[-0.4:0.4:0.004, -0.4:0.4:0.004].reshape(2, -1).T, np.full(200**2, -0.03)]
    poses = grasper.generate(BAR_POINTS, obstacles=floor).poses
    vertices = np.r_[PANDA.palm_corners(), PANDA.outline()[:, 1]]
    assert min(trimesh.transform_points(vertices, pose)[:, 2].min() for pose in poses) > -0.03
    assert "region" in grasper.generate(BAR_POINTS, region=[1, 1, 1, 0.01]).reason


@pytest.mark.parametrize("mesh", [trimesh.creation.icosphere(3, 0.08), trimesh.creation.box([0.14] * 3)])
def test_object_wider_than_gripper_has_no_grasp(grasper, mesh):
    grasps = grasper.generate(views.sample_surface(np.array(mesh.triangles), 5000, np.random.default_rng(0))[0])
    assert grasps.poses.shape == (0, 4, 4)
    assert "too wide" in grasps.reason


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (BAR_POINTS * 1000, "millimeters, pass --units mm"),
        (BAR_POINTS[:5], "only 5 valid"),
        (BAR_POINTS * np.nan, "only 0"),
        (BAR_POINTS.T, r"\(N, 3\)"),
        (np.ones((99, 3)), "too small"),
    ],
)
def test_invalid_points_are_rejected(grasper, points, message):
    with pytest.raises(InputError, match=message):
        grasper.generate(points)


def test_invalid_rows_are_ignored_and_a_million_points_are_accepted(grasper):
    padded_points = np.r_[BAR_POINTS, BAR_POINTS * np.nan, 0 * BAR_POINTS]
    np.testing.assert_array_equal(grasper.generate(padded_points).poses, grasper.generate(BAR_POINTS).poses)
    assert len(grasper.generate(views.sample_surface(BAR.triangles, 10**6, np.random.default_rng(0))[0])) == 10


def train_on_single_grasp(method, steps):
    """Return a grasper whose generator is trained on only the default `create_pose`, on the bar."""
    model = GraspModel(method)
    cloud = CanonicalCloud.from_points(BAR_POINTS, PANDA)
    batch = {
        "clouds": torch.from_numpy(cloud.values[:96]).expand(32, -1, -1),
        "pose_vectors": torch.from_numpy(cloud.encode_poses(create_pose()[None])).expand(32, 4, 7),
    }
    optimize_model(model.generator, lambda generator: model.generator.compute_loss(batch, generator), steps)
    return Grasper(GrasperConfig(method), model)


def match_training_grasp(poses):
    """Return a mask of the `poses` within 5 mm and 10° of the training grasp. No untrained sample in 200 is."""
    distances = np.linalg.norm(compute_pinch_points(poses) - compute_pinch_points(create_pose()), axis=1)
    return (distances < 0.005) & (Rotation.from_matrix(poses[:, :3, :3]).magnitude() < np.radians(10))


def test_latent_generator_reproduces_single_grasp():
    assert match_training_grasp(train_on_single_grasp("latent", 150).sample(BAR_POINTS, 100)).mean() >= 0.95


def test_energy_generator_reproduces_single_grasp_with_low_energy():
    grasper = train_on_single_grasp("energy", 400)
    samples = grasper.sample(BAR_POINTS, 200)
    matches = match_training_grasp(samples)
    # Over three seeds, 33% to 39% match. Langevin dynamics from a uniform prior leaves the rest in other local minima.
    assert matches.mean() > 0.25
    energies = grasper.energy(BAR_POINTS, torch.tensor(samples)).numpy()
    assert np.median(energies[matches]) < np.median(energies[~matches])
    poses = torch.tensor(np.array([create_pose(), create_pose(x=0.01)]), requires_grad=True)
    energies = grasper.energy(BAR_POINTS, poses)
    energies.sum().backward()
    assert energies[0] < energies[1]
    assert poses.grad[1, 0, 3] > 0


@pytest.mark.slow
def test_training_with_custom_gripper_and_mesh_outperforms_untrained_model(tmp_path):
    gripper = Gripper(
        width=0.05, finger=(0.008, 0.012, 0.04), tip=0.08, palm=(0.1, 0.04, 0.05), palm_face=0.045, force=15
    )
    mesh = trimesh.creation.box([0.02, 0.1, 0.03])
    mesh.export(tmp_path / "bar.stl")
    run = train_grasper(tmp_path / "run", gripper=gripper, meshes=[tmp_path], objects=4, steps=60)
    assert sorted(path.name for path in run.glob("[!.]*")) == ["run.json", "weights.safetensors"]
    trained = Grasper.load(run)
    assert trained.gripper == gripper
    untrained = Grasper(GrasperConfig("flow", gripper), GraspModel("flow"))
    body = create_body(mesh, 0.03)
    points = views.sample_surface(body.triangles, 2000, np.random.default_rng(0))[0]
    shake_test = ShakeTest(body, gripper)
    # Over three seeds, 78% to 88% of the trained samples hold, and all of the top ten. Untrained: 0%, and 1 or 2.
    assert (shake_test(trained.sample(points, 60)) == HELD).mean() > 0.6
    assert (shake_test(untrained.sample(points, 60)) == HELD).mean() < 0.1
    assert (shake_test(trained.generate(points, 10).poses) == HELD).sum() >= 8
