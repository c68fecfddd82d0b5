import hashlib
import json
import string

import numpy as np
import pytest
import torch
from PIL import Image

import deftly
import scenes
from deftly.augmentation import pixel_models, recovery
from deftly.augmentation.masks import StaticBackgroundMasks
from deftly.data.dataset import Dataset
from deftly.data.writer import DatasetWriter
from deftly.features.config import SplitConfig
from deftly.features.demonstrations import split_episodes

BACKGROUND_COLOR = (90, 100, 110)
MARKER_COLOR = (20, 200, 20)
LEGACY_DEFAULT_OPTIONS = {
    "copying": {"method": "repaint", "copies": 2, "seed": 0},
    "repainting": {
        "cameras": [],
        "masks": "still",
        "backdrop": [],
        "painter": "google/ddpm-cifar10-32",
        "prompts": [],
        "change": None,
        "object_masks": None,
        "paint_steps": 10,
        "paintings": None,
    },
    "motion": {"hand": None, "moves": None, "points": [], "stray": 0.3, "scatter": 0.0, "goal": "state"},
}
"""The default options, as release 0.1.0 stores them in meta/deftly.json."""


def generate_camera_episodes(count=4):
    """A red spot crosses a uniform background that has a static green marker."""
    episodes = []
    for start, end in scenes.sample_positions(2 * count, 0).reshape(count, 2, 2):
        path = np.linspace(start, end, 5, dtype=np.float32)
        video = np.stack([scenes.render_image(position) for position in path])
        video[:, :3, :3] = MARKER_COLOR
        episodes.append({"image": video, "action": path, "reward": np.ones(5), "task": "push the Red spot"})
    return episodes


def generate_transport_episodes(absolute_actions):
    """The end effector reaches a block and carries it. The state is both positions, and whether it is grasped."""
    episodes = []
    for start, block, goal in np.random.default_rng(0).uniform(-1, 1, (6, 3, 2)):
        path = np.r_[np.linspace(start, block, 20, endpoint=False), np.linspace(block, goal, 21)]
        is_grasped = (np.arange(41) >= 20)[:, None]
        states = np.c_[path, np.where(is_grasped, path, block), is_grasped]
        episodes.append({"state": states[:-1], "action": path[1:] if absolute_actions else 10 * np.diff(path, axis=0)})
    return episodes


def compute_spot_mask(video):
    return video[..., 0] == 230


def compute_foreground_mask(video):
    return (video != BACKGROUND_COLOR).any(-1)


def write_masks(directory, episodes, shape=None):
    (directory / "image").mkdir(parents=True)
    for index, episode in enumerate(episodes):
        np.save(directory / f"image/{index}.npy", np.ones(shape) if shape else compute_spot_mask(episode["image"]))
    return str(directory)


