"""Runs a pixel model over clips: each distinct clip once, with prefetching, and resumably."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from egokit.datasets.video_source import VideoSource
from egokit.models.base import Model
from egokit.models.torch_modules import get_model_device, sum_weights
from egokit.utils import cache, cache_keys, distributed
from egokit.utils.errors import InputError
from egokit.utils.fingerprint import compute_fingerprint
from egokit.utils.prefetch import count_cpus, prefetch_map
from egokit.utils.progress import make_progress_bar

MAX_FRAMES = 1024
CPU_BATCH_CLIPS, GPU_BATCH_CLIPS = 8, 64
BYTES_PER_CLIP = 32 << 20  # A batch of larger decoded clips has proportionally fewer of them.

# Maps decoded clips and their table rows to one serialised output per clip.
type BatchFunction = Callable[[list[np.ndarray], pd.DataFrame], Sequence[bytes]]


def _choose_batch_size(model: object) -> int:
    if not get_model_device(model).startswith("cuda"):
        return CPU_BATCH_CLIPS
    from egokit.utils.devices import choose_batch_size

    return choose_batch_size(CPU_BATCH_CLIPS, GPU_BATCH_CLIPS)


def _iter_batches(videos: Iterable[np.ndarray], batch_size: int) -> Iterator[list[np.ndarray]]:
    batch, byte_count = [], 0
    for video in videos:
        batch.append(video)
        byte_count += max(video.nbytes, BYTES_PER_CLIP)
        if byte_count >= batch_size * BYTES_PER_CLIP:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _run_batch(compute: BatchFunction, videos: list[np.ndarray], rows: pd.DataFrame) -> list[bytes]:
    """Call `compute`, on two halves of the batch if the GPU runs out of memory."""
    try:
        return list(compute(videos, rows.reset_index(drop=True)))
    except getattr(sys.modules.get("torch"), "OutOfMemoryError", ()):
        if len(videos) == 1:
            raise
    halves = slice(len(videos) // 2), slice(len(videos) // 2, None)
    return [value for half in halves for value in _run_batch(compute, videos[half], rows[half])]


def _describe_model(model: object) -> object:
    """Return what is observable of a model: its code, constructor arguments and weight sums."""
    if isinstance(model, Model):
        return model.cache_key
    parameters = inspect.signature(type(model)).parameters
    arguments = [repr(getattr(model, name, None)).partition(" at 0x")[0] for name in parameters]
    return [compute_fingerprint(type(model))[0], arguments, sum_weights(model)]


def map_clips(
    model: object, compute: BatchFunction, clips: pd.DataFrame, source: VideoSource
) -> list[bytes]:
    """Return the output of `compute` for each clip of one view, sharded over the processes.

    Outputs are cached until the last one is computed. An interrupted evaluation resumes only if the
    model is observably unchanged and reproduces its output for the first clip.
    """
    frame_count = getattr(model, "frames", 0)
    if not 1 <= frame_count <= MAX_FRAMES:
        raise InputError(f"The model's `frames` is {frame_count}, expected 1 to {MAX_FRAMES}.")
    videos_hash = source.content_hash(clips)
    videos = {video_id: source.videos[video_id] for video_id in clips.video_id.unique()}
    spans = clips.filter(["video_id", "start", "end"])
    span_keys = [json.dumps(span) for span in spans.to_dict("records")]
    distinct_clips = clips.set_axis(span_keys)[~pd.Index(span_keys).duplicated()]

    def decode_clip(span_key: str) -> np.ndarray:
        span = json.loads(span_key)
        return videos[span.pop("video_id")].sample_frames(frame_count, **span, clamp=source.clamp)

    def compute_batches(keys: list[str]) -> Iterator[dict[str, bytes]]:
        rows = distinct_clips.loc[keys].sort_values(list(spans), kind="stable")
        batch_size, thread_count = _choose_batch_size(model), count_cpus()
        decoded = prefetch_map(decode_clip, rows.index, thread_count, max(batch_size, thread_count))
        with make_progress_bar("Reading clips", len(rows)) as bar:
            for batch in _iter_batches(decoded, batch_size):
                batch_rows, rows = rows[: len(batch)], rows[len(batch) :]
                outputs = _run_batch(compute, batch, batch_rows)
                yield dict(zip(batch_rows.index, outputs, strict=True))
                bar.update(len(batch))

    def compute_shard(indices: np.ndarray) -> list[bytes]:
        first_key, *other_keys = distinct_clips.index[indices]
        (first_batch,) = compute_batches([first_key])
        probe = first_key, first_batch[first_key].hex()
        key = cache_keys.make_key(__name__, _describe_model(model), frame_count, videos_hash, probe)
        outputs = cache.get_or_compute_many("answers", key, other_keys, compute_batches)
        cache.delete_entry("answers", key)
        return [first_batch[first_key], *outputs]

    outputs = distributed.map_shards(compute_shard, len(distinct_clips))
    return [outputs[index] for index in distinct_clips.index.get_indexer(span_keys)]
