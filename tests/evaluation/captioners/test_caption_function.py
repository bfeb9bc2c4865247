"""`egokit.caption`, with each kind of captioner."""

import json

import pandas as pd
import pytest
import yaml

import egokit
from egokit.api.captioning import UNRELATED, format_captions, is_related
from egokit.models.captioner.network import Captioner
from egokit.models.captioner.settings import Architecture
from egokit.models.pretrained.vlm import VisionLanguageGenerator
from egokit.models.protocols import FeatureSpec
from egokit.training.tiny_language_model import train_tiny_language_model
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def video(write_video, tmp_path):
    return write_video(tmp_path / "own/mine.mp4", range(0, 3300, 100))


@pytest.fixture
def echoing_vlm(tiny_vlm, monkeypatch):
    """A model that repeats its references, as small ones do."""

    def get_responses(self, prompts):
        responses = {}
        for key, (_, text) in prompts.items():
            lines = [line[2:] for line in text.splitlines() if line.startswith("- ")]
            responses[key] = {"text": " and ".join(lines) or "The person is cutting eggs."}
        return responses

    monkeypatch.setattr(VisionLanguageGenerator, "get_responses", get_responses)
    return tiny_vlm


@pytest.mark.parametrize(
    ("reference_text", "expected"),
    [
        ("now cut the onion in half", True),
        ("#C C cuts onions", True),
        ("They are cutting onions.", True),
        ("cut the bread", False),
        ("fry the onion", False),
        ("cut it by hand", False),
    ],
)
def test_is_related_requires_shared_verb_and_noun(reference_text, expected):
    assert (
        is_related("The person is cutting an onion with their hands.", reference_text) == expected
    )


def test_filter_shows_only_related_references(echoing_vlm, video, library):
    captions = egokit.caption(video, library, echoing_vlm)
    (row,) = captions.itertuples()
    assert [hit["text"] for hit in row.references] == [row.caption] == ["cut the egg"]
    assert [(hit["text"], hit["reason"]) for hit in row.set_aside] == [("rinse the pan", UNRELATED)]
    scores = egokit.search(video, library).set_index("text").score
    assert row.references[0]["score"] == pytest.approx(scores["cut the egg"], abs=1e-3)
    expected = ["cut the egg", "cut the egg", f"Set aside, {UNRELATED}:", "rinse the pan"]
    assert [line.rpartition("  ")[2] for line in format_captions(captions).splitlines()] == expected

    (row,) = egokit.caption(video, library, echoing_vlm, filter_references=False).itertuples()
    assert len(row.references) == 2 and not row.set_aside and "rinse the pan" in row.caption


@pytest.mark.parametrize("subtitles", ["1\n00:00:00,000 --> 00:00:02,000\noil the chain\n", None])
def test_unrelated_or_textless_library_keeps_caption(
    echoing_vlm, video, write_video, tiny_clip, tmp_path, subtitles
):
    write_video(tmp_path / "bike/a.mp4", range(0, 2000, 500))
    if subtitles:
        (tmp_path / "bike/a.srt").write_text(subtitles)
    egokit.index(tmp_path / "bike", tmp_path / "library", tiny_clip)
    (row,) = egokit.caption(video, tmp_path / "library", echoing_vlm).itertuples()
    assert row.caption == egokit.caption(video, model=echoing_vlm).caption[0]
    assert (row.references, len(row.set_aside)) == ([], bool(subtitles))


def test_caption_and_evaluate_agree_on_one_file(tiny_vlm, video, library, tmp_path, monkeypatch):
    (tmp_path / "clips.csv").write_text("clip_id,text\nmine,cut the egg\n")
    spec = {
        "clips": {"ego": {"table": "clips.csv", "videos": "own"}},
        "benchmarks": {"mine": {"kind": "captioning", "clips": "ego"}},
    }
    (study := tmp_path / "study.yaml").write_text(yaml.safe_dump(spec))
    settings = {"max_tokens": 8, "library": library}
    expected = egokit.evaluate(tiny_vlm, "mine", study=study, settings=settings).items.answer[0]
    # Only an identical prompt, with the same frames, finds the cached response.
    monkeypatch.delattr(VisionLanguageGenerator, "_generate_texts")
    captions = egokit.caption(video, model=tiny_vlm, settings=settings, filter_references=False)
    assert captions.caption[0] == expected


def test_sources_work_or_name_what_is_missing(echoing_vlm, video, library):
    for source in ("random", "diverse"):
        settings = {"references": source}
        assert (
            egokit.caption(video, library, echoing_vlm, settings=settings).caption[0]
            == "cut the egg"
        )
    for source in ("oracle", "paired", "released"):
        with pytest.raises(InputError, match=f"no {source} references"):
            egokit.caption(video, library, echoing_vlm, settings={"references": source})
    with pytest.raises(InputError, match="need a library"):
        egokit.caption(video, model=echoing_vlm, k=2)
    assert egokit.caption(video, model=echoing_vlm, k=0).references[0] == []
    with pytest.raises(InputError, match="--no-filter"):
        egokit.caption(video, library, "copy")
    (row,) = egokit.caption(video, library, "copy", filter_references=False).itertuples()
    assert row.caption == egokit.search(video, library).text[0]


def test_trained_captioner_captions_windows_of_long_video(
    cli, write_video, library, tiny_clip, tmp_path
):
    (language_model := tmp_path / "language model").mkdir()
    train_tiny_language_model(["open a jar"] * 20, language_model)
    architecture = Architecture(language_model=None, width=8, resampler_layers=1, queries=2)
    expects = dict.fromkeys(["ego", "exo"], FeatureSpec(8, tiny_clip))
    network = Captioner(architecture, expects, str(language_model))
    network.restrict_vocabulary(sorted(network.tokenize(["open a jar"])[0]))
    network.end.bias.data.fill_(5)
    network.save(model := tmp_path / "captioner")
    video, output = write_video(tmp_path / "long.mp4", range(0, 40_000, 500)), tmp_path / "long.srt"

    filtered = egokit.caption(video, library, model)
    assert filtered.caption.equals(egokit.caption(video, library, model, k=0).caption)
    assert filtered.set_aside.map(len).eq(2).all()
    with pytest.raises(InputError, match="needs a library"):
        egokit.caption(video, model=model)

    options = ["--model", model, "--out", output, "--json", "--no-filter", "--set", "beams=1"]
    rows = cli("caption", video, "--index", library, *options)
    assert rows.start.round().tolist() == [0, 8, 16, 24, 32]
    assert output.read_text().count("-->") == 5
    assert {hit["text"] for hit in rows.references[0]} == {"cut the egg", "rinse the pan"}
    assert str(output) in cli("caption", video, "--out", output, fails=True)


@pytest.mark.network
def test_default_model_ignores_unrelated_real_library(shared, tmp_path):
    groups = json.loads((shared / "videos/testdata.json").read_text())
    clips = pd.DataFrame([clip for group in groups for clip in group["exo_video"]][::4])
    clips = pd.DataFrame({"clip_id": clips.path.str.rpartition("/")[2], "text": clips.caption})
    clips.to_csv(tmp_path / "clips.csv", index=False)
    egokit.index(shared / "videos", tmp_path / "library", clips=tmp_path / "clips.csv")
    video, settings = shared / "ek100-clips/P08_05_300.mp4", {"frames": 1}
    (row,) = egokit.caption(video, tmp_path / "library", settings=settings).itertuples()
    assert row.caption == egokit.caption(video, settings=settings).caption[0] != ""
    assert len(row.set_aside) == 2
