import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import egokit
from egokit.io.video import open_video
from egokit.models.pretrained.vlm import VisionLanguageGenerator
from egokit.models.prompting import DEFAULT_PROMPT
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def prompts(monkeypatch):
    """Records each prompt, with frames as (video name, start, count), and generates nothing."""
    recorded = []

    def get_responses(self, prompts):
        for prompt in prompts.values():
            recorded.append(
                [p if isinstance(p, str) else (p.video.path.stem, p.start, p.count) for p in prompt]
            )
        return {key: {"text": "Cut it. Then stop."} for key in prompts}

    monkeypatch.setattr(VisionLanguageGenerator, "get_responses", get_responses)
    return recorded


@pytest.mark.parametrize("family", ["qwen", "llava_video", "blip2"])
def test_batched_caption_equals_transformers_generate(save_vlm, video_study, tmp_path, family):
    directory, clips = save_vlm(family), video_study.benchmark("mine").clips
    captioner = video_study.model(directory, "mine", max_tokens=5).load()
    logits = []
    captioner.generator.model.get_output_embeddings().register_forward_hook(
        lambda module, inputs, output: logits.append(output[:, -1].cpu())
    )
    captions = captioner.caption_together(clips, None)

    model = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    frames = open_video(tmp_path / "videos/ego/ego3.mp4").sample_frames(
        1 if family == "blip2" else 4, 2, 3
    )
    if family == "blip2":
        inputs = processor(Image.fromarray(frames[0]), return_tensors="pt")
    else:
        images = [{"type": "image", "image": Image.fromarray(frame)} for frame in frames]
        media = images if family == "qwen" else [{"type": "video", "video": frames}]
        question = {"type": "text", "text": DEFAULT_PROMPT.partition("\n\n")[2]}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": [*media, question]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
    options = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=5, do_sample=False, **options)
    assert len(logits[0]) == len(clips)
    assert (logits[0] - output.logits[0]).abs().amax(1).min() < 1e-4
    assert captions[2] == processor.decode(output.sequences[0, -5:])


def test_padding_does_not_change_captions(
    tiny_vlm, video_study, caption_clips, monkeypatch, tmp_path
):
    settings = {"references": "paired", "reference_frames": 1, "max_tokens": 5}
    batched = caption_clips(video_study, tiny_vlm, batch_size=4, **settings)
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "second cache"))
    assert caption_clips(video_study, tiny_vlm, batch_size=1, **settings).equals(batched)
    assert batched.caption.nunique() > 1


@pytest.mark.parametrize("source", ["random", "retrieved", "diverse", "oracle", "paired"])
def test_prompt_holds_exactly_selected_references(
    tiny_vlm, video_study, caption_clips, prompts, source
):
    items = caption_clips(video_study, tiny_vlm, references=source, shots=2, prompt="{references}")
    expected = caption_clips(video_study, "copy", references=source, shots=2)
    assert items.reference_ids.equals(expected.reference_ids)
    lists = ["\n".join(f"- {text}" for text in texts) for texts in expected.reference_texts]
    assert [text for _, text in prompts] == lists
    if source != "random":
        assert lists[2].startswith("- turn on the tap")


@pytest.mark.parametrize("source", ["random", "retrieved", "diverse", "oracle"])
def test_library_serves_as_bank(tiny_vlm, video_study, library, caption_clips, prompts, source):
    settings = {"library": library, "references": source, "shots": 2, "reference_frames": 1}
    items = caption_clips(video_study, tiny_vlm, **settings)
    assert set(items.reference_texts[0]) == {"cut the egg", "rinse the pan"}
    assert {("soup", 0, 1), ("soup", 2, 1), ("ego3", 0, 4)} < set(prompts[0])


def test_library_never_returns_benchmark_video(video_study, library, caption_clips, tmp_path):
    (tmp_path / "how-to/renamed.mp4").write_bytes((tmp_path / "videos/ego/ego3.mp4").read_bytes())
    (tmp_path / "how-to/renamed.srt").write_text("1\n00:00:00,000 --> 00:00:02,000\nleaked\n")
    egokit.index(tmp_path / "how-to", library)
    scores = video_study.evaluate("mine", "copy", library=library, shots=3)
    assert set(scores.items.reference_texts.explode()) == {"cut the egg", "rinse the pan"}
    assert "1 library clips of the captioned videos were excluded" in scores.results.note[0]


