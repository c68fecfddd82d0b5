"""Pretrained models from the Hugging Face Hub or a local directory. Only safetensors and text files are read."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from deftly.errors import InputError, require
from deftly.files import compute_file_digest, read_json

WEIGHTS_FILENAME = "model.safetensors"
SIGLIP_MODEL = "google/siglip-base-patch16-224"
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def _get_model_directory(
    name: str, required_file: str = WEIGHTS_FILENAME, weights_pattern: str = WEIGHTS_FILENAME
) -> Path:
    if not (directory := Path(name).expanduser()).is_dir():
        import huggingface_hub

        patterns = ["*.json", "*.txt", weights_pattern]
        try:  # a robot may be offline, so the Hub is contacted only if the cache lacks a file
            directory = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, local_files_only=True))
            (directory / required_file).stat()
            next(directory.rglob(weights_pattern))
        except (OSError, ValueError, StopIteration):
            try:
                directory = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
            except (OSError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                raise InputError(f"{name!r} is neither a directory nor a model on the Hub: {reason}") from None
    require(
        (directory / required_file).is_file(),
        f"{name} has no {required_file}, which is the only format that deftly reads.",
    )
    return directory


def get_diffusers_directory(name: str) -> Path:
    """Return the directory of the diffusers pipeline `name`, with one weights file per component."""
    return _get_model_directory(name, "model_index.json", f"*{WEIGHTS_FILENAME}")


@dataclass(frozen=True)
class PretrainedModel:
    """A Hub model id or an absolute directory path, pinned to the digest of its weights."""

    name: str
    digest: str

    @classmethod
    def from_name(cls, name: str) -> "PretrainedModel":
        """Pin `name`, a Hub model id or a directory, to its current weights. Downloads a model that is not cached.

        Raises:
            InputError: If the model is unavailable, or has no ``model.safetensors``.
        """
        local_path = Path(name).expanduser()
        return cls(
            str(local_path.resolve()) if local_path.is_dir() else name,
            compute_file_digest(_get_model_directory(name) / WEIGHTS_FILENAME),
        )

    def get_directory(self) -> Path:
        """Return the model's local directory.

        Raises:
            InputError: If the weights do not match `digest`.
        """
        directory = _get_model_directory(self.name)
        require(
            compute_file_digest(directory / WEIGHTS_FILENAME) == self.digest,
            f"The weights of {self.name} have changed since the run was trained.",
        )
        return directory

    def read_config(self) -> dict[str, Any]:
        return read_json(_get_model_directory(self.name) / "config.json")
