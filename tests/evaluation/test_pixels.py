import numpy as np
import pandas as pd
import pytest
import torch

import egokit
from egokit.utils.errors import InputError


class FrameNumberModel:
    """Decodes each frame's number from its grey level."""

    frames = 2

    def __init__(self):
        self.seen, self.interrupt_after, self.max_batch_size = [], 99, 99

    def read_numbers(self, videos):
        assert all(clip.shape == (2, 48, 64, 3) and clip.dtype == np.uint8 for clip in videos)
        if len(self.seen) >= self.interrupt_after:
            raise KeyboardInterrupt
        if len(videos) > self.max_batch_size:
            raise torch.OutOfMemoryError
        numbers = [np.round(clip[:, -1, -1, 0] / 3).astype(int).tolist() for clip in videos]
        self.seen += numbers
        return numbers

    def caption(self, videos, clips):
        return [f"frames {first} and {last}" for first, last in self.read_numbers(videos)]

    def embed_videos(self, videos, view):
        return np.eye(80)[[first for first, _ in self.read_numbers(videos)]]

    def embed_texts(self, texts):
        return np.eye(80)[[int(text.split()[1]) for text in texts]]


@pytest.fixture
def video_study(own_study, write_video, tmp_path):
    """Twelve clips of 0.4 s, and a duplicate of one under another id."""
    write_video(tmp_path / "raw/a.mp4", range(0, 6000, 100))
    first_frames = np.r_[0:48:4, 8]
    clips = pd.DataFrame({"clip_id": range(13), "video_id": "a", "start": first_frames / 10 + 0.05})
    clips["end"] = clips.start + 0.4
    clips["text"] = [f"frames {n + 1} and {n + 3}" for n in first_frames]
    clips.round(2).to_csv(tmp_path / "clips.csv", index=False)
    benchmarks = {
        "mine": {"kind": "ranking", "clips": "ego", "relevance": "same_text"},
        "words": {"kind": "captioning", "clips": "ego"},
    }
    return own_study(clips={"ego": {"table": "clips.csv", "videos": "raw"}}, benchmarks=benchmarks)


def test_each_distinct_clip_is_embedded_once(video_study):
    model = FrameNumberModel()
    results = egokit.evaluate(model, "mine", study=video_study).results
    assert results.value[0] == 1 and set(results.samples) == {2} and len(model.seen) == 12


@pytest.mark.slow
def test_each_distinct_clip_is_captioned_once(video_study):
    model = FrameNumberModel()
    items = egokit.evaluate(model, "words", study=video_study).items
    assert items.answer.tolist() == items.truth.tolist() and len(model.seen) == 12


def test_interrupted_evaluation_resumes(video_study):
    interrupted, resumed = FrameNumberModel(), FrameNumberModel()
    interrupted.interrupt_after = 9
    with pytest.raises(KeyboardInterrupt):
        egokit.evaluate(interrupted, "mine", study=video_study)
    assert egokit.evaluate(resumed, "mine", study=video_study).results.value[0] == 1
    assert (
        len(interrupted.seen) + len(resumed.seen) == 13
    )  # The first clip is run again as a probe.


def test_batch_is_split_when_memory_runs_out(video_study):
    model = FrameNumberModel()
    model.max_batch_size = 3
    assert egokit.evaluate(model, "mine", study=video_study).results.value[0] == 1


def test_missing_video_raises_unless_partial(video_study, tmp_path):
    with (tmp_path / "clips.csv").open("a") as table:
        table.write("13,lost,0,1,frames 70 and 72\n")
    with pytest.raises(InputError, match=r"no videos 'lost'.*--partial"):
        egokit.evaluate(FrameNumberModel(), "mine", study=video_study)
    results = egokit.evaluate(FrameNumberModel(), "mine", study=video_study, partial=True).results
    assert "partial:13/14" in results.signature[0]
