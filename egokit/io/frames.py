"""The frames displayed at given times, decoded from as few packets as possible."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from egokit.io.containers import Timeline, has_guessed_timestamps, open_video_stream, read_timeline
from egokit.utils.errors import InputError
from egokit.utils.prefetch import count_cpus

MIN_SEEK_SECONDS = 10  # Reading on is faster than seeking over a shorter distance.
SEEK_MARGIN_SECONDS = 2  # Some formats seek by decoding time, which precedes presentation time.
MAX_DECODER_THREADS = 16  # FFmpeg's own limit for its automatic choice.
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG.
TONE_MAPPING_OPTIONS: dict[str, Any] = {
    "dst_color_trc": ColorTrc.BT709,
    "dst_color_primaries": ColorPrimaries.BT709,
    "interpolation": "POINT",  # Repeats chroma samples, as the conversion of 8-bit video does.
}
PROGRESSIVE_FIELD_ORDER = 1
PacketRange = tuple[int, int]  # Indices of a keyframe packet and of the last packet to decode.

_open_decoders: set[int] = set()


def list_display_corrections(path: Path) -> list[str]:
    """Name the corrections, other than rotation, that `read_rgb_frames` applies to this file."""
    with open_video_stream(path) as (_, stream):
        a, b, c, d = _parse_display_matrix(stream.cctx.coded_side_data.get("display_matrix"))
        is_applied = {
            "tone-mapped": stream.cctx.color_trc in HDR_TRANSFERS,
            "square pixels": float(stream.sample_aspect_ratio or 1) != 1,
            "mirrored": a * d < b * c,
        }
    return [name for name in is_applied if is_applied[name]]


def _parse_display_matrix(data: bytes | None) -> list[int]:
    """Return a, b, c and d, which map the point (x, y) to (a x + c y, b x + d y)."""
    return np.frombuffer(data, np.int32)[[0, 1, 3, 4]].tolist() if data else [1, 0, 0, 1]


def get_orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Return whether displaying `frame` needs a transpose, then a vertical or horizontal flip."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, c, d = _parse_display_matrix(bytes(matrix) if matrix else None)
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


def read_rgb_frames(path: Path, seconds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the RGB frame that a player shows at each ascending time since the first frame.

    Every frame has square pixels and the stream's declared size, and its display matrix is applied.
    """
    timeline = read_timeline(path)
    reformatter = VideoReformatter()  # Reused, since its HDR lookup tables take seconds to fill.
    previous_frame, image = None, np.empty(0)
    for frame in decode_frames(path, seconds):
        if frame is not previous_frame:
            image = _convert_frame(frame, reformatter, timeline)
            previous_frame = frame
        yield image


