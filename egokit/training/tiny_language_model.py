"""A tiny language model that is trained on a study's captions, so that the study runs offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from egokit.models.config import OptimizerConfig
from egokit.training import trainer
from egokit.utils import distributed, hub

OPTIMIZER_CONFIG = OptimizerConfig(epochs=1, batch_size=16, rate=0.01)
STEP_COUNT, SEQUENCE_LENGTH = 120, 64


class NextTokenLoss(torch.nn.Module):
    def __init__(self, model: GPT2LMHeadModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        token_ids = token_ids.to(self.model.device)
        logits = self.model(token_ids).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, token_ids[:, 1:])


def train_tiny_language_model(texts: Sequence[str], output_directory: Path) -> None:
    """Train a two-layer GPT-2 and its tokenizer, and save them in Hugging Face's format."""
    corpus = [f" {text}" for text in texts]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpus, vocab_size=2000, show_progress=False)
    token_ids = torch.tensor(
        [n for encoding in tokenizer.encode_batch(corpus) for n in encoding.ids]
    )
    config = AutoConfig.for_model(
        "gpt2",
        vocab_size=tokenizer.get_vocab_size(),
        n_embd=48,
        n_layer=2,
        n_head=2,
        bos_token_id=None,
        eos_token_id=None,
    )

    def load_batch(indices: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        starts = rng.integers(len(token_ids), size=(len(indices), 1))
        return token_ids[(starts + np.arange(SEQUENCE_LENGTH)) % len(token_ids)]

    example_count = STEP_COUNT * OPTIMIZER_CONFIG.batch_size
    with trainer.use_seed(0):
        model = GPT2LMHeadModel(cast(GPT2Config, config))
        # With the default scale, words that share contexts get embeddings too close to separate.
        torch.nn.init.normal_(model.transformer.wte.weight, std=0.3)
        objective = NextTokenLoss(model)
        trainer.fit(
            objective, load_batch, example_count, lambda: 0, OPTIMIZER_CONFIG, 0, output_directory
        )
    if distributed.is_first_process():
        with hub.suppress_logging():
            model.save_pretrained(output_directory)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(
            output_directory
        )
