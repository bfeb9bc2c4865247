"""Opening media files with FFmpeg, and reading packet timestamps without decoding."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from egokit.utils import storage
from egokit.utils.errors import InputError

MAX_SECONDS = 48 * 3600
MAX_PIXELS = 8192 * 8192
MAX_MISSING_SECONDS = 1.5  # A file that ends earlier than its header says by more is truncated.
# Self-contained formats only: a playlist could make FFmpeg open other files or URLs.
FORMATS = (
    "apng asf av1 avi avs2 avs3 bink cavsvideo cine dhav dirac dnxhd dv flic flv gif gxf h261 h263 "
    "h264 hevc ivf live_flv lxf m4v matroska mjpeg mov mpeg mpegts mpegvideo mxf nsv nut nuv obu "
    "ogg r3d rm ser smk swf vc1 vvc wtv yuv4mpegpipe"
).split()
OPEN_OPTIONS = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "file"}


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    try:
        with av.open(str(path.absolute()), options=OPEN_OPTIONS) as container:
            yield container
    except av.FFmpegError as error:
        raise InputError(
            f"{path} is damaged or is not a video: {error.strerror}. Copy it again, or remove it."
        ) from None


def _list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that are not cover art."""
    return [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]


@contextmanager
def open_video_stream(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the open container and its first video stream."""
    with open_container(path) as container:
        streams = _list_video_streams(container)
        if not streams:
            raise InputError(f"{path} has no video stream.")
        if streams[0].codec_context is None:
            raise InputError(f"FFmpeg cannot decode the video in {path}. Convert it to H.264.")
        yield container, streams[0]


def detect_media_type(path: Path) -> Literal["video", "audio"] | None:
    """Return "video" if FFmpeg finds a video stream, else "audio" if it finds audio."""
    if not path.is_file():  # Opening a named pipe would block.
        return None
    try:
        with open_container(path) as container:
            if _list_video_streams(container):
                return "video"
            return "audio" if container.streams.audio else None
    except InputError:
        return None


def has_guessed_timestamps(stream: av.VideoStream) -> bool:
    """AVI stores no timestamps, and FFmpeg guesses them incorrectly for reordered frames."""
    return stream.container.format.name == "avi" and bool(stream.codec_context.has_b_frames)


@dataclass(frozen=True)
class Timeline:
    """A video stream's packets in storage order. Timestamps are in units of `tick` seconds."""

    tick: Fraction
    origin: int  # Timestamp of the first frame.
    seconds: float
    times: np.ndarray  # Presentation timestamps. Empty unless every packet has a unique one.
    is_key: np.ndarray
    is_shown: np.ndarray  # False for frames that an edit list trims.
    display_size: tuple[int, int]  # Width and height in square pixels, before rotation.
    pixel_aspect_ratio: float

    @property
    def first_second(self) -> float:
        """Container time of the first frame, which is the origin for audio and subtitles."""
        return float(self.origin * self.tick)

    @property
    def keyframe_seconds(self) -> np.ndarray:
        """Ascending times at which decoding can start. Empty without reliable timestamps."""
        timestamps = self.times[self.is_key] if len(self.times) else self.times
        return (np.sort(timestamps) - self.origin) * float(self.tick)

    def to_timestamps(self, seconds: np.ndarray) -> np.ndarray:
        return self.origin + np.round(seconds / float(self.tick), 3)


def read_timeline(path: Path) -> Timeline:
    """Demux the whole file, since its header may overstate the duration. Results are cached."""
    return _demux_timeline(path, storage.hash_file_stats([path]))


@lru_cache(64)
def _demux_timeline(path: Path, stats_hash: str) -> Timeline:
    with open_video_stream(path) as (container, stream):
        header_seconds = (container.duration or 0) / av.time_base
        pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        width, height = round(stream.cctx.width * pixel_aspect_ratio), stream.cctx.height
        _validate_size(path, header_seconds, max(width, stream.cctx.width) * height)
        times, is_key, is_shown = array("q"), array("b"), array("b")
        end_timestamps = defaultdict[int, int](int)
        for packet in container.demux():
            if not packet.size or packet.is_corrupt:
                continue
            index = packet.stream_index
            if not packet.is_discard:
                end_timestamps[index] = _extend_end_timestamp(end_timestamps[index], packet)
            if index == stream.index:
                is_key.append(packet.is_keyframe)
                is_shown.append(not packet.is_discard)
                if packet.pts is not None:
                    times.append(packet.pts)
        ends = [float(end_timestamps[s.index] * (s.time_base or 0)) for s in container.streams]
        # An MP4's index follows its edit list, whereas its frame count does not.
        expected_count = len(stream.index_entries) if "mp4" in container.format.name else 1
        if len(is_key) < max(1, expected_count) or max(ends) < header_seconds - MAX_MISSING_SECONDS:
            raise InputError(
                f"{path} is truncated: it has {len(is_key):,} frames and "
                f"{ends[stream.index]:.1f} s, less than its header states. Copy it again."
            )
        tick = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        origin = min(times, default=0) if stream.start_time is None else stream.start_time
        seconds = ends[stream.index] - float(origin * tick)
        _validate_size(path, seconds, 0)
        is_timed = len(np.unique(times)) == len(is_key) and not has_guessed_timestamps(stream)
        return Timeline(
            tick=tick,
            origin=origin,
            seconds=seconds,
            times=np.array(times if is_timed else [], np.int64),
            is_key=np.array(is_key, bool),
            is_shown=np.array(is_shown, bool),
            display_size=(width, height),
            pixel_aspect_ratio=pixel_aspect_ratio,
        )


def _extend_end_timestamp(end_timestamp: int, packet: av.Packet) -> int:
    """Return a stream's end after `packet`. The packets of a raw stream have no timestamps."""
    timestamp = packet.dts if packet.pts is None else packet.pts
    duration = packet.duration or 0
    if timestamp is None:
        return end_timestamp + duration
    return max(end_timestamp, timestamp + duration)


def _validate_size(path: Path, seconds: float, pixel_count: int) -> None:
    if seconds > MAX_SECONDS or pixel_count > MAX_PIXELS:
        raise InputError(
            f"{path} exceeds {MAX_SECONDS // 3600} hours or 8192 x 8192 pixels. "
            "Split or downscale it."
        )
