"""Otter, the released captioners' network: CLIP, a resampler, and MPT with cross-attention."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from egokit.models.egoinstructor.blocks import (
    LANGUAGE,
    DecoderLayer,
    GatedCrossAttention,
    Resampler,
)
from egokit.models.egoinstructor.checkpoints import rename_tensor
from egokit.models.egoinstructor.layers import build_clip_tower
from egokit.models.egoinstructor.weights import Weights
from egokit.models.generation import Beam, BeamSearchConfig, DecoderState, pad_prompts, search_beams
from egokit.utils.errors import InputError

type OtterConfig = Mapping[str, Any]  # The base model's config.json.

STORED_NAMES = {
    r"^vision\.": "vision_encoder.vision_model.",
    r"^cross_attention\.(\d+)": rf"{LANGUAGE}.blocks.\1.gated_cross_attn_layer",
    r"^decoder\.(\d+)": rf"{LANGUAGE}.blocks.\1.decoder_layer",
    r"^(wte|ln_f)": rf"{LANGUAGE}.\1",
    r"decoder_layer\.(Wqkv|[qk]_ln|out_proj)": r"decoder_layer.attn.\1",
    r"\.mlp_": ".mlp.mlp_",
    r"\.attention\.norm": ".norm_latents",
    r"\.attention\.": ".",
    r"\.query\.": ".to_q.",
    r"\.key_value\.": ".to_kv.",
    r"\.out\.": ".to_out.",
}
FINE_TUNED_PREFIXES = ("perceiver.", "cross_attention.", "wte.")
REQUIRED_TEXT_SETTINGS = {
    "model_type": "mosaic_gpt",
    "alibi": True,
    "alibi_bias_max": 8,
    "attn_qk_ln": True,
    "attn_clip_qkv": None,
    "softmax_scale": None,
    "logit_scale": None,
    "prefix_lm": False,
}
VISION_SETTINGS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads image_size patch_size
    hidden_act layer_norm_eps
""".split()
CPU_FRAME_BATCH_SIZE = 4  # Larger batches exceed the CPU cache, and are slower.


