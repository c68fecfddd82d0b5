"""Frozen pretrained models. They need the extra `pretrained`."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deftly.errors import require, require_extra
from deftly.hub import PretrainedModel
from deftly.models.encoders import resnet
from deftly.specs import Array


@cache
def load_pretrained(source: PretrainedModel, class_name: str) -> Any:
    """Load `source` as the `transformers` class `class_name`. A model is frozen, and in evaluation mode."""
    require_extra("transformers", "pretrained")
    import transformers

    transformers.logging.set_verbosity_error()  # otherwise it lists the unused weights
    transformers.logging.disable_progress_bar()
    if class_name == "AutoTokenizer":
        return transformers.AutoTokenizer.from_pretrained(source.get_directory())
    with torch.random.fork_rng(devices=[]):
        model = getattr(transformers, class_name).from_pretrained(
            source.get_directory(), use_safetensors=True, dtype=torch.float32
        )
    return model.eval().requires_grad_(False)


def normalize_images(images: Tensor, size: tuple[int, int], mean: Any = 0.5, std: Any = 0.5) -> Tensor:
    """Normalize and resize uint8 `images` ``(B, H, W, 3)`` to ``(B, 3, *size)``."""
    x = images.float() / 255
    x = ((x - x.new_tensor(mean)) / x.new_tensor(std)).permute(0, 3, 1, 2)
    return nn.functional.interpolate(x, size, mode="bilinear")


class PatchTokens(nn.Module):
    """DINOv2 (Oquab et al. 2024) or SigLIP (Zhai et al. 2023). Maps uint8 images to tokens ``(B, *grid, C)``."""

    def __init__(self, source: PretrainedModel, family: str, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.family = family
        self.grid = grid
        self.model = load_pretrained(source, "AutoModel" if family == "dinov2" else "SiglipVisionModel")

    def forward(self, images: Tensor) -> Tensor:
        size = (self.grid[0] * self.model.config.patch_size, self.grid[1] * self.model.config.patch_size)
        if self.family == "dinov2":
            output = self.model(normalize_images(images, size, resnet.IMAGENET_MEAN, resnet.IMAGENET_STD))
        else:
            output = self.model(normalize_images(images, size), interpolate_pos_encoding=True)
        return output.last_hidden_state[:, -self.grid[0] * self.grid[1] :].unflatten(1, self.grid)


class VisionLanguageTokens(nn.Module):
    """SmolVLM (Marafioti et al. 2025) encodes an image, followed by an instruction.

    It returns ``(B, 1, T + 1, C)``: the image's tokens and the mean of the instruction's, from the middle layer of the
    language model, as in SmolVLA.
    """

    def __init__(self, source: PretrainedModel, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.model = load_pretrained(source, "AutoModel")
        text_model = self.model.text_model
        text_model.layers = text_model.layers[: text_model.config.num_hidden_layers // 2]

    def forward(self, images: Tensor, token_ids: Tensor) -> Tensor:
        """`token_ids` ``(B, L)`` are right-padded with -1."""
        patches = self.model.vision_model(normalize_images(images, (self.image_size,) * 2)).last_hidden_state
        image_tokens = self.model.connector(patches)
        text_model = self.model.text_model
        # Attention is causal, so the padding does not affect earlier tokens.
        tokens = torch.cat([image_tokens, text_model.embed_tokens(token_ids.long().clamp(min=0))], 1)
        hidden = text_model(inputs_embeds=tokens, use_cache=False).last_hidden_state
        image_tokens, text_tokens = hidden.split([image_tokens.shape[1], token_ids.shape[1]], 1)
        mask = (token_ids >= 0)[..., None]
        text_mean = (text_tokens * mask).sum(1, True) / mask.sum(1, True).clamp(min=1)
        return torch.cat([image_tokens, text_mean], 1)[:, None]


class SentenceEmbedder:
    """Maps an instruction to the normalized mean of a text model's tokens (Reimers and Gurevych 2019)."""

    def __init__(self, source: PretrainedModel) -> None:
        self.model = load_pretrained(source, "AutoModel")
        self.tokenizer = load_pretrained(source, "AutoTokenizer")

    def __call__(self, text: str) -> Array:
        tokens = self.tokenizer(text, return_tensors="pt")
        count = tokens["input_ids"].shape[1]
        limit = min(self.tokenizer.model_max_length, 512)
        require(count <= limit, f"The instruction has {count} tokens; the limit is {limit}.")
        return nn.functional.normalize(self.model(**tokens).last_hidden_state.mean(1))[0].numpy()


class InstructionTokenizer:
    """Maps an instruction to the `length` token IDs that `VisionLanguageTokens` takes."""

    def __init__(self, source: PretrainedModel, length: int) -> None:
        self.tokenizer = load_pretrained(source, "AutoTokenizer")
        self.length = length

    def __call__(self, text: str) -> Array:
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        require(len(ids) <= self.length, f"The instruction has {len(ids)} tokens; the limit is {self.length}.")
        return np.array([*ids, *[-1] * (self.length - len(ids))], np.float32)