def hash_files(directory):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def assert_only_background_changed(source, result, copy_count, compute_keep_mask=compute_foreground_mask):
    assert len(result) == len(source) * (1 + copy_count)
    for index, episode in enumerate(result):
        source_episode = source[int(episode["source_episode_index"].flat[0])]
        video = episode["image"]
        keep_mask = compute_keep_mask(source_episode["image"])
        assert source_episode is source[index // (1 + copy_count)]
        np.testing.assert_array_equal(episode["action"], source_episode["action"])
        np.testing.assert_array_equal(video[keep_mask], source_episode["image"][keep_mask])
        background = video[:, ~keep_mask.any(0)]
        assert (background == background[0]).all(), "the background changes between frames"
        assert ((background != BACKGROUND_COLOR).any(-1).mean() > 0.9) == bool(episode["copy_index"].flat[0])


def test_repaint_changes_only_the_background_and_resumes_after_preview(tmp_path):
    source_path = tmp_path / "source"
    with DatasetWriter(source_path, 10, lossless=True) as writer:
        for episode in generate_camera_episodes():
            writer.add_episode({key: values for key, values in episode.items() if key != "task"}, episode["task"])
    source_hashes = hash_files(source_path)
    options = {"inpainting_model": "textures", "copies": 2}
    assert len(deftly.augment(source_path, tmp_path / "out", preview=True, **options)) == 9
    assert Image.open(tmp_path / "out/preview.png").height > 300
    resumed = deftly.augment(source_path, tmp_path / "out", **options)
    uninterrupted = deftly.augment(source_path, tmp_path / "uninterrupted", **options)
    assert_only_background_changed(generate_camera_episodes(), resumed, 2)
    np.testing.assert_array_equal(resumed.read("image"), uninterrupted.read("image"))
    assert hash_files(source_path) == source_hashes and "reward" in resumed.shapes
    assert split_episodes(resumed, SplitConfig(holdout=0.25))[1] == [6, 7, 8]
    for out, message in ((tmp_path / "out", "another dataset"), (source_path / "nested", "is inside")):
        with pytest.raises(deftly.InputError, match=message):
            deftly.augment(source_path, out, **options, seed=1)


def test_output_with_legacy_option_names_resumes(tmp_path):
    source = generate_transport_episodes(absolute_actions=True)[:4]
    options = {
        "method": "recover",
        "copies": 1,
        "end_effector_key": "state[0:2]",
        "position_action_key": "action[0:2]",
        "perturbation_std": 0.1,
        "object_position_std": 0.5,
    }
    assert len(deftly.augment(source, tmp_path, preview=True, **options)) == 6
    sidecar_path = tmp_path / "meta/deftly.json"
    sidecar = json.loads(sidecar_path.read_text())
    legacy_motion_options = {"hand": "state[0:2]", "moves": "action[0:2]", "stray": 0.1, "scatter": 0.5}
    sidecar["origin"]["augment"] = LEGACY_DEFAULT_OPTIONS | {
        "copying": {"method": "recover", "copies": 1, "seed": 0},
        "motion": LEGACY_DEFAULT_OPTIONS["motion"] | legacy_motion_options,
    }
    sidecar_path.write_text(json.dumps(sidecar))

    with pytest.raises(deftly.InputError, match="another dataset"):
        deftly.augment(source, tmp_path, **options | {"perturbation_std": 0.2})
    assert len(deftly.augment(source, tmp_path, **options)) == 8
    finished_hashes = hash_files(tmp_path)
    assert len(deftly.augment(source, tmp_path, **options)) == 8
    assert hash_files(tmp_path) == finished_hashes


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 40, 32), {}, r"has the shape \(5, 40, 32\).* requires \(5, 32, 40\)"),
        ((4, 32, 40), {}, "has the shape"),
        ((32, 40), {"prompts": "a kitchen"}, "not text-conditioned"),
        ((32, 40), {"cameras": "wrist"}, "wrist"),
    ],
)
def test_invalid_options_are_rejected_before_writing(shape, options, message, tmp_path):
    source = generate_camera_episodes()
    masks = write_masks(tmp_path / "masks", source, shape)
    with pytest.raises(deftly.InputError, match=message):
        deftly.augment(source, tmp_path / "out", masks=masks, inpainting_model="textures", **options)
    assert not (tmp_path / "out").exists()


def test_static_background_masks_reject_a_moving_camera():
    rng = np.random.default_rng(0)
    dataset = Dataset.from_episodes(
        [{"image": np.full((2, 32, 32, 3), rng.integers(256, size=3), np.uint8)} for _ in range(9)]
    )
    with pytest.raises(deftly.InputError, match="changes between episodes"):
        StaticBackgroundMasks(dataset, "image", None)


def test_moving_object_inside_the_sam_mask_is_preserved(monkeypatch):
    monkeypatch.setattr("deftly.augmentation.masks._segment_background", lambda image, points: np.ones((32, 40), bool))
    video = np.stack([scenes.render_image((x, 0)) for x in (-0.8, 0, 0.8)])
    masks = StaticBackgroundMasks(Dataset.from_episodes([{"image": video}] * 3), "image", (1, 1))
    keep_mask = np.stack([mask for _, mask in masks.iterate_frames(0)])
    assert keep_mask[compute_spot_mask(video)].all() and keep_mask.mean() < 0.2


def test_trained_pixel_model_reproduces_the_color_of_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_models, "TRAINING_STEPS", 40)
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    Image.new("RGB", (80, 60), (30, 60, 220)).save(image_directory / "blue.png")
    model = pixel_models.train_pixel_model([image_directory / "blue.png"], 0)
    keep_mask = np.tri(32, k=-24, dtype=bool)
    inpainted = model.inpaint(np.full((32, 32, 3), 77, np.uint8), keep_mask, 4, np.random.default_rng(0))
    assert (inpainted[keep_mask] == 77).all()
    np.testing.assert_allclose(inpainted[~keep_mask].mean(0), (30, 60, 220), atol=25)
    source = generate_camera_episodes()
    result = deftly.augment(source, tmp_path / "out", inpainting_model=str(image_directory), copies=1, paint_steps=4)
    assert_only_background_changed(source, result, 1)


