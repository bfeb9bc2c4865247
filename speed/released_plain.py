"""The authors' loop, written from the stored tensors: the reference for speed and for captions.

As in their code, the batch size is 1, every beam encodes each video again, and each step processes
the whole sequence. transformers' `generate` does the beam search.
"""

import torch
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from egokit.models.generation import BeamSearchConfig

LANGUAGE = "lang_encoder.transformer"


def apply_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, head_count: int, mask: torch.Tensor
) -> torch.Tensor:
    heads = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)


class PlainLanguageModel(PreTrainedModel, GenerationMixin):
    def __init__(self, weights: dict[str, torch.Tensor], config: dict, image_token: int) -> None:
        embeddings = weights[f"{LANGUAGE}.wte.weight"]
        super().__init__(PreTrainedConfig(vocab_size=len(embeddings)))
        self.embeddings = torch.nn.Parameter(embeddings, requires_grad=False)
        self.weights, self.sizes, self.image_token = weights, config["text_config"], image_token

    def normalize(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return functional.layer_norm(hidden, weight.shape, weight, bias)

    def project(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(hidden, self.weights[f"{name}.weight"])

    def apply_cross_attention(
        self, name: str, hidden: torch.Tensor, image_counts: torch.Tensor
    ) -> torch.Tensor:
        query = self.project(f"{name}.attn.to_q", self.normalize(f"{name}.attn.norm", hidden))
        key, value = self.project(f"{name}.attn.to_kv", self.latents.flatten(1, 2)).chunk(2, 2)
        _, clip_count, latent_count, _ = self.latents.shape
        clip_numbers = torch.arange(key.shape[1], device=self.device) // latent_count + 1
        mask = image_counts.clamp(1, clip_count) == clip_numbers
        output = apply_attention(query, key, value, 8, mask[:, None])
        output = torch.where(image_counts > clip_count, value.mean(1, keepdim=True), output)
        output = self.project(f"{name}.attn.to_out", output * (image_counts > 0))
        hidden = hidden + self.weights[f"{name}.attn_gate"].tanh() * output
        output = self.normalize(f"{name}.feed_forward.0", hidden)
        output = functional.gelu(self.project(f"{name}.feed_forward.1", output))
        output = self.project(f"{name}.feed_forward.3", output)
        return hidden + self.weights[f"{name}.ff_gate"].tanh() * output

    def apply_decoder(self, name: str, hidden: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        projections = self.project(f"{name}.attn.Wqkv", self.normalize(f"{name}.ln_1", hidden))
        query, key, value = projections.chunk(3, 2)
        query = self.normalize(f"{name}.attn.q_ln", query)
        key = self.normalize(f"{name}.attn.k_ln", key)
        output = apply_attention(query, key, value, len(bias), bias[None])
        hidden = hidden + self.project(f"{name}.attn.out_proj", output)
        output = self.project(f"{name}.mlp.mlp_up", self.normalize(f"{name}.ln_2", hidden))
        return hidden + self.project(f"{name}.mlp.mlp_down", functional.gelu(output))

    def forward(self, input_ids: torch.Tensor, **unused: object) -> CausalLMOutput:
        head_count = self.sizes["n_heads"]
        slopes = 2 ** (-8 * torch.arange(1, head_count + 1, device=self.device) / head_count)
        positions = torch.arange(input_ids.shape[1], device=self.device)
        distances = positions[:, None] - positions
        bias = (-slopes[:, None, None] * distances).masked_fill(distances < 0, -torch.inf)
        image_counts = (input_ids == self.image_token).cumsum(1)[:, :, None]
        hidden = self.embeddings[input_ids]
        for index in range(self.sizes["n_layers"]):
            name = f"{LANGUAGE}.blocks.{index}"
            hidden = self.apply_cross_attention(
                f"{name}.gated_cross_attn_layer", hidden, image_counts
            )
            hidden = self.apply_decoder(f"{name}.decoder_layer", hidden, bias)
        return CausalLMOutput(logits=self.normalize(f"{LANGUAGE}.ln_f", hidden) @ self.embeddings.T)

    def generate_tokens(
        self, prompt: list[int], latents: torch.Tensor, config: BeamSearchConfig
    ) -> list[int]:
        """`latents` has a copy for each beam: (beams, clips, latents, dim)."""
        self.latents = latents
        input_ids = torch.tensor([prompt], device=self.device)
        output_ids = self.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            use_cache=False,
            num_beams=config.beam_count,
            max_new_tokens=config.max_length,
            no_repeat_ngram_size=3,
            bad_words_ids=list(config.banned_sequences),
            eos_token_id=config.end_token,
            pad_token_id=config.end_token,
        )
        return output_ids[0, len(prompt) :].tolist()
