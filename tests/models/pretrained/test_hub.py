import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
import yaml
from huggingface_hub import constants

import egokit
from egokit.benchmarks.choice import Choice
from egokit.datasets.features import Features
from egokit.evaluation import pairs
from egokit.utils import hub
from egokit.utils.errors import InputError


def copy_with_config(model, directory, **changes):
    shutil.copytree(model, directory)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(directory)


def test_load_pretrained_ignores_remote_kernel_in_config(tiny_clip, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *a, **k: calls.append(a))
    monkeypatch.setattr("kernels.get_kernel", lambda *a, **k: calls.append(a))
    directory = copy_with_config(tiny_clip, tmp_path / "clip", attn_implementation="someone/kernel")
    model = hub.load_pretrained("AutoModel", directory)
    assert not calls
    assert model.config.vision_config._attn_implementation == "sdpa"


def test_quantised_checkpoint_raises(tiny_clip, tmp_path):
    directory = copy_with_config(
        tiny_clip, tmp_path / "clip", quantization_config={"quant_method": "fp8"}
    )
    with pytest.raises(InputError, match="quantised"):
        hub.load_pretrained("AutoModel", directory)


def test_revision_selects_its_snapshot(tiny_clip, tmp_path, monkeypatch):
    """The cache holds two commits."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--us--two-commits"
    (repository / "refs").mkdir(parents=True)
    for ref, commit in {"main": "a" * 40, "v1": "b" * 40}.items():
        copy_with_config(tiny_clip, repository / "snapshots" / commit, note=ref)
        (repository / "refs" / ref).write_text(commit)
    for name, ref in {"": "main", "@v1": "v1", f"@{'b' * 40}": "v1"}.items():
        assert hub.load_pretrained("AutoModel", f"us/two-commits{name}").config.note == ref
    assert hub.get_model_identity("us/two-commits@v1") == f"us/two-commits@{'b' * 12}"
    assert hub.get_model_identity("us/two-commits@main") == hub.get_model_identity("us/two-commits")
    for name in ["us/two-commits@v2", "us/two-commits@"]:
        with pytest.raises(InputError, match=f"Cannot load '{name}'"):
            hub.get_model_identity(name)


@pytest.fixture
def video_study(tmp_path, write_video):
    """Return the `evaluate` arguments for a ranking benchmark of six videos."""
    ids = [f"clip{n}" for n in range(6)]
    for n, name in enumerate(ids):
        write_video(tmp_path / f"videos/{name}.mp4", range(0, 700 * (n + 1), 100))
    texts = ["cut the egg", "rinse the pan", "a jar", "cut a jar", "rinse the egg", "a jar"]
    pd.DataFrame({"clip_id": ids, "text": texts}).to_csv(tmp_path / "clips.csv", index=False)
    study = {
        "clips": {"mine": {"table": "clips.csv", "videos": "videos"}},
        "benchmarks": {"mine": {"kind": "ranking", "clips": "mine", "relevance": "same_text"}},
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(study))
    return {"benchmark": "mine", "data": tmp_path, "study": tmp_path / "mine.yaml"}


def test_results_record_revision_frames_and_precision(tiny_clip, video_study, monkeypatch):
    monkeypatch.setenv("EGOKIT_PRECISION", "float32")
    for options, frames in [({}, 4), ({"settings": {"frames": 2}}, 2), ({"samples": 3}, 3)]:
        results = egokit.evaluate(tiny_clip, **video_study, **options).results
        assert set(results.samples) == {frames}
        assert set(results.revision) == {hub.get_model_identity(tiny_clip)}
        assert all(results.device) and set(results.precision) == {"float32"}
    with pytest.raises(InputError, match="not both"):
        egokit.evaluate(tiny_clip, **video_study, settings={"frames": 2}, samples=3)


class DotProductModel:
    """Scores a pair by the dot product of its embeddings, so that both paths must agree."""

    frames, similarity = 2, "dot"

    def embed_texts(self, texts):
        return np.array([[len(text), text.count("t")] for text in texts], np.float32)

    def embed_videos(self, videos, view):
        return np.array([[video[0].mean(), -video[1].mean()] for video in videos], np.float32)

    def score_video(self, video, texts):
        return texts @ self.embed_videos([video], "ego")[0]


def test_score_pairs_matches_embedding_products(video_study):
    ranking = egokit.load_benchmark("mine", video_study["data"], video_study["study"])
    sources = ranking.study.create_context(ranking).get_video_sources()
    clips, texts, model = ranking.clips, ranking.texts, DotProductModel()
    videos = [sources["ego"].videos[name] for name in clips.video_id]
    frames = [np.stack(list(v.read_frames([v.duration / 4, 3 * v.duration / 4]))) for v in videos]
    expected = model.embed_videos(frames, "ego") @ model.embed_texts(texts.text).T
    np.testing.assert_allclose(pairs.score_pairs(model, ranking, sources), expected, rtol=1e-5)

    options = np.array([[4, 0], [2, 4], [5, 1]])
    questions = texts[:3].assign(options=[tuple(clips.clip_id[row]) for row in options])
    choice = Choice(name="mine", queries=questions, candidates=clips, features=ranking.features)
    expected_options = np.take_along_axis(expected.T[:3], options, 1)
    np.testing.assert_allclose(
        pairs.score_pairs(model, choice, sources), expected_options, rtol=1e-5
    )


def test_random_pooler_features_open_but_cannot_be_extended(tmp_path, write_video):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    vit, video = str(tmp_path / "vit"), write_video(tmp_path / "soup.mp4", range(0, 1000, 100))
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained(vit)
    transformers.ViTImageProcessorPil(size=32).save_pretrained(vit)
    egokit.extract(video, tmp_path / "old", vit)
    record = {"version": 1, "encoder": vit, "identity": hub.get_model_identity(vit), "per": "video"}
    (tmp_path / "old/features.json").write_text(json.dumps(record))  # As 0.2.0 wrote it.

    assert Features(tmp_path / "old").feature_dim == 8
    with pytest.raises(InputError, match="Use another directory"):
        egokit.extract(video, tmp_path / "old", vit)
    assert egokit.extract(video, tmp_path / "new", vit).feature_dim == 8


def test_oversized_hub_timeout_is_capped_before_loading(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 7)
    with hub.wrap_load_errors("us/model"):
        assert (constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT) == (86_400, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("non-square-pixels", r"anamorphic \(4, 144, 256, 3\).* box 80 80"),
        ("resolution-change", r"call \(4, 96, 128, 3\) seconds \[0.8, 2.8, 3.6, 5.6\]"),
        ("windows-paths", r"PROBE a \(4, "),
    ],
)
def test_pixel_model_receives_frames_as_displayed(shared, monkeypatch, capsys, case, expected):
    monkeypatch.chdir(shared / "cases" / case)
    egokit.evaluate("probe.py:Probe", "mine", study="study.yaml")
    assert re.search(expected, capsys.readouterr().err)


@pytest.mark.slow
def test_study_reads_frame_directories_only_at_stated_rate(shared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(shared / "cases/frame-directories", tmp_path / "case"))
    with pytest.raises(InputError, match="frames_per_second: N"):
        egokit.evaluate("probe.py:Probe", "mine", study="study.yaml")
    study = yaml.safe_load(Path("study.yaml").read_text())
    study["clips"]["mine"]["frames_per_second"] = 60
    Path("rate.yaml").write_text(yaml.safe_dump(study))
    egokit.evaluate("probe.py:Probe", "mine", study="rate.yaml")
    assert "PROBE a (4, " in capsys.readouterr().err


def test_encoder_without_text_tower_cannot_be_evaluated(video_study, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match=r"answers no benchmark.*`egokit extract`"):
        egokit.evaluate(str(tmp_path / "vit"), **video_study)
