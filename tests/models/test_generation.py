"""Beam search against a plain version, on a model whose logits depend on a beam's whole history."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from egokit.models.generation import PAD, BeamSearchConfig, DecoderState, pad_prompts, search_beams

RELEASED_RULES = BeamSearchConfig(
    0, 3, 12, bans_prompt_trigrams=True, banned_sequences=[[1, 2], [4]]
)
TRAINED_RULES = BeamSearchConfig(
    0, 3, 12, min_length=2, forces_end_token=True, stop_criterion="best"
)


def compute_logits(tokens, vocabulary_size):
    logits = 2 * np.random.default_rng(zlib.crc32(bytes(tokens))).standard_normal(vocabulary_size)
    logits[0] -= 1.5  # So that some beams reach `max_length`.
    return torch.tensor(logits, dtype=torch.float32)


def is_allowed(prompt, tokens, config):
    is_end = tokens[-1] == config.end_token
    history = prompt + tokens if config.bans_prompt_trigrams else tokens
    trigrams = list(zip(history, history[1:], history[2:], strict=False))
    return not (
        (is_end and len(tokens) < config.min_length)
        or (not is_end and config.forces_end_token and len(tokens) == config.max_length)
        or tuple(history[-3:]) in trigrams[:-1]
        or any(history[-len(banned) :] == banned for banned in config.banned_sequences)
    )


def search_plainly(prompt, vocabulary_size, config):
    open_beams, finished, count = [(0.0, [])], [], config.beam_count
    for length in range(1, config.max_length + 1):
        candidates = [
            (total + float(score), [*tokens, token])
            for total, tokens in open_beams
            for token, score in enumerate(
                compute_logits(prompt + tokens, vocabulary_size).log_softmax(0)
            )
            if is_allowed(prompt, [*tokens, token], config)
        ]
        candidates.sort(reverse=True)
        finished += [
            (total / length, tokens)
            for total, tokens in candidates[:count]
            if tokens[-1] == config.end_token or length == config.max_length
        ]
        finished = sorted(finished, reverse=True)[:count]
        open_beams = [beam for beam in candidates if beam[1][-1] != config.end_token][:count]
        if len(finished) == count and candidates:
            threshold, _ = finished[0 if config.stop_criterion == "best" else -1]
            if threshold >= candidates[0][0] / length:
                break
    return finished


@pytest.mark.parametrize(
    ("config", "vocabulary_size"),
    [
        (RELEASED_RULES, 6),
        (TRAINED_RULES, 6),
        (replace(TRAINED_RULES, beam_count=1), 6),
        (replace(TRAINED_RULES, max_length=2), 6),
        (replace(TRAINED_RULES, beam_count=8, max_length=3), 4),
    ],
    ids=["released", "trained", "greedy", "one token", "more beams than tokens"],
)
def test_search_beams_matches_a_plain_search(config, vocabulary_size):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(vocabulary_size, size=rng.integers(2, 12)).tolist() for _ in range(30)]

    def compute_next_logits(state):
        logits = [
            compute_logits(tokens[mask & (tokens != PAD)].tolist(), vocabulary_size)
            for tokens, masks in zip(state.tokens, state.mask, strict=True)
            for mask in masks
        ]
        return torch.stack(logits).unflatten(0, state.mask.shape[:2])

    state = DecoderState(pad_prompts(prompts, torch.device("cpu")), [])
    results = search_beams(compute_next_logits(state)[:, -1:], compute_next_logits, state, config)
    for prompt, beams in zip(prompts, results, strict=True):
        scores, tokens = zip(*search_plainly(prompt, vocabulary_size, config), strict=True)
        assert [beam.tokens for beam in beams] == list(tokens)
        assert [beam.score for beam in beams] == pytest.approx(scores, abs=1e-5)
