"""Pretrained text encoders, and a cache of their embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched, chain

import numpy as np
import torch
from torch import nn

from egokit.models.openclip import OpenClipText
from egokit.utils import cache, cache_keys, hub
from egokit.utils.devices import (
    choose_batch_size,
    map_batches,
    prepare_for_inference,
    use_autocast,
)
from egokit.utils.precision import ResolvedPrecision

VISION_WEIGHT_PREFIXES = ("vision_model.", "visual_projection.", "mit.", "prompts_")
TEXTS_PER_CACHE_WRITE = 4096


def embed_tokens(
    encode: Callable[[list[list[int]]], torch.Tensor], tokens: Sequence[Sequence[int]]
) -> np.ndarray:
    """Encode each distinct token sequence once, in batches of similar length."""
    distinct = sorted(set(map(tuple, tokens)), key=lambda ids: (len(ids), ids))

    def encode_batch(batch: slice) -> torch.Tensor:
        return encode([list(ids) for ids in distinct[batch]]).float().cpu()

    batch_size = choose_batch_size(cpu=128, gpu=2048)
    batches = map_batches(encode_batch, len(distinct), batch_size, "Embedding texts")
    vectors = torch.cat(list(batches)).numpy()
    index_by_tokens = {ids: index for index, ids in enumerate(distinct)}
    return vectors[[index_by_tokens[tuple(ids)] for ids in tokens]]


class HubText(nn.Module):
    """A dual encoder's text tower, or the mean of any other encoder's last layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = hub.load_pretrained("AutoTokenizer", name, split_special_tokens=True)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model, missing = hub.load_with_missing_keys("AutoModel", name, dtype=torch.float32)
        hub.validate_weights_loaded(name, missing, ("pooler.", "decoder.", *VISION_WEIGHT_PREFIXES))
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        self.model.vision_model = None
        config = self.model.config.get_text_config()
        self.max_length = min(
            getattr(config, "max_position_embeddings", 512), self.tokenizer.model_max_length
        )
        # SigLIP pools its last position, so it needs the unmasked padding that it was trained with.
        # It was trained on lower case, which the Gemma tokenizer of SigLIP 2 does not apply.
        self.is_siglip = config.model_type.startswith("siglip")
        self.lower_case = self.is_siglip and self.tokenizer.init_kwargs.get("do_lower_case", True)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self.lower_case else list(texts)
        return list(self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"])

    def pad_tokens(self, tokens: Sequence[Sequence[int]]) -> dict[str, torch.Tensor]:
        """Return the model's inputs as CPU tensors. Unlike `tokenizer.pad`, it is vectorised."""
        lengths = np.fromiter(map(len, tokens), np.int64)
        mask = np.arange(self.max_length if self.is_siglip else lengths.max()) < lengths[:, None]
        if self.tokenizer.padding_side == "left" and not self.is_siglip:
            mask = mask[:, ::-1]
        input_ids = np.full(mask.shape, self.tokenizer.pad_token_id, np.int64)
        input_ids[mask] = np.fromiter(chain.from_iterable(tokens), np.int64)
        inputs = {"input_ids": torch.from_numpy(input_ids)}
        if not self.is_siglip:
            inputs["attention_mask"] = torch.from_numpy(mask.astype(np.int64))
        return inputs

    def encode_padded(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Encode the result of `pad_tokens`, which must be on the model's device."""
        if hasattr(self.model, "get_text_features"):
            return self.model.get_text_features(**inputs).pooler_output
        mask = inputs["attention_mask"][..., None]
        return (self.model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    def forward(self, tokens: list[list[int]]) -> torch.Tensor:
        inputs = self.pad_tokens(tokens)
        return self.encode_padded({key: inputs[key].to(self.model.device) for key in inputs})


def frozen_vectors(
    name: str, texts: Sequence[str], precision: ResolvedPrecision = "float32"
) -> np.ndarray:
    """Embed texts with a frozen pretrained encoder. Each text is encoded once, and then cached.

    Args:
        name: A Hugging Face or open_clip model, or its directory.
        texts: The texts to embed.
        precision: "float32", or "bfloat16" for mixed precision.

    Returns:
        A float32 array with one row per text.

    Raises:
        InputError: The model cannot be loaded, or lacks weights of its text encoder.
    """

    def embed_missing(missing_texts: list[str]) -> Iterator[dict[str, bytes]]:
        tower = OpenClipText(name) if hub.is_open_clip(name) else HubText(name)
        prepare_for_inference(tower)
        for batch in batched(missing_texts, TEXTS_PER_CACHE_WRITE):
            with use_autocast(precision):
                vectors = embed_tokens(tower, tower.tokenize(batch))
            yield dict(zip(batch, map(bytes, vectors), strict=True))

    key = cache_keys.make_key(frozen_vectors, hub.get_model_identity(name), precision)
    serialized = cache.get_or_compute_many("texts", key, texts, embed_missing)
    return np.frombuffer(bytearray().join(serialized), np.float32).reshape(len(texts), -1)