def _convert_frame(
    frame: av.VideoFrame, reformatter: VideoReformatter, timeline: Timeline
) -> np.ndarray:
    width, height = timeline.display_size
    # After a change of resolution, the frame is letterboxed into the declared size.
    size = np.array([frame.width * timeline.pixel_aspect_ratio, frame.height])
    if not np.array_equal(size.round(), (width, height)):
        size *= min(width / size[0], height / size[1])
    scaled_width, scaled_height = size.round().clip(1).astype(int).tolist()
    options = TONE_MAPPING_OPTIONS if frame.color_trc in HDR_TRANSFERS else {}
    scaled = reformatter.reformat(frame, scaled_width, scaled_height, "rgb24", **options)
    image: np.ndarray = scaled.to_ndarray()
    if image.shape[:2] != (height, width):
        margins = [height - scaled_height, width - scaled_width, 0]
        image = np.pad(image, [(margin // 2, margin - margin // 2) for margin in margins])
    is_transposed, flips_rows, flips_columns = get_orientation(frame)
    image = image.swapaxes(0, 1) if is_transposed else image
    return np.ascontiguousarray(image[:: -1 if flips_rows else 1, :: -1 if flips_columns else 1])


def decode_frames(path: Path, seconds: np.ndarray) -> Iterator[av.VideoFrame]:
    """Yield the unconverted frame for each ascending time."""
    timeline = read_timeline(path)
    timestamps, decoded_count = timeline.to_timestamps(seconds), 0
    for frame in _decode_sparsely(path, timeline, timestamps):
        decoded_count += 1
        yield frame
    if decoded_count < len(timestamps):
        yield from _decode_sequentially(path, timeline, timestamps[decoded_count:])


@contextmanager
def _open_decoder(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a video stream whose decoder shares the CPU cores with the other open decoders."""
    with open_video_stream(path) as (container, stream):
        _open_decoders.add(id(stream))
        try:
            core_count = max(1, count_cpus() // len(_open_decoders))
            stream.cctx.thread_type = "AUTO"
            # As in FFmpeg, one extra thread keeps the cores busy while a thread awaits a reference.
            stream.cctx.thread_count = min(core_count + (core_count > 1), MAX_DECODER_THREADS)
            yield container, stream
        finally:
            _open_decoders.discard(id(stream))


def _decode_sequentially(
    path: Path, timeline: Timeline, timestamps: np.ndarray
) -> Iterator[av.VideoFrame]:
    """Decode every frame up to the last requested one, which works for any video."""
    with _open_decoder(path) as (container, stream):
        can_seek = stream.start_time is not None and not has_guessed_timestamps(stream)
        min_seek_distance = MIN_SEEK_SECONDS / timeline.tick
        frames = _decode_with_timestamps(container, stream, timeline.origin)
        current, upcoming = None, next(frames, None)
        for timestamp in timestamps:
            if can_seek and upcoming is not None and timestamp - upcoming[0] > min_seek_distance:
                # The first complete frame after a seek may be too late, so retry further back.
                for target in (timestamp, timestamp - min_seek_distance, timeline.origin):
                    container.seek(int(target - SEEK_MARGIN_SECONDS / timeline.tick), stream=stream)
                    frames = _decode_with_timestamps(container, stream, timeline.origin)
                    upcoming = next(frames, None)
                    if upcoming is not None and upcoming[0] <= timestamp:
                        break
            while upcoming is not None and (current is None or upcoming[0] <= timestamp):
                current, upcoming = upcoming[1], next(frames, None)
            if current is None:
                raise InputError(f"{path} has no frame that can be decoded. Copy it again.")
            yield current


def _decode_with_timestamps(
    container: InputContainer, stream: av.VideoStream, origin: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield (timestamp, frame). A frame without a timestamp follows its predecessor."""
    is_guessed = has_guessed_timestamps(stream)
    timestamp, decoding_timestamps = origin, deque[int]()
    for packet in container.demux(stream):
        if is_guessed and packet.size and packet.dts is not None:
            decoding_timestamps.append(packet.dts)
        for frame in stream.decode(packet):
            if decoding_timestamps:  # AVI displays the n-th frame at the n-th packet's time.
                timestamp = origin + decoding_timestamps.popleft()
            elif frame.pts is not None and not is_guessed:
                timestamp = frame.pts
            yield timestamp, frame
            timestamp += frame.duration


def _decode_sparsely(
    path: Path, timeline: Timeline, timestamps: np.ndarray
) -> Iterator[av.VideoFrame]:
    """Decode only what the requested frames depend on. Stop early if one is not produced."""
    if not len(timeline.times):
        return
    displayed = np.flatnonzero(timeline.is_shown)
    displayed = displayed[np.argsort(timeline.times[displayed])]
    frame_indices = np.searchsorted(timeline.times[displayed], timestamps, "right") - 1
    packet_indices = displayed[np.maximum(frame_indices, 0)]
    targets = timeline.times[packet_indices].tolist()
    packet_ranges = _plan_packet_ranges(timeline, packet_indices)
    with _open_decoder(path) as (container, stream):
        frames = _decode_packet_ranges(container, stream, timeline, packet_ranges, set(targets))
        frame = None
        for target in targets:
            if frame is None or frame.pts != target:
                frame = next(frames, None)
            if frame is None or frame.pts != target:
                return
            yield frame


def _plan_packet_ranges(timeline: Timeline, packet_indices: np.ndarray) -> list[PacketRange]:
    """Return disjoint ranges that lead from a keyframe to each of the requested packets."""
    keyframes = np.flatnonzero(timeline.is_key)
    # Search by timestamp, since a frame displayed before a keyframe may be stored after it.
    positions = np.searchsorted(timeline.times[keyframes], timeline.times[packet_indices], "right")
    first_indices = np.r_[0, keyframes][positions]
    ranges: list[PacketRange] = []
    for first, last in zip(first_indices.tolist(), packet_indices.tolist(), strict=True):
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1] = (ranges[-1][0], max(ranges[-1][1], last))
        else:
            ranges.append((first, last))
    return ranges


def _decode_packet_ranges(
    container: InputContainer,
    stream: av.VideoStream,
    timeline: Timeline,
    packet_ranges: list[PacketRange],
    targets: set[int],
) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    # Only in progressive H.264 is a non-reference frame certain to be one dispensable packet.
    can_skip = decoder.name == "h264" and decoder.field_order == PROGRESSIVE_FIELD_ORDER
    packets, position = container.demux(stream), timeline.origin
    for first, last in packet_ranges:
        start = int(timeline.times[first])
        if (start - position) * timeline.tick > MIN_SEEK_SECONDS:
            container.seek(start - int(SEEK_MARGIN_SECONDS / timeline.tick), stream=stream)
            packets = container.demux(stream)
        for packet in _take_packets(packets, start, last - first + 1):
            if can_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in targets else "NONREF"
            yield from (frame for frame in stream.decode(packet) if frame.pts in targets)
        yield from (frame for frame in stream.decode(None) if frame.pts in targets)
        decoder.flush_buffers()
        position = int(timeline.times[last])


def _take_packets(packets: Iterator[av.Packet], start: int, count: int) -> Iterator[av.Packet]:
    """Return `count` non-empty packets, beginning with the one whose timestamp is `start`."""
    non_empty = (packet for packet in packets if packet.size)
    return islice(dropwhile(lambda packet: packet.pts != start, non_empty), count)
