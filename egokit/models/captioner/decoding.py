"""Caption generation with a trained captioner."""

import numpy as np
import torch

from egokit.datasets.clips import ClipSet
from egokit.models.captioner.network import Captioner
from egokit.models.captioner.settings import GenerationConfig
from egokit.models.generation import Beam, BeamSearchConfig, DecoderState, search_beams
from egokit.retrieval.references import ReferenceClips
from egokit.utils.devices import choose_batch_size, map_batches


def generate_beams(
    model: Captioner, prompts: torch.Tensor, latents: torch.Tensor, config: GenerationConfig
) -> list[list[Beam]]:
    """Return each prompt's finished beams, best first. Their tokens index `model.words`."""
    search_config = BeamSearchConfig(
        end_token=len(model.words) - 1,
        beam_count=config.beams,
        max_length=config.max_tokens + 1,
        min_length=2,
        forces_end_token=True,
        stop_criterion="best",
    )
    state = DecoderState(prompts, list(model.project_latents(latents[:, -1])))
    logits = model.compute_logits(
        model.compute_hidden_states(prompts, latents, state.cache)[:, -1:]
    )
    return search_beams(logits, model.compute_next_logits, state, search_config)


def stack_reference_latents(
    model: Captioner, clip_latents: torch.Tensor, bank_latents: torch.Tensor, rows: np.ndarray
) -> torch.Tensor:
    """Return each clip's latents in prompt order: its references, best last, and then its own."""
    indices = torch.as_tensor(rows[:, ::-1].clip(min=0), device=model.device)
    reference_latents = bank_latents.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    return torch.cat([reference_latents, clip_latents[:, None]], 1)


def _encode_bank(model: Captioner, bank: ClipSet) -> torch.Tensor:
    def encode_batch(batch: slice) -> torch.Tensor:
        frames = bank.features.sample(bank.clips.iloc[batch], model.architecture.samples)
        return model.encode_clips(torch.from_numpy(frames), bank.clips["view"].iloc[0])

    batch_size = choose_batch_size(cpu=256, gpu=1024)
    return torch.cat(list(map_batches(encode_batch, len(bank.clips), batch_size)))


def generate_captions(
    model: Captioner,
    frames: np.ndarray,
    view: str,
    reference_clips: ReferenceClips | None,
    config: GenerationConfig,
) -> list[list[str]]:
    """Return each clip's candidate captions, best first. Each reference is encoded once."""
    rows = np.empty((len(frames), 0), int)
    bank_tokens: list[list[int]] = []
    bank_latents = model.resampler.queries[None, :]  # A placeholder, which no clip indexes.
    if reference_clips is not None and (reference_clips.rows >= 0).any():
        bank, rows = reference_clips.compact()
        bank_tokens = model.tokenize(bank.clips.text.tolist())
        bank_latents = _encode_bank(model, bank)
    texts = [[bank_tokens[row] for row in clip_rows[::-1] if row >= 0] for clip_rows in rows]
    order = np.argsort([sum(map(len, tokens)) for tokens in texts], kind="stable")  # Less padding.
    token_ids = model.words.tolist()

    def decode_caption(beam: Beam) -> str:
        tokens = [token_ids[index] for index in beam.tokens[:-1]]
        return " ".join(model.tokenizer.decode(tokens, clean_up_tokenization_spaces=False).split())

    def caption_batch(batch: slice) -> list[list[str]]:
        indices = order[batch]
        features = torch.from_numpy(frames[indices])
        if config.blank:
            features = model.inputs[view].get_buffer("centre").expand_as(features)
        prompts = model.build_sequences([texts[index] for index in indices], [[]] * len(indices))
        clip_latents = model.encode_clips(features, view)
        latents = stack_reference_latents(model, clip_latents, bank_latents, rows[indices])
        beams = generate_beams(model, prompts, latents, config)
        return [list(map(decode_caption, clip_beams)) for clip_beams in beams]

    batch_size = choose_batch_size(cpu=48, gpu=512)
    batches = map_batches(caption_batch, len(frames), batch_size, "Captioning")
    captions = [candidates for batch in batches for candidates in batch]
    return [captions[index] for index in np.argsort(order)]
