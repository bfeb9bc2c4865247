"""Batched beam search, for the trained and the released captioners.

A prompt's beams share one row of the key-value cache, and an attention mask selects each beam's own
tokens. So a prompt is processed and stored once, and the cache is never reordered. All state stays
on the device, which is synchronized once per step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import nn
from transformers import DynamicCache

PAD = -3  # Negative, so that no tokenizer produces it.


@dataclass(frozen=True)
class BeamSearchConfig:
    """The stopping and banning rules. A repeated trigram is always banned.

    Attributes:
        end_token: The token that finishes a beam.
        beam_count: Number of open beams, and of returned ones.
        max_length: Maximum number of generated tokens, including `end_token`.
        min_length: Minimum number of generated tokens, including `end_token`.
        forces_end_token: At `max_length`, allow only `end_token`. Otherwise beams are truncated.
        stop_criterion: With `beam_count` finished beams, a search stops once no candidate scores
            above the "best" of them, or above the "worst".
        bans_prompt_trigrams: Also ban the trigrams that occur in the prompt.
        banned_sequences: Token sequences that no beam may complete.
    """

    end_token: int
    beam_count: int
    max_length: int
    min_length: int = 1
    forces_end_token: bool = False
    stop_criterion: Literal["best", "worst"] = "worst"
    bans_prompt_trigrams: bool = False
    banned_sequences: Sequence[Sequence[int]] = ()


class Beam(NamedTuple):
    score: float  # The mean log probability of `tokens`.
    tokens: list[int]


class DecoderState:
    """The inputs of a language model's next forward pass, with one row for each prompt.

    Attributes:
        tokens: (rows, columns). The cached tokens, followed by the new ones.
        mask: (rows, new tokens, columns). The columns that each new token attends to.
        media: The model's cross-attention inputs, each with the rows as its first dimension.
        cache: The keys and values of the tokens that the model has processed.
    """

    def __init__(self, prompts: torch.Tensor, media: list[torch.Tensor]) -> None:
        self.tokens, self.media, self.cache = prompts, media, DynamicCache()
        # Padding attends to itself, since a fully masked row of attention is NaN.
        self.mask = ((prompts != PAD)[:, None] | self._make_identity(prompts)).tril()

    @staticmethod
    def _make_identity(tokens: torch.Tensor) -> torch.Tensor:
        identity = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        return identity.expand(len(tokens), -1, -1)

    @property
    def new_tokens(self) -> torch.Tensor:
        return self.tokens[:, -self.mask.shape[1] :]

    def append(self, parents: torch.Tensor, tokens: torch.Tensor) -> None:
        """Add one token per beam. `parents` indexes the `new_tokens` that they continue."""
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        self.mask = torch.cat([self.mask[rows, parents], self._make_identity(tokens)], 2)
        self.tokens = torch.cat([self.tokens, tokens], 1)

    def select_rows(self, rows: torch.Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.tokens, self.mask = self.tokens[rows], self.mask[rows]
        self.media = [tensor[rows] for tensor in self.media]


def pad_prompts(prompts: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Return the prompts as one tensor, padded on the left with `PAD`."""
    length = max(map(len, prompts))
    return torch.tensor([[PAD] * (length - len(row)) + list(row) for row in prompts], device=device)


def _ban_ngrams(scores: torch.Tensor, history: torch.Tensor, ngrams: torch.Tensor) -> None:
    """Set `scores` to -inf for tokens that complete one of (rows, beams, count, n) `ngrams`."""
    start = history.shape[2] - ngrams.shape[3] + 1
    if start >= 0:
        is_match = (ngrams[..., :-1] == history[:, :, None, start:]).all(3)
        tokens = ngrams[..., -1].clamp(min=0).expand_as(is_match)
        scores.scatter_add_(2, tokens, torch.where(is_match, -torch.inf, 0.0))


