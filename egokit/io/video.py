"""Videos on disk: a file, a directory of chunks, or a directory of numbered frames."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal

import numpy as np
from PIL import Image, ImageOps

from egokit.io.containers import detect_media_type, read_timeline
from egokit.io.data_root import get_unique_file, walk
from egokit.io.frames import list_display_corrections, read_rgb_frames
from egokit.io.suffixes import has_image_suffix, has_video_suffix, strip_video_suffix
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

FrameRate = float | Literal["ek100"] | None  # "ek100" selects the rates of EK100's `rgb_frames`.

END_TOLERANCE_SECONDS = 2  # How far a time range may extend past the end of its video.
NON_VIDEO_SUFFIX = re.compile(
    r"\.(srt|vtt|ass|ssa|txt|md|csv|json|yaml|parquet|np[yz]|pth?|tar|zip|part)$", re.IGNORECASE
)
EGO4D_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
EK100_FRAME = re.compile(r"P\d\d_(?P<extension>1)?\d\d/frame_\d{10}\.jpg")
FRAME_NAME = re.compile(r"(.*?)(\d+)(\.(?:jpe?g|png|webp|bmp|tiff?))", re.IGNORECASE)
STREAM_TAG = re.compile(r"\.f(\d+|hls|dash)[\w-]*$")  # Added by yt-dlp to unmerged streams.
# The low-resolution copies that cameras record, and the path of the original without its suffix.
PROXY_RULES = [
    (r"/GL(\w{6})\.LRV$", r"/GX\1"),  # GoPro, HEVC.
    (r"/GL(\w{6})\.LRV$", r"/GH\1"),  # GoPro, H.264.
    (r"/LRV_(\w+)_\d\d_(\d+)\.\w+$", r"/VID_\1_00_\2"),  # Insta360.
    (r"\.LR[VF]$", ""),  # DJI, and older GoPros.
    (r"/SUB/(\w+)S03\.MP4$", r"/CLIP/\1"),  # Sony.
    (r"/PROX(?:Y|IES)/([^/]+?)(?:_PROXY)?\.\w+$", r"/\1"),  # Blackmagic, and video editors.
]


@dataclass(frozen=True)
class Video:
    """One video file, or Ego4D-style chunks. Times are seconds since the first frame."""

    files: tuple[Path, ...]
    is_chunked: bool = False
    is_frame_directory: ClassVar[bool] = False

    @property
    def path(self) -> Path:
        """The file, or the directory of chunks or frames."""
        return self.files[0].parent if self.is_chunked else self.files[0]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The start time of each chunk, followed by the end time of the last."""
        durations = [read_timeline(path).seconds for path in self.files]
        if len(durations) == 1:
            return np.r_[0, durations]
        # Chunks are either named by their start second, or numbered and of equal duration.
        starts = np.array([int(path.stem) for path in self.files])
        if starts[1] == 1:
            starts = starts * round(durations[0])
        has_gap = np.abs(np.diff(starts) - durations[:-1]) > END_TOLERANCE_SECONDS
        if has_gap.any():
            raise InputError(
                f"A chunk is missing or truncated after {self.files[has_gap.argmax()]}."
            )
        return np.r_[starts, starts[-1] + durations[-1]]

    @property
    def duration(self) -> float:
        return float(self.bounds[-1])

    @property
    def second_count(self) -> int:
        return count_seconds(self.duration)

    @property
    def starts(self) -> np.ndarray:
        """The start time of each file."""
        return self.bounds[:-1] if self.is_chunked else np.zeros(1)

    def hash_contents(self) -> str:
        return storage.hash_contents(self.files)

    def hash_stats(self) -> str:
        """Return a hash that changes whenever a file is modified, without reading any."""
        return storage.hash_file_stats(self.files)

    def list_display_corrections(self) -> list[str]:
        return list_display_corrections(self.files[0])

    def split_at_keyframes(self, times: np.ndarray, min_count: int) -> list[np.ndarray]:
        """Split ascending times into segments that can be decoded independently at no extra cost.

        Every segment but the last has at least `min_count` times.
        """
        keyframes = np.concatenate(
            [
                start + np.r_[0, read_timeline(path).keyframe_seconds.clip(0)]
                for path, start in zip(self.files, self.starts, strict=True)
            ]
        )
        boundaries = [0]
        for index in np.unique(np.searchsorted(times, keyframes)).tolist():
            if boundaries[-1] + min_count <= index < len(times):
                boundaries.append(index)
        return np.split(times, boundaries[1:])

    def read_frames(self, times: Iterable[float]) -> Iterator[np.ndarray]:
        """Yield the RGB frame that a player shows at each of the ascending times."""
        seconds, starts = np.fromiter(times, float), self.starts
        seconds_by_chunk = np.split(seconds, np.searchsorted(seconds, starts[1:]))
        for path, start, chunk_seconds in zip(self.files, starts, seconds_by_chunk, strict=True):
            if len(chunk_seconds):
                yield from read_rgb_frames(path, chunk_seconds - start)

    def validate_range(self, start: float, end: float) -> None:
        """Raise `InputError` unless the time range lies within the video."""
        limit = self.second_count
        if not 0 <= start <= end or start >= limit or end > limit + END_TOLERANCE_SECONDS:
            raise InputError(
                f"{self.path} lasts {self.duration:.1f} s, so it has no {start:g} to {end:g} s."
            )

    def list_seconds(self, start: float = 0, end: float | None = None) -> np.ndarray:
        """Return the indices of the seconds that a valid time range overlaps."""
        end = self.duration if end is None else end
        self.validate_range(start, end)
        return np.arange(int(start), max(int(start) + 1, min(self.second_count, math.ceil(end))))

    def sample_frames(
        self, count: int, start: float = 0, end: float | None = None, clamp: bool = False
    ) -> np.ndarray:
        """Return the center frames of `count` equal intervals, as (count, height, width, 3) uint8.

        Args:
            count: Number of frames.
            start: Start of the time range, in seconds.
            end: End of the time range. Default: the end of the video.
            clamp: Clamp a range that lies outside the video, instead of raising `InputError`.
        """
        end = self.duration if end is None else end
        if not clamp:
            self.validate_range(start, end)
        start, end = np.clip(sorted([start, end]), 0, self.duration)
        frames = list(self.read_frames(start + (end - start) * (np.arange(count) + 0.5) / count))
        if len({frame.shape for frame in frames}) > 1:
            raise InputError(f"The files of {self.path} differ in frame size. Resize them to one.")
        return np.stack(frames)


