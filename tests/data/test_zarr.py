import shutil

import numpy as np
import pytest
import zarr

import deftly
from deftly.errors import InputError

STATE = np.arange(30, dtype=np.float32).reshape(10, 3)


def write_replay_buffer(path, zarr_format=2, ends=(4, 10), **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for key, values in ({"state": STATE, "action": -STATE[:, :2]} | arrays).items():
        root.create_array(f"data/{key}", data=values, chunks=(3, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("packing", ["directory", "zip of contents", "zip of directory", "parent directory"])
def test_zarr_opens_as_directory_or_zip(tmp_path, zarr_format, packing):
    path = write_replay_buffer(tmp_path / "démo set.zarr", zarr_format)
    if packing == "parent directory":
        path = tmp_path
    elif packing != "directory":
        archive_root = (path, ".") if packing == "zip of contents" else (tmp_path, path.name)
        path = shutil.make_archive(tmp_path / "packed", "zip", *archive_root)
    data = deftly.open_dataset(path)
    assert (len(data), data.frames, list(data[0])) == (2, 10, ["action", "state"])
    assert np.array_equal(data[1]["state"], STATE[4:])
    assert np.array_equal(data[-2]["action"], -STATE[:4, :2])
    assert len(list(data)) == 2


@pytest.mark.parametrize("scale", [255, 1])
def test_float_images_are_converted_to_uint8(tmp_path, scale):
    images = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3))
    data = deftly.open_dataset(write_replay_buffer(tmp_path / "d", img=np.float32(images / 255 * scale)))
    assert data[1]["img"].dtype == np.uint8
    assert np.array_equal(data[1]["img"], images[4:])


def test_errors_name_damaged_and_unrecognized_files(tmp_path):
    path = write_replay_buffer(tmp_path / "d.zarr")
    (path / "data/state/1.0").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"'state'.*damaged"):
        deftly.open_dataset(path)[0]["state"]
    (tmp_path / "truncated.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"truncated\.zip cannot be read"):
        deftly.open_dataset(tmp_path / "truncated.zip")
    with pytest.raises(InputError, match=r"Found: d\.zarr, truncated\.zip. Supported: LeRobot"):
        deftly.open_dataset(tmp_path)


def test_missing_chunk_is_rejected(tmp_path):
    path = write_replay_buffer(tmp_path / "d.zarr")
    (path / "data/state/1.0").unlink()
    with pytest.raises(InputError, match=r"'state'.*1 of its 4 chunks"):
        deftly.train(path, tmp_path / "run")


def test_omitted_all_zero_chunk_is_accepted(tmp_path):
    flag = np.float32([0, 0, 0, 0, 0, 0, 1, 1, 1, 1])[:, None]
    assert np.array_equal(deftly.open_dataset(write_replay_buffer(tmp_path / "d", flag=flag)).read("flag"), flag)


@pytest.mark.realdata
def test_human_pusht_demonstrations_open(demos_directory):
    data = deftly.open_dataset(demos_directory / "pusht.zarr")
    assert (len(data), data.frames) == (206, 25_650)
    assert data[3]["img"].shape == (len(data[3]["action"]), 96, 96, 3)
    assert data[3]["img"].dtype == np.uint8
