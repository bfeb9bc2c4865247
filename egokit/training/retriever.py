"""Contrastive training of the retriever on clips of one view or both."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import normalize

from egokit.datasets.clips import BLOCK, ClipSet
from egokit.metrics.ranking import find_first_hits
from egokit.models.embedding import l2_normalize
from egokit.models.encoders import HubText, frozen_vectors
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.network import Retriever
from egokit.models.retriever.settings import RetrieverSettings
from egokit.models.retriever.tokenizer import train_word_tokenizer
from egokit.models.retriever.towers import ViewInput, Whitening
from egokit.retrieval.actions import Taxonomy
from egokit.training import trainer
from egokit.training.losses import compute_contrastive_loss, expand_positives
from egokit.training.retriever_batches import Batch, BatchLoader, select_training_clips
from egokit.utils import distributed
from egokit.utils.devices import get_device
from egokit.utils.errors import InputError

MAX_SAMPLED_CLIPS = 4096  # Per view, for validation and for feature statistics.
MAX_VOCABULARY_TEXTS = 500_000  # Per view, for a text tower that is trained from scratch.
GPU_READER_COUNT = 3  # On a CPU, one thread loads batches faster than the model consumes them.

type Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Objective(nn.Module):
    """Maps a batch to its loss. The parameters of a loss module are trained with the model's."""

    def __init__(self, model: Retriever, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> torch.Tensor:
        model = self.model
        video = torch.cat(
            [model.encode_clips(frames.float(), view) for view, frames in batch.frames.items()]
        )
        distinct_texts = torch.cat([model.encode_prepared(group) for group in batch.text_groups])
        text = distinct_texts.index_select(0, batch.text_indices)
        positive_mask = expand_positives(batch.positives, batch.global_size)
        with torch.autocast(video.device.type, enabled=False):
            video, text = (
                normalize(trainer.all_gather_rows(embeddings.float(), batch.global_size))
                for embeddings in (video, text)
            )
            loss = self.loss(video, text, positive_mask, model.temperature)
        if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise InputError(
                "`loss` must return a scalar tensor with a gradient, such as `losses.mean()`. "
                f"It returned {loss!r:.200}."
            )
        return loss


def _sample_clips(clip_set: ClipSet, samples: int) -> tuple[np.ndarray, pd.Series]:
    clips = clip_set.some(MAX_SAMPLED_CLIPS).clips
    return clip_set.features.sample(clips, samples), clips.text


def _compute_mean_reciprocal_rank(
    model: Retriever, frames: np.ndarray, texts: pd.Series, view: str
) -> float:
    """Rank the distinct texts for each clip. This metric has less variance than R@1."""
    labels, distinct_texts = pd.factorize(texts)
    text_embeddings = l2_normalize(model.embed_texts(distinct_texts.tolist()))
    scores = model.embed_clips(frames, view) @ text_embeddings.T
    ranks = find_first_hits(scores, labels, np.arange(len(distinct_texts)))["rank"]
    return float((1 / ranks).mean())


def _freeze_unused_parameters(tower: HubText) -> None:
    """Freeze layers that the output does not depend on, such as BERT's pooler, for DDP."""
    tower(tower.tokenize(["a"])).sum().backward()
    for parameter in tower.parameters():
        parameter.requires_grad_(parameter.grad is not None).grad = None


def _initialize_model(
    clip_sets: Mapping[str, ClipSet], texts: list[pd.Series], settings: RetrieverSettings
) -> Retriever:
    """Create a model that is calibrated to the features, and to the `texts` of each view."""
    tokenizer = None
    if settings.text is None:
        subsets = [column.iloc[:: 1 + len(column) // MAX_VOCABULARY_TEXTS] for column in texts]
        tokenizer = train_word_tokenizer(pd.concat(subsets).unique())
    specs = {view: FeatureSpec.from_features(clips.features) for view, clips in clip_sets.items()}
    model = Retriever(settings, specs, tokenizer)
    for view, clip_set in clip_sets.items():  # Includes untrained views, which are also evaluated.
        frames, _ = _sample_clips(clip_set.split("train"), settings.samples)
        cast("ViewInput", model.inputs[view]).calibrate(torch.from_numpy(frames))
    if isinstance(model.text, HubText):
        _freeze_unused_parameters(model.text)
    if model.text is None:  # Fill the cache now, so that the reader threads never run the encoder.
        all_texts = pd.concat(texts)
        for start in range(0, len(all_texts), BLOCK):
            model.prepare_texts(all_texts.iloc[start : start + BLOCK].unique().tolist())
    if isinstance(model.whitening, Whitening):
        subsets = [t.sample(min(len(t), MAX_SAMPLED_CLIPS), random_state=0) for t in texts]
        vectors = frozen_vectors(str(settings.text), pd.concat(subsets).tolist())
        model.whitening.calibrate(torch.from_numpy(vectors))
    return model


def train_retriever(
    clip_sets: Mapping[str, ClipSet],
    settings: RetrieverSettings,
    output_directory: Path,
    seed: int = 0,
    taxonomy: Taxonomy | None = None,
    create_loss: Callable[[], Loss] | None = None,
) -> Retriever:
    """Train on the `train` clips, select the best epoch on the `val` clips, and save the model.

    `create_loss` returns a custom loss. It is called with torch seeded, so it may create weights.
    """
    training_sets = select_training_clips(clip_sets, settings)
    validation_sets = {}
    for view in training_sets:
        clips = clip_sets[view].split("val")
        if (clips := clips.select_rows(clips.has_text("text"))).count:
            validation_sets[view] = _sample_clips(clips, settings.samples)
    if not validation_sets:
        raise InputError("No clip has the `split` val, so no epoch can be selected. Mark some.")
    loader = BatchLoader(training_sets, settings, taxonomy or Taxonomy())
    with trainer.use_seed(seed):
        model = _initialize_model(clip_sets, list(loader.texts.values()), settings)
        objective = Objective(model, create_loss() if create_loss else compute_contrastive_loss)

    def validate() -> float:
        scores = [
            _compute_mean_reciprocal_rank(model, frames, texts, view)
            for view, (frames, texts) in validation_sets.items()
        ]
        return float(np.mean(scores))

    # A batch can miss a view and so its input layer, and a custom loss can ignore the temperature.
    has_view_weights = len(model.inputs) > 1 and any(True for _ in model.inputs.parameters())
    trainer.fit(
        objective,
        partial(loader.load_batch, prepare_texts=model.prepare_texts),
        loader.clip_count,
        validate,
        settings,
        seed,
        output_directory,
        find_unused_parameters=has_view_weights or create_loss is not None,
        reader_count=1 if get_device().type == "cpu" else GPU_READER_COUNT,
    )
    if distributed.is_first_process():
        model.save(output_directory)
    return model