@dataclass(frozen=True)
class FrameDirectory(Video):
    """A directory of consecutively numbered images, which is the only element of `files`."""

    frames_per_second: float | None = None
    is_frame_directory = True

    @cached_property
    def _frame_names(self) -> list[str]:
        matches = filter(None, map(FRAME_NAME.fullmatch, os.listdir(self.path)))
        frames = sorted((int(match[2]), match[0]) for match in matches if match[0][0] != ".")
        first_number = min(frames[0][0], 1)
        for expected, (number, name) in enumerate(frames, first_number):
            if number != expected:
                raise InputError(
                    f"The frames in {self.path} must be numbered consecutively from 0 or 1: "
                    f"expected number {expected}, got {name}. Restore or renumber them."
                )
        return [name for _, name in frames]

    @property
    def _frame_rate(self) -> float:
        if not self.frames_per_second:
            raise InputError(
                f"{self.path} is a directory of frames, whose frame rate is unknown. State it with "
                "`frames_per_second: N` in the study's clip source, or with --frames-per-second."
            )
        return self.frames_per_second

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.array([0, len(self._frame_names) / self._frame_rate])

    def hash_contents(self) -> str:
        paths = [self.path / name for name in self._frame_names]
        return storage.hash_values(storage.hash_contents(paths), float(self._frame_rate))

    def hash_stats(self) -> str:
        paths = [self.path / name for name in self._frame_names]
        return storage.hash_values(storage.hash_file_stats(paths), float(self._frame_rate))

    def list_display_corrections(self) -> list[str]:
        return []

    def split_at_keyframes(self, times: np.ndarray, min_count: int) -> list[np.ndarray]:
        return np.split(times, range(min_count, len(times), min_count))

    def read_frames(self, times: Iterable[float]) -> Iterator[np.ndarray]:
        for time in times:
            index = min(int(time * self._frame_rate + 1e-6), len(self._frame_names) - 1)
            path = self.path / self._frame_names[index]
            try:
                with Image.open(path) as image:
                    frame = np.array(ImageOps.exif_transpose(image).convert("RGB"))
            except (OSError, Image.DecompressionBombError) as error:
                raise InputError(f"{path} cannot be decoded: {error}. Copy it again.") from None
            yield frame


