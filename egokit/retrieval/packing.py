"""Greedy decoding of many prompts as one sequence, after a prefix that they all share.

A token attends to the prefix and to its own prompt. Unlike in transformers' `generate`, the prefix
is processed and stored once, nothing is padded, and a finished response costs nothing more.
"""

import copy
from itertools import batched
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from egokit.utils.devices import choose_batch_size
from egokit.utils.key_value_cache import make_cache_arguments

PREFIX = -1  # The prompt index of the prefix's tokens.


class Token(NamedTuple):
    prompt_index: int
    position: int
    token_id: int


class PackedSequence:
    """The key-value cache of the tokens processed so far, and the prompt index of each."""

    def __init__(self) -> None:
        self.cache, self.prompt_indices = DynamicCache(), torch.empty(0, dtype=torch.long)

    def append(self, model: PreTrainedModel, tokens: list[Token]) -> dict[int, Token]:
        """Process `tokens`, and return the most probable next token of each of their prompts."""
        next_tokens: dict[int, Token] = {}
        for chunk in batched(tokens, choose_batch_size(cpu=400, gpu=4000)):
            indices, positions, token_ids = torch.tensor(chunk).T
            cached_count = len(self.prompt_indices)
            self.prompt_indices = torch.cat([self.prompt_indices, indices])
            owners = self.prompt_indices.to(model.device)
            mask = ((owners[cached_count:, None] == owners) | (owners == PREFIX)).tril(cached_count)
            last = indices.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
            logits = model(
                token_ids[None].to(model.device),
                attention_mask=mask[None, None],
                position_ids=positions[None].to(model.device),
                logits_to_keep=last,
                **make_cache_arguments(self.cache),
            ).logits[0]
            rows = torch.stack([indices[last], positions[last] + 1, logits.argmax(1).cpu()], 1)
            next_tokens |= {row[0]: Token(*row) for row in rows.tolist()}
        return next_tokens

    def select_prompts(self, prompt_indices: list[int]) -> None:
        """Drop the other prompts' tokens, if that saves more than the copy costs."""
        is_needed = torch.isin(self.prompt_indices, torch.tensor([PREFIX, *prompt_indices]))
        if is_needed.float().mean() < 0.8:
            self.prompt_indices = self.prompt_indices[is_needed]
            for layer in cast("list[Any]", self.cache.layers):
                layer.keys, layer.values = (
                    layer.keys[:, :, is_needed],
                    layer.values[:, :, is_needed],
                )


class PackedDecoder:
    def __init__(self, model: PreTrainedModel, prefix: list[int]) -> None:
        self.model, self.prefix_length, self.prefix = model, len(prefix), PackedSequence()
        self.prefix.append(model, [Token(PREFIX, *token) for token in enumerate(prefix)])

    def generate(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        """Return each prompt's response, without its end token. Prompts start with the prefix."""
        tokens = [
            Token(index, position, prompt[position])
            for index, prompt in enumerate(prompts)
            for position in range(self.prefix_length, len(prompt))
        ]
        # Keys and values take 0.4 MB per token in a 1.7B model.
        if len(tokens) > choose_batch_size(cpu=4000, gpu=16_000) and (half := len(prompts) // 2):
            halves = prompts[:half], prompts[half:]
            return [response for subset in halves for response in self.generate(subset, max_tokens)]

        end_tokens = np.atleast_1d(self.model.generation_config.eos_token_id)
        sequence = copy.deepcopy(self.prefix)
        responses: list[list[int]] = [[] for _ in prompts]
        for _ in range(max_tokens):
            next_tokens = sequence.append(self.model, tokens).values()
            tokens = [token for token in next_tokens if token.token_id not in end_tokens]
            if not tokens:
                break
            for token in tokens:
                responses[token.prompt_index].append(token.token_id)
            sequence.select_prompts([token.prompt_index for token in tokens])
        return responses
