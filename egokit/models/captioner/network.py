"""The captioner: a frozen language model that attends to clips through gated cross-attention.

Its input is `<video> reference <eoc> ... <video> caption <eoc>`. The two markers are learned
embeddings and not tokens of the tokenizer, so a caption that spells one of them stays text.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import nn
from transformers import Cache

from egokit.models import checkpoints
from egokit.models.captioner.blocks import GatedCrossAttention, Resampler
from egokit.models.captioner.settings import Architecture
from egokit.models.generation import PAD, DecoderState, pad_prompts
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.towers import ViewInput
from egokit.utils import hub
from egokit.utils.devices import prepare_for_inference
from egokit.utils.errors import InputError
from egokit.utils.key_value_cache import make_cache_arguments
from egokit.utils.precision import ResolvedPrecision, resolve_precision

VIDEO, EOC = -1, -2
MAX_TEXT_TOKENS = 64  # Of one caption or reference.
INITIAL_END_LOG_ODDS = -3  # About one token in twenty ends a caption.
LANGUAGE_MODEL_DIRECTORY = "language_model"  # For one that was trained with the captioner.


class Captioner(nn.Module):
    """The names of submodules, parameters and buffers are the tensor names in saved captioners.

    Attributes:
        words: The token id of each output. The last one is `EOC`.
    """

    words: torch.Tensor
    head: torch.Tensor
    head_bias: torch.Tensor | None
    precision: ResolvedPrecision = "float32"
    _media: tuple[Iterator[torch.Tensor], torch.Tensor | None]  # Set during a forward pass.

    def __init__(
        self, architecture: Architecture, expects: Mapping[str, FeatureSpec], language_model: str
    ) -> None:
        super().__init__()
        self.architecture, self.expects = architecture, dict(expects)
        self.tokenizer = hub.load_pretrained(
            "AutoTokenizer", language_model, split_special_tokens=True
        )
        lm = hub.load_pretrained("AutoModelForCausalLM", language_model, dtype=torch.float32)
        self.lm = lm.requires_grad_(False).eval()
        embeddings = lm.get_input_embeddings().weight
        self.markers = nn.Parameter(
            embeddings.mean(0) + 0.5 * embeddings.std() * torch.randn(2, embeddings.shape[1])
        )
        self.end = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1)
        nn.init.zeros_(self.end.weight)
        self.restrict_vocabulary(range(len(self.tokenizer)))
        latent_dim = architecture.width
        self.inputs = nn.ModuleDict(
            {
                view: ViewInput(spec.width, latent_dim, True, architecture.dropout)
                for view, spec in expects.items()
            }
        )
        sizes = architecture.heads, architecture.expansion
        self.resampler = Resampler(
            latent_dim,
            architecture.resampler_layers,
            architecture.queries,
            *sizes,
            architecture.samples,
        )
        config = lm.config.get_text_config()
        layers = next(
            module
            for module in lm.base_model.modules()
            if isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers
        )
        self.blocks = nn.ModuleList()
        for layer in layers[architecture.every - 1 :: architecture.every]:
            self.blocks.append(GatedCrossAttention(config.hidden_size, latent_dim, *sizes))
            layer.register_forward_pre_hook(partial(self._apply_block, self.blocks[-1]))
        self.max_positions: int = getattr(config, "max_position_embeddings", 1 << 30)

    def _apply_block(
        self, block: nn.Module, layer: nn.Module, arguments: tuple[object, ...]
    ) -> tuple[object, ...]:
        key_values, mask = self._media
        return block(arguments[0], next(key_values), mask), *arguments[1:]

    def train(self, mode: bool = True) -> Self:
        super().train(mode).lm.eval()
        return self

    @property
    def device(self) -> torch.device:
        return self.markers.device

    def set_precision(self, precision: ResolvedPrecision) -> Self:
        """Convert the large layers' weights, for inference.

        The feature normalization, position frequencies and output head stay in float32: bfloat16
        would round GPT-2's logits, which are near -100, to steps of 0.5.
        """
        self.precision = precision
        for weight in nn.ModuleList([self.lm, self.resampler, self.blocks]).parameters():
            weight.data = weight.data.to(getattr(torch, precision))
        return self

    def restrict_vocabulary(self, token_ids: Sequence[int]) -> None:
        """Generate only these tokens. In a small model, the full head is half of the work."""
        head = self.lm.get_output_embeddings()
        self.register_buffer("words", torch.tensor([*token_ids, EOC], device=self.device))
        rows = slice(len(token_ids)) if len(token_ids) == len(self.tokenizer) else self.words[:-1]
        bias = None if head.bias is None else head.bias[rows].float()
        self.register_buffer("head", head.weight[rows].detach().float(), persistent=False)
        self.register_buffer("head_bias", bias, persistent=False)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        spaced_texts = [" " + " ".join(text.split()) for text in texts]
        rows = self.tokenizer(spaced_texts, add_special_tokens=False)["input_ids"] if texts else []
        return [token_ids[:MAX_TEXT_TOKENS] for token_ids in rows]

    def build_sequences(
        self, references: Sequence[Sequence[list[int]]], captions: Sequence[list[int]]
    ) -> torch.Tensor:
        """Return token ids, padded on the left. Each row ends with `<video>` and its caption."""
        rows = [
            [*(token for text in texts for token in (VIDEO, *text, EOC)), VIDEO, *caption]
            for texts, caption in zip(references, captions, strict=True)
        ]
        return pad_prompts(rows, self.device)

    def encode_clips(self, frames: torch.Tensor, view: str) -> torch.Tensor:
        """Map (clips, samples, feature_dim) features to (clips, queries, width) latents."""
        return self.resampler(self.inputs[view](frames.to(self.device)).to(self.lm.dtype))

    def project_latents(self, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each block's cross-attention keys and values."""
        return (block.attention.key_value(latents) for block in self.blocks)  # type: ignore

    def _run_language_model(
        self,
        tokens: torch.Tensor,
        attention_mask: torch.Tensor,
        positions: torch.Tensor,
        cache: Cache | None,
        key_values: Iterable[torch.Tensor],
        media_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # The first comparison avoids a synchronization.
        if attention_mask.shape[-1] > self.max_positions and positions.max() >= self.max_positions:
            raise InputError(
                f"The language model accepts at most {self.max_positions} tokens. "
                "Use fewer `shots`."
            )
        video_marker, end_marker = self.markers.to(self.lm.dtype)
        markers = torch.where((tokens == VIDEO)[..., None], video_marker, end_marker)
        embeddings = self.lm.get_input_embeddings()(tokens.clamp(min=0))
        self._media = iter(key_values), media_mask
        try:
            return self.lm.base_model(
                inputs_embeds=torch.where((tokens < 0)[..., None], markers, embeddings),
                attention_mask=attention_mask,
                position_ids=positions,
                **make_cache_arguments(cache),
            ).last_hidden_state
        finally:
            del self._media

    def compute_hidden_states(
        self, tokens: torch.Tensor, latents: torch.Tensor, cache: Cache | None = None
    ) -> torch.Tensor:
        """Return each token's hidden state. A token attends only to the last clip before it.

        Args:
            tokens: From `build_sequences`.
            latents: (rows, slots, queries, width). The last slot holds each row's last clip.
            cache: Receives the tokens' keys and values.
        """
        is_token, is_video = tokens != PAD, tokens == VIDEO
        _, slot_count, query_count, _ = latents.shape
        later_video_counts = is_video.sum(1, keepdim=True) - is_video.cumsum(1)
        token_slots = (slot_count - 1 - later_video_counts).clamp(min=0)
        latent_slots = torch.arange(slot_count * query_count, device=self.device) // query_count
        positions = (is_token.cumsum(1) - 1).clamp(min=0)
        key_values = self.project_latents(latents.flatten(1, 2))
        media_mask = token_slots[:, None, :, None] == latent_slots
        return self._run_language_model(
            tokens, is_token.long(), positions, cache, key_values, media_mask
        )

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return a logit for each of `words`. That of `EOC` is relative to the others' total."""
        hidden = hidden.float()
        word_logits = nn.functional.linear(hidden, self.head, self.head_bias).float()
        end_log_odds = self.end(nn.functional.layer_norm(hidden, hidden.shape[-1:]))
        end_logit = word_logits.logsumexp(-1, keepdim=True) + end_log_odds + INITIAL_END_LOG_ODDS
        return torch.cat([word_logits, end_logit], -1)

    def compute_next_logits(self, state: DecoderState) -> torch.Tensor:
        """Run one step of beam search. `state.media` is `project_latents` of each last clip."""
        tokens, positions = self.words[state.new_tokens], state.mask.sum(2) - 1
        bias = torch.where(state.mask[:, None], 0, torch.finfo(self.lm.dtype).min).to(self.lm.dtype)
        hidden = self._run_language_model(tokens, bias, positions, state.cache, state.media)
        return self.compute_logits(hidden)

    def save(self, directory: Path) -> None:
        if self.architecture.language_model is None:
            with hub.suppress_logging():
                self.lm.save_pretrained(directory / LANGUAGE_MODEL_DIRECTORY)
            self.tokenizer.save_pretrained(directory / LANGUAGE_MODEL_DIRECTORY)
        config = {
            "architecture": self.architecture.model_dump(include=set(Architecture.model_fields)),
            "expects": {view: vars(spec) for view, spec in self.expects.items()},
        }
        checkpoints.save(directory, "captioner", config, checkpoints.get_trainable_state(self))

    @classmethod
    def load(cls, directory: Path, precision: str | None = None) -> Self:
        config, weights = checkpoints.load(directory, "captioner")
        architecture = Architecture.parse(config["architecture"], directory)
        expects = {view: FeatureSpec(**spec) for view, spec in config["expects"].items()}
        language_model = architecture.language_model or str(directory / LANGUAGE_MODEL_DIRECTORY)
        model = cls(architecture, expects, language_model)
        model.restrict_vocabulary(weights["words"][:-1].tolist())
        model.load_state_dict(model.state_dict() | weights)
        return prepare_for_inference(model.set_precision(resolve_precision(precision)))