def count_seconds(duration: float) -> int:
    """Return the number of started seconds. One frame past a whole second does not add one."""
    return max(1, math.ceil(duration - 0.05))


def get_video_stem(path: Path) -> str:
    """Return a video's name without its suffix. Dots in a title are kept."""
    return strip_video_suffix(path.name if path.is_dir() else path.stem)


def is_video(path: Path) -> bool:
    """Return whether FFmpeg finds a video stream in the file, whatever its suffix."""
    if has_image_suffix(path.name) or NON_VIDEO_SUFFIX.search(path.name):
        return False
    return detect_media_type(path) == "video"


def _is_video_or_damaged(path: Path) -> bool:
    """A damaged file with a video suffix counts, so that reading it reports the error."""
    return detect_media_type(path) != "audio" if has_video_suffix(path.name) else is_video(path)


def _is_chunk_directory(directory: Path, files: list[Path]) -> bool:
    has_video_name = has_video_suffix(directory.name) or EGO4D_ID.fullmatch(directory.name)
    return bool(has_video_name and files) and all(file.stem.isdecimal() for file in files)


def _detect_frame_directory(
    directory: Path, names: list[str], frames_per_second: FrameRate
) -> FrameDirectory | None:
    """Recognise numbered images with one prefix and suffix, from the sorted file names."""
    first = next(filter(None, map(FRAME_NAME.fullmatch, names)), None)
    last = next(filter(None, map(FRAME_NAME.fullmatch, reversed(names))), None)
    if not (first and last) or first[0] == last[0] or first.group(1, 3) != last.group(1, 3):
        return None
    if frames_per_second == "ek100":
        # The owners resampled EPIC-KITCHENS-55 to 60 fps, and the extension to 50 fps.
        match = EK100_FRAME.fullmatch(f"{directory.resolve().name}/{first[0]}")
        frames_per_second = match and (50 if match["extension"] else 60)
    return FrameDirectory((directory,), frames_per_second=frames_per_second)


def _find_proxies(paths: list[Path]) -> set[Path]:
    """Return the camera proxy files whose originals are also among `paths`."""
    stem_counts = Counter(path.absolute().with_suffix("").as_posix().upper() for path in paths)
    proxies = set()
    for path in paths:
        name = path.absolute().as_posix().upper()
        for pattern, replacement in PROXY_RULES:
            original_name, match_count = re.subn(pattern, replacement, name)
            # A proxy with the stem of its original has counted itself.
            if match_count and stem_counts[original_name] > (original_name == name[:-4]):
                proxies.add(path)
    return proxies


