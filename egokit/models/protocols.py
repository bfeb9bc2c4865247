"""The methods and attributes through which a model is evaluated. See docs/models.md.

A model has the methods of `Embedder`, `VideoEmbedder` or `ClipCaptioner`. Optional attributes:

- `samples`: feature vectors sampled per clip, 4 by default. With 0, no features are read.
- `similarity`: "cosine" (the default) or "dot".
- `expects`: a `FeatureSpec` per view. Other features raise an error.
- `notes`: a list of remarks to show with the scores.

Built-in models may also define these:

- `embed_together(clips, features)` and `caption_together(clips, source)` take all clips at once,
  the former unless `reads_clip_table` is False. A caption of None marks a failed request.
- `describe_items(clips)` returns columns to add to `scores.items`, and `summarize_items(table)`
  turns those of all processes into notes.
- `score_video(video, text_vectors)` is described in `evaluation.pairs`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from egokit.datasets.features import Features
from egokit.utils.errors import InputError, UnsupportedError

SAMPLES = 4


class TextEmbedder(Protocol):
    def embed_texts(self, texts: Sequence[str], /) -> ArrayLike:
        """Return one vector per text."""


class Embedder(TextEmbedder, Protocol):
    def embed_clips(self, frames: np.ndarray, view: str, /) -> ArrayLike:
        """Return one vector per clip of a float32 (clips, samples, feature_dim) batch."""


class VideoEmbedder(TextEmbedder, Protocol):
    frames: int

    def embed_videos(self, videos: list[np.ndarray], view: str, /) -> ArrayLike:
        """Return one vector per uint8 (frames, height, width, 3) array."""


class ClipCaptioner(Protocol):
    def caption(self, frames: np.ndarray | list[np.ndarray], clips: pd.DataFrame, /) -> list[str]:
        """Return one caption per clip, from features or, if the model has `frames`, from pixels."""


def as_vectors(output: object, count: int, method: str) -> np.ndarray:
    """Convert the array or tensor that `method` returned for `count` items to a float32 matrix."""
    if hasattr(output, "detach"):
        output = output.detach().float().cpu()
    vectors = np.asarray(output, np.float32)
    if vectors.ndim != 2 or len(vectors) != count:
        raise InputError(
            f"The model's {method} returned shape {vectors.shape}, expected ({count}, dim)."
        )
    return vectors


@dataclass(frozen=True)
class FeatureSpec:
    """The features that a model was trained on. An unnamed `encoder` matches any."""

    width: int  # The feature dimension. Checkpoints store it under this key.
    encoder: str | None = None

    @classmethod
    def from_features(cls, features: Features) -> Self:
        return cls(features.feature_dim, features.encoder)


def check_features(model: object, view: str, features: Features) -> None:
    """Raise `UnsupportedError` unless `features` match the model's `expects`."""
    specs = getattr(model, "expects", None)
    if specs is None:
        return
    if view not in specs:
        raise UnsupportedError(f"The model has seen no {view} clips.")
    expected = specs[view]
    if expected.encoder and features.encoder and expected.encoder != features.encoder:
        raise UnsupportedError(
            f"The model reads features from {expected.encoder}, and {features.source} is from "
            f"{features.encoder}."
        )
    if expected.width != features.feature_dim:
        raise UnsupportedError(
            f"Feature dimension mismatch in {features.source}: expected {expected.width}, got "
            f"{features.feature_dim}."
        )
