"""The network combined with the linear classifier `bayes`, for small training sets.

With a few thousand clips, the classifier predicts captions better than the network, and the network
adds the knowledge of its pretrained text encoder. A weighted sum of their scores is treated as a
caption's log-probability.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from egokit.datasets.clips import MAX_FIT_CLIPS, ClipSet
from egokit.datasets.features import Features
from egokit.models.baselines.discriminant import compute_log_normalizers
from egokit.models.baselines.lda import FIT_SAMPLES, Bayes
from egokit.models.embedding import embed_clips, l2_normalize
from egokit.models.retriever.settings import EXAMPLES_DIRECTORY

if TYPE_CHECKING:
    from egokit.models.retriever.network import Retriever

MAX_VALIDATION_CLIPS = 2000
CLASSIFIER_ONLY = (1.0, 0.0)
MIN_LOG_LIKELIHOOD_GAIN = 6  # Two useless weights gain this much with probability 1/400.
CLASSIFIER_WEIGHTS = (1, 1.4, 0.85, 0.7, 0.5, 0.25, 0)
NETWORK_WEIGHTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6)  # For standardised scores.


def _get_example_path(directory: Path, view: str, name: str) -> Path:
    # The prefix avoids a clash with users' files, since data directories are searched by name.
    return directory / EXAMPLES_DIRECTORY / f"egokit-{view}-{name}"


def _take_videos(clip_set: ClipSet, max_count: int) -> ClipSet:
    """Take at most `max_count` clips, video by video, so that clips keep their context."""
    video_order = np.argsort(clip_set.factorize_videos()[0], kind="stable")
    return clip_set.take(np.sort(video_order[:max_count]))


def save_examples(
    directory: Path, network: Retriever, clip_sets: Mapping[str, ClipSet], save_scenarios: bool
) -> None:
    """Save the clips' captions and mean features, and the validation clips' embeddings."""
    columns = ["clip_id", "video_id", "view", "start", "end", "text", "split"]
    if save_scenarios:
        columns.append("scenario")
    (directory / EXAMPLES_DIRECTORY).mkdir()
    for view, clip_set in clip_sets.items():
        captioned = clip_set.select_rows(clip_set.has_text("text"))
        training = _take_videos(captioned.split("train"), MAX_FIT_CLIPS).get_columns(*columns)
        validation = _take_videos(captioned.split("val"), MAX_VALIDATION_CLIPS).get_columns(
            *columns
        )
        clips = pd.concat([training, validation], ignore_index=True)
        clips.to_parquet(_get_example_path(directory, view, "clips.parquet"))
        means = clip_set.features.compute_means(clips, FIT_SAMPLES)
        np.save(_get_example_path(directory, view, "means.npy"), means)
        if len(validation):
            embeddings = embed_clips(network, validation, clip_set.features)
            np.save(_get_example_path(directory, view, "network.npy"), embeddings)


def load_examples(directory: Path, split: str) -> dict[str, ClipSet]:
    examples = {}
    for view in ("ego", "exo"):
        if (table_path := _get_example_path(directory, view, "clips.parquet")).is_file():
            clips = pd.read_parquet(table_path)
            means_path = _get_example_path(directory, view, "means.npy")
            features = Features(means_path, order=clips.clip_id.tolist(), per="clip")
            examples[view] = ClipSet(clips, features).split(split)
    return examples


class Ensemble:
    """Concatenates the embeddings of both models, with weights fitted on the validation clips."""

    def __init__(self, network: Retriever, classifier: Bayes, directory: Path) -> None:
        self.network, self.classifier, self.directory = network, classifier, directory
        self.notes: list[str] = []
        self._get_weights = cache(self._fit_weights)

    def _normalize(self, embeddings: np.ndarray) -> np.ndarray:
        return l2_normalize(embeddings) if self.network.similarity == "cosine" else embeddings

    def _embed_texts_separately(self, texts: Sequence[str], view: str) -> list[np.ndarray]:
        classifier_embeddings = self.classifier.get_fit(view).embed_texts(texts)
        return [classifier_embeddings, self._normalize(self.network.embed_texts(texts))]

    def _embed_with_classifier(self, clips: pd.DataFrame, features: Features) -> np.ndarray:
        means = self.classifier.compute_means(clips, features)
        return self.classifier.embed_means(means, clips["view"].iloc[0], clips)

    def _fit_weights(self, view: str) -> tuple[float, float]:
        """Return the classifier's and the network's weight, by maximum validation likelihood."""
        validation = load_examples(self.directory, "val")[view]
        if not validation.count:
            return CLASSIFIER_ONLY
        labels, texts = pd.factorize(validation.clips.text)
        classifier_texts, network_texts = self._embed_texts_separately(texts.tolist(), view)
        classifier_clips = self._embed_with_classifier(validation.clips, validation.features)
        network_clips = np.load(_get_example_path(self.directory, view, "network.npy"))
        classifier_scores = classifier_clips @ classifier_texts.T
        network_scores = self._normalize(network_clips) @ network_texts.T

        def compute_log_likelihood(weights: tuple[float, float]) -> float:
            scores = weights[0] * classifier_scores + weights[1] * network_scores
            return float(log_softmax(scores, axis=1)[np.arange(len(labels)), labels].sum())

        deviation = float(network_scores.std(1).mean()) or 1
        candidates = product(CLASSIFIER_WEIGHTS, [weight / deviation for weight in NETWORK_WEIGHTS])
        best = max(candidates, key=compute_log_likelihood)
        gain = compute_log_likelihood(best) - compute_log_likelihood(CLASSIFIER_ONLY)
        return best if gain > MIN_LOG_LIKELIHOOD_GAIN else CLASSIFIER_ONLY

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        if not (view := self.classifier.text_view):
            return self.classifier.embed_texts(texts)
        ones = np.ones(len(texts), np.float32)
        return np.column_stack([*self._embed_texts_separately(texts, view), ones])

    def embed_together(self, clips: pd.DataFrame, features: Features) -> np.ndarray:
        view = clips["view"].iloc[0]
        learned = self._normalize(embed_clips(self.network, clips, features, self.notes))
        classified = self._embed_with_classifier(clips, features)
        classifier_weight, network_weight = self._get_weights(view)
        embeddings = np.hstack([classifier_weight * classified, network_weight * learned])
        training_captions = self.classifier.get_fit(view).captions
        captions = np.hstack(self._embed_texts_separately(training_captions, view))
        if not self.classifier.text_view:
            return self.classifier.compute_expected_terms(embeddings, captions, view)
        # Without normalisation, a clip that matches every caption would rank first for every text.
        return np.column_stack([embeddings, -compute_log_normalizers(embeddings, captions)])
