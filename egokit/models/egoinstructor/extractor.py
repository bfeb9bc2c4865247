"""Extracts features like the release's, one vector per second, with a released encoder."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import chain, compress, islice
from pathlib import Path

import av
import av.filter
import numpy as np
import torch

from egokit.datasets.release import ENCODERS
from egokit.io.containers import read_timeline
from egokit.io.frames import decode_frames, get_orientation
from egokit.io.video import Video
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.checkpoints import detect_model_type
from egokit.models.egoinstructor.encoders import FRAME_COUNT, IMAGE_SIZE, VideoEncoder, load_encoder
from egokit.models.egoinstructor.weights import Weights
from egokit.utils import storage
from egokit.utils.devices import choose_batch_size, get_device, map_batches
from egokit.utils.errors import InputError
from egokit.utils.precision import resolve_precision
from egokit.utils.prefetch import count_cpus, prefetch_map
from egokit.utils.progress import make_progress_bar

SEGMENT_SECONDS = 16  # The minimum that one thread decodes.
# The `ffmpeg` command applies the display matrix first. In the order of `get_orientation`:
ORIENTATION_FILTERS = ("transpose=cclock_flip", "vflip", "hflip")
RESIZE_FILTERS = [
    r"crop=min(iw\,ih):min(iw\,ih)",
    # The authors' FFmpeg ignored the chroma position, which is the same as centering it.
    f"scale={IMAGE_SIZE}:{IMAGE_SIZE}:flags=bicubic:in_chroma_loc=center",
    "format=rgb24",
]


def _build_filter_graph(
    width: int, height: int, pixel_format: str, orientation: tuple[bool, ...]
) -> av.filter.Graph:
    """Build the authors' FFmpeg filters. Pillow and torch would give different pixels."""
    graph = av.filter.Graph()
    nodes = [
        graph.add_buffer(width=width, height=height, format=pixel_format, time_base=Fraction(1))
    ]
    for description in [*compress(ORIENTATION_FILTERS, orientation), *RESIZE_FILTERS, "buffersink"]:
        name, _, arguments = description.partition("=")
        nodes.append(graph.add(name, arguments or None))
    graph.link_nodes(*nodes).configure()
    return graph


def _decode_seconds(video: Video, path: Path, seconds: np.ndarray) -> Iterator[av.VideoFrame]:
    """Decode only the frames that FFmpeg's `fps=8` filter keeps of these seconds of one file.

    For each eighth of a second, that is the last frame that starts before its midpoint.
    """
    times = (seconds[:, None] + (np.arange(FRAME_COUNT) + 0.5) / FRAME_COUNT).ravel()
    if video.is_frame_directory:
        return map(av.VideoFrame.from_ndarray, video.read_frames(times[times <= video.duration]))
    timeline = read_timeline(path)
    return decode_frames(path, times[times <= timeline.seconds] - float(timeline.tick) / 100)


def read_second_frames(video: Video, seconds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (8, 224, 224, 3) uint8 frames for each ascending second. Missing frames are black."""
    get_filter_graph = lru_cache(1)(_build_filter_graph)
    paths, starts = ([video.path], [0]) if video.is_frame_directory else (video.files, video.starts)
    seconds_by_file = np.split(seconds, np.searchsorted(seconds, starts[1:]))
    for path, start, file_seconds in zip(paths, starts, seconds_by_file, strict=True):
        decoded_frames = _decode_seconds(video, path, file_seconds - start)
        for _ in file_seconds:
            frames = np.zeros((FRAME_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
            for index, frame in enumerate(islice(decoded_frames, FRAME_COUNT)):
                orientation = get_orientation(frame)
                graph = get_filter_graph(frame.width, frame.height, frame.format.name, orientation)
                graph.push(frame)
                frames[index] = graph.pull().to_ndarray()
            yield frames


def _read_in_parallel(video: Video, seconds: np.ndarray) -> Iterator[np.ndarray]:
    """Run `read_second_frames` on each segment between keyframes, in its own thread."""

    def start_segment(segment: np.ndarray) -> Iterator[np.ndarray]:
        frames = read_second_frames(video, segment)  # The rest of a long one is read lazily.
        return chain(list(islice(frames, 2 * SEGMENT_SECONDS)), frames)

    segments = video.split_at_keyframes(seconds, SEGMENT_SECONDS)
    return chain.from_iterable(prefetch_map(start_segment, segments, count_cpus()))


class ReleasedEncoder:
    """The ego or the exo encoder, whichever `checkpoint` holds. The weights load lazily."""

    def __init__(self, checkpoint: Path, precision: str | None = None) -> None:
        model_type = detect_model_type(checkpoint) or ""
        if not model_type.endswith(" encoder"):
            raise InputError(
                f"{checkpoint} is not one of the authors' video encoders, which are "
                f"{' and '.join(discovery.ENCODERS.values())}. "
                "Pass one of those as --model. `egokit index` takes their retriever as --retriever."
            )
        self.checkpoint, self.view = checkpoint, model_type.removesuffix(" encoder")
        self.name = ENCODERS[self.view]  # The encoder name of the release's own features.
        self.device, self.precision = get_device(), resolve_precision(precision)

    @cached_property
    def identity(self) -> str:
        return f"{self.name}@{storage.hash_contents([self.checkpoint])}"

    @cached_property
    def network(self) -> VideoEncoder:
        dtype = getattr(torch, self.precision)
        return load_encoder(self.view, Weights.read(self.checkpoint), self.device, dtype)

    @property
    def feature_dim(self) -> int:
        projection = "image_projection" if self.view == "ego" else "clip.visual_proj"
        return Weights.read(self.checkpoint).get_shape(projection)[1]

    def count_rows(self, video: Video) -> int:
        """As in the release, a final fraction of a second gets no feature vector."""
        return max(1, int(video.duration + 1e-6))

    def extract_rows(self, video: Video, seconds: np.ndarray) -> np.ndarray:
        """Return an unnormalized vector for each second, clamped to the video's last one."""
        seconds = np.minimum(seconds, self.count_rows(video) - 1)
        unique_seconds, inverse_indices = np.unique(seconds, return_inverse=True)
        frames = _read_in_parallel(video, unique_seconds)
        network, batch_size = self.network, choose_batch_size(cpu=2, gpu=32)

        def decode_batch(_: int) -> torch.Tensor:
            return torch.from_numpy(np.stack(list(islice(frames, batch_size))))

        def encode_batch(batch: torch.Tensor) -> Iterator[torch.Tensor]:
            return map_batches(lambda rows: network.encode(batch[rows]), len(batch), batch_size)

        features: list[torch.Tensor] = []
        with make_progress_bar(video.path.name, len(unique_seconds)) as progress_bar:
            for batch in prefetch_map(decode_batch, range(0, len(unique_seconds), batch_size)):
                features += encode_batch(batch)
                progress_bar.update(len(batch))
        return torch.cat(features).numpy()[inverse_indices]
