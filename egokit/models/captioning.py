"""The two halves of a captioner: retrieving reference clips, and generating captions from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.io.video import Video
from egokit.models.baselines.tfidf import NgramSimilarity
from egokit.models.embedding import embed_bank, embed_clips, embed_texts, l2_normalize
from egokit.models.protocols import Embedder
from egokit.retrieval.references import ReferenceClips
from egokit.utils.errors import UnsupportedError


@dataclass
class FeatureRetriever:
    """A `BankRetriever` that applies a model to frozen features.

    Attributes:
        get_features: Returns the features of some query clips.
        context_clips: All query clips, if the model also sees the other clips of a video.
    """

    model: Embedder
    get_features: Callable[[pd.DataFrame], Features]
    context_clips: pd.DataFrame | None = None

    def embed_queries(self, clips: pd.DataFrame) -> np.ndarray:
        features, inputs = self.get_features(clips), clips
        if self.context_clips is not None:  # `clips` may be only a part of a video.
            inputs = self.context_clips[self.context_clips.video_id.isin(clips.video_id)]
            inputs = inputs[features.find_available(inputs)]
        rows = pd.Index(inputs.clip_id).get_indexer(clips.clip_id)
        return l2_normalize(embed_clips(self.model, inputs, features)[rows])

    def embed_query_texts(self, texts: pd.Series) -> np.ndarray:
        return l2_normalize(embed_texts(self.model, texts))

    def embed_bank(self, bank: ClipSet, video_weight: float) -> np.ndarray:
        return embed_bank(self.model, bank, video_weight)


class VideoLookup(Protocol):
    """Videos by `video_id`."""

    def __contains__(self, video_id: str, /) -> bool: ...

    def __getitem__(self, video_id: str, /) -> Video: ...


@dataclass(frozen=True)
class GeneratedCaption:
    """A generator's result for one clip.

    Attributes:
        text: None if its request failed and a partial result is allowed.
        reference_ranks: The references that were shown, if not each of them once.
        metadata: Further columns for `scores.items`.
    """

    text: str | None
    reference_ranks: Sequence[int] | None = None
    metadata: Mapping[str, object] = field(default_factory=dict)

    def list_shown_ranks(self, reference_count: int) -> Sequence[int]:
        return range(reference_count) if self.reference_ranks is None else self.reference_ranks


class CaptionGenerator(ABC):
    """Turns clips and their references into captions."""

    device: object = "cpu"

    @abstractmethod
    def generate_captions(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[GeneratedCaption]:
        """Caption `clips`, whose (clips, samples, feature_dim) features are `frames`."""

    def summarize_items(self, item_details: pd.DataFrame) -> list[str]:
        """Return notes for the scores, from the `metadata` of all clips."""
        return []


class CopyGenerator(CaptionGenerator):
    """Returns the best reference's text or, with `consensus`, the most typical reference's."""

    def __init__(self, consensus: NgramSimilarity | None = None) -> None:
        self.consensus = consensus

    def generate_captions(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[GeneratedCaption]:
        captions = []
        for clip_id, texts in zip(clips.clip_id, references.texts(), strict=True):
            if not texts:
                raise UnsupportedError(f"The clip {clip_id!r} has no reference to copy.")
            text = self.consensus.select_consensus(texts, texts) if self.consensus else texts[0]
            captions.append(GeneratedCaption(text))
        return captions