def test_template_interleaves_reference_frames(tiny_vlm, video_study, caption_clips, prompts):
    template = "Examples {x}:\n{references}\n\nDescribe."
    settings = {"prompt": template, "frames": 3, "reference_frames": 2, "references": "paired"}
    assert caption_clips(video_study, tiny_vlm, **settings).caption[0] == "Cut it."
    reference = [("exo3", 0, 2), "- cut the egg\n"]
    assert prompts[0] == ["Examples {x}:\n", *reference, ("ego3", 0, 3), "Describe."]
    items = caption_clips(video_study, tiny_vlm, shots=0, first_sentence=False, **settings)
    assert prompts[4] == [("ego3", 0, 3), "Describe."] and items.caption[0] == "Cut it. Then stop."


def test_control_token_in_reference_stays_text(tiny_vlm, video_study, caption_clips, tmp_path):
    clips = pd.read_csv(tmp_path / "exo.csv")
    clips.assign(text=clips.text + " <image>").to_csv(tmp_path / "exo.csv", index=False)
    items = caption_clips(video_study, tiny_vlm, references="paired", max_tokens=2)
    assert items.caption.str.split().str.len().tolist() == [2] * 4


def test_evaluate_records_references_and_defaults_to_none(tiny_vlm, video_study):
    scores = video_study.evaluate("mine", tiny_vlm, settings={"max_tokens": 3})
    assert set(scores.results.references) == {"none"} and set(scores.results.shots) == {0}
    for _ in range(2):  # The second result comes from the cache.
        scores = video_study.evaluate("mine", tiny_vlm, settings={"max_tokens": 3}, shots=1)
        assert scores.items.reference_texts.str[0].tolist() == scores.items.truth.tolist()


def test_shots_without_bank_is_rejected(tiny_vlm, video_study, library, tmp_path, prompts):
    for view in ("ego", "exo"):
        clips = pd.read_csv(tmp_path / f"{view}.csv")
        clips.assign(split="test").to_csv(tmp_path / f"{view}.csv", index=False)

    def evaluate(**settings):
        return egokit.evaluate(tiny_vlm, "mine", study=video_study.path, settings=settings)

    with pytest.raises(InputError, match="needs a bank of references"):
        evaluate(shots=4)
    assert set(evaluate(shots=0).results.shots) == {0}
    assert evaluate(shots=2, library=library).items.reference_ids.map(len).eq(2).all()


def test_invalid_settings_name_their_cause(tiny_vlm, video_study, library):
    with pytest.raises(InputError, match=r"`prompt` has no \{references\}"):
        video_study.model(tiny_vlm, "mine", shots=1, prompt="Describe.")
    with pytest.raises(InputError, match="Remove `retriever`"):
        video_study.model(tiny_vlm, "mine", library=library, retriever="ridge")
    with pytest.raises(InputError, match="Did you mean 'oracle'"):
        video_study.model(tiny_vlm, "mine", references="orcale").validate()
    with pytest.raises(InputError, match="no method `select_references`"):
        video_study.model(tiny_vlm, "mine", references=torch.nn.Identity()).validate()


def test_frame_size_keeps_prompt_within_context(save_vlm, video_study, caption_clips):
    path = Path(save_vlm("qwen")) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["max_position_embeddings"] = 50
    path.write_text(json.dumps(config))
    settings = {"prompt": "cut", "frames": 8, "max_tokens": 2}
    with pytest.raises(InputError, match=r"exceeds the context length.*`frame_size`"):
        caption_clips(video_study, str(path.parent), **settings)
    assert len(caption_clips(video_study, str(path.parent), frame_size=32, **settings)) == 4


def test_model_without_chat_template_rejects_references(save_vlm, video_study, caption_clips):
    directory = save_vlm("blip2")
    with pytest.raises(InputError, match="cannot be shown references"):
        caption_clips(video_study, directory, shots=1)
    with pytest.raises(InputError, match="takes one frame"):
        caption_clips(video_study, directory, frames=2)
    assert len(caption_clips(video_study, directory, shots=0, max_tokens=2)) == 4