class Otter(nn.Module):
    """Built on the meta device. `load_otter` assigns the parameters."""

    def __init__(self, config: OtterConfig, weights: Weights, device: torch.device) -> None:
        super().__init__()
        text, vision = config["text_config"], config["vision_config"]
        vision_settings = {name: vision[name] for name in VISION_SETTINGS if name in vision}
        self.vision = build_clip_tower(vision_settings, device)
        dim, latent_dim = text["d_model"], self.vision.config.hidden_size
        layers = range(text["n_layers"])
        with torch.device("meta"):
            self.perceiver = Resampler(weights)
            vocabulary_size, _ = weights.get_shape(f"{LANGUAGE}.wte.weight")
            self.wte, self.ln_f = nn.Embedding(vocabulary_size, dim), nn.LayerNorm(dim)
            self.decoder = nn.ModuleList(DecoderLayer(weights, index, dim) for index in layers)
            self.cross_attention = nn.ModuleList(
                GatedCrossAttention(weights, dim, latent_dim) for _ in layers
            )
        # MPT's layer norms have a bias only if one is stored.
        for name, layer in [("ln_f", self.ln_f), *self.decoder.named_modules(prefix="decoder")]:
            if rename_tensor(f"{name}.bias", STORED_NAMES) not in weights.tensors:
                layer.register_parameter("bias", None)
        self.device = device
        self.image_size: int = self.vision.config.image_size  # type: ignore[assignment]
        self.max_positions: int = text["max_seq_len"]
        heads = torch.arange(1, text["n_heads"] + 1, device=device)
        self.alibi_slopes = 2 ** (-8 * heads / text["n_heads"])

    @property
    def dtype(self) -> torch.dtype:
        return self.wte.weight.dtype

    def encode_frames(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return CLIP's last hidden states of (frames, 3, size, size), without the class token."""
        batch_size = CPU_FRAME_BATCH_SIZE if self.device.type == "cpu" else len(pixels)
        batches = pixels.to(self.device, self.dtype).split(batch_size)
        return torch.cat([self.vision(frames).last_hidden_state[:, 1:] for frames in batches])

    def encode_clip(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return a clip's (latents, dim) input to cross-attention."""
        return self.perceiver(self.encode_frames(pixels))

    def create_state(
        self, prompts: Sequence[Sequence[int]], latents: Sequence[torch.Tensor]
    ) -> DecoderState:
        """Each prompt's `latents` are (clips, latents, dim), in the order of its `<image>` tokens.

        A token attends to the latents whose number is its count of `<image>` tokens. With a count
        of 0, the authors' attention returns zero. With more `<image>` tokens than clips, it returns
        the mean of all values. One extra latent gives each result, since `key_value` is linear.
        """
        sources, numbers = [], []
        for clips in latents:
            source = clips.to(self.device, self.dtype).flatten(0, 1)
            mean = source.mean(0, keepdim=True)
            sources.append(torch.cat([torch.zeros_like(mean), source, mean]))
            numbers.append(torch.arange(-1, len(source) + 1) // clips.shape[1] + 1)
        source = pad_sequence(sources, batch_first=True)
        media = [
            pad_sequence(numbers, batch_first=True, padding_value=-1).to(self.device),
            *(layer.attn.key_value(source) for layer in self.cross_attention),  # type: ignore
        ]
        return DecoderState(pad_prompts(prompts, self.device), media)

    def compute_hidden_states(self, state: DecoderState, image_token: int) -> torch.Tensor:
        """Return the (rows, new tokens, dim) output of the last layer, and update `state.cache`."""
        latent_numbers, *key_values = state.media
        image_counts = (state.mask & (state.tokens == image_token)[:, None]).sum(2)
        clip_numbers = image_counts.minimum(latent_numbers.amax(1, keepdim=True))
        media_mask = (clip_numbers[..., None] == latent_numbers[:, None])[:, None]
        distances = state.mask.sum(2, keepdim=True) - state.mask.cumsum(2)
        bias = -self.alibi_slopes[:, None, None] * distances[:, None]
        bias = bias.where(state.mask[:, None], -torch.inf).to(self.dtype)
        hidden = self.wte(state.new_tokens.clamp(min=0))
        for index, layer in enumerate(self.decoder):
            hidden = self.cross_attention[index](hidden, key_values[index], media_mask)
            hidden = layer(hidden, bias, state.cache)
        return hidden

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return (self.ln_f(hidden) @ self.wte.weight.T).float()

    def generate_beams(
        self,
        prompts: Sequence[Sequence[int]],
        latents: Sequence[torch.Tensor],
        image_token: int,
        config: BeamSearchConfig,
    ) -> list[list[Beam]]:
        """Return each prompt's finished beams, best first."""

        def compute_next_logits(state: DecoderState) -> torch.Tensor:
            return self.compute_logits(self.compute_hidden_states(state, image_token))

        state = self.create_state(prompts, latents)
        logits = self.compute_logits(self.compute_hidden_states(state, image_token)[:, -1:])
        return search_beams(logits, compute_next_logits, state, config)


def _find_base_mismatch(config: OtterConfig, base: Weights, checkpoint: Weights) -> str | None:
    sections = ("text_config", "vision_config")
    if not isinstance(config, dict) or not all(isinstance(config.get(s), dict) for s in sections):
        return "its config.json is not an Otter model's"
    text = config["text_config"]
    for setting, expected in REQUIRED_TEXT_SETTINGS.items():
        if text.get(setting, expected) != expected:
            return f"its {setting} is {text[setting]!r}, not {expected!r}"
    for setting in ("d_model", "n_heads", "n_layers", "max_seq_len"):
        if setting not in text:
            return f"its config.json has no {setting}"
    if (layer_count := checkpoint.count_layers(f"{LANGUAGE}.blocks")) != text["n_layers"]:
        return f"it has {text['n_layers']} layers, and the checkpoint has {layer_count}"
    for name, tensor in checkpoint.tensors.items():
        base_shape = base.tensors.get(name, tensor).shape
        if base_shape != tensor.shape and name != "perceiver.frame_embs":
            return f"its {name} has the shape {tuple(base_shape)}, not {tuple(tensor.shape)}"
    return None


def load_otter(
    config: OtterConfig,
    base: Weights,
    checkpoint: Weights,
    device: torch.device,
    dtype: torch.dtype,
) -> Otter:
    """Load the base's tensors, overridden by the checkpoint's. The unused ones remain in `base`."""
    checkpoint.validate_names(["perceiver.frame_embs"])  # The base has none.
    if mismatch := _find_base_mismatch(config, base, checkpoint):
        raise InputError(
            f"{base.source} is not the base model of {checkpoint.source}: {mismatch}. The "
            "checkpoint needs OTTER-MPT1B-RPJama-Init: run `egokit data fetch captioners`."
        )
    base.tensors.update(checkpoint.tensors)
    network = Otter(config, base, device)
    # The base's untrained tensor must not replace one that the checkpoint lacks.
    checkpoint.validate_names(
        rename_tensor(name, STORED_NAMES)
        for name in network.state_dict()
        if name.startswith(FINE_TUNED_PREFIXES)
    )
    checkpoint.tensors.clear()
    base.move_into(network, STORED_NAMES, device, dtype)
    return network
