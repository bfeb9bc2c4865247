"""A library clip's score: the mean of its visual and its text cosine with the query."""

import numpy as np
import pandas as pd

from egokit.datasets.feature_directory import FeatureDirectory
from egokit.datasets.features import sample_clip_rows
from egokit.io.arrays import read_arrays
from egokit.models.embedding import l2_normalize
from egokit.models.protocols import SAMPLES, Embedder
from egokit.utils.errors import InputError


def compute_visual_embeddings(
    clips: pd.DataFrame, features: FeatureDirectory, embedder: Embedder
) -> np.ndarray:
    """Return a unit vector for each clip's sampled feature rows."""
    samples = getattr(embedder, "samples", SAMPLES)
    times = clips[["start", "end"]].to_numpy(float)
    clip_indices, vectors = [], []
    for video_id, indices in clips.groupby("video_id").indices.items():
        path = features.get_path(video_id)
        try:
            rows = np.asarray(read_arrays(path))
        except (InputError, FileNotFoundError):
            raise InputError(f"{path} is missing or damaged. Index its video again.") from None
        start, end = times[indices].T
        frames = rows[sample_clip_rows(start, end, len(rows), samples)].astype(np.float32)
        clip_indices.append(indices)
        vectors.append(l2_normalize(embedder.embed_clips(frames, "exo")))
    return np.concatenate(vectors)[np.concatenate(clip_indices).argsort()]


def compute_clip_embeddings(
    clips: pd.DataFrame, features: FeatureDirectory, embedder: Embedder
) -> np.ndarray:
    """Return half of each clip's visual unit vector, plus half of its text's if it has text."""
    vectors = compute_visual_embeddings(clips, features, embedder)
    has_text = (clips.text != "").to_numpy()
    if has_text.any():
        vectors[has_text] += l2_normalize(embedder.embed_texts(clips.text[has_text].tolist()))
    return vectors / 2


def impute_scores(
    cosines: np.ndarray,
    silent_cosines: np.ndarray,
    visual_cosines: np.ndarray,
    text_cosines: np.ndarray,
) -> np.ndarray:
    """Return scores for clips without text that are comparable with those of clips with text.

    Text and visual cosines have different means and variances, so a missing text cosine is imputed
    with the same z-score as the clip's visual cosine. The result increases with `cosines`.

    Args:
        cosines: Visual cosines of the clips to score, with one query.
        silent_cosines: Visual cosines of a sample of clips without text.
        visual_cosines: Visual cosines of a sample of clips with text.
        text_cosines: Text cosines of that sample.
    """
    deviation = max(float(np.r_[silent_cosines, visual_cosines].std()), 1e-6)
    z_scores = (cosines - visual_cosines.mean()) / deviation
    imputed = text_cosines.mean() + text_cosines.std() * z_scores
    return np.asarray((cosines + imputed.clip(-1, 1)) / 2)
