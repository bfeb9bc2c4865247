"""The captioners and the released encoders on the default device, against float32 on the CPU."""

import math
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egokit.models.captioner.decoding import generate_beams
from egokit.models.captioner.settings import GenerationConfig
from egokit.models.egoinstructor.encoders import load_encoder
from egokit.models.egoinstructor.frames import preprocess_frames
from egokit.models.egoinstructor.otter import load_otter
from egokit.models.egoinstructor.prompts import Example, Prompter
from egokit.models.egoinstructor.weights import Weights
from egokit.utils.devices import get_device, use_inference_mode

pytestmark = pytest.mark.gpu

SPEED_DIRECTORY = Path(__file__).parents[2] / "speed"
released = SimpleNamespace(**runpy.run_path(str(SPEED_DIRECTORY / "released_weights.py")))
trained = SimpleNamespace(**runpy.run_path(str(SPEED_DIRECTORY / "captioner_weights.py")))
CPU, SIZES = torch.device("cpu"), released.SMALL_SIZES
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}  # Relative to the largest expected value.


@pytest.fixture(params=TOLERANCES)
def precision(request):
    with use_inference_mode():
        yield request.param


def assert_close(actual, expected, precision):
    error = (actual.float().cpu() - expected).abs().max()
    assert error < TOLERANCES[precision] * expected.abs().max()


def assert_outputs_agree(run_model, precision):
    """`run_model` returns latents, logits, and each prompt's beams."""
    latents, logits, beams = run_model(get_device(), precision)
    expected_latents, expected_logits, expected_beams = run_model(CPU, "float32")
    assert (latents.device.type, latents.dtype) == (get_device().type, getattr(torch, precision))
    assert_close(latents, expected_latents, precision)
    assert_close(logits, expected_logits, precision)
    for (best, *_), (expected_best, *_) in zip(beams, expected_beams, strict=True):
        assert math.isfinite(best.score)
        assert precision == "bfloat16" or best.tokens == expected_best.tokens


def test_trained_captioner_matches_cpu_float32(precision):
    rng = np.random.default_rng(0)
    frames = torch.from_numpy(rng.standard_normal((18, 4, trained.FEATURE_DIM), np.float32))
    texts = [[rng.integers(40, size=2 + row).tolist()] * (row % 3) for row in range(6)]

    def run_model(device, precision):
        model = trained.build_captioner(trained.SMALL_SIZES, trained.SMALL_ARCHITECTURE, CPU)
        model.end.weight.normal_(0, 0.3)  # So that the captions end at different steps.
        model.set_precision(precision).to(device)
        prompts = model.build_sequences(texts, [[]] * len(texts))
        latents = model.encode_clips(frames, "ego").unflatten(0, (-1, 3))
        logits = model.compute_logits(model.compute_hidden_states(prompts, latents)[:, -1])
        beams = generate_beams(model, prompts, latents, GenerationConfig(max_tokens=10))
        assert len({len(best.tokens) for best, *_ in beams}) > 1
        return latents, logits, beams

    assert_outputs_agree(run_model, precision)


def test_released_captioner_matches_cpu_float32(precision):
    rng, prompter = np.random.default_rng(0), Prompter(released.train_tokenizer())
    frames = rng.integers(256, size=(32, 60, 80, 3), dtype="u1")
    prompts = [prompter.build_prompt([Example("cut the onion")] * shots) for shots in range(4)]
    latents = [  # The last prompt has more `<image>` tokens than clips.
        torch.from_numpy(rng.standard_normal((count, SIZES.latents, SIZES.vision_dim), np.float32))
        for count in (1, 2, 3, 1)
    ]
    config = replace(prompter.search_config, max_length=10)

    def run_model(device, precision):
        base = Weights(released.make_tensors(released.make_frozen_shapes(SIZES), 1), "base")
        tuned = Weights(released.make_tensors(released.make_fine_tuned_shapes(SIZES), 2), "tuned")
        dtype = getattr(torch, precision)
        network = load_otter(released.make_config(SIZES), base, tuned, device, dtype)
        state = network.create_state(prompts, latents)
        hidden = network.compute_hidden_states(state, prompter.image_token)
        return (
            network.encode_clip(preprocess_frames(frames, network.image_size, device)),
            network.compute_logits(hidden[:, -1]),
            network.generate_beams(prompts, latents, prompter.image_token, config),
        )

    assert_outputs_agree(run_model, precision)


@pytest.mark.parametrize("view", released.ENCODER_SHAPES)
def test_released_encoder_matches_cpu_float32(view, precision):
    frames = np.random.default_rng(0).integers(256, size=(1, 8, 224, 224, 3), dtype="u1")

    def encode_frames(device, precision):
        weights = Weights(released.make_tensors(released.ENCODER_SHAPES[view](SIZES)), view)
        network = load_encoder(view, weights, device, getattr(torch, precision))
        return network.encode(torch.from_numpy(frames))

    assert_close(encode_frames(get_device(), precision), encode_frames(CPU, "float32"), precision)
