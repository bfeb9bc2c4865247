"""A searchable library of clips from a user's videos."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from egokit.datasets.feature_directory import FeatureDirectory
from egokit.datasets.features import Features
from egokit.io.video import Video, open_video
from egokit.library.catalog import list_recorded_paths
from egokit.library.matching import compute_visual_embeddings, impute_scores
from egokit.library.spaces import EmbeddingSpace, create_space
from egokit.models.base import ModelContext
from egokit.models.embedding import l2_normalize
from egokit.models.extraction import VideoEncoder
from egokit.models.protocols import Embedder
from egokit.retrieval.index import Index
from egokit.utils.errors import InputError

# Sample sizes for the cosine statistics of `impute_scores`.
TEXT_CLIP_SAMPLE_SIZE = 256
SILENT_CLIP_SAMPLE_SIZE = 4096


@dataclass
class Library:
    """The clips that `egokit.index` stored, with their features and embeddings.

    Attributes:
        directory: The library's directory.
        context: Resolves the library's models.
        encoder: The encoder of query videos, in a library made with the authors' models.
    """

    directory: Path
    context: ModelContext
    encoder: str | Path | None = None

    @cached_property
    def _feature_metadata(self) -> dict[str, str]:
        metadata = FeatureDirectory(self.directory / "features").read_metadata()
        if not metadata:
            raise InputError(f"{self.directory} is not a library. Make one with `egokit index`.")
        return metadata

    @cached_property
    def _space(self) -> EmbeddingSpace:
        metadata = self._feature_metadata
        return create_space(self.context, self.directory, metadata, query_encoder=self.encoder)

    @property
    def embedder(self) -> Embedder:
        """The model that embeds features and texts."""
        return self._space.embedder

    @property
    def query_encoder(self) -> VideoEncoder:
        """The model that extracts the features of query videos."""
        return self._space.query_encoder

    @cached_property
    def features(self) -> Features:
        """The per-second features of the library's videos."""
        return Features(self.directory / "features", encoder=self._feature_metadata["encoder"])

    @cached_property
    def index(self) -> Index:
        """The clip table, as `index.clips`, and each clip's embedding."""
        identity, index = self._space.identity, Index.load(self.directory)
        if index.model != identity:
            raise InputError(
                f"{self._space.name} has changed since {self.directory} was made with it. "
                "Index the videos into a new directory."
            )
        return index

    def extract_query_features(
        self, video: Video, spans: pd.DataFrame, samples: int | None = None
    ) -> np.ndarray:
        """Return (spans, samples, feature_dim) features for the `start` and `end` of each span."""
        seconds = self._space.select_seconds(video, spans, samples or self._space.samples)
        distinct_seconds, indices = np.unique(seconds, return_inverse=True)
        rows = self.query_encoder.extract_rows(video, distinct_seconds)
        return rows[indices.reshape(seconds.shape)]

    def open_clip_video(self, row: int) -> Video:
        """Open the video of the clip at `row`, which must be unchanged since it was indexed."""
        clip = self.index.clips.iloc[row]
        for path in filter(Path.exists, list_recorded_paths(self.directory, clip)):
            video = open_video(path, clip.get("frames_per_second"))
            if video.hash_contents() == clip.source:
                return video
        raise InputError(
            f"The model reads the frames of its references, and the video {clip.video_id!r} has "
            f"moved or changed since it was added to {self.directory}. Index its directory again."
        )

    def search_by_text(self, text: str, k: int = 5) -> pd.DataFrame:
        """Return the `k` best clips for a text, with their `row` and `score`."""
        if not text.strip():
            raise InputError("The query is empty.")
        is_excluded = np.zeros(len(self.index.clips), bool)
        return self._search(self.embedder.embed_texts([text]), k, is_excluded)

    def search_by_video(self, video: Video, features: np.ndarray, k: int = 5) -> pd.DataFrame:
        """Return the `k` best clips for each `query` span. No copy of `video` is returned."""
        is_excluded = (self.index.clips.source == video.hash_contents()).to_numpy()
        return self._search(self.embedder.embed_clips(features, "ego"), k, is_excluded)

    def _search(self, queries: ArrayLike, k: int, is_excluded: np.ndarray) -> pd.DataFrame:
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        clips, queries = self.index.clips, l2_normalize(queries).astype(np.float32)
        if is_excluded.all():
            return clips[:0].assign(query=0, row=0, score=0.0)

        def search_except(mask: np.ndarray) -> pd.DataFrame:
            return self.index.search_groups(queries, k, (np.ones(len(queries), int), mask * 1))

        is_silent = (clips.text == "").to_numpy()
        if is_silent.all() or not is_silent.any():
            hits = search_except(is_excluded)
        else:
            silent_hits = self._rescore_silent(search_except(is_excluded | ~is_silent), queries)
            hits = pd.concat([search_except(is_excluded | is_silent), silent_hits])
        hits = hits.sort_values(["query", "score", "row"], ascending=[True, False, True])
        return hits.groupby("query").head(k).reset_index(drop=True)

    def _rescore_silent(self, hits: pd.DataFrame, queries: np.ndarray) -> pd.DataFrame:
        """Replace the scores of clips without text, which are half of their visual cosines."""
        scores = hits.score.to_numpy(copy=True)
        for query_index, indices in hits.groupby("query").indices.items():
            cosines = [vectors @ queries[query_index] for vectors in self._calibration_embeddings]
            scores[indices] = impute_scores(2 * scores[indices], *cosines)
        return hits.assign(score=scores)

    @cached_property
    def _calibration_embeddings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Visual embeddings of some silent clips, and visual and text embeddings of some others."""
        clips, vectors = self.index.clips, self.index.vectors()
        silent, with_text = clips[clips.text == ""], clips[clips.text != ""]
        silent = silent.sample(min(SILENT_CLIP_SAMPLE_SIZE, len(silent)), random_state=0)
        with_text = with_text.sample(min(TEXT_CLIP_SAMPLE_SIZE, len(with_text)), random_state=0)
        features = FeatureDirectory(self.directory / "features")
        visual = compute_visual_embeddings(with_text, features, self.embedder)
        return 2 * vectors[silent.index], visual, 2 * vectors[with_text.index] - visual
