"""Grounds a text query in an RGB image: SigLIP selects the object, and SAM proposes its parts."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from deftly.errors import require
from deftly.geometry.cameras import farthest_points
from deftly.hub import SIGLIP_MODEL, PretrainedModel
from deftly.models.encoders.pretrained import load_pretrained, normalize_images
from deftly.models.segmentation import segment_image
from deftly.specs import Array

POINT_PROMPT_COUNT = 10
MIN_MATCH_LOGIT = -5.0
"""If no SigLIP logit exceeds this, no object matches."""


def _compute_square_box(mask: Array) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of a padded square around `mask`."""
    rows, columns = np.nonzero(mask)
    half_size = int(0.6 * max(np.ptp(rows), np.ptp(columns))) + 4
    x = int(columns.min() + columns.max()) // 2
    y = int(rows.min() + rows.max()) // 2
    return x - half_size, y - half_size, x + half_size, y + half_size


def _crop_image(image: Array, box: tuple[int, int, int, int]) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.fromarray(image).crop(box)))[None]


def _compute_match_logits(rgb_image: Array, masks: Sequence[Array], text: str) -> Array:
    """Return SigLIP's logit for `text` and each mask's crop, with the contrast reduced outside the mask."""
    source = PretrainedModel.from_name(SIGLIP_MODEL)
    model = load_pretrained(source, "AutoModel")
    from tokenizers import Tokenizer  # a dependency of transformers

    # SigLIP's tokenizer class requires SentencePiece, but tokenizer.json has the same vocabulary.
    tokenizer = Tokenizer.from_file(str(source.get_directory() / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=1, length=64)
    token_ids = torch.tensor([tokenizer.encode(f"a photo of {text.strip().lower()}").ids])
    require(text.strip() and token_ids.shape[1] <= 64, "--target and --part must be non-empty, and fit in 64 tokens.")
    crops = [
        _crop_image(np.where(mask[..., None], rgb_image, rgb_image // 4 + 160), _compute_square_box(mask))
        for mask in masks
    ]
    images = torch.cat([normalize_images(crop, (224, 224)) for crop in crops])
    return model(input_ids=token_ids, pixel_values=images).logits_per_text[0].numpy()


def select_object(rgb_image: Array, masks: Sequence[Array], text: str) -> int | None:
    """Return the index of the mask ``(H, W)`` that best matches `text`, or None if none matches."""
    logits = _compute_match_logits(rgb_image, masks, text)
    return int(logits.argmax()) if logits.max() > MIN_MATCH_LOGIT else None


def select_part(rgb_image: Array, mask: Array, text: str) -> Array | None:
    """Return the mask ``(H, W)`` of the part of object `mask` that best matches `text`, or None if SAM finds none."""
    box = _compute_square_box(mask)
    left, top, right, _ = box
    pixels = np.argwhere(mask)[:, ::-1]
    # Farthest-point samples lie on edges. The mean of each one's nearest pixels lies inside a part.
    seeds = pixels[farthest_points(pixels, POINT_PROMPT_COUNT)]
    prompts = [pixels[np.abs(pixels - seed).sum(1).argsort()[: len(pixels) // 40 + 1]].mean(0) for seed in seeds]
    logits = np.concatenate(segment_image(_crop_image(rgb_image, box)[0].numpy(), np.array(prompts) - [left, top])[0])
    columns, rows = ((pixels - [left, top]) * logits.shape[-1] // (right - left)).T
    parts: list[Array] = []
    for proposal in (logits > 0)[:, rows, columns]:
        has_valid_area = 0.03 < proposal.mean() < 0.7
        if has_valid_area and all((proposal & part).sum() < 0.7 * (proposal | part).sum() for part in parts):
            parts.append(proposal)
    if not parts:
        return None
    masks = np.zeros((len(parts), *mask.shape), bool)
    masks[:, mask] = parts
    return masks[_compute_match_logits(rgb_image, list(masks), text).argmax()]
