"""The vision tower and the pixel normalization that the released networks share."""

from collections.abc import Mapping, Sequence

import torch
from transformers import CLIPVisionConfig, CLIPVisionModel


def build_clip_tower(settings: Mapping[str, object], device: torch.device) -> CLIPVisionModel:
    """Build CLIP's vision tower, with parameters on the meta device and its buffer on `device`."""
    with torch.device("meta"):
        tower = CLIPVisionModel(CLIPVisionConfig(**settings))  # type: ignore[arg-type]
    embeddings = tower.embeddings
    positions = torch.arange(embeddings.num_positions, device=device)[None]
    embeddings.register_buffer("position_ids", positions, persistent=False)
    return tower


def normalize_pixels(
    pixels: torch.Tensor, mean: Sequence[float], std: Sequence[float]
) -> torch.Tensor:
    """Normalize (..., 3, height, width) values between 0 and 255."""
    offset, scale = torch.tensor([mean, std], device=pixels.device)[..., None, None]
    return (pixels / 255 - offset) / scale
