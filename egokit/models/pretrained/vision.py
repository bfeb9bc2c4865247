"""The vision towers of pretrained models, each with its own preprocessing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import nn

from egokit.models.openclip import OpenClipVision
from egokit.utils import dependencies, hub
from egokit.utils.devices import (
    choose_batch_size,
    get_device,
    map_batches,
    prepare_for_inference,
    use_autocast,
)
from egokit.utils.precision import ResolvedPrecision

TowerInputs = Mapping[str, torch.Tensor]  # A tower's keyword arguments, with a batch axis.
Frames = Sequence[np.ndarray] | np.ndarray  # Each is (height, width, 3) uint8.


class HubVision(nn.Module):
    """A vision tower that transformers loads, including timm's."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if "pretrained_cfg" in hub.read_config(name):
            dependencies.require_library("timm", name)
        self.model, missing = hub.load_with_missing_keys("AutoModel", name, dtype=torch.float32)
        config = getattr(self.model.config, "vision_config", self.model.config)
        self.frame_count: int = getattr(config, "num_frames", getattr(config, "frames_per_clip", 1))
        self.takes_videos = self.model.main_input_name == "pixel_values_videos"
        processor_class = "AutoVideoProcessor" if self.takes_videos else "AutoImageProcessor"
        self.processor = hub.load_pretrained(processor_class, name)

        unused_prefixes: tuple[str, ...] = ("text_model.", "text_projection.", "predictor.")
        # A classifier's checkpoint has no pooler, since its head reads the class token.
        lacks_pooler = any(key.startswith("pooler.") for key in missing)
        self.uses_class_token = lacks_pooler and config.model_type in hub.CLASS_TOKEN_MODELS
        if self.uses_class_token:
            self.model.pooler = None
            unused_prefixes += ("pooler.",)
        hub.validate_weights_loaded(name, missing, unused_prefixes)
        self.model.text_model = None

    def preprocess(self, frames: Frames, device: torch.device) -> TowerInputs:
        """Resize and normalise one input, on `device` if the processor works on tensors."""
        images: Any = list(frames)
        if getattr(self.processor, "backend", None) == "torchvision":
            images = [
                torch.from_numpy(np.require(frame, None, ["C", "W"])).to(device) for frame in frames
            ]
        options: dict[str, object] = {"return_tensors": "pt"}
        if self.model.config.model_type != "timm_wrapper":  # Its processor takes no options.
            options["input_data_format"] = "channels_last"
        if self.takes_videos:
            options["do_sample_frames"] = False
            images = torch.stack(list(map(torch.as_tensor, images)))
        return dict(self.processor([images] if self.frame_count > 1 else images, **options))

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        """Return a dual encoder's projection, else the pooled output or the mean last layer."""
        if hasattr(self.model, "get_vision_features"):  # V-JEPA 2, without its predictor.
            return self.model.get_vision_features(**inputs).mean(1)
        methods = ("get_video_features", "get_image_features", "__call__")
        method = next(getattr(self.model, name) for name in methods if hasattr(self.model, name))
        output = method(**inputs)
        if self.uses_class_token:
            return output.last_hidden_state[:, 0]
        pooled = output.get("pooler_output")
        return output.last_hidden_state.mean(1) if pooled is None else pooled.flatten(1)


class VisionEncoder:
    """Encodes `frame_count` consecutive RGB frames as one vector. An image model takes one."""

    def __init__(self, name: str, precision: ResolvedPrecision = "float32") -> None:
        self.device, self.precision = get_device(), precision
        tower = OpenClipVision(name) if hub.is_open_clip(name) else HubVision(name)
        self.tower: HubVision | OpenClipVision = prepare_for_inference(tower)
        self.frame_count = tower.frame_count
        # On a CPU, batches of over 8 frames lose a sixth of their time to page faults.
        self.batch_size = math.ceil(choose_batch_size(cpu=8, gpu=256) / self.frame_count)

    def preprocess(self, frames: Frames) -> TowerInputs:
        """Resize and normalise `frame_count` frames. It may be called from several threads."""
        # MPS lacks some of the antialiased resizing kernels.
        device = self.device if self.device.type == "cuda" else torch.device("cpu")
        return self.tower.preprocess(frames, device)

    def encode(self, inputs: Iterable[TowerInputs]) -> np.ndarray:
        """Return a float32 vector for each result of `preprocess`, consuming them lazily."""
        return np.concatenate(list(map(self._encode_batch, batched(inputs, self.batch_size))))

    def _encode_batch(self, inputs: Sequence[TowerInputs]) -> np.ndarray:
        def run_tower(batch: slice) -> np.ndarray:
            arguments = {
                key: torch.cat([row[key] for row in inputs[batch]]).to(self.device)
                for key in inputs[0]
            }
            with use_autocast(self.precision):
                return np.asarray(self.tower(**arguments).float().cpu().numpy())

        return np.concatenate(list(map_batches(run_tower, len(inputs), len(inputs))))

    def encode_images(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Return an image model's vector for each image."""
        return self.encode(self.preprocess([image]) for image in images)
