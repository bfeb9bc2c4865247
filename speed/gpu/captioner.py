"""The 1.7B captioner with 3 beams and 4 references, against transformers' `generate`.

The peer runs the same network, and also caches the cross-attention keys and values between steps.
Every reference clip is distinct, and every caption has 12 tokens.
"""

import tempfile
from functools import partial
from pathlib import Path

import captioner_weights as generated
import numpy as np
import pandas as pd
import torch
from released import time_call

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.models.captioner.decoding import generate_captions
from egokit.models.captioner.network import PAD, VIDEO, Captioner
from egokit.models.captioner.settings import Architecture, GenerationConfig
from egokit.retrieval.references import ReferenceClips
from egokit.utils.devices import get_device
from egokit.utils.precision import resolve_precision

SHOTS, CONFIG = 4, GenerationConfig(beams=3, max_tokens=12)


def make_bank(path: Path, count: int, vocabulary_size: int, rng: np.random.Generator) -> ClipSet:
    np.save(path, rng.standard_normal((count, 4, generated.FEATURE_DIM), np.float32))
    clip_ids = list(map(str, range(count)))
    texts = [" ".join(map(str, rng.choice(vocabulary_size, rng.integers(6, 16)))) for _ in clip_ids]
    clips = pd.DataFrame({"clip_id": clip_ids, "video_id": clip_ids, "view": "exo", "text": texts})
    return ClipSet(clips, Features(path, order=clip_ids))


def caption_with_generate(model: Captioner, frames: np.ndarray, bank: ClipSet) -> list[str]:
    """Caption one batch. `bank` holds each clip's references in turn, best first."""
    order = np.arange(len(bank.clips)).reshape(-1, SHOTS)[:, ::-1].ravel()
    clips = bank.clips.iloc[order]
    texts = model.tokenize(clips.text.tolist())
    prompts = [texts[start : start + SHOTS] for start in range(0, len(texts), SHOTS)]
    tokens = model.build_sequences(prompts, [[]] * len(frames))
    bank_latents = model.encode_clips(torch.from_numpy(bank.features.sample(clips, 4)), "exo")
    clip_latents = model.encode_clips(torch.from_numpy(frames), "ego")
    latents = torch.cat([bank_latents.unflatten(0, (-1, SHOTS)), clip_latents[:, None]], 1)
    is_video = tokens == VIDEO
    markers = torch.where(is_video[..., None], *model.markers.to(model.lm.dtype))
    embeddings = model.lm.get_input_embeddings()(tokens.clamp(min=0))

    # `generate` repeats each prompt for its beams.
    latents = latents.repeat_interleave(CONFIG.beams, 0)
    slots = (is_video.cumsum(1) - 1).clamp(min=0).repeat_interleave(CONFIG.beams, 0)
    latent_slots = torch.arange(1 + SHOTS, device=slots.device).repeat_interleave(latents.shape[2])
    media = [
        (model.project_latents(latents.flatten(1, 2)), slots[:, None, :, None] == latent_slots)
    ]
    step_key_values = list(model.project_latents(latents[:, -1]))

    def set_media(*_: object) -> None:
        model._media = media.pop() if media else (iter(step_key_values), None)

    with model.lm.register_forward_pre_hook(set_media):
        output_ids = model.lm.generate(
            inputs_embeds=torch.where((tokens < 0)[..., None], markers, embeddings),
            attention_mask=(tokens != PAD).long(),
            num_beams=CONFIG.beams,
            max_new_tokens=CONFIG.max_tokens,
            no_repeat_ngram_size=3,
        )
    return model.tokenizer.batch_decode(output_ids)


def measure(is_small: bool) -> list[dict]:
    sizes, architecture = generated.SMOLLM2_SIZES, Architecture()
    count, peer_batch_sizes = 2048, (128, 256, 512)
    if is_small:
        sizes, architecture = generated.SMALL_SIZES, generated.SMALL_ARCHITECTURE
        count, peer_batch_sizes = 16, (4, 8)
    model = generated.build_captioner(sizes, architecture, get_device())
    model.end.bias.fill_(-20)  # No caption ends before `max_tokens`.
    rng = np.random.default_rng(0)
    frames = rng.standard_normal((count, 4, generated.FEATURE_DIM), np.float32)

    with tempfile.TemporaryDirectory() as directory:
        bank = make_bank(Path(directory, "bank.npy"), SHOTS * count, sizes["vocab_size"], rng)

        def caption_clips(clip_count: int) -> list[str]:
            references = ReferenceClips(bank, np.arange(SHOTS * clip_count).reshape(-1, SHOTS))
            captions = generate_captions(model, frames[:clip_count], "ego", references, CONFIG)
            return [candidates[0] for candidates in captions]

        def caption_with_peer(clip_count: int) -> list[str]:
            references = ClipSet(bank.clips.head(SHOTS * clip_count), bank.features)
            return caption_with_generate(model, frames[:clip_count], references)

        # Random weights give nearly flat logits, so only float32 must agree exactly.
        expected, _ = time_call(partial(caption_with_peer, 16))
        np.testing.assert_equal(time_call(partial(caption_clips, 16))[0], expected)

        model.set_precision(resolve_precision("auto"))
        peer_seconds = {
            size: min(time_call(partial(caption_with_peer, size))[1] for _ in range(2)) / size
            for size in peer_batch_sizes
        }
        seconds = min(time_call(partial(caption_clips, count))[1] for _ in range(2)) / count
    peer_times = ", ".join(f"{size}: {1000 * value:.2f} ms" for size, value in peer_seconds.items())
    return [
        {
            "job": f"Trained captioner, 3 beams, 4 references, {model.precision}, per caption",
            "peer": "transformers' generate, at its best batch size",
            "peer_seconds": min(peer_seconds.values()),
            "seconds": seconds,
            "agreement": "16 of 16 captions equal in float32",
            "note": f"The peer by batch size: {peer_times}",
        }
    ]
