"""Hyperparameter selection for `CaptionClassifier`, by cross-validation on training clips."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from egokit.datasets.clips import hash_table
from egokit.models.baselines.discriminant import (
    CaptionClassifier,
    CentroidMode,
    ClassStatistics,
    Discriminant,
    Hyperparameters,
)
from egokit.models.baselines.transitions import TransitionSmoothing
from egokit.utils import cache, cache_keys, storage

RESULT_FILENAME = "hyperparameters.json"
FOLD_COUNT = 5
MAX_CLIPS = 5000
SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1, 3)
SHRINKAGE_TOLERANCE = 0.98
TEMPERATURES = tuple(2 ** (step / 2) for step in range(-3, 10))
# The first one ignores the order.
SMOOTHINGS = [TransitionSmoothing(*w) for w in [(0, 1), *product((0.2, 0.7), (0.01, 0.2, 0.6))]]


class _Fold:
    """The statistics of the training part, and three criteria on the held-out part."""

    def __init__(self, vectors: np.ndarray, clips: pd.DataFrame, is_held_out: np.ndarray) -> None:
        self.classes = ClassStatistics(vectors[~is_held_out], clips[~is_held_out])
        self.vectors, self.clips = vectors[is_held_out], clips[is_held_out]
        labels, texts = pd.factorize(self.clips.text)
        self.texts, self.positive_indices = texts.tolist(), (np.arange(len(labels)), labels)

    def score_shrinkages(self, mode: CentroidMode) -> Iterator[float]:
        """Yield the sum of the ground-truth captions' reciprocal ranks."""
        for shrinkage in SHRINKAGES:
            model = Discriminant(self.classes, mode, shrinkage)
            scores = model.project_clips(self.vectors) @ model.project_texts(self.texts).T
            yield (1 / (scores >= scores[self.positive_indices][:, None]).sum(1)).sum()

    def score_temperatures(self, model: Discriminant) -> Iterator[float]:
        """Yield the negative squared error of the expected words, which unseen texts have too."""
        classes = self.classes
        scores = model.project_clips(self.vectors) @ model.project_texts(classes.captions).T
        targets = classes.vectorizer.transform(self.clips.text).toarray()
        log_prior = np.log1p(classes.counts, dtype=np.float32)
        for temperature in TEMPERATURES:
            expected = softmax(scores / temperature + log_prior, axis=1) @ classes.word_vectors
            yield -((expected - targets) ** 2).sum()

    def score_candidates(
        self, model: Discriminant, candidates: Sequence[Hyperparameters]
    ) -> Iterator[float]:
        """Yield the log-likelihood of the ground-truth captions."""
        for candidate in candidates:
            classifier = CaptionClassifier(model, candidate)
            clip_embeddings = classifier.embed_clips(self.vectors, self.clips)
            scores = clip_embeddings @ classifier.embed_texts(self.texts).T
            yield log_softmax(scores, axis=1)[self.positive_indices].sum()


def _rank_by_hash(names: pd.Series) -> np.ndarray:
    """Number the distinct names in a fixed pseudo-random order."""
    return np.asarray(pd.Index(sorted(names.unique(), key=storage.hash_values)).get_indexer(names))


def _cross_validate(
    vectors: np.ndarray, clips: pd.DataFrame, groups: pd.Series, mode: CentroidMode, use_order: bool
) -> Hyperparameters:
    best = Hyperparameters(mode, use_frequency_prior=True)
    rows = np.argsort(_rank_by_hash(clips.video_id), kind="stable")[:MAX_CLIPS]
    vectors, clips, groups = vectors[rows], clips.iloc[rows], groups.iloc[rows]
    fold_indices = _rank_by_hash(groups if groups.nunique() > 1 else clips.clip_id) % FOLD_COUNT
    if not fold_indices.any():
        return best
    folds = [_Fold(vectors, clips, fold_indices == index) for index in np.unique(fold_indices)]

    def sum_over_folds(score_fold: Callable[[_Fold], Iterable[float]]) -> np.ndarray:
        return np.asarray(np.sum([list(score_fold(fold)) for fold in folds], axis=0))

    scores = sum_over_folds(lambda fold: fold.score_shrinkages(mode))
    # The final fit has more clips than a fold, so it takes the smallest near-optimal shrinkage.
    shrinkage = SHRINKAGES[np.argmax(scores >= SHRINKAGE_TOLERANCE * scores.max())]
    models = {fold: Discriminant(fold.classes, mode, shrinkage) for fold in folds}
    scores = sum_over_folds(lambda fold: fold.score_temperatures(models[fold]))
    best = best._replace(shrinkage=shrinkage, temperature=TEMPERATURES[scores.argmax()])
    if not use_order:
        return best
    # Adjacent clips give correlated evidence, which a higher temperature discounts.
    candidates = [
        best._replace(smoothing=smoothing, temperature=factor * best.temperature)
        for smoothing, factor in product(SMOOTHINGS, (1, 2))
    ]
    scores = sum_over_folds(lambda fold: fold.score_candidates(models[fold], candidates))
    return candidates[scores.argmax()]


def tune_hyperparameters(
    vectors: np.ndarray, clips: pd.DataFrame, groups: pd.Series, mode: CentroidMode, use_order: bool
) -> Hyperparameters:
    """Cross-validate with folds of `groups`. The result is cached, as all seeds would repeat it."""

    def save_result(directory: Path) -> None:
        result = _cross_validate(vectors, clips, groups, mode, use_order)
        (directory / RESULT_FILENAME).write_text(json.dumps(result))

    table_hash = hash_table(clips, ["clip_id", "video_id", "start", "end", "text"])
    vector_hash = hashlib.sha256(vectors.tobytes()).hexdigest()
    key = cache_keys.make_key(__name__, vector_hash, table_hash, groups.tolist(), mode, use_order)
    path = cache.get_or_build("tunings", key, save_result) / RESULT_FILENAME
    return Hyperparameters(*json.loads(path.read_text()))
