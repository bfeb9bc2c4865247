import shutil
import struct
import wave
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image

from egokit.io import frames as frames_module
from egokit.io.video import Videos, open_video
from egokit.utils.errors import InputError


def get_frame_number(frame):
    return round(frame[-8:, -8:].mean() / 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_read_frames_matches_sequential_decoding(write_video, tmp_path, suffix):
    """With a variable rate, B-frames, a start that is not 0, and gaps long enough to seek over."""
    times = 1500 + np.cumsum(np.random.default_rng(0).integers(30, 1200, 75))
    path = write_video(tmp_path / f"v.{suffix}", times)
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    assert any(frame.pict_type == av.video.frame.PictureType.B for frame in frames)
    frame_times = np.array([frame.time - frames[0].time for frame in frames])
    for requested in (
        np.arange(0, 50, 0.37),
        [0.2, 9.1, 9.2, 23.4, 37.7, 99],
        frame_times[::12] + 1e-4,
        frame_times[12::12] - 0.01,
    ):
        expected = [
            frames[n].to_ndarray(format="rgb24")
            for n in np.searchsorted(frame_times, requested, "right") - 1
        ]
        assert np.array_equal(list(open_video(path).read_frames(requested)), expected)


@pytest.mark.parametrize(("rotation", "corner"), [(-90, (0, -1)), (90, (-1, 0)), (180, (-1, -1))])
def test_read_frames_applies_rotation(write_video, tmp_path, rotation, corner):
    (frame,) = open_video(write_video(tmp_path / "v.mp4", [0, 100], rotation)).read_frames([0])
    assert (
        frame.shape[:2] == ((48, 64) if rotation == 180 else (64, 48)) and frame[corner].min() > 240
    )


def test_damaged_files_raise_errors_that_name_them(write_video, tmp_path):
    times = range(0, 20_000, 100)
    whole = write_video(
        tmp_path / "whole.mp4", times, options={"movflags": "faststart"}
    ).read_bytes()
    matroska = write_video(tmp_path / "whole.mkv", times).read_bytes()
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    with (
        av.open(str(tmp_path / "sound.wav")) as source,
        av.open(str(tmp_path / "sound.mkv"), "w") as copy,
    ):
        stream = copy.add_stream("flac", 8000, layout="mono")
        copy.mux([p for frame in [*source.decode(), None] for p in stream.encode(frame)])
    damaged = {
        "cut.mp4": (whole[: len(whole) * 3 // 4], "truncated"),
        "cut.mkv": (matroska[: len(matroska) // 2], "truncated"),
        "last-frame.mp4": (whole[:-5], "truncated"),
        "empty.mp4": (b"", "damaged"),
        "list.mp4": (b"ffconcat version 1.0\nfile whole.mp4\n", "damaged"),
        "sound.mkv": ((tmp_path / "sound.mkv").read_bytes(), "no video stream"),
    }
    for name, (content, cause) in damaged.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name} .*{cause}"):
            list(open_video(tmp_path / name).read_frames([0]))


def test_duration_ignores_overstated_frame_count(write_video, tmp_path):
    content = bytearray(write_video(tmp_path / "v.mp4", range(0, 20_000, 100)).read_bytes())
    struct.pack_into(">I", content, content.index(b"stts") + 12, 900)
    (tmp_path / "v.mp4").write_bytes(content)
    assert open_video(tmp_path / "v.mp4").duration == pytest.approx(20, abs=0.2)


def test_videos_join_ego4d_chunks_and_search_subdirectories(write_video, tmp_path):
    uid = "0a1b2c3d-0000-4000-8000-0123456789ab"
    for name in (
        "v.mp4/0.mp4",
        "v.mp4/4.mp4",
        "v.mp4/8.mp4",
        f"{uid}/0.mp4",
        f"{uid}/1.mp4",
        "P01/videos/P01_11.MP4",
        "own/1.mp4",
    ):
        write_video(tmp_path / name, range(0, 4000, 100))
    videos = Videos(tmp_path)
    assert list(videos) == [uid, "1", "P01_11", "v"]
    assert [round(videos[name].duration) for name in videos] == [8, 4, 4, 12]
    assert list(map(get_frame_number, videos["v.mp4"].read_frames([3.55, 4.25, 9.05]))) == [
        35,
        2,
        10,
    ]
    (tmp_path / "v.mp4/4.mp4").unlink()
    with pytest.raises(InputError, match="chunk is missing"):
        list(Videos(tmp_path)["v"].read_frames([9]))


def write_panning_video(path, codec, options, count=700, pixels="yuv420p"):
    """Write distinct frames at 25 frames per second."""
    scene = np.random.default_rng(0).integers(128, size=(12, 16, 3), dtype=np.uint8)
    scene = scene.repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 64, 48, pixels
        for n in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, n, 1) + n // 8)
            frame.pts = n
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_all_frames(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("open-gop.mp4", "libx264", {"x264-params": "open-gop=1:keyint=30:scenecut=0"}),
        ("no-whole-key-frames.mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=30"}),
        ("interlaced.MTS", "libx264", {"x264-params": "interlaced=1:keyint=30"}),
        ("v.ts", "libx264", {"g": "30"}),
        ("v.flv", "libx264", {"g": "30"}),
        ("v.avi", "libx264", {"g": "30"}),
        ("v.h264", "libx264", {}),
        ("v.mkv", "libx265", {"x265-params": "keyint=30:log-level=0", "preset": "ultrafast"}),
        ("v.webm", "libvpx-vp9", {"g": "30", "cpu-used": "8"}),
        ("v.m2v", "mpeg2video", {"bf": "2"}),
        ("v.wmv", "wmv2", {}),
    ],
)
def test_read_frames_matches_sequential_decoding_in_each_format(tmp_path, name, codec, options):
    expected = decode_all_frames(write_panning_video(tmp_path / name, codec, options))
    video = open_video(tmp_path / name)
    assert list(Videos(tmp_path)) == [name.partition(".")[0]]
    assert video.duration == pytest.approx(28, abs=0.05)
    for requested in (np.arange(12, 700, 25), np.array([3, 4, 4, 400, 699]), np.arange(0, 700, 29)):
        assert np.array_equal(list(video.read_frames((requested + 0.3) / 25)), expected[requested])
    times = np.arange(28) + 0.5
    segments = video.split_at_keyframes(times, 8)
    assert np.array_equal(np.concatenate(segments), times)
    frames = [frame for segment in segments for frame in video.read_frames(segment)]
    assert np.array_equal(frames, expected[12::25])


@pytest.mark.parametrize("pattern", ["keyint=20:bframes=0", "keyint=250:b-adapt=0:bframes=3"])
def test_read_frames_skips_unneeded_frames(tmp_path, monkeypatch, pattern):
    class CountingStream:
        def __init__(self, stream):
            self.stream = stream

        def __getattr__(self, name):
            return getattr(self.stream, name)

        def decode(self, packet):
            frames = self.stream.decode(packet)
            decoded.extend(frames)
            return frames

    def decode_counting(container, stream, *plan):
        demuxer = SimpleNamespace(demux=lambda _: container.demux(stream))
        return decode_packet_ranges(demuxer, CountingStream(stream), *plan)

    decoded, decode_packet_ranges = [], frames_module._decode_packet_ranges
    monkeypatch.setattr(frames_module, "_decode_packet_ranges", decode_counting)
    monkeypatch.delattr(frames_module, "_decode_sequentially")
    path = write_panning_video(
        tmp_path / "v.mp4", "libx264", {"x264-params": f"{pattern}:scenecut=0"}
    )
    assert len(list(open_video(path).read_frames(np.arange(28) + 0.5))) == 28
    assert 28 <= len(decoded) < 0.6 * 700


def test_edit_list_hides_trimmed_frames(tmp_path):
    options = {"x264-params": "keyint=50:scenecut=0"}
    whole = write_panning_video(tmp_path / "whole.mov", "libx264", options)
    trimmed = bytearray(whole.read_bytes())
    entry = trimmed.index(b"elst") + 12
    _, offset = struct.unpack_from(">II", trimmed, entry)
    struct.pack_into(">II", trimmed, entry, 12_000, offset + 7 * 12_800)  # 12 s, from 7 s on.
    struct.pack_into(">I", trimmed, trimmed.index(b"mvhd") + 20, 12_000)
    (tmp_path / "trimmed.mov").write_bytes(trimmed)
    video = open_video(tmp_path / "trimmed.mov")
    assert video.duration == pytest.approx(12)
    expected = decode_all_frames(whole)[[175, 300, 474]]
    assert np.array_equal(list(video.read_frames([0, 5.01, 11.99])), expected)


def test_videos_with_equal_names_are_identified_by_path(write_video, tmp_path):
    names = ["salad/cam01.mp4", "bread/cam01.mp4", "v1.2 [x].mp4", "v1.3 [x].mp4", "a.mp4", "a.mkv"]
    for seconds, name in enumerate(names, 1):
        write_video(tmp_path / name, range(0, 1000 * seconds, 100))
    videos = Videos(tmp_path)
    assert {name: round(videos[name].duration) for name in videos} == {
        **{"salad/cam01": 1, "bread/cam01": 2, "v1.2 [x]": 3, "v1.3 [x]": 4},
        **{"a.mp4": 5, "a.mkv": 6},
    }
    assert videos["salad/cam01.mp4"] == videos["salad/cam01"] and "soup/cam01" not in videos
    with pytest.raises(
        InputError, match=r"'cam01' matches different.*'bread/cam01', 'salad/cam01'"
    ):
        videos["cam01"]
    shutil.copy(tmp_path / "salad/cam01.mp4", tmp_path / "bread/cam01.mp4")
    assert round(Videos(tmp_path)["cam01"].duration) == 1


def test_videos_lists_by_suffix_without_opening_files(write_video, tmp_path, monkeypatch):
    write_video(tmp_path / "v.mp4", [0, 100])
    for name in ("v.npy", "v.pth.tar", "weights.bin", "README"):
        (tmp_path / name).write_text("x")
    monkeypatch.delattr(av, "open")
    videos = Videos(tmp_path)
    assert list(videos) == ["v"] and videos["v"].path == tmp_path / "v.mp4"


def test_playlists_are_not_followed(write_video, tmp_path):
    write_video(tmp_path / "whole.ts", range(0, 2000, 100))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nwhole.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(hls)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile whole.ts\n")
    videos = Videos(tmp_path, inspect=True)
    assert list(videos) == ["whole"] and len(videos.other_files) == 2
    for playlist in videos.other_files:
        with pytest.raises(InputError, match="is not a video"):
            list(open_video(playlist).read_frames([0]))


@pytest.mark.slow
@pytest.mark.parametrize("transfer", ["SMPTE2084", "ARIB_STD_B67"])
def test_hdr_is_tone_mapped(tmp_path, transfer):
    image = np.full((48, 64, 3), (180, 60, 40), np.uint8)
    sdr = av.VideoFrame.from_ndarray(image)
    sdr.color_trc, sdr.color_primaries = ColorTrc.BT709, ColorPrimaries.BT709
    colors = {"color_trc": ColorTrc[transfer], "color_primaries": ColorPrimaries.BT2020}
    hdr = sdr.reformat(format="rgb48le", **{f"dst_{key}": value for key, value in colors.items()})
    with av.open(str(tmp_path / "v.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=48, pix_fmt="gbrp16le", **colors)
        container.mux([*stream.encode(hdr), *stream.encode()])
    video = open_video(tmp_path / "v.mkv")
    assert video.list_display_corrections() == ["tone-mapped"]
    assert np.abs(decode_all_frames(video.path)[0] - image.astype(int)).max() > 30
    assert np.abs(next(video.read_frames([0])) - image.astype(int)).max() < 10


def write_image_video(path, images, configure_stream=lambda stream: None):
    with av.open(str(path), "w") as container:
        height, width, _ = images[0].shape
        stream = container.add_stream("libx264", 1, width=width, height=height, options={"qp": "0"})
        configure_stream(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_read_frames_applies_mirrored_display_matrix(tmp_path, rotation):
    image = np.zeros((32, 48, 3), np.uint8)
    image[:16, :16] = 255

    def mirror_stream(stream):
        stream.set_display_rotation(rotation, hflip=True)

    video = open_video(write_image_video(tmp_path / "v.mp4", [image], mirror_stream))
    expected = np.fliplr(np.rot90(image, rotation // 90))
    assert np.array_equal(next(video.read_frames([0])) > 128, expected > 128)
    assert video.list_display_corrections() == ["mirrored"]


def test_read_frames_makes_pixels_square(tmp_path):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    image = np.zeros((48, 64, 3), np.uint8)
    image[:24, :16] = 255
    video = open_video(write_image_video(tmp_path / "v.mp4", [image], set_aspect_ratio))
    (frame,) = video.sample_frames(1)
    assert frame.shape == (48, 96, 3) and (frame[..., 0] > 128).sum() == 24 * 24
    assert video.list_display_corrections() == ["square pixels"]


def test_frames_have_one_size_after_resolution_change(tmp_path):
    streams = [
        write_image_video(
            tmp_path / "v.h264", [np.full((*size, 3), 200, np.uint8)] * 2
        ).read_bytes()
        for size in [(48, 64), (24, 32), (96, 64)]
    ]
    (tmp_path / "v.h264").write_bytes(b"".join(streams))
    frames = open_video(tmp_path / "v.h264").sample_frames(3)
    is_content = frames[..., 0] > 128
    aspect_ratios = is_content.any(1).sum(1) / is_content.any(2).sum(1)
    assert aspect_ratios.tolist() == pytest.approx([4 / 3, 4 / 3, 2 / 3])
    assert np.array_equal(is_content[0], is_content[1])


def write_frame_directory(directory, numbers, name="{}.png"):
    directory.mkdir(parents=True)
    for number in numbers:
        Image.new("RGB", (8, 8), (number,) * 3).save(directory / name.format(number))
    return directory


@pytest.mark.parametrize("first", [0, 1])
def test_frame_directory_is_read_at_stated_rate(tmp_path, first):
    write_frame_directory(tmp_path / "soup", range(first, first + 20))
    with pytest.raises(InputError, match="`frames_per_second: N`"):
        Videos(tmp_path)["soup"].sample_frames(1)
    video = Videos(tmp_path, frames_per_second=5)["soup"]
    assert video.duration == 4
    assert (video.sample_frames(4)[:, 0, 0, 0] - first).tolist() == [2, 7, 12, 17]
    faster = Videos(tmp_path, frames_per_second=10)["soup"]
    assert faster.hash_contents() != video.hash_contents()
    assert faster.hash_stats() != video.hash_stats()


def test_frame_directory_with_missing_frame_raises(tmp_path):
    directory = write_frame_directory(tmp_path / "soup", [1, 2, 4])
    with pytest.raises(InputError, match=r"expected number 3, got 4\.png"):
        open_video(directory, 1).sample_frames(1)
    (directory / "4.png").rename(directory / "3.png")
    assert open_video(directory, 1).duration == 3


def test_ek100_frame_rates_follow_video_id_and_files_take_precedence(write_video, tmp_path):
    for video_id in ("P01_11", "P01_101", "P01_12"):
        write_frame_directory(
            tmp_path / "P01/rgb_frames" / video_id, range(1, 31), "frame_{:010}.jpg"
        )
    file = write_video(tmp_path / "P01/videos/P01_12.MP4", [0, 100])
    videos = Videos(tmp_path, frames_per_second="ek100")
    assert [videos["P01_11"].duration, videos["P01_101"].duration] == [30 / 60, 30 / 50]
    assert videos["P01_12"].path == file


def test_camera_proxies_are_skipped_only_beside_their_originals(write_video, tmp_path):
    content = write_video(tmp_path / "source.mp4", [0, 100]).read_bytes()
    proxies = ["GL010007.LRV", "DJI_0001.LRF", "SUB/C0001S03.MP4", "Proxy/A001.mp4"]
    others = ["GX010007.MP4", "DJI_0001.MP4", "CLIP/C0001.MP4", "A001.mov"]
    others += ["GL010008.LRV", "Proxy/A002.mp4", "sub/A001.mp4"]
    for name in proxies + others:
        (path := tmp_path / "card" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    videos = Videos(tmp_path / "card", inspect=True)
    assert videos.proxies == {tmp_path / "card" / name for name in proxies}
    assert {videos[name].path for name in videos} == {tmp_path / "card" / name for name in others}


def test_video_id_may_contain_backslashes(write_video, tmp_path):
    write_video(tmp_path / "bread/cam01.mp4", [0, 100])
    path = write_video(tmp_path / "salad/cam01.mp4", [0, 100, 200])
    assert Videos(tmp_path)["salad\\cam01.mp4"].path == path


def test_avi_with_dropped_frames_is_timed_by_packet_positions(write_video, tmp_path):
    video = open_video(write_video(tmp_path / "v.avi", range(0, 10_000, 500)))
    assert list(map(get_frame_number, video.read_frames([0.2, 3.2, 8.7]))) == [0, 6, 17]
