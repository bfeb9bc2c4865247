"""The released video encoders against the output of the authors' code on miniatures."""

from contextlib import suppress
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from egokit.io.video import Videos, open_video
from egokit.models.egoinstructor.extractor import (
    SEGMENT_SECONDS,
    ReleasedEncoder,
    read_second_frames,
)
from egokit.models.egoinstructor.weights import read_tensors
from egokit.utils.errors import InputError

FIRST_SECOND = np.array([0])
FILES = {"ego": "videomae_L14_checkpoint_best.pth", "exo": "InternVideo-MM-L-14.ckpt"}


@pytest.fixture(scope="module")
def miniature(shared):
    return shared / "released-models/encoders"


def open_shared_video(shared, name):
    directory = "released-models/encoders/videos" if name == "short" else "videos"
    return open_video(shared / directory / f"{name}.mp4")


def test_read_second_frames_matches_the_ffmpeg_command(shared, miniature):
    for name, expected in np.load(miniature / "expected/first_second_frames.npz").items():
        assert np.array_equal(
            next(read_second_frames(open_shared_video(shared, name), FIRST_SECOND)), expected
        )


@pytest.mark.parametrize("view", FILES)
def test_extract_rows_matches_the_authors_features(shared, miniature, view):
    encoder = ReleasedEncoder(miniature / FILES[view])
    assert encoder.view == view
    for name, expected in np.load(miniature / f"expected/{view}_features.npz").items():
        video = open_shared_video(shared, name)
        rows = encoder.extract_rows(video, np.arange(encoder.count_rows(video)))
        np.testing.assert_allclose(rows, expected, atol=1e-4)


def filter_whole_file(path):
    """Apply the authors' filters to every frame."""
    graph, frames = av.filter.Graph(), []
    with av.open(path) as container:
        source = graph.add_buffer(template=container.streams.video[0])
        steps = [
            ("fps", "8"),
            ("crop", "48:48"),
            ("scale", "224:224:flags=bicubic:in_chroma_loc=center"),
        ]
        nodes = [graph.add(*step) for step in [*steps, ("format", "rgb24"), ("buffersink",)]]
        graph.link_nodes(source, *nodes).configure()
        for frame in [*container.decode(video=0), None]:
            graph.push(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    frames.append(graph.pull().to_ndarray())
    return np.array(frames)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_read_second_frames_matches_the_fps_filter_at_variable_frame_rate(
    write_video, tmp_path, suffix
):
    times = np.cumsum(np.random.default_rng(0).choice([21, 100, 330], 200))
    path = write_video(tmp_path / f"uneven{suffix}", times - times[0])
    expected = filter_whole_file(path)[: 8 * 26].reshape(26, 8, 224, 224, 3)
    for seconds in (np.arange(26), np.array([1, 3, 12, 13, 25])):
        assert np.array_equal(
            list(read_second_frames(open_video(path), seconds)), expected[seconds]
        )


@pytest.mark.parametrize("count", [1, 3, 6, 9])
def test_read_second_frames_pads_a_short_video_with_black(write_video, tmp_path, count):
    path = write_video(tmp_path / "short.mp4", range(0, 100 * count, 100))
    expected, actual = (
        filter_whole_file(path),
        next(read_second_frames(open_video(path), FIRST_SECOND)),
    )
    assert np.array_equal(actual[: len(expected)], expected) and not actual[len(expected) :].any()


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_read_second_frames_applies_the_rotation(write_video, tmp_path, rotation):
    video = open_video(
        write_video(tmp_path / "rotated.mp4", range(0, 1000, 100), rotation, size=(48, 48))
    )
    upright = av.VideoFrame.from_ndarray(next(video.read_frames([0]))).to_ndarray(
        width=224, height=224
    )
    assert np.abs(next(read_second_frames(video, FIRST_SECOND))[0].astype(int) - upright).mean() < 3


def test_extract_rows_is_the_same_in_parallel_segments(miniature, write_video, tmp_path):
    video = open_video(write_video(tmp_path / "long.mp4", range(0, 40_000, 100)))
    encoder, seconds = ReleasedEncoder(miniature / FILES["ego"]), np.arange(40)
    assert len(video.split_at_keyframes(seconds, SEGMENT_SECONDS)) > 1
    encoder.network = SimpleNamespace(encode=lambda frames: frames[:, :, -1, -1, 0])
    expected = [frames[:, -1, -1, 0] for frames in read_second_frames(video, seconds)]
    assert np.array_equal(encoder.extract_rows(video, seconds), expected)


def test_read_second_frames_reads_a_frame_directory(tmp_path):
    (tmp_path / "clip").mkdir()
    for index in range(24):
        Image.new("RGB", (64, 48), (10 * index,) * 3).save(tmp_path / f"clip/{index:04}.png")
    video = Videos(tmp_path, frames_per_second=8)["clip"]
    (frames,) = read_second_frames(video, np.array([1]))
    np.testing.assert_allclose(frames.mean((1, 2, 3)), 10 * np.arange(8, 16), atol=2)


@pytest.mark.parametrize(
    ("view", "name"),
    [("ego", "visual.blocks.1.attn.q_bias"), ("exo", "clip.visual.transformer.dec.3.ln_3.bias")],
)
def test_encoder_names_a_missing_tensor(miniature, tmp_path, view, name):
    tensors = {key: value.clone() for key, value in read_tensors(miniature / FILES[view]).items()}
    del tensors[name]
    torch.save({"state_dict": tensors}, tmp_path / "incomplete.pt")
    with pytest.raises(InputError, match=f"incomplete.pt lacks the tensor '{name}'"):
        _ = ReleasedEncoder(tmp_path / "incomplete.pt").network
