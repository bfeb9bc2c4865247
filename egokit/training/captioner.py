"""Train a captioner on ego clips and their references."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import nn

from egokit.datasets.clips import ClipSet
from egokit.models.captioner.decoding import stack_reference_latents
from egokit.models.captioner.network import EOC, Captioner
from egokit.models.captioner.settings import TrainingConfig
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.towers import ViewInput
from egokit.retrieval.references import NONE, ReferenceClips
from egokit.training import trainer
from egokit.training.captioner_references import SPARE_REFERENCE_COUNT
from egokit.utils import distributed
from egokit.utils.devices import map_batches

VALIDATION_CLIP_COUNT, VALIDATION_BATCH_SIZE = 256, 16
CALIBRATION_CLIP_COUNT = 4096
LENGTH_BUCKET_COUNT = 3  # Without bucketing by length, half of a batch would be padding.


@dataclass(frozen=True)
class Examples:
    """Ego clips, and their candidate references from each view's bank."""

    clips: ClipSet
    references: Mapping[str, ReferenceClips]


@dataclass(frozen=True)
class Batch:
    """One process's clips. `word_count` is the mean over processes, and normalises the loss."""

    clips: ClipSet
    references: ReferenceClips
    frames: torch.Tensor
    reference_frames: torch.Tensor
    word_count: float


class CaptionLoss(nn.Module):
    """The cross-entropy of each ego caption's tokens and of its end marker."""

    def __init__(self, network: Captioner) -> None:
        super().__init__()
        self.network = network

    def compute_logits(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the teacher-forced logits and their target token ids, over all captions."""
        network = self.network
        bank, rows = batch.references.compact()
        bank_tokens = network.tokenize(bank.clips.text.tolist())
        captions = network.tokenize(batch.clips.clips.text.tolist())
        clip_latents = bank_latents = network.encode_clips(batch.frames, "ego")
        if bank_tokens:
            bank_latents = network.encode_clips(batch.reference_frames, bank.view)
        latents = stack_reference_latents(network, clip_latents, bank_latents, rows)
        prompts = [[bank_tokens[row] for row in ranked[::-1] if row != NONE] for ranked in rows]
        lengths = [
            sum(map(len, prompt)) + len(caption)
            for prompt, caption in zip(prompts, captions, strict=True)
        ]
        states: dict[int, torch.Tensor] = {}
        for bucket in np.array_split(np.argsort(lengths), min(LENGTH_BUCKET_COUNT, len(lengths))):
            tokens = network.build_sequences(
                [prompts[n] for n in bucket], [captions[n] for n in bucket]
            )
            states |= zip(
                bucket, network.compute_hidden_states(tokens, latents[bucket]), strict=True
            )
        hidden = torch.cat([states[n][-len(caption) - 1 :] for n, caption in enumerate(captions)])
        target_ids = [token for caption in captions for token in (*caption, EOC)]
        return network.compute_logits(hidden), torch.tensor(target_ids, device=network.device)

    def find_columns(self, target_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each token's column of the logits, and whether it is in the output vocabulary."""
        vocabulary = self.network.words  # Sorted, except for `EOC`, which is last.
        columns = torch.searchsorted(vocabulary[:-1], target_ids)
        columns = columns.masked_fill(target_ids == EOC, len(vocabulary) - 1)
        return columns, vocabulary[columns] == target_ids

    def forward(self, batch: Batch) -> torch.Tensor:
        logits, target_ids = self.compute_logits(batch)
        columns, is_in_vocabulary = self.find_columns(target_ids)
        losses = nn.functional.cross_entropy(logits, columns, reduction="none")
        return (losses * is_in_vocabulary).sum() / batch.word_count


def make_batch(
    clips: ClipSet, references: ReferenceClips, samples: int, rng: np.random.Generator | None = None
) -> Batch:
    """With `rng`, jitter the sampled features and return only this process's share."""
    word_count, jitter = float((clips.clips.text.str.count(r"\S+") + 1).sum()), None
    if rng:
        local_indices = distributed.get_local_indices(clips.count)
        jitter = rng.random((clips.count, samples))[local_indices]
        word_count /= distributed.get_process_count()
        clips = clips.take(local_indices)
        references = ReferenceClips(references.bank, references.rows[local_indices])
    bank, _ = references.compact()
    return Batch(
        clips=clips,
        references=references,
        frames=torch.from_numpy(clips.features.sample(clips.clips, samples, jitter)),
        reference_frames=torch.from_numpy(bank.features.sample(bank.clips, samples)),
        word_count=word_count,
    )


def _create_network(train: Examples, config: TrainingConfig, language_model: str) -> Captioner:
    clip_sets = {view: r.bank for view, r in train.references.items()} | {"ego": train.clips}
    expects = {view: FeatureSpec.from_features(clips.features) for view, clips in clip_sets.items()}
    network = Captioner(config, expects, language_model)
    for view, clips in clip_sets.items():
        frames = clips.features.sample(clips.some(CALIBRATION_CLIP_COUNT).clips)
        cast(ViewInput, network.inputs[view]).calibrate(torch.from_numpy(frames))
    if config.vocabulary == "training":
        texts = sorted({text for clips in clip_sets.values() for text in clips.clips.text})
        network.restrict_vocabulary(sorted({n for ids in network.tokenize(texts) for n in ids}))
    return network


def train_captioner(
    train: Examples,
    validation: Examples,
    config: TrainingConfig,
    language_model: str,
    output_directory: Path,
    seed: int = 0,
) -> Captioner:
    """Train a captioner, and save the epoch with the lowest validation loss."""
    with trainer.use_seed(seed):
        network = _create_network(train, config, language_model)
    objective = CaptionLoss(network)

    def load_batch(indices: np.ndarray, rng: np.random.Generator) -> Batch:
        shots = rng.choice(config.train_shots)
        candidates = train.references[str(rng.choice(config.train_banks))]
        rows = candidates.rows[indices, : shots + SPARE_REFERENCE_COUNT]
        priorities = rng.random(rows.shape) + (rows == NONE)
        ranks = np.sort(np.argsort(priorities, 1)[:, :shots], 1)
        references = ReferenceClips(candidates.bank, np.take_along_axis(rows, ranks, 1))
        return make_batch(train.clips.take(indices), references, config.samples, rng)

    validation_indices = np.random.default_rng(0).permutation(validation.clips.count)[
        :VALIDATION_CLIP_COUNT
    ]

    def compute_validation_loss(batch: slice) -> float:
        batch_index, indices = batch.start // VALIDATION_BATCH_SIZE, validation_indices[batch]
        shots = config.train_shots[batch_index % len(config.train_shots)]
        candidates = validation.references[
            config.train_banks[batch_index % len(config.train_banks)]
        ]
        references = ReferenceClips(candidates.bank, candidates.rows[indices, :shots])
        return float(
            objective(make_batch(validation.clips.take(indices), references, config.samples))
        )

    def compute_validation_score() -> float:
        losses = map_batches(
            compute_validation_loss, len(validation_indices), VALIDATION_BATCH_SIZE
        )
        return -float(np.mean(list(losses)))

    trainer.fit(
        objective,
        load_batch,
        train.clips.count,
        compute_validation_score,
        config,
        seed,
        output_directory,
        find_unused_parameters=True,  # A batch without references skips the bank's input layer.
    )
    if distributed.is_first_process():
        network.save(output_directory)
    return network
