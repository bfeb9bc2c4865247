"""The prediction step: runs a model over a benchmark's clips, sharded over the processes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.matching import Matching
from egokit.datasets.features import Features
from egokit.datasets.video_source import VideoSource
from egokit.evaluation.pairs import PairScorer, score_pairs
from egokit.evaluation.pixels import map_clips
from egokit.models.base import Model
from egokit.models.custom import get_input_type
from egokit.models.embedding import BATCH_ROWS, embed_clips, embed_texts
from egokit.models.protocols import (
    SAMPLES,
    ClipCaptioner,
    Embedder,
    VideoEmbedder,
    as_vectors,
    check_features,
)
from egokit.models.torch_modules import get_device_name, get_precision, use_evaluation_mode
from egokit.utils import distributed
from egokit.utils.errors import InputError

type Source = Features | VideoSource


@dataclass(frozen=True)
class Prediction:
    answers: object  # What `Benchmark.score` takes.
    labels: Mapping[str, object]
    notes: list[str]
    item_details: pd.DataFrame | None = None  # From `describe_items`, indexed by clip id.


def split_by_view(benchmark: Benchmark) -> list[tuple[pd.DataFrame, Features]]:
    return [(clips, benchmark.features[view]) for view, clips in benchmark.clips.groupby("view")]


def _validate_captions(captions: Sequence[str], count: int) -> list[str]:
    is_list = np.ndim(np.asarray(captions, object)) == 1 and len(captions) == count
    if not is_list or not all(isinstance(caption, str) for caption in captions):
        raise InputError(f"The model's `caption` must return a list of {count:,} strings.")
    return list(captions)


def _caption_clips(model: ClipCaptioner, clips: pd.DataFrame, source: Source | None) -> list[str]:
    """Caption clips in this process, from their features or with `caption_together`."""
    if hasattr(model, "caption_together"):
        return list(model.caption_together(clips, source))
    samples, features = getattr(model, "samples", SAMPLES), cast("Features", source)
    if get_input_type(model) == "features":
        check_features(model, clips["view"].iloc[0], features)
        features.require(clips)
    captions = []
    batch_size = max(1, BATCH_ROWS // max(1, samples))
    for start in range(0, len(clips), batch_size):
        batch = clips.iloc[start : start + batch_size]
        frames = features.sample(batch, samples) if samples else np.empty((len(batch), 0, 0))
        captions += _validate_captions(model.caption(frames, batch), len(batch))
    return captions


def _predict_captions(
    model: ClipCaptioner, clips: pd.DataFrame, source: Source | None
) -> tuple[list[str], pd.DataFrame | None]:
    def caption_videos(videos: list[np.ndarray], batch: pd.DataFrame) -> list[bytes]:
        return [
            text.encode() for text in _validate_captions(model.caption(videos, batch), len(batch))
        ]

    def caption_shard(indices: np.ndarray) -> list[tuple[str, dict[str, object]]]:
        shard = clips.iloc[indices].reset_index(drop=True)
        captions = _caption_clips(model, shard, source)
        details: list[dict[str, object]] = [{}] * len(shard)
        if hasattr(model, "describe_items"):
            details = model.describe_items(shard).to_dict("records") or details
        return list(zip(captions, details, strict=True))

    if isinstance(source, VideoSource) and not hasattr(model, "caption_together"):
        return [text.decode() for text in map_clips(model, caption_videos, clips, source)], None
    captions, details = zip(*distributed.map_shards(caption_shard, len(clips)), strict=True)
    return list(captions), pd.DataFrame(list(details), clips.clip_id)


def _embed_videos(model: VideoEmbedder, clips: pd.DataFrame, source: VideoSource) -> np.ndarray:
    def embed_batch(videos: list[np.ndarray], batch: pd.DataFrame) -> list[bytes]:
        vectors = model.embed_videos(videos, batch["view"].iloc[0])
        return [vector.tobytes() for vector in as_vectors(vectors, len(batch), "embed_videos")]

    outputs = map_clips(model, embed_batch, clips, source)
    return np.array([np.frombuffer(output, np.float32) for output in outputs])


def _predict_embeddings(
    model: Embedder, benchmark: Matching, sources: Mapping[str, Source], notes: list[str]
) -> object:
    if hasattr(model, "score_video") and len(benchmark.texts):
        video_sources = cast("Mapping[str, VideoSource]", sources)
        return score_pairs(cast("PairScorer", model), benchmark, video_sources)
    clip_ids, clip_vectors = [], []
    for view, clips in benchmark.clips.groupby("view"):
        clip_ids += clips.clip_id.tolist()
        if isinstance(source := sources[view], VideoSource):
            clip_vectors.append(_embed_videos(cast("VideoEmbedder", model), clips, source))
        else:
            clip_vectors.append(embed_clips(model, clips, source, notes, is_sharded=True))
    vectors = {"clip": (clip_ids, np.concatenate(clip_vectors))}
    if len(texts := benchmark.texts):
        vectors["text"] = (texts.text_id.tolist(), embed_texts(model, texts.text, is_sharded=True))
    return benchmark.arrange(vectors, getattr(model, "similarity", "cosine"))


def predict(
    model: object,
    benchmark: Benchmark,
    samples: int | None = None,
    sources: Mapping[str, Source] | None = None,
) -> Prediction:
    """Run a loaded model on a benchmark.

    Args:
        model: An object with the methods in `models.protocols`.
        samples: Overrides the number of feature vectors sampled per clip.
        sources: What the model reads, by view. Default: the benchmark's features.
    """
    sources = sources or benchmark.features
    input_type = get_input_type(model)
    if samples and input_type == "features":
        model = copy.copy(model)
        model.samples = samples  # type: ignore[attr-defined]
    sample_count = getattr(model, "frames" if input_type == "pixels" else "samples", SAMPLES)
    labels: dict[str, object] = {"samples": sample_count}
    notes: list[str] = []
    details = None
    with use_evaluation_mode(model):
        if isinstance(benchmark, Matching):
            answers = _predict_embeddings(cast("Embedder", model), benchmark, sources, notes)
            labels["similarity"] = getattr(model, "similarity", "cosine")
        else:
            source = sources.get(benchmark.clips["view"].iloc[0])
            answers, details = _predict_captions(
                cast("ClipCaptioner", model), benchmark.clips, source
            )
            if hasattr(model, "summarize_items"):
                notes += model.summarize_items(details)
    labels |= {"device": get_device_name(model), "precision": get_precision(model)}
    if isinstance(model, Model):
        labels |= {"precision": labels["precision"] or "float32", **model.labels}
    return Prediction(answers, labels, [*notes, *getattr(model, "notes", ())], details)
