"""The retriever's two towers: CLIP-style Transformers over feature vectors and over tokens.

The names of submodules and buffers are keys in saved checkpoints.
"""

import html
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import cast

import ftfy
import torch
from tokenizers import Tokenizer
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention


def apply_quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x)


def _attend(attention: nn.MultiheadAttention, x: torch.Tensor, causal: bool) -> torch.Tensor:
    weight, bias, dim = attention.in_proj_weight, attention.in_proj_bias, attention.embed_dim
    if x.shape[1] == 1:  # Self-attention over one position returns its value.
        return attention.out_proj(linear(x, weight[-dim:], bias[-dim:]))
    heads = linear(x, weight, bias).unflatten(2, (3, attention.num_heads, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)
    output = scaled_dot_product_attention(query, key, value, is_causal=causal)
    return attention.out_proj(output.transpose(1, 2).flatten(2))


class Blocks(nn.Module):
    """Pre-norm Transformer layers and a final layer norm."""

    def __init__(self, dim: int, layer_count: int, head_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                dim, head_count, 4 * dim, 0, apply_quick_gelu, batch_first=True, norm_first=True
            )
            for _ in range(layer_count)
        )
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: torch.Tensor, causal: bool = False) -> torch.Tensor:
        """Equals the layers' own `forward`, without building a causal mask."""
        for layer in cast("list[nn.TransformerEncoderLayer]", self.layers):
            x = x + _attend(layer.self_attn, layer.norm1(x), causal)
            x = x + layer.linear2(apply_quick_gelu(layer.linear1(layer.norm2(x))))
        return self.norm(x)


class ViewInput(nn.Module):
    """Standardises one view's features, and optionally projects them to the tower's dimension."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, feature_dim: int, dim: int, project: bool, dropout: float) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_dim))
        self.register_buffer("spread", torch.ones(()))
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(feature_dim, dim) if project else nn.Identity()

    def calibrate(self, frames: torch.Tensor) -> None:
        """Fit the mean and scale, without which the position encoding dominates small features."""
        self.centre.copy_(frames.mean((0, 1)))
        self.spread.copy_((frames - self.centre).std().clamp(min=1e-8))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.linear(self.dropout((frames - self.centre) / self.spread))


class Whitening(nn.Module):
    """ZCA whitening of a frozen encoder's text vectors, which are anisotropic within a domain."""

    centre: torch.Tensor
    basis: torch.Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("basis", torch.eye(dim))

    def calibrate(self, vectors: torch.Tensor) -> None:
        variances, axes = torch.linalg.eigh(vectors.T.cov().double())
        regularized_variances = variances + 0.1 * variances.mean() + 1e-12
        self.centre.copy_(vectors.mean(0))
        self.basis.copy_(axes * regularized_variances.rsqrt() @ axes.T)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return (vectors - self.centre) @ self.basis


class VideoTower(nn.Module):
    """Sinusoidal position encoding, a Transformer that both views share, and mean pooling."""

    def __init__(self, dim: int, layer_count: int, head_count: int) -> None:
        super().__init__()
        self.blocks = Blocks(dim, layer_count, head_count)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        _, length, dim = frames.shape
        periods = 10_000 ** (torch.arange(0, dim, 2, device=frames.device) / dim)
        angles = torch.arange(length, device=frames.device)[:, None] / periods
        encoding = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :dim]
        return self.blocks(frames + encoding.to(frames)).mean(1)


class MeanOfRelu(nn.Module):
    """The activation and pooling of the `mlp` baseline, between its two linear layers."""

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.relu().mean(1)


@lru_cache(1 << 16)  # Every epoch tokenizes the same texts.
def _clean_text(text: str) -> str:
    return html.unescape(html.unescape(ftfy.fix_text(text))).strip()


def truncate_tokens(token_ids: list[int], max_tokens: int) -> list[int]:
    """Return at most `max_tokens` tokens, including the end token."""
    if len(token_ids) <= max_tokens:
        return token_ids
    return [*token_ids[: max_tokens - 1], token_ids[-1]]


class CausalText(nn.Module):
    """CLIP's text Transformer, pooled at the end token, which padding therefore cannot affect."""

    def __init__(
        self, tokenizer: Tokenizer, dim: int, layer_count: int, head_count: int, max_tokens: int
    ) -> None:
        super().__init__()
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        tokenizer.encode_special_tokens = True  # A text that spells the end token stays text.
        self.tokens = nn.Embedding(tokenizer.get_vocab_size(), dim)
        self.positions = nn.Parameter(0.01 * torch.randn(max_tokens, dim))
        self.blocks = Blocks(dim, layer_count, head_count)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self.tokenizer.encode_batch_fast([_clean_text(text) for text in texts])
        return [encoding.ids for encoding in encodings]

    def pad_tokens(self, tokens: list[list[int]]) -> dict[str, torch.Tensor]:
        tokens = [truncate_tokens(ids, self.max_tokens) for ids in tokens]
        lengths = [len(ids) for ids in tokens]
        max_length = max(lengths)
        input_ids = torch.tensor([ids + [0] * (max_length - len(ids)) for ids in tokens])
        return {"input_ids": input_ids, "lengths": torch.tensor(lengths)}

    def encode_padded(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        x = self.tokens(inputs["input_ids"])
        x = self.blocks(x + self.positions[: x.shape[1]], causal=True)
        return x[torch.arange(len(x), device=x.device), inputs["lengths"] - 1]
