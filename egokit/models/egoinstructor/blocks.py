"""The released captioners' layers: a Perceiver resampler, gated cross-attention and MPT's block.

Sizes come from the stored tensors' shapes.
"""

import torch
from torch import nn
from transformers import Cache

from egokit.models.captioner.blocks import Attention, build_feed_forward, split_heads
from egokit.models.egoinstructor.weights import Weights

LANGUAGE = "lang_encoder.transformer"
HEAD_COUNT = 8  # Of the resampler and of cross-attention, at any width.


class ResamplerLayer(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        inner_dim, dim = weights.get_shape("perceiver.layers.0.to_q.weight")
        hidden_dim, _ = weights.get_shape("perceiver.layers.0.feed_forward.1.weight")
        self.norm_media = nn.LayerNorm(dim)
        self.attention = Attention(dim, dim, inner_dim, HEAD_COUNT)
        self.feed_forward = build_feed_forward(dim, hidden_dim, bias=False)

    def forward(self, patches: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        source = torch.cat([self.norm_media(patches), self.attention.norm(latents)], 1)
        latents = latents + self.attention(latents, self.attention.key_value(source))
        return latents + self.feed_forward(latents)


class Resampler(nn.Module):
    """Maps one clip's (frames, patches, dim) tokens to (latents, dim)."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(weights.get_shape("perceiver.latents")))
        dim = self.latents.shape[1]
        frame_count, _ = weights.get_shape("perceiver.frame_embs")
        self.frame_embs = nn.Parameter(torch.empty(frame_count, dim))
        layer_count = weights.count_layers("perceiver.layers")
        self.layers = nn.ModuleList(ResamplerLayer(weights) for _ in range(layer_count))
        self.norm = nn.LayerNorm(dim)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        patches = (patches + self.frame_embs[: len(patches), None]).flatten(0, 1)[None]
        latents = self.latents[None]
        for layer in self.layers:
            latents = layer(patches, latents)
        return self.norm(latents[0])


class GatedCrossAttention(nn.Module):
    def __init__(self, weights: Weights, dim: int, latent_dim: int) -> None:
        super().__init__()
        prefix = f"{LANGUAGE}.blocks.0.gated_cross_attn_layer"
        inner_dim, _ = weights.get_shape(f"{prefix}.attn.to_q.weight")
        hidden_dim, _ = weights.get_shape(f"{prefix}.feed_forward.1.weight")
        self.attn = Attention(dim, latent_dim, inner_dim, HEAD_COUNT)
        self.feed_forward = build_feed_forward(dim, hidden_dim, bias=False)
        self.attn_gate, self.ff_gate = nn.Parameter(torch.empty(1)), nn.Parameter(torch.empty(1))

    def forward(
        self, hidden: torch.Tensor, key_values: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        hidden = hidden + self.attn_gate.tanh() * self.attn(hidden, key_values, mask)
        return hidden + self.ff_gate.tanh() * self.feed_forward(hidden)


class DecoderLayer(nn.Module):
    """MPT-1B's block. Unlike transformers' MPT, it normalizes queries and keys."""

    def __init__(self, weights: Weights, index: int, dim: int) -> None:
        super().__init__()
        hidden_dim, _ = weights.get_shape(f"{LANGUAGE}.blocks.0.decoder_layer.mlp.mlp_up.weight")
        self.index = index
        self.ln_1, self.ln_2, self.q_ln, self.k_ln = (nn.LayerNorm(dim) for _ in range(4))
        self.Wqkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out_proj = nn.Linear(dim, dim, bias=False)
        self.mlp_up = nn.Linear(dim, hidden_dim, bias=False)
        self.mlp_down = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, hidden: torch.Tensor, bias: torch.Tensor, cache: Cache) -> torch.Tensor:
        """`bias` is (rows, heads, new tokens, all tokens), and is added to the attention scores."""
        query, key, value = self.Wqkv(self.ln_1(hidden)).chunk(3, 2)
        projections = self.q_ln(query), self.k_ln(key), value
        query, key, value = (split_heads(tensor, bias.shape[1]) for tensor in projections)
        key, value = cache.update(key, value, self.index)
        output = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        hidden = hidden + self.out_proj(output.transpose(1, 2).flatten(2))
        return hidden + self.mlp_down(nn.functional.gelu(self.mlp_up(self.ln_2(hidden))))