def search_beams(
    logits: torch.Tensor,
    compute_logits: Callable[[DecoderState], torch.Tensor],
    state: DecoderState,
    config: BeamSearchConfig,
) -> list[list[Beam]]:
    """Return each prompt's finished beams, best first. A finished prompt leaves the batch.

    Args:
        logits: (prompts, 1, vocabulary) float32 logits of the first token.
        compute_logits: Returns the (rows, beams, vocabulary) logits that follow `new_tokens`.
        state: The state after the forward pass over the prompts.
        config: The stopping and banning rules.
    """
    beam_count, end_token, max_length = config.beam_count, config.end_token, config.max_length
    prompt_count, _, vocabulary_size = logits.shape
    active_prompts = torch.arange(prompt_count, device=logits.device)
    is_end_token = torch.arange(vocabulary_size, device=logits.device) == end_token
    banned_ngrams = [state.tokens.new_tensor([[[tokens]]]) for tokens in config.banned_sequences]
    prompt_length = state.tokens.shape[1] if config.bans_prompt_trigrams else 0
    history, totals = state.tokens[:, None, :prompt_length], logits.new_zeros(prompt_count, 1)
    finished_scores = logits.new_full((prompt_count, beam_count), -torch.inf)
    finished_tokens = history.new_full((prompt_count, beam_count, max_length), PAD)

    for length in range(1, max_length + 1):
        scores = logits.log_softmax(2).add_(totals[..., None])
        if history.shape[2] >= 3:
            _ban_ngrams(scores, history, history.unfold(2, 3, 1))
        for ngram in banned_ngrams:
            _ban_ngrams(scores, history, ngram)
        if length < config.min_length:
            scores.masked_fill_(is_end_token, -torch.inf)
        elif length == max_length and config.forces_end_token:
            scores.masked_fill_(~is_end_token, -torch.inf)

        # Each beam has one way to end, so twice as many candidates leave enough open ones.
        totals, indices = scores.flatten(1).topk(min(2 * beam_count, scores[0].numel()))
        parents, tokens = indices // vocabulary_size, indices % vocabulary_size
        history = torch.cat([history.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)
        parents -= scores.shape[1]  # From the end, since the first beam is a prompt's last token.
        is_finished = (tokens == end_token) | (length == max_length)

        mean_scores = totals / length
        new_scores = mean_scores.where(is_finished, -torch.inf)[:, :beam_count]
        new_tokens = nn.functional.pad(
            history[:, :beam_count, prompt_length:], (0, max_length - length), value=PAD
        )
        merged_scores = torch.cat([finished_scores[active_prompts], new_scores], 1)
        merged_tokens = torch.cat([finished_tokens[active_prompts], new_tokens], 1)
        best_scores, order = merged_scores.topk(beam_count)
        finished_scores[active_prompts] = best_scores
        finished_tokens[active_prompts] = merged_tokens.take_along_dim(order[..., None], 1)

        threshold = best_scores[:, 0 if config.stop_criterion == "best" else -1]
        is_open = best_scores[:, -1].isinf() | (mean_scores[:, 0] > threshold)
        (rows,) = is_open.nonzero(as_tuple=True)  # The step's only synchronization.
        if not len(rows) or length == max_length:
            break
        if len(rows) < len(active_prompts):
            active_prompts = active_prompts[rows]
            state.select_rows(rows)
        open_totals = totals.masked_fill(is_finished, -torch.inf)[rows]
        totals, order = open_totals.topk(min(beam_count, open_totals.shape[1]))
        selection = rows[:, None], order
        history = history[selection]
        state.append(parents[selection], tokens[selection])
        logits = compute_logits(state)

    return [
        [
            Beam(score, [token for token in padded_tokens if token != PAD])
            for score, padded_tokens in zip(*beams, strict=True)
            if score > -torch.inf
        ]
        for beams in zip(finished_scores.tolist(), finished_tokens.tolist(), strict=True)
    ]
