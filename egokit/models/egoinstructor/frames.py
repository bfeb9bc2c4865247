"""The authors' rules for selecting and preprocessing a clip's 32 frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import torch

from egokit.io.containers import open_video_stream, read_timeline
from egokit.io.frames import read_rgb_frames
from egokit.io.video import Video
from egokit.models.egoinstructor.layers import normalize_pixels
from egokit.utils import storage
from egokit.utils.errors import InputError

FRAME_COUNT = 32
EGO_FRAME_RATE = 30  # Assumed, whatever the file's header says.
CHUNK_SECONDS = 300
MEAN, STD = (0.481, 0.458, 0.408), (0.269, 0.261, 0.276)


def _select_indices(start: int, stop: int) -> list[int]:
    """Return the middle frame index of each of 32 intervals, with the authors' rounding."""
    step = (stop - start - 1) / FRAME_COUNT
    edges = [start + round(step * index) for index in range(FRAME_COUNT + 1)]
    return [max(0, (min(low, stop - 1) + min(high, stop)) // 2) for low, high in pairwise(edges)]


def preprocess_frames(
    frames: Iterable[np.ndarray], size: int, device: torch.device
) -> torch.Tensor:
    """Return (frames, 3, size, size) pixels: resized on `device`, with no crop or antialiasing."""
    resized_frames = [
        torch.nn.functional.interpolate(
            torch.tensor(frame, device=device).float().permute(2, 0, 1)[None],
            size=(size, size),
            mode="bicubic",
        )
        for frame in frames
    ]
    return normalize_pixels(torch.cat(resized_frames), MEAN, STD)


class IndexedVideoFile:
    """Reads one file's frames by index."""

    def __init__(self, path: Path) -> None:
        timeline = read_timeline(path)
        self.path, self.duration = path, timeline.seconds
        frame_count = timeline.is_shown.sum()
        with open_video_stream(path) as (_, stream):
            self.frame_rate = float(stream.average_rate or frame_count / timeline.seconds)
        if len(timeline.times):
            ticks = np.sort(timeline.times[timeline.is_shown]) - timeline.origin
            self.times = ticks * float(timeline.tick)
        else:  # The format stores no timestamps.
            self.times = (np.arange(frame_count) + 0.5) / self.frame_rate

    def read_frames(self, indices: list[int]) -> Iterator[np.ndarray]:
        """An index past the end selects the last frame."""
        return read_rgb_frames(self.path, self.times.take(indices, mode="clip"))


@dataclass(frozen=True)
class Clip:
    """A time range of any video. Frames are located by time, so the frame rate may vary."""

    video: Video
    view: str
    start: float
    end: float

    def _select_ego_indices(self) -> list[int]:
        end = max(self.end, self.start + 1)
        return _select_indices(round(EGO_FRAME_RATE * self.start), round(EGO_FRAME_RATE * end))

    def _select_exo_indices(self, frame_count: int, frame_rate: float) -> list[int]:
        start, duration = round(frame_rate * self.start), frame_count / frame_rate
        if start > frame_count:
            raise InputError(f"The video ends at {duration:.1f} s, before the clip starts.")
        length = max(FRAME_COUNT, int((min(self.end, duration) - self.start) * frame_rate))
        return _select_indices(start, min(frame_count, start + length))

    def read_frames(self) -> Iterator[np.ndarray]:
        frame_rate: float = EGO_FRAME_RATE
        if self.view == "ego":
            indices = self._select_ego_indices()
        else:
            if not self.video.is_frame_directory:
                frame_rate = IndexedVideoFile(self.video.files[0]).frame_rate
            indices = self._select_exo_indices(round(self.video.duration * frame_rate), frame_rate)
        return self.video.read_frames((index + 0.5) / frame_rate for index in indices)

    def _hash_source(self) -> str:
        return self.video.hash_contents()

    def compute_key(self) -> str:
        """Return a cache key. In sorted order, the clips of one file are adjacent."""
        selection = type(self).__name__, self.view, self.start, self.end
        return self._hash_source() + storage.hash_values(*selection)


class ExoClip(Clip):
    """A clip of a HowTo100M file. Frames are located by index, as in the authors' code."""

    def read_frames(self) -> Iterator[np.ndarray]:
        file = IndexedVideoFile(self.video.files[0])
        return file.read_frames(self._select_exo_indices(len(file.times), file.frame_rate))


class ChunkedClip(Clip):
    """A clip of an Ego4D video in the authors' chunks. Only the chunks it overlaps must exist."""

    def _group_indices_by_chunk(self) -> dict[Path, list[int]]:
        paths = {int(path.stem): path for path in self.video.files}
        chunk_size, groups = EGO_FRAME_RATE * CHUNK_SECONDS, {}
        for chunk, indices in groupby(self._select_ego_indices(), lambda i: i // chunk_size):
            if chunk not in paths:
                raise InputError(f"{self.video.path} lacks the chunk {chunk:04}.mp4.")
            groups[paths[chunk]] = [index % chunk_size for index in indices]
        return groups

    def _hash_source(self) -> str:
        return storage.hash_contents(list(self._group_indices_by_chunk()))

    def read_frames(self) -> Iterator[np.ndarray]:
        for path, indices in self._group_indices_by_chunk().items():
            chunk = IndexedVideoFile(path)
            if path != self.video.files[-1] and abs(chunk.duration / CHUNK_SECONDS - 1) > 0.1:
                raise InputError(
                    f"{path} lasts {chunk.duration:.0f} s, and the authors' chunks last "
                    f"{CHUNK_SECONDS} s. Split the video again, or use the whole video."
                )
            yield from chunk.read_frames(indices)


def make_benchmark_clip(video: Video, view: str, start: float, end: float) -> Clip:
    """Return a clip that is read by frame index, if `video` is stored as the authors' are."""
    if view == "exo" and not (video.is_chunked or video.is_frame_directory):
        return ExoClip(video, view, start, end)
    if view == "ego" and video.is_chunked:
        # Chunks that are named by their start time, such as 0.mp4 and 300.mp4, are read by time.
        names = [path.stem for path in video.files]
        if "1" in names or names == ["0"] or names[0].startswith("00"):
            return ChunkedClip(video, view, start, end)
    return Clip(video, view, start, end)
