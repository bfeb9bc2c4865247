"""The cross-view retriever's network, for the released checkpoint and for trained models."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import nn

from egokit.models import checkpoints
from egokit.models.embedding import l2_normalize
from egokit.models.encoders import HubText, embed_tokens, frozen_vectors
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.settings import Architecture
from egokit.models.retriever.towers import (
    CausalText,
    MeanOfRelu,
    VideoTower,
    ViewInput,
    Whitening,
    truncate_tokens,
)
from egokit.utils import storage
from egokit.utils.devices import (
    choose_batch_size,
    map_batches,
    prepare_for_inference,
    use_autocast,
    use_inference_mode,
)
from egokit.utils.precision import ResolvedPrecision

INITIAL_TEMPERATURE, MIN_TEMPERATURE = 0.07, 0.01
TOKENIZER_FILENAME = "tokenizer.json"

type TextInputs = dict[str, torch.Tensor]


class Retriever(nn.Module):
    """Embeds clips of either view, and texts, into one space.

    With `zero_shot`, both embeddings get extra dimensions that add the pretrained similarity of a
    frozen dual encoder to the learned similarity.
    """

    precision: ResolvedPrecision = "float32"  # Of `embed_clips` and `embed_texts`.

    def __init__(
        self,
        architecture: Architecture,
        expects: Mapping[str, FeatureSpec],
        tokenizer: Tokenizer | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.expects = architecture, dict(expects)
        self.samples = architecture.samples
        self.similarity = "dot" if architecture.zero_shot else "cosine"
        self.max_tokens: int | None = None
        self.notes: list[str] = []
        self.text: CausalText | HubText | None = None  # None for a frozen encoder.
        dim, heads = architecture.width, architecture.heads
        if architecture.text is None:
            assert tokenizer, "a text tower that is trained from scratch needs a tokenizer"
            self.max_tokens = architecture.text_limit
            self.text = CausalText(
                tokenizer, architecture.text_width, architecture.text_layers, heads, self.max_tokens
            )
        elif not architecture.frozen_text:
            self.text = HubText(architecture.text)
        self.text_dim = self._run_text_tower(self.prepare_texts(["a"])).shape[1]
        is_mlp = architecture.network == "mlp"
        embedding_dim = self.text_dim if is_mlp else architecture.embedding
        project = is_mlp or {spec.width for spec in expects.values()} != {dim}
        self.inputs = nn.ModuleDict()
        for view, spec in expects.items():
            self.inputs[view] = ViewInput(spec.width, dim, project, architecture.dropout)
        self.video = MeanOfRelu() if is_mlp else VideoTower(dim, architecture.layers, heads)
        self.video_projection = nn.Linear(dim, embedding_dim, bias=False)
        self.text_projection = nn.Linear(self.text_dim, embedding_dim, bias=False)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / INITIAL_TEMPERATURE)))
        if is_mlp:
            nn.init.eye_(self.text_projection.weight).requires_grad_(False)
        needs_whitening = self.text is None and not is_mlp
        self.whitening = Whitening(self.text_dim) if needs_whitening else nn.Identity()

    @property
    def device(self) -> torch.device:
        return self.log_scale.device

    @property
    def temperature(self) -> torch.Tensor:
        return self.log_scale.neg().exp().clamp(min=MIN_TEMPERATURE)

    def prepare_texts(self, texts: Sequence[str]) -> TextInputs:
        """Return padded tokens, or a frozen encoder's vectors. This uses no trainable weights."""
        if self.text is None:
            return {"vectors": torch.from_numpy(frozen_vectors(str(self.architecture.text), texts))}
        return self.text.pad_tokens(self.text.tokenize(texts))

    def _run_text_tower(self, inputs: TextInputs) -> torch.Tensor:
        return inputs["vectors"] if self.text is None else self.text.encode_padded(inputs)

    def encode_prepared(self, inputs: TextInputs) -> torch.Tensor:
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        return self.text_projection(self.whitening(self._run_text_tower(inputs)))

    def encode_clips(self, frames: torch.Tensor, view: str) -> torch.Tensor:
        return self.video_projection(self.video(self.inputs[view](frames)))

    def _append_zero_shot(self, learned: np.ndarray, pretrained: np.ndarray) -> np.ndarray:
        if not (weight := self.architecture.zero_shot):
            return learned
        return np.hstack([l2_normalize(learned), weight**0.5 * l2_normalize(pretrained)])

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        def embed_batch(batch: slice) -> torch.Tensor:
            return self.encode_clips(torch.from_numpy(frames[batch]).to(self.device), view).cpu()

        batch_size = max(1, choose_batch_size(cpu=1024, gpu=32_768) // frames.shape[1])
        with use_autocast(self.precision):
            learned = torch.cat(list(map_batches(embed_batch, len(frames), batch_size)))
        pretrained = np.zeros((len(frames), self.text_dim), np.float32)
        if self.architecture.zero_shot and self.expects[view].encoder == self.architecture.text:
            pretrained = l2_normalize(frames).mean(1)
        return self._append_zero_shot(learned.float().numpy(), pretrained)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        if (tower := self.text) is None:
            inputs = self.prepare_texts(texts)
            with use_inference_mode():
                learned = self.encode_prepared(inputs).cpu()
            return self._append_zero_shot(learned.numpy(), inputs["vectors"].numpy())
        tokens = tower.tokenize(texts)
        if (limit := self.max_tokens) and (long_count := sum(len(ids) > limit for ids in tokens)):
            self.notes = [f"{long_count:,} texts were cut to {limit} tokens."]
            tokens = [truncate_tokens(ids, limit) for ids in tokens]
        with use_autocast(self.precision):
            return embed_tokens(lambda batch: self.encode_prepared(tower.pad_tokens(batch)), tokens)

    def for_benchmark(self, name: str) -> Self:
        """Return a shallow copy that shares the weights and has its own `notes`."""
        clone = copy.copy(self)
        clone.notes = []
        return clone

    def save(self, directory: Path) -> None:
        if isinstance(self.text, CausalText):
            storage.write_text(directory / TOKENIZER_FILENAME, self.text.tokenizer.to_str())
        config = {
            "architecture": self.architecture.model_dump(include=set(Architecture.model_fields)),
            "expects": {view: vars(spec) for view, spec in self.expects.items()},
        }
        checkpoints.save(directory, "retriever", config, self.state_dict())

    @classmethod
    def load(cls, directory: Path) -> Self:
        config, weights = checkpoints.load(directory, "retriever")
        architecture = Architecture.parse(config["architecture"], directory)
        tokenizer = None
        if architecture.text is None:
            tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILENAME))
        expects = {view: FeatureSpec(**spec) for view, spec in config["expects"].items()}
        model = cls(architecture, expects, tokenizer)
        model.load_state_dict(weights)
        return prepare_for_inference(model)
