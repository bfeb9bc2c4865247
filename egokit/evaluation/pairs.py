"""Score matrices from a model that must see a clip and a text together, such as X-CLIP."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import pandas as pd

from egokit.benchmarks.choice import Choice
from egokit.benchmarks.matching import Matching, get_item_type
from egokit.datasets.video_source import VideoSource
from egokit.evaluation.pixels import map_clips
from egokit.models.embedding import embed_texts
from egokit.models.protocols import TextEmbedder


class PairScorer(TextEmbedder, Protocol):
    def score_video(self, video: np.ndarray, text_vectors: np.ndarray, /) -> np.ndarray:
        """Return one score per row of `text_vectors`, which come from `embed_texts`."""


def score_pairs(
    model: PairScorer, benchmark: Matching, sources: Mapping[str, VideoSource]
) -> np.ndarray:
    """Return the benchmark's score matrix, computing only the pairs that it needs."""
    has_text_queries = get_item_type(benchmark.queries) == "text"
    text_table = benchmark.queries if has_text_queries else benchmark.candidates
    text_indices, texts = pd.factorize(text_table.text)
    text_vectors = embed_texts(model, pd.Series(texts), is_sharded=True)

    def score_clips(
        clips: pd.DataFrame, select_texts: Callable[[str], np.ndarray | slice]
    ) -> dict[str, np.ndarray]:
        def score_batch(videos: list[np.ndarray], batch: pd.DataFrame) -> list[bytes]:
            return [
                model.score_video(video, text_vectors[select_texts(clip_id)]).astype("f4").tobytes()
                for video, clip_id in zip(videos, batch.clip_id, strict=True)
            ]

        return {
            clip_id: np.frombuffer(output, np.float32)
            for view, rows in clips.groupby("view")
            for clip_id, output in zip(
                rows.clip_id, map_clips(model, score_batch, rows, sources[view]), strict=True
            )
        }

    if not isinstance(benchmark, Choice):
        scores = score_clips(benchmark.clips, lambda clip_id: slice(None))
        clip_ids = (benchmark.candidates if has_text_queries else benchmark.queries).clip_id
        return np.stack([scores[name][text_indices] for name in clip_ids], int(has_text_queries))

    # Clips with the same video and times are decoded once, so they share their list of texts.
    clips, options = benchmark.candidates, benchmark.options
    spans = clips.groupby(list(clips.filter(["video_id", "start", "end"])), dropna=False).ngroup()
    option_texts = pd.Series(np.repeat(text_indices, options.shape[1]))
    texts_by_span = option_texts.groupby(spans.to_numpy()[options.ravel()]).unique()
    texts_by_clip = dict(zip(clips.clip_id, spans.map(texts_by_span), strict=True))
    scores = score_clips(clips.iloc[np.unique(options)], texts_by_clip.__getitem__)
    return np.array(
        [
            [scores[name][texts_by_clip[name] == text_index][0] for name in option_ids]
            for text_index, option_ids in zip(text_indices, benchmark.queries.options, strict=True)
        ]
    )
