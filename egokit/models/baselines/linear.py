"""The simplest baselines: chance, ridge regression and the nearest neighbour."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.metrics.relevance import compute_overlap
from egokit.models.base import Model
from egokit.models.baselines.base import FittedModel, iter_row_blocks
from egokit.models.baselines.ridge import RidgeSolver
from egokit.models.baselines.tfidf import TfidfVectorizer, list_distinct_words
from egokit.models.embedding import l2_normalize
from egokit.utils import storage
from egokit.utils.errors import UnsupportedError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

__all__ = ["Nearest", "Ridge", "one_part_only"]

RELATIVE_PENALTIES = np.logspace(-3, 2, 21)  # Multiples of the mean eigenvalue.


class Chance(Model):
    """Ties all candidates, which scores exactly chance. Captions are random training captions."""

    names = ("chance",)
    input_type = "nothing"
    output_types = ("embeddings", "captions")
    samples = 0
    device = "cpu"

    @cached_property
    def captions(self) -> list[str]:
        if self.context.benchmark.needs != "captions":
            return []
        view = self.context.benchmark.clips["view"].iloc[0]
        clip_set = self.context.sample_training_clips(captions=True).get(view)
        if clip_set is None or not clip_set.count:
            raise UnsupportedError(f"{self.context.study_name} has no {view} training captions.")
        return list(clip_set.clips.text)

    def validate(self) -> None:
        _ = self.captions

    def get_cache_inputs(self) -> object:
        return self.captions

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        return np.ones((len(frames), 1))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return np.ones((len(texts), 1))

    def caption(self, frames: np.ndarray, clips: pd.DataFrame) -> list[str]:
        hashes = (int(storage.hash_values(clip_id), 16) for clip_id in clips.clip_id)
        return [self.captions[value % len(self.captions)] for value in hashes]


def one_part_only(queries: pd.DataFrame, candidates: pd.DataFrame, part: str) -> np.ndarray:
    """Return the scores of an oracle that knows only the ground-truth verbs, or only the nouns.

    Args:
        queries: A table with the columns `verbs` and `nouns`.
        candidates: Another such table.
        part: "verbs" or "nouns".

    Returns:
        A float32 (queries, candidates) matrix of the overlap of those classes.
    """
    table, rows, columns = compute_overlap(queries[part], candidates[part])
    return np.asarray(table.astype(np.float32)[rows].take(columns, 1))


def _find_best_rows(queries: np.ndarray, candidates: np.ndarray | csr_array) -> np.ndarray:
    """Top-1 search without torch. Unlike in `search_top_k`, the first candidate wins a tie."""
    blocks = iter_row_blocks(len(queries), candidates.shape[0])
    return np.concatenate([(queries[block] @ candidates.T).argmax(1) for block in blocks])


def _compute_centered_means(clip_set: ClipSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of all clips' features, and each clip's mean features minus that."""
    vectors = clip_set.features.compute_means(clip_set.clips)
    center = vectors.mean(0)
    vectors -= center
    return center, vectors


class _TfidfModel(FittedModel[tuple[np.ndarray, np.ndarray]]):
    @cached_property
    def vectorizer(self) -> TfidfVectorizer:
        # Sorting decides which of equally rare words enter the vocabulary.
        return TfidfVectorizer(self.corpus, [lambda text: sorted(list_distinct_words(text))])

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        # Normalised again in float32, since rounding decides between equally similar captions.
        has_term = self.vectorizer.transform(texts).toarray() > 0
        return l2_normalize(has_term * np.fromiter(self.vectorizer.idf.values(), np.float32))


class Ridge(_TfidfModel):
    """Ridge regression from a clip's mean features to the TF-IDF vector of its caption.

    As a captioner, it returns the best-matching training caption.

    Args:
        source: The training `ClipSet` of each view, as in `Ridge({"ego": clips})`.
    """

    names = ("ridge",)

    def fit_view(self, clip_set: ClipSet) -> tuple[np.ndarray, np.ndarray]:
        center, vectors = _compute_centered_means(clip_set)
        targets = self.vectorizer.transform(clip_set.clips.text).astype(np.float64)
        gram = np.zeros((len(center), len(center)))
        cross_products = np.zeros((len(center), targets.shape[1]))
        for block in iter_row_blocks(*vectors.shape):
            inputs = vectors[block].astype(np.float64)
            gram += inputs.T @ inputs
            cross_products += inputs.T @ targets[block]
        sum_of_squares = (targets**2).sum() - (targets.sum(0) ** 2).sum() / len(vectors)
        solver = RidgeSolver(gram, len(vectors))
        penalties = (solver.eigenvalues.mean() + 1e-12) * RELATIVE_PENALTIES
        return center, solver.fit(cross_products, sum_of_squares, penalties)[0]

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        center, weights = self.get_fit(view)
        return np.asarray((frames.mean(1) - center) @ weights)

    def caption(self, frames: np.ndarray, clips: pd.DataFrame) -> list[str]:
        view = clips["view"].iloc[0]
        captions = self.training_clips[view].clips.text.drop_duplicates()
        rows = _find_best_rows(self.embed_clips(frames, view), self.vectorizer.transform(captions))
        return list(captions.iloc[rows])


class Nearest(_TfidfModel):
    """Predicts the caption of the nearest training clip, by the cosine of centred features.

    Args:
        source: The training `ClipSet` of each view, as in `Nearest({"ego": clips})`.
    """

    names = ("nearest",)

    def fit_view(self, clip_set: ClipSet) -> tuple[np.ndarray, np.ndarray]:
        center, vectors = _compute_centered_means(clip_set)
        for block in iter_row_blocks(*vectors.shape):
            vectors[block] = l2_normalize(vectors[block])
        return center, vectors

    def _find_captions(self, frames: np.ndarray, view: str) -> list[str]:
        center, unit_vectors = self.get_fit(view)
        rows = _find_best_rows(frames.mean(1) - center, unit_vectors)
        return list(self.training_clips[view].clips.text.iloc[rows])

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        return self.embed_texts(self._find_captions(frames, view))

    def caption(self, frames: np.ndarray, clips: pd.DataFrame) -> list[str]:
        return self._find_captions(frames, clips["view"].iloc[0])
