"""open_clip's models, with the library's own preprocessing and tokenizers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from egokit.utils import dependencies, hub

WEIGHT_FILES = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)  # In order of preference.


def _download_model(name: str) -> str:
    """Return the recorded commit's directory, since open_clip takes no revision."""
    dependencies.require_library("open_clip_torch", name)
    directory = hub.get_model_directory(name)
    if not Path(name).is_dir() and not any((directory / file).is_file() for file in WEIGHT_FILES):
        from huggingface_hub import snapshot_download

        for weights in WEIGHT_FILES:
            patterns = ["*.json", "*.txt", "*.model", weights]
            snapshot_download(
                hub.get_repository(name), allow_patterns=patterns, **hub.get_revision_options(name)
            )
            if (directory / weights).is_file():
                break
    return f"local-dir:{directory}"


def _load_model(name: str) -> tuple[Any, Any]:
    """Return the model and its transform. open_clip raises an error for a missing weight."""
    with hub.wrap_load_errors(name), hub.suppress_logging():
        location = _download_model(name)
        import open_clip

        return tuple(open_clip.create_model_from_pretrained(location))


class OpenClipVision(nn.Module):
    frame_count = 1
    uses_class_token = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self.transform = _load_model(name)

    def preprocess(
        self, frames: Sequence[np.ndarray] | np.ndarray, device: torch.device
    ) -> dict[str, torch.Tensor]:
        """Apply the library's transform, which takes a Pillow image and so runs on the CPU."""
        return {"image": self.transform(Image.fromarray(frames[0]))[None]}

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model.encode_image(image)


class OpenClipText(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, _ = _load_model(name)
        self.model.visual = None
        with hub.wrap_load_errors(name), hub.suppress_logging():
            import open_clip

            self.tokenizer = open_clip.get_tokenizer(_download_model(name))

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts)).tolist())

    def forward(self, tokens: list[list[int]]) -> torch.Tensor:
        device = next(self.model.parameters()).device
        return self.model.encode_text(torch.tensor(tokens, device=device))
