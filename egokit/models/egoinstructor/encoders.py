"""The released video encoders' networks. Each maps one second of video, 8 frames, to a vector."""

from collections import OrderedDict
from typing import ClassVar

import torch
from torch import nn
from transformers import VideoMAEConfig, VideoMAEModel
from transformers.activations import QuickGELUActivation

from egokit.models.egoinstructor.layers import build_clip_tower, normalize_pixels
from egokit.models.egoinstructor.weights import Weights

FRAME_COUNT, IMAGE_SIZE, HEAD_COUNT = 8, 224, 16
MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)
EXO_PREFIX = "clip.visual.transformer"


class VideoEncoder(nn.Module):
    """`forward` maps (seconds, frames, 3, height, width) normalized pixels to feature vectors."""

    STORED_NAMES: ClassVar[dict[str, str]]
    projection: nn.Parameter

    def encode(self, frames: torch.Tensor) -> torch.Tensor:
        """Map (seconds, frames, height, width, 3) uint8 frames to float32 vectors on the CPU."""
        pixels = normalize_pixels(frames.to(self.projection.device).movedim(4, 2), MEAN, STD)
        return self(pixels.to(self.projection.dtype)).float().cpu()


class VideoMAE(VideoEncoder):
    """The ego encoder: the projected mean of a video transformer's tokens."""

    STORED_NAMES = {
        r"^projection": "image_projection",
        r"^tower\.embeddings\.patch_embeddings\.projection": "visual.patch_embed.proj",
        r"^tower\.encoder\.layer": "visual.blocks",
        r"^tower\.layernorm": "visual.norm",
        r"attention\.attention\.(query|key|value)\.weight": r"attn.qkv.weight#\1",
        r"attention\.attention\.(q|v)\w+\.bias": r"attn.\1_bias",
        r"attention\.output\.dense": "attn.proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
        r"layernorm_before": "norm1",
        r"layernorm_after": "norm2",
    }

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        dim, _, tubelet_size, patch_size, _ = weights.get_shape("visual.patch_embed.proj.weight")
        config = VideoMAEConfig(
            hidden_size=dim,
            intermediate_size=weights.get_shape("visual.blocks.0.mlp.fc1.weight")[0],
            num_hidden_layers=weights.count_layers("visual.blocks"),
            num_attention_heads=HEAD_COUNT,
            image_size=IMAGE_SIZE,
            patch_size=patch_size,
            num_frames=FRAME_COUNT,
            tubelet_size=tubelet_size,
            use_mean_pooling=False,
            layer_norm_eps=1e-5,
        )
        _, feature_dim = weights.get_shape("image_projection")
        with torch.device("meta"):
            self.tower = VideoMAEModel(config)
            self.projection = nn.Parameter(torch.empty(dim, feature_dim))
        for layer in self.tower.encoder.layer:  # Only queries and values have a bias.
            layer.get_submodule("attention.attention.key").register_parameter("bias", None)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.tower(pixels).last_hidden_state.mean(1) @ self.projection