def test_pretrained_pixel_model_matches_the_diffusers_sampler(tmp_path):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks).eval()
    scheduler = DDIMScheduler(timestep_spacing="trailing")
    DDIMPipeline(unet, scheduler).save_pretrained(tmp_path)
    actual = pixel_models.load_pixel_model(tmp_path).inpaint(
        np.zeros((8, 8, 3), np.uint8), np.zeros((8, 8), bool), 5, np.random.default_rng(0)
    )
    sample = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 8, 8, 3), np.float32)).permute(0, 3, 1, 2)
    scheduler.set_timesteps(5)
    with torch.no_grad():
        for time in scheduler.timesteps:
            sample = scheduler.step(unet(sample, time).sample, time, sample, use_clipped_model_output=True).prev_sample
    np.testing.assert_allclose(actual, (sample[0].permute(1, 2, 0) + 1) * 127.5, atol=1)


def write_tiny_stable_diffusion(directory):
    import diffusers
    import transformers

    letters = string.ascii_lowercase
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    tokenizer = transformers.CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=24
    )
    text_sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=1, **text_sizes)
    )
    block_sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    block_types = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(
        16, 9, cross_attention_dim=8, attention_head_dim=2, **block_sizes, **block_types
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    components = diffusers.AutoencoderKL(**block_sizes), text_encoder, tokenizer, unet, scheduler, None, None
    diffusers.StableDiffusionInpaintPipeline(*components, requires_safety_checker=False).save_pretrained(directory)
    return str(directory)


def test_pipeline_uses_prompts_and_change_rewrites_the_instruction(tmp_path):
    source = generate_camera_episodes(1)
    masks = write_masks(tmp_path / "masks", source)
    pipeline = write_tiny_stable_diffusion(tmp_path / "model")
    options = {"inpainting_model": pipeline, "paint_steps": 2, "copies": 1, "masks": masks}
    kitchen, garden = (
        deftly.augment(source, tmp_path / prompt, prompts=prompt, **options) for prompt in ("kitchen", "garden")
    )
    assert_only_background_changed(source, kitchen, 1, compute_spot_mask)
    assert (kitchen[1]["image"] != garden[1]["image"]).any() and kitchen[1].task == "push the Red spot"

    result = deftly.augment(source, tmp_path / "out", change="red spot=wooden disc", object_masks=masks, **options)
    assert result.tasks == ["push the Red spot", "push the wooden disc"]
    changed_pixels = (result[1]["image"] != source[0]["image"]).any(-1)
    np.testing.assert_array_equal(changed_pixels, compute_spot_mask(source[0]["image"]))
    assert json.loads((tmp_path / "out/meta/deftly.json").read_text())["origin"]["augment"]["repainting"]["change"]


@pytest.mark.parametrize("absolute_actions", [False, True])
def test_recover_corrects_perturbations_and_moves_only_grasped_objects(absolute_actions, tmp_path, monkeypatch):
    monkeypatch.setattr("deftly.augmentation.recovery.TRAINING_STEPS", 150)
    options = {"end_effector_key": "state[0:2]", "points": "state[2:4]", "copies": 1, "perturbation_std": 0.1}
    result = deftly.augment(generate_transport_episodes(absolute_actions), tmp_path, method="recover", **options)
    state_offsets, action_offsets = (
        np.stack([result[index + 1][key] - result[index][key] for index in range(0, 12, 2)])
        for key in ("state", "action")
    )
    effector_offsets = state_offsets[..., :2]
    block_offsets = state_offsets[..., 2:4]
    tolerance = 0.15 * np.abs(effector_offsets).mean()
    assert np.abs(block_offsets[:, :12]).mean() < tolerance
    assert np.abs(block_offsets - effector_offsets)[:, 22:].mean() < tolerance
    remaining_offsets = action_offsets if absolute_actions else effector_offsets + action_offsets / 10
    assert np.median(remaining_offsets / effector_offsets) == pytest.approx(recovery.OFFSET_DECAY, abs=0.01)
    assert not state_offsets[..., 4].any()


def test_hindsight_goal_is_the_state_after_the_segment(tmp_path):
    source = generate_transport_episodes(absolute_actions=True)
    result = deftly.augment(source, tmp_path, recipe="hindsight")
    for index, episode in enumerate(result):
        source_states = source[index // 5]["state"]
        start = np.flatnonzero(np.isclose(source_states, episode["state"][0]).all(1))[0]
        length = len(episode["goal"])
        expected_goal = source_states[min(start + length, 39)]
        np.testing.assert_allclose(episode["goal"], np.tile(expected_goal, (length, 1)), atol=1e-6)
    assert len(set(result.lengths)) > 5
