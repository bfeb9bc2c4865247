import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import egokit
from egokit.evaluation import registry
from egokit.models.base import Model
from egokit.models.embedding import embed_clips
from egokit.utils.devices import map_batches
from egokit.utils.errors import InputError


class MeanModel:
    clip_count = 0

    def embed_clips(self, frames, view):
        self.clip_count += len(frames)
        return torch.from_numpy(frames).mean(1)


def test_embed_clips_embeds_each_distinct_clip_once(own_study, monkeypatch):
    monkeypatch.setattr("egokit.models.embedding.BATCH_ROWS", 28)
    benchmark, model = egokit.load_benchmark("mine", study=own_study()), MeanModel()
    clips, features = benchmark.clips.iloc[[*range(24), *range(24)]], benchmark.features["ego"]
    expected = features.sample(clips).mean(1)
    assert embed_clips(model, clips, features) == pytest.approx(expected, abs=1e-6)
    assert model.clip_count == 24


@pytest.mark.slow
def test_failed_requests_are_dropped_and_retried(own_study, monkeypatch):
    failing_ids = {"ego080"}

    class FlakyCaptioner(Model):
        names = ("flaky",)
        output_types = ("captions",)

        def get_cache_inputs(self):
            return []

        def caption_together(self, clips, source):
            return [None if name in failing_ids else name for name in clips.clip_id]

        def describe_items(self, clips):
            return pd.DataFrame({"reference_ids": [[n] for n in clips.clip_id], "prompt_tokens": 2})

    monkeypatch.setattr(registry, "MODEL_CLASSES", [FlakyCaptioner])
    study = own_study(benchmarks={"words": {"kind": "captioning", "clips": "ego"}})
    scores = egokit.evaluate("flaky", "words", study=study, partial=True)
    assert "partial:23/24" in scores.results.signature[0]
    assert scores.items.answer.tolist() == scores.items.id.tolist()
    failing_ids.clear()
    for _ in ("computed", "cached"):
        scores = egokit.evaluate("flaky", "words", study=study, partial=True)
        assert scores.items.reference_ids.tolist() == [[f"ego{n:03}"] for n in range(72, 96)]
        assert set(scores.results.prompt_tokens) == {48}


@pytest.mark.slow
def test_missing_features_raise_unless_partial_and_short_ones_are_clamped(demo, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(demo.root.path, data, ignore=shutil.ignore_patterns("*_weak"))
    first, second, *_ = sorted((data / "youcook2_internvideo_MM_L14_features_fps8").iterdir())
    first.unlink()
    torch.save(torch.load(second)[:1], second)
    with pytest.raises(InputError, match=f"no features for '{first.name[:-8]}'"):
        egokit.evaluate("ridge", ["youcook2_video"], data)
    row = egokit.evaluate("ridge", ["youcook2_video"], data, partial=True).results.iloc[0]
    assert "partial:59/60" in row.signature and "1 exo clips end over 2 s" in row.note
    assert row.origin == "synthetic"


@pytest.mark.slow
def test_nearest_reproduces_known_cider_on_real_clips(shared):
    names = ["cooking_captions", "cooking_unseen_captions"]
    results = egokit.evaluate("nearest", names, shared / "cooking").results
    cider = results[(results.metric == "CIDEr") & (results.protocol == "paper")]
    assert cider.n.tolist() == [1542, 1411]
    assert cider.value.tolist() == pytest.approx([2.56, 0.34], abs=0.01)


@pytest.mark.slow
@pytest.mark.network
def test_siglip_reproduces_known_recall_and_rejects_other_features(shared):
    siglip = "google/siglip-base-patch16-224"
    results = egokit.evaluate(siglip, data=shared / "cooking").results
    assert set(results.benchmark) == {"cooking_exo"}
    assert results.value[0] == pytest.approx(0.302, abs=0.01)
    with pytest.raises(InputError, match="is from EgoVLP"):
        egokit.evaluate(siglip, ["cooking_ego"], shared / "cooking")


def test_map_batches_shrinks_batches_when_memory_runs_out():
    def compute_batch(batch):
        if batch.stop - batch.start > 3:
            raise torch.OutOfMemoryError
        return np.arange(20)[batch]

    assert np.concatenate(list(map_batches(compute_batch, 20, 16))).tolist() == list(range(20))