class GlobalBlock(nn.Module):
    """One summary token attends to the tokens of all frames."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2, self.ln_3 = (nn.LayerNorm(dim) for _ in range(3))
        self.attn = nn.MultiheadAttention(dim, HEAD_COUNT, batch_first=True)
        self.mlp = nn.Sequential(
            OrderedDict(
                c_fc=nn.Linear(dim, hidden_dim),
                activation=QuickGELUActivation(),
                c_proj=nn.Linear(hidden_dim, dim),
            )
        )

    def forward(self, summary: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        tokens = self.ln_3(tokens)
        summary = summary + self.attn(self.ln_1(summary), tokens, tokens, need_weights=False)[0]
        return summary + self.mlp(self.ln_2(summary))


class InternVideo(VideoEncoder):
    """The exo encoder: CLIP on each frame, and blocks that pool its last layers over time."""

    STORED_NAMES = {
        r"^projection": "clip.visual_proj",
        r"^norm": "clip.visual_ln_post",
        r"^(temporal_cls_token|balance|dpe|dec)": rf"{EXO_PREFIX}.\1",
        r"^tower\.embeddings\.class_embedding": "clip.visual.class_embedding",
        r"^tower\.embeddings\.patch_embedding": "clip.visual.conv1",
        r"^tower\.embeddings\.position_embedding\.weight": "clip.visual.positional_embedding",
        r"^tower\.pre_layrnorm": "clip.visual.ln_pre",
        r"^tower\.encoder\.layers": f"{EXO_PREFIX}.resblocks",
        r"self_attn": "attn",
        r"q_proj\.(\w+)": r"in_proj_\1#query",
        r"k_proj\.(\w+)": r"in_proj_\1#key",
        r"v_proj\.(\w+)": r"in_proj_\1#value",
        r"layer_norm": "ln_",
        r"fc1": "c_fc",
        r"fc2": "c_proj",
    }

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        dim, *_, patch_size = weights.get_shape("clip.visual.conv1.weight")
        settings = {
            "hidden_size": dim,
            "intermediate_size": weights.get_shape(f"{EXO_PREFIX}.resblocks.0.mlp.c_fc.weight")[0],
            "num_hidden_layers": weights.count_layers(f"{EXO_PREFIX}.resblocks"),
            "num_attention_heads": HEAD_COUNT,
            "image_size": IMAGE_SIZE,
            "patch_size": patch_size,
        }
        self.tower = build_clip_tower(settings, device)
        self.tower.add_module("post_layernorm", nn.Identity())  # `norm` replaces it.
        self.grid_size = IMAGE_SIZE // patch_size
        blocks = range(weights.count_layers(f"{EXO_PREFIX}.dec"))
        hidden_dim, _ = weights.get_shape(f"{EXO_PREFIX}.dec.0.mlp.c_fc.weight")
        _, feature_dim = weights.get_shape("clip.visual_proj")
        with torch.device("meta"):
            self.dpe = nn.ModuleList(nn.Conv3d(dim, dim, 3, padding=1, groups=dim) for _ in blocks)
            self.dec = nn.ModuleList(GlobalBlock(dim, hidden_dim) for _ in blocks)
            self.temporal_cls_token = nn.Parameter(torch.empty(1, 1, dim))
            self.balance = nn.Parameter(torch.empty(dim))
            self.norm = nn.LayerNorm(dim)
            self.projection = nn.Parameter(torch.empty(dim, feature_dim))

    def _add_positions(self, tokens: torch.Tensor, convolution: nn.Module) -> torch.Tensor:
        """Add a convolution over space and time to the patch tokens, but not the class tokens."""
        class_tokens, patches = tokens[:, :, :1], tokens[:, :, 1:]
        grid = patches.unflatten(2, (self.grid_size, self.grid_size)).movedim(4, 1)
        patches = patches + convolution(grid).movedim(1, 4).flatten(2, 3)
        return torch.cat([class_tokens, patches], 2).flatten(1, 2)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        states = self.tower(pixels.flatten(0, 1), output_hidden_states=True).hidden_states
        last_states = [state.unflatten(0, pixels.shape[:2]) for state in states[-len(self.dec) :]]
        summary = self.temporal_cls_token.expand(len(pixels), -1, -1)
        for tokens, convolution, block in zip(last_states, self.dpe, self.dec, strict=True):
            summary = block(summary, self._add_positions(tokens, convolution))
        mean_class_token = last_states[-1][:, :, 0].mean(1)
        pooled = summary[:, 0].lerp(mean_class_token, self.balance.sigmoid())
        return self.norm(pooled) @ self.projection


def load_encoder(
    view: str, weights: Weights, device: torch.device, dtype: torch.dtype
) -> VideoEncoder:
    network = VideoMAE(weights, device) if view == "ego" else InternVideo(weights, device)
    weights.move_into(network, network.STORED_NAMES, device, dtype)
    return network
