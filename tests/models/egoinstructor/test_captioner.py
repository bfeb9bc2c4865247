"""The released captioners reloadedst the output of the authors' code on miniatures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from egokit.io.data_root import DataRoot
from egokit.io.video import Videos
from egokit.models.egoinstructor import frames
from egokit.models.egoinstructor.captioner import (
    CaptionRequest,
    Reference,
    ReleasedCaptioner,
    build_prompt_inputs,
    select_readable_references,
)
from egokit.models.egoinstructor.otter import Otter
from egokit.models.egoinstructor.prompts import Example
from egokit.models.egoinstructor.weights import read_tensors
from egokit.utils.errors import InputError

SHOTS = {"k0": 0, "k0_xview": 0, "k2": 2, "k4": 4}
FOUR_SHOT, BASE = "egoinstructor_captioner_4shot.pt", "OTTER-MPT1B-RPJama-Init"


class Miniature:
    def __init__(self, directory):
        self.directory, self.videos = directory, Videos(directory)
        self.runs = self.read_json("expected/captions.json")
        self.entries = self.read_json("metadata/E4DOL_crossview_val_instructions.json")["data"]
        self.config = self.read_json("metadata/E4DOL_crossview_val_config.json")

    def read_json(self, name):
        return json.loads((self.directory / name).read_text())

    def make_clip(self, name):
        span = self.entries[name]["image_ids"][0]
        if span["vid"] not in self.videos:
            return None
        view = "ego" if name in self.config else "exo"
        times = span["start_second"], span["end_second"]
        return frames.make_benchmark_clip(self.videos[span["vid"]], view, *times)

    def make_example(self, name):
        return Example(self.entries[name]["answer"], self.entries[name]["instruction"])

    def make_requests(self, run):
        for name, partners in self.config.items():
            example = "E4DOL_INS_00000" + ("1" if name == "E4DOL_INS_000000" else "0")
            yield CaptionRequest(
                name,
                self.make_clip(name),
                [
                    Reference(self.make_clip(partner), self.make_example(partner))
                    for partner in partners
                ],
                self.entries[name]["instruction"],
                [self.make_example(example)] if run == "k0_xview" else [],
            )

    def load_captioner(self, run="k4", **settings):
        checkpoint = self.directory / self.runs[run]["checkpoint"]
        return ReleasedCaptioner(checkpoint, DataRoot(self.directory), **settings)

    def build_inputs(self, model, run):
        items = list(self.make_requests(run))
        latents = model.encode_clips([item.clip for item in items])
        prompts, prompt_latents = [], []
        for item, readable in zip(
            items, select_readable_references(items, SHOTS[run], latents), strict=True
        ):
            examples, clips = build_prompt_inputs(item, readable, SHOTS[run])
            prompts.append(model.prompter.build_prompt(examples, item.instruction))
            prompt_latents.append(torch.stack([latents.tensors[clip] for clip in clips]))
        return prompts, prompt_latents


@pytest.fixture(scope="module")
def miniature(shared):
    return Miniature(shared / "released-models/captioner")


@pytest.fixture
def writable(miniature, tmp_path):
    shutil.copytree(miniature.directory, tmp_path / "data", copy_function=shutil.copyfile)
    for directory in [tmp_path / "data", *(tmp_path / "data").rglob("*/")]:
        directory.chmod(0o755)
    return Miniature(tmp_path / "data")


def test_pixels_patches_and_latents_match_the_authors(miniature):
    expected, network = (
        np.load(miniature.directory / "expected/stages.npz"),
        miniature.load_captioner().network,
    )
    for name in {key.partition("/")[0] for key in expected}:
        clip_frames = miniature.make_clip(name).read_frames()
        pixels = frames.preprocess_frames(clip_frames, network.image_size, network.device)
        stages = {"patches": network.encode_frames(pixels), "latents": network.encode_clip(pixels)}
        for stage, actual in (stages | {"pixels": pixels}).items():
            np.testing.assert_allclose(actual.cpu(), expected[f"{name}/{stage}"], atol=1e-4)


def test_frame_indices_match_the_authors(miniature, monkeypatch):
    reads = []

    def record_read(file, indices):
        name = file.path.relative_to(miniature.directory / "videos").as_posix()
        reads.append({"file": name, "frames": [min(n, len(file.times) - 1) for n in indices]})
        return []

    items, expected = (
        list(miniature.make_requests("k4")),
        miniature.read_json("expected/frames.json"),
    )
    selections = select_readable_references(items, 4, miniature.load_captioner().encode_clips([]))
    monkeypatch.setattr(frames.IndexedVideoFile, "read_frames", record_read)
    for item, readable in zip(items, selections, strict=True):
        reads.clear()
        for clip in [item.clip, *(item.candidates[index].clip for index in readable)]:
            list(clip.read_frames())
        assert reads == expected[item.name][: len(reads)]


@pytest.mark.parametrize("run", SHOTS)
def test_prompts_logits_and_beams_match_the_authors(miniature, run):
    model, expected = miniature.load_captioner(run), miniature.runs[run]["items"]
    network, prompter = model.network, model.prompter
    prompts, latents = miniature.build_inputs(model, run)
    assert prompts == [item["prompt_ids"] for item in expected]

    texts = [item["prompt_ids"] + item["output_ids"] for item in expected]
    hidden = network.compute_hidden_states(
        network.create_state(texts, latents), prompter.image_token
    )
    logits = network.compute_logits(hidden).cpu()
    stored = np.load(miniature.directory / "expected/logits.npz")
    rows = {f"{run}/{item['id']}": row for row, item in enumerate(expected)}
    compared = rows.keys() & set(stored)
    assert len(compared) == 2
    for key in compared:
        np.testing.assert_allclose(logits[rows[key], -len(stored[key]) :], stored[key], atol=1e-4)

    results = network.generate_beams(prompts, latents, prompter.image_token, prompter.search_config)
    for beams, item in zip(results, expected, strict=True):
        assert beams[0].tokens == item["output_ids"]
        scores = [item["score"], item["runner_up_score"]]
        assert [beam.score for beam in beams[:2]] == pytest.approx(scores, abs=1e-4)
        assert (
            model.prompter.normalize_ground_truth(miniature.entries[item["id"]]["answer"])
            == item["gt"]
        )


@pytest.mark.parametrize(("run", "batch_size"), [("k0", 7), ("k0_xview", 16), ("k2", 1), ("k4", 3)])
def test_captions_match_the_authors_at_any_batch_size(miniature, run, batch_size):
    results = miniature.load_captioner(run, batch_size=batch_size).generate_captions(
        list(miniature.make_requests(run)), SHOTS[run]
    )
    assert [result.caption for result in results] == [
        i["caption"] for i in miniature.runs[run]["items"]
    ]


def test_captioner_encodes_each_clip_once_and_resumes_after_an_interrupt(
    miniature, tmp_path, monkeypatch
):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path))
    encoded, encode_clip = [], Otter.encode_clip

    def record_encoding(network, pixels):
        if len(encoded) == 5 and not resumed:
            raise KeyboardInterrupt
        encoded.append(pixels)
        return encode_clip(network, pixels)

    monkeypatch.setattr(Otter, "encode_clip", record_encoding)
    items, resumed = list(miniature.make_requests("k4"))[:3] * 2, False
    with pytest.raises(KeyboardInterrupt):
        miniature.load_captioner().generate_captions(items, 4)
    resumed = True
    results = miniature.load_captioner().generate_captions(items, 4)
    clips = {item.clip for item in items} | {r.clip for item in items for r in item.candidates[:4]}
    assert len(encoded) == len(clips)
    reloaded = miniature.load_captioner()
    assert reloaded.generate_captions(items, 4) == results and "network" not in vars(reloaded)


def test_captioner_skips_a_damaged_reference_and_rejects_a_damaged_ego_clip(writable):
    item = next(writable.make_requests("k4"))
    damaged = item.candidates[0].clip.video
    damaged.files[0].write_bytes(damaged.files[0].read_bytes()[:3000])
    expected = [n for n, other in enumerate(item.candidates) if other.clip.video != damaged][:4]
    assert writable.load_captioner().generate_captions([item], 4)[0].reference_indices == expected
    item.clip.video.files[0].write_bytes(b"no video")
    with pytest.raises(InputError, match=f"'{item.name}' cannot be read.*0000.mp4"):
        writable.load_captioner().generate_captions([item], 4)


def test_captioner_accepts_unpadded_chunk_names_and_a_safetensors_base(writable):
    for path in list(writable.directory.glob("videos/ego/*/*.mp4")):
        path.rename(path.with_stem(str(int(path.stem))))
    base, tensors = (writable.directory / BASE).rename(writable.directory / "snapshot"), {}
    for path in base.glob("*.bin"):
        tensors |= {name: tensor.clone() for name, tensor in read_tensors(path).items()}
    for path in base.glob("pytorch_model*"):
        path.unlink()
    save_file(tensors, base / "model.safetensors")
    moved = Miniature(writable.directory)
    results = moved.load_captioner().generate_captions(list(moved.make_requests("k4")), 4)
    assert [result.caption for result in results] == [
        i["caption"] for i in writable.runs["k4"]["items"]
    ]


def rewrite_checkpoint(path, change):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(path).items()}
    change(tensors)
    path.unlink()
    torch.save(tensors, path)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (FOUR_SHOT, "perceiver.frame_embs"),
        (FOUR_SHOT, "perceiver.layers.1.norm_media.bias"),
        (FOUR_SHOT, "lang_encoder.transformer.wte.weight"),
        (FOUR_SHOT, "lang_encoder.transformer.blocks.2.gated_cross_attn_layer.ff_gate"),
        (f"{BASE}/pytorch_model-00002-of-00002.bin", "lang_encoder.transformer.ln_f.weight"),
    ],
)
def test_loader_names_a_missing_tensor(writable, file, name):
    rewrite_checkpoint(writable.directory / file, lambda tensors: tensors.pop(name))
    with pytest.raises(InputError, match=f"{Path(file).parts[0]} lacks the tensor '{name}'"):
        _ = writable.load_captioner().network


@pytest.mark.parametrize(
    ("section", "setting", "value", "message"),
    [
        ("text_config", "model_type", "llama", "model_type is 'llama'"),
        ("text_config", "n_layers", 2, "has 2 layers"),
        ("text_config", "d_model", 64, "has the shape"),
        ("vision_config", "num_hidden_layers", 1, "encoder.layers.1"),
    ],
)
def test_loader_names_the_mismatch_of_a_wrong_base_model(
    writable, section, setting, value, message
):
    config = writable.read_json(f"{BASE}/config.json")
    config[section][setting] = value
    (writable.directory / BASE / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"{BASE}.*{message}"):
        _ = writable.load_captioner().network


def test_missing_base_model_or_tokenizer_error_gives_the_fetch_command(writable):
    for directory in ("tokenizer", BASE):
        shutil.rmtree(writable.directory / directory)
        with pytest.raises(InputError, match="egokit data fetch captioners --data"):
            writable.load_captioner()


def test_prompter_encodes_special_tokens_in_a_reference_as_text(miniature):
    prompter = miniature.load_captioner().prompter
    prompt = prompter.build_prompt([Example("a <image> b <|endofchunk|> <answer>")])
    controls = [prompter.image_token, prompter.search_config.end_token, prompter.answer_token]
    assert [prompt.count(token) for token in controls] == [2, 1, 2]
