"""The released networks on generated weights, against a plain version and the real shapes."""

import json
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egokit.models.egoinstructor.encoders import load_encoder
from egokit.models.egoinstructor.otter import load_otter
from egokit.models.egoinstructor.prompts import Example, Prompter
from egokit.models.egoinstructor.weights import Weights

SPEED_DIRECTORY = Path(__file__).parents[3] / "speed"
generated = SimpleNamespace(**runpy.run_path(str(SPEED_DIRECTORY / "released_weights.py")))
plain = SimpleNamespace(**runpy.run_path(str(SPEED_DIRECTORY / "released_plain.py")))
SIZES, CONFIG = generated.SMALL_SIZES, generated.make_config(generated.SMALL_SIZES)
FROZEN = generated.make_tensors(generated.make_frozen_shapes(SIZES), 1)
FINE_TUNED = generated.make_tensors(generated.make_fine_tuned_shapes(SIZES), 2)
PROMPTER, META = Prompter(generated.train_tokenizer()), torch.device("meta")


@pytest.fixture
def network():
    weights = Weights(dict(FROZEN), "base"), Weights(dict(FINE_TUNED), "checkpoint")
    return load_otter(CONFIG, *weights, torch.device("cpu"), torch.float32)


def make_inputs():
    """Return prompts with 0 to 5 references. The last has fewer clips than `<image>` tokens."""
    rng, prompts, latents = np.random.default_rng(0), [], []
    for shots in range(6):
        texts = [" ".join(rng.choice(generated.WORDS, rng.integers(1, 9))) for _ in range(shots)]
        prompts.append(PROMPTER.build_prompt([Example(text) for text in texts]))
        shape = (1 + shots % 5, SIZES.latents, SIZES.vision_dim)
        latents.append(torch.from_numpy(rng.standard_normal(shape, "f")))
    return prompts, latents


def test_generate_beams_matches_transformers_generate(network):
    prompts, latents = make_inputs()

    def generate_tokens(config):
        results = network.generate_beams(prompts, latents, PROMPTER.image_token, config)
        return [beams[0].tokens for beams in results]

    # Ban and end on tokens that the model generates, so that those rules take effect.
    config = replace(PROMPTER.search_config, max_length=10)
    unconstrained = generate_tokens(config)
    banned_sequences = [unconstrained[0][2:4], unconstrained[1][:1]]
    config = replace(config, banned_sequences=banned_sequences, end_token=unconstrained[2][5])
    plain_model = plain.PlainLanguageModel(FROZEN | FINE_TUNED, CONFIG, PROMPTER.image_token)
    expected = [
        plain_model.generate_tokens(prompt, clips.expand(config.beam_count, -1, -1, -1), config)
        for prompt, clips in zip(prompts, latents, strict=True)
    ]
    assert expected != unconstrained and len(set(map(len, expected))) > 1
    assert generate_tokens(config) == expected


def test_generated_image_token_advances_to_the_next_clip(network):
    (prompts, latents), image_token = make_inputs(), PROMPTER.image_token
    state = network.create_state(prompts, latents)
    network.compute_hidden_states(state, image_token)
    state.append(torch.full((6, 2), -1), torch.tensor([[image_token, 7]] * 6))
    actual = network.compute_hidden_states(state, image_token)
    for beam, token in enumerate([image_token, 7]):
        uncached_state = network.create_state([[*prompt, token] for prompt in prompts], latents)
        expected = network.compute_hidden_states(uncached_state, image_token)[:, -1]
        torch.testing.assert_close(actual[:, beam], expected, atol=2e-5, rtol=0)


def test_loaders_use_every_tensor_of_the_real_architectures(shared):
    real = json.loads((shared / "released-models/real-sizes.json").read_text())
    sizes = generated.Sizes()

    def make_meta_weights(shapes, make_shapes):
        assert {name: tuple(shape) for name, shape in shapes.items()} == make_shapes(sizes)
        return Weights({name: torch.empty(s, device=META) for name, s in shapes.items()}, "real")

    base = make_meta_weights(real["captioner_shapes"]["frozen"], generated.make_frozen_shapes)
    checkpoint = make_meta_weights(
        real["captioner_shapes"]["fine_tuned"], generated.make_fine_tuned_shapes
    )
    network = load_otter(generated.make_config(sizes), base, checkpoint, META, torch.float32)
    assert base.tensors == {} and len(list(network.parameters())) == 335 + 584
    for view, make_shapes in generated.ENCODER_SHAPES.items():
        weights = make_meta_weights(real[f"{view}_encoder_shapes"], make_shapes)
        load_encoder(view, weights, META, torch.float32)
        assert weights.tensors == {}