class Videos:
    """The videos at or below a path, by id.

    An id is the file name without its suffix. Videos with equal names are identified by their
    relative paths, such as `salad/cam01` and `bread/cam01`.

    Args:
        path: A video, or a directory that is searched recursively.
        inspect: Let FFmpeg decide which files are videos, and list the rest in `other_files`.
            Otherwise the suffix decides, so that no file is opened.
        frames_per_second: The frame rate of directories of frames.
    """

    def __init__(
        self, path: Path, inspect: bool = False, frames_per_second: FrameRate = None
    ) -> None:
        self.path = path
        self.other_files: list[Path] = []
        self.unused_frame_directories: list[Path] = []
        self._directory = path.parent if path.is_file() else path
        if path.is_file() and has_image_suffix(path.name):
            raise InputError(f"{path} is a still image, not a video.")
        videos = [Video((path,))] if path.is_file() else []
        frame_directories = []
        for directory, names in walk(path):
            frames = _detect_frame_directory(directory, names, frames_per_second)
            if frames:
                frame_directories.append(frames)
            if inspect:
                names = [name for name in names if not (frames and FRAME_NAME.fullmatch(name))]
                files = [directory / n for n in names if _is_video_or_damaged(directory / n)]
                self.other_files += sorted({directory / name for name in names} - set(files))
            else:
                files = [directory / name for name in filter(has_video_suffix, names)]
            if _is_chunk_directory(directory, files):
                chunks = sorted(files, key=lambda file: int(file.stem))
                videos.append(Video(tuple(chunks), is_chunked=True))
            else:
                videos += [Video((file,)) for file in files]

        self.proxies = _find_proxies([video.path for video in videos])
        self._by_stem = defaultdict[str, list[Video]](list)
        for video in videos:
            if video.path not in self.proxies:
                self._by_stem[get_video_stem(video.path)].append(video)
        file_stems = set(self._by_stem)
        for frames in frame_directories:
            # A video file takes precedence over its frames. Without a rate, they may be photos.
            stem = get_video_stem(frames.path.resolve() if frames.path == path else frames.path)
            if stem in file_stems or (inspect and not frames.frames_per_second):
                self.unused_frame_directories.append(frames.path)
            else:
                self._by_stem[stem].append(frames)

    def _get_relative_path(self, video: Video) -> PurePosixPath:
        if video.path == self._directory:
            return PurePosixPath(video.path.name)
        return PurePosixPath(video.path.relative_to(self._directory).as_posix())

    @cached_property
    def by_id(self) -> dict[str, Video]:
        videos = {}
        for stem, duplicates in self._by_stem.items():
            count_by_directory = Counter(video.path.parent for video in duplicates)
            for video in duplicates:
                if len(duplicates) == 1:
                    videos[stem] = video
                elif count_by_directory[video.path.parent] == 1:
                    videos[str(self._get_relative_path(video).with_name(stem))] = video
                else:
                    videos[str(self._get_relative_path(video))] = video
        return videos

    def _find_candidates(self, video_id: str) -> list[Video]:
        """Return the videos that match an id, which may include parent directories and a suffix."""
        if video_id in self.by_id:
            return [self.by_id[video_id]]
        *parents, name = re.split(r"[/\\]", video_id)
        stems = dict.fromkeys([name, strip_video_suffix(name)])
        matches = [video for stem in stems for video in self._by_stem.get(stem, [])]
        if parents:
            matches = [v for v in matches if list(v.path.parent.parts[-len(parents) :]) == parents]
        suffix_matches = [v for v in matches if v.path.name == name != get_video_stem(v.path)]
        return suffix_matches or matches

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.by_id))

    def __contains__(self, video_id: str) -> bool:
        return bool(self._find_candidates(video_id))

    def __getitem__(self, video_id: str) -> Video:
        candidates = self._find_candidates(video_id)
        if not candidates:
            raise InputError(f"There is no video {video_id!r} under {self.path}.")
        if len(candidates) > 1:
            with_video = [v for v in candidates if detect_media_type(v.files[0]) != "audio"]
            candidates = with_video or candidates
        try:
            get_unique_file([video.files[0] for video in candidates], video_id)
        except InputError:
            full_ids = [full_id for full_id, video in self.by_id.items() if video in candidates]
            raise InputError(
                f"The id {video_id!r} matches different videos under {self.path}. "
                f"Use one of these ids, or remove the others: {format_items(full_ids)}."
            ) from None
        video = candidates[0]
        if video.is_chunked and int(video.files[0].stem):
            raise InputError(f"The first chunk of {video.path} is missing.")
        return video


def open_video(path: Path, frames_per_second: FrameRate = "ek100") -> Video:
    """Open a video file, or a directory that holds the chunks or frames of one video."""
    if not path.exists():
        raise InputError(f"{path} is not a file.")
    videos = Videos(path, frames_per_second=frames_per_second)
    if len(video_ids := list(videos)) != 1:
        raise InputError(f"{path} is not one video.")
    return videos[video_ids[0]]
