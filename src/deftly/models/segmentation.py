"""Segment Anything (Kirillov et al. 2023)."""

import torch

from deftly.hub import PretrainedModel
from deftly.models.encoders import resnet
from deftly.models.encoders.pretrained import load_pretrained, normalize_images
from deftly.specs import Array

SAM_MODEL = "facebook/sam-vit-base"
INPUT_SIZE = 1024


def segment_image(image: Array, pixels: Array) -> tuple[Array, Array]:
    """Segment a uint8 `image` ``(H, W, 3)`` once for each prompt in `pixels` ``(N, 2)``, x then y.

    Returns:
        The logits ``(N, 3, 256, 256)`` of three masks per prompt, and their predicted IoUs ``(N, 3)``.
    """
    model = load_pretrained(PretrainedModel.from_name(SAM_MODEL), "SamModel")
    prompts = torch.tensor(pixels * INPUT_SIZE / image.shape[1::-1], dtype=torch.float32)
    inputs = normalize_images(
        torch.tensor(image)[None], (INPUT_SIZE, INPUT_SIZE), resnet.IMAGENET_MEAN, resnet.IMAGENET_STD
    )
    outputs = model(pixel_values=inputs, input_points=prompts[None, :, None])
    return outputs.pred_masks[0].numpy(), outputs.iou_scores[0].numpy()
