"""A model's vectors for clips and texts. Equal inputs are embedded once, so they tie exactly.

With `is_sharded`, every process must make the call, and each embeds a part of the distinct inputs.
"""

from collections.abc import Iterator
from itertools import batched, islice

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import END_TOLERANCE_SECONDS, Features
from egokit.models.protocols import SAMPLES, Embedder, TextEmbedder, as_vectors, check_features
from egokit.utils import distributed
from egokit.utils.progress import make_progress_bar

BATCH_ROWS = 8192  # Feature vectors per call of the model.


def l2_normalize(vectors: ArrayLike) -> np.ndarray:
    vectors = np.asarray(vectors)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def embed_texts(model: TextEmbedder, texts: pd.Series, is_sharded: bool = False) -> np.ndarray:
    text_indices, distinct_texts = pd.factorize(texts)

    def embed_shard(indices: np.ndarray) -> np.ndarray:
        vectors = model.embed_texts(distinct_texts[indices].tolist())
        return as_vectors(vectors, len(indices), "embed_texts")

    with distributed.use_single_process(not is_sharded):
        return np.array(distributed.map_shards(embed_shard, len(distinct_texts)))[text_indices]


def embed_clips(
    model: Embedder,
    clips: pd.DataFrame,
    features: Features,
    notes: list[str] | None = None,
    is_sharded: bool = False,
) -> np.ndarray:
    """Embed clips of one view, reading each feature file once. Appends remarks to `notes`."""
    if hasattr(model, "embed_together") and getattr(model, "reads_clip_table", True):
        return np.asarray(model.embed_together(clips, features))
    view, samples = clips["view"].iloc[0], getattr(model, "samples", SAMPLES)

    def embed_batch(frames: np.ndarray) -> np.ndarray:
        return as_vectors(model.embed_clips(frames, view), len(frames), "embed_clips")

    if samples == 0:
        return embed_batch(np.empty((len(clips), 0, 0)))
    check_features(model, view, features)
    vector_indices = np.empty(len(clips), int)
    clamped_counts = []

    def iter_distinct_clips() -> Iterator[tuple[int, np.ndarray]]:
        """Yield the position and features of each clip whose features have not occurred yet."""
        index_by_hash: dict[bytes, int] = {}
        with make_progress_bar(f"Embedding {view} clips", len(clips)) as bar:
            for positions, array, rows, clamped_count in features.select(clips, samples):
                clamped_counts.append(clamped_count)
                row_hashes, used_rows = np.zeros(len(array), np.int64), np.unique(rows)
                row_hashes[used_rows] = [hash(row.tobytes()) for row in array[used_rows]]
                for position, clip_rows in zip(positions, rows, strict=True):
                    key = row_hashes[clip_rows].tobytes()
                    if key not in index_by_hash:
                        index_by_hash[key] = len(index_by_hash)
                        yield position, array[clip_rows]
                    vector_indices[position] = index_by_hash[key]
                bar.update(len(positions))

    def embed_shard() -> list[np.ndarray]:
        vectors: list[np.ndarray] = []
        for batch in batched(shard, max(1, BATCH_ROWS // samples)):
            frames = np.array([clip_frames for _, clip_frames in batch], np.float32)
            features.check_finite(frames, clips.iloc[[position for position, _ in batch]])
            vectors.extend(embed_batch(frames))
        return vectors

    with distributed.use_single_process(not is_sharded):
        # Every process reads all features, so that they agree on which clips are equal.
        rank, process_count = distributed.get_rank(), distributed.get_process_count()
        shard = islice(iter_distinct_clips(), rank, None, process_count)
        vectors = distributed.interleave_shards(distributed.run_and_gather(embed_shard))
    if any(clamped_counts) and notes is not None:
        notes.append(
            f"{sum(clamped_counts):,} {view} clips end over {END_TOLERANCE_SECONDS} s after their "
            "features, and were clamped as the authors do."
        )
    return np.array(vectors)[vector_indices]


def embed_bank(model: Embedder, bank: ClipSet, video_weight: float) -> np.ndarray:
    """Return vectors whose inner product with a query is the weighted video and text similarity."""
    normalize = np.asarray if getattr(model, "similarity", "cosine") == "dot" else l2_normalize
    vectors = (1 - video_weight) * normalize(embed_texts(model, bank.clips.text))
    if video_weight:
        vectors[(bank.clips.text == "").to_numpy()] = 0
        vectors += video_weight * normalize(embed_clips(model, bank.clips, bank.features))
    return np.asarray(vectors)
