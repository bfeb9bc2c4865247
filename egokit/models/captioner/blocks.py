"""The layers that Flamingo adds to a frozen language model: a resampler and gated cross-attention.

Attribute names are the tensor names in saved captioners.
"""

import torch
from torch import nn

# Adam moves a weight by about the learning rate per step: too slowly to open a gate in a short run.
GATE_SCALE = 10


def build_feed_forward(dim: int, hidden_dim: int, bias: bool = True) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(dim),
        nn.Linear(dim, hidden_dim, bias),
        nn.GELU(),
        nn.Linear(hidden_dim, dim, bias),
    )


def split_heads(tensor: torch.Tensor, head_count: int) -> torch.Tensor:
    """Reshape (batch, tokens, dim) to (batch, heads, tokens, dim / heads)."""
    return tensor.unflatten(2, (head_count, -1)).transpose(1, 2)


class Attention(nn.Module):
    """Pre-norm attention to a source. The caller applies `key_value`, so that it can be cached."""

    def __init__(self, dim: int, source_dim: int, inner_dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(dim)
        self.query = nn.Linear(dim, inner_dim, bias=False)
        self.out = nn.Linear(inner_dim, dim, bias=False)
        self.key_value = nn.Linear(source_dim, 2 * inner_dim, bias=False)

    def forward(
        self, hidden: torch.Tensor, key_values: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        projections = self.query(self.norm(hidden)), *key_values.chunk(2, 2)
        query, key, value = (split_heads(tensor, self.head_count) for tensor in projections)
        output = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        return self.out(output.transpose(1, 2).flatten(2))


class Resampler(nn.Module):
    """A Perceiver resampler, which turns a clip's feature vectors into `query_count` latents."""

    def __init__(
        self,
        dim: int,
        layer_count: int,
        query_count: int,
        head_count: int,
        expansion: int,
        sample_count: int,
    ) -> None:
        super().__init__()
        layers = range(layer_count)
        self.queries = nn.Parameter(0.1 * torch.randn(query_count, dim))
        self.times = nn.Parameter(0.02 * torch.randn(sample_count, dim))
        self.attentions = nn.ModuleList(Attention(dim, dim, dim, head_count) for _ in layers)
        self.feed_forwards = nn.ModuleList(build_feed_forward(dim, expansion * dim) for _ in layers)
        self.row_norm, self.norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.row_norm(features + self.times)
        latents = self.queries.expand(len(features), -1, -1)
        for attention, feed_forward in zip(self.attentions, self.feed_forwards, strict=True):
            source = torch.cat([features, latents], 1)
            key_values = attention.key_value(source)  # type: ignore[operator]
            latents = latents + attention(latents, key_values)
            latents = latents + feed_forward(latents)
        return self.norm(latents)


class GatedCrossAttention(nn.Module):
    """The gates start at zero, so training starts from the unmodified language model."""

    def __init__(self, dim: int, latent_dim: int, head_count: int, expansion: int) -> None:
        super().__init__()
        self.attention = Attention(dim, latent_dim, latent_dim, head_count)
        self.dense = build_feed_forward(dim, expansion * dim)
        self.gates = nn.Parameter(torch.zeros(2))

    def get_gate_values(self) -> torch.Tensor:
        return (GATE_SCALE * self.gates).tanh()

    def forward(
        self, hidden: torch.Tensor, key_values: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        # Gates are relative to the hidden state's RMS, which varies widely by model and layer.
        rms = hidden.detach().square().mean(2, keepdim=True).sqrt()
        attention_gate, dense_gate = (rms * gate for gate in self.get_gate_values())
        hidden = hidden + attention_gate * self.attention(hidden, key_values, mask)
        return hidden + dense_gate * self.dense(hidden)
