import copy

import av
import numpy as np
import pandas as pd
import pytest
import torch

import egokit
from egokit.utils.devices import get_device

pytestmark = pytest.mark.gpu

CLIP_COUNT = 40


class PixelNetwork(torch.nn.Module):
    frames = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.projection, self.texts = torch.nn.Linear(3, 8), torch.nn.Embedding(CLIP_COUNT, 8)
        self.batch_sizes = []

    def embed_videos(self, videos, view):
        self.batch_sizes.append(len(videos))
        pixels = torch.from_numpy(np.stack(videos)).to(self.texts.weight.device)
        return self.projection(pixels.float().mean((1, 2, 3)) / 128 - 1)

    def embed_texts(self, texts):
        return self.texts.weight[[int(text.split()[1]) for text in texts]]


def test_pixel_model_on_device_matches_cpu_with_device_sized_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".cache"))
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", 1, width=32, height=32)
        for color in np.random.default_rng(0).integers(256, size=(CLIP_COUNT + 1, 3), dtype="u1"):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.tile(color, (32, 32, 1)))))
        container.mux(stream.encode())
    starts = np.arange(CLIP_COUNT)
    clips = pd.DataFrame({"clip_id": starts, "video_id": "a", "start": starts, "end": starts + 1})
    clips.assign(text=[f"step {n}" for n in starts]).to_csv(tmp_path / "clips.csv", index=False)
    (study := tmp_path / "study.yaml").write_text(
        "clips: {ego: {table: clips.csv, videos: .}}\n"
        "benchmarks: {mine: {kind: ranking, clips: ego}}\n"
    )
    cpu_model = PixelNetwork()
    device_model = copy.deepcopy(cpu_model).to(get_device())
    expected, actual = (egokit.evaluate(model, study=study) for model in (cpu_model, device_model))
    assert actual.items["rank"].tolist() == expected.items["rank"].tolist()
    assert set(actual.results.precision) == {"float32"}
    is_cuda = get_device().type == "cuda"
    assert (max(device_model.batch_sizes) > 8) == is_cuda and max(cpu_model.batch_sizes) == 8
    assert not is_cuda or actual.results.device[0] == torch.cuda.get_device_name()
