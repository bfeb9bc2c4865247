"""Linear discriminant analysis with one class for each distinct training caption."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logsumexp, softmax

from egokit.models.baselines.base import iter_row_blocks
from egokit.models.baselines.ridge import RidgeSolver
from egokit.models.baselines.tfidf import TfidfVectorizer
from egokit.models.baselines.transitions import (
    TransitionModel,
    TransitionSmoothing,
    iter_videos_in_time_order,
)

PENALTIES = np.logspace(-2, 3, 16)

# A class centroid is the mean of its clips, or a regression on its words, or a mix that trusts the
# regression more for smaller classes.
type CentroidMode = Literal["means", "words", "smoothed"]


class Hyperparameters(NamedTuple):
    """The defaults give plain linear discriminant analysis."""

    centroids: CentroidMode = "means"
    shrinkage: float = 0.1  # The fraction of the mean variance that is added in every direction.
    temperature: float = 1
    use_frequency_prior: bool = False
    smoothing: TransitionSmoothing | None = None  # None ignores the order of the clips.


class ClassStatistics:
    """The class means and the pooled within-class covariance of the training clips."""

    def __init__(self, vectors: np.ndarray, clips: pd.DataFrame) -> None:
        self.clips = clips
        self.labels, self.captions = pd.factorize(clips.text)
        self.counts = np.bincount(self.labels)
        self.vectorizer = TfidfVectorizer(self.captions)
        self.word_vectors = self.vectorizer.transform(self.captions)
        self.center = vectors.mean(0)
        centered = vectors - self.center
        weights = (1 / self.counts[self.labels]).astype(np.float32)
        self.means = sparse.csr_array((weights, (self.labels, np.arange(len(weights))))) @ centered
        residuals = centered - self.means[self.labels]
        scatter = (residuals.T @ residuals).astype(float)
        # With too few repeated captions, the total covariance supplies the missing observations.
        repeat_count = len(vectors) - len(self.means)
        if missing_count := max(0, vectors.shape[1] - repeat_count):
            scatter += missing_count * (centered.T @ centered) / len(vectors)
        variances, self.axes = np.linalg.eigh(scatter / (repeat_count + missing_count))
        self.variances = variances.clip(0)

        self._row_weights = np.sqrt(self.counts / (1 + self.counts)).astype(np.float32)[:, None]
        self._design = self.word_vectors.multiply(self._row_weights).tocsr()
        gram = (self._design.T @ self._design).toarray()
        self._solver = RidgeSolver(gram, len(self.means), min_eigenvalue=1e-4)
        self._squared_projections = (self._design @ self._solver.eigenvectors) ** 2

    @cached_property
    def transitions(self) -> TransitionModel:
        return TransitionModel(self.clips, self.labels)

    def fit_word_regression(self, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ridge weights from words to `centroids`, and the leave-one-out residuals."""
        targets = centroids * self._row_weights
        sum_of_squares = (targets**2).sum(dtype=float)
        weights, penalty = self._solver.fit(self._design.T @ targets, sum_of_squares, PENALTIES)
        leverages = self._squared_projections @ (1 / (self._solver.eigenvalues + penalty))
        return weights, (centroids - self.word_vectors @ weights) / (1 - leverages[:, None])


class Discriminant:
    """A whitened space in which the product of a clip and a text is a log-likelihood."""

    def __init__(self, classes: ClassStatistics, mode: CentroidMode, shrinkage: float) -> None:
        self.classes = classes
        variances = classes.variances + shrinkage * (classes.variances.mean() or 1)
        whitening = (classes.axes / np.sqrt(variances)).astype(np.float32)
        means = classes.means @ whitening
        _, rotation = np.linalg.eigh(means.T @ means)  # Lets each direction be smoothed separately.
        self.projection, self.centroids = whitening @ rotation, means @ rotation
        self.word_weights, residuals = classes.fit_word_regression(self.centroids)
        # Regressed centroids lie near the origin, where they would outscore the noisier means.
        self.unseen_penalty = 0.5 * (residuals**2).sum(1).mean() if mode == "means" else 0
        if mode == "words":
            self.centroids = classes.word_vectors @ self.word_weights
        elif mode == "smoothed":
            noise = (1 / classes.counts[:, None]).astype(np.float32)
            unexplained = np.maximum((residuals**2).mean(0) - noise.mean(), 0.01)
            self.centroids -= residuals * noise / (noise + unexplained)

    def project_clips(self, vectors: np.ndarray) -> np.ndarray:
        projected = (vectors - self.classes.center) @ self.projection
        return np.column_stack([projected, np.ones(len(projected), np.float32)])

    def project_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return each text's centroid and bias. An unseen text's are regressed from its words."""
        labels = self.classes.captions.get_indexer(texts)
        centroids, unseen = self.centroids[labels], np.flatnonzero(labels < 0)
        word_vectors = self.classes.vectorizer.transform(texts[row] for row in unseen.tolist())
        centroids[unseen] = word_vectors @ self.word_weights
        biases = -0.5 * (centroids**2).sum(1)
        biases[unseen] -= self.unseen_penalty
        return np.column_stack([centroids, biases])


class CaptionClassifier:
    """Adds a temperature, a prior and the order of a video's clips to a `Discriminant`."""

    def __init__(self, discriminant: Discriminant, hyperparameters: Hyperparameters) -> None:
        self.discriminant, self.hyperparameters = discriminant, hyperparameters
        self.classes = discriminant.classes
        self.captions: list[str] = self.classes.captions.tolist()
        self.caption_embeddings = self.embed_texts(self.captions)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        labels = self.classes.captions.get_indexer(texts)
        vectors = self.discriminant.project_texts(texts) / self.hyperparameters.temperature
        if self.hyperparameters.use_frequency_prior:
            vectors[:, -1] += np.log1p(np.append(self.classes.counts, 0)[labels], dtype=np.float32)
        columns = [vectors, np.ones(len(texts), np.float32)]
        if self.hyperparameters.smoothing:
            model = self.classes.transitions
            columns.append(np.eye(model.state_count, dtype=np.float32)[model.label_states[labels]])
        return np.column_stack(columns)

    def embed_clips(self, vectors: np.ndarray, clips: pd.DataFrame | None) -> np.ndarray:
        """Return embeddings whose product with `embed_texts` is the text's log-probability.

        The columns are the projection, the negative log-normaliser, and the states' log-ratios.
        """
        projected = self.discriminant.project_clips(vectors)
        dim = projected.shape[1]
        embeddings = np.zeros((len(vectors), self.caption_embeddings.shape[1]), np.float32)
        embeddings[:, :dim] = projected
        if smoothing := self.hyperparameters.smoothing:
            model = self.classes.transitions
            matrix = model.compute_matrix(smoothing)
            for rows in iter_videos_in_time_order(clips):
                posteriors = softmax(projected[rows] @ self.caption_embeddings[:, :dim].T, axis=1)
                embeddings[rows, dim + 1 :] = model.compute_log_ratios(posteriors, matrix)
        embeddings[:, dim] = -compute_log_normalizers(embeddings, self.caption_embeddings)
        return embeddings


def iter_probabilities(clips: np.ndarray, captions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the softmax over the captions of the embeddings' products, in blocks of clips."""
    for block in iter_row_blocks(len(clips), len(captions)):
        yield softmax(clips[block] @ captions.T, axis=1)


def compute_log_normalizers(clips: np.ndarray, captions: np.ndarray) -> np.ndarray:
    blocks = iter_row_blocks(len(clips), len(captions))
    return np.concatenate([logsumexp(clips[block] @ captions.T, axis=1) for block in blocks])
