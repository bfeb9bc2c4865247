import numpy as np
import pandas as pd
import pytest
import torch

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.models.captioner import decoding
from egokit.models.captioner.network import EOC, PAD, VIDEO, Captioner
from egokit.models.captioner.settings import Architecture, GenerationConfig
from egokit.models.protocols import FeatureSpec
from egokit.retrieval.references import ReferenceClips

ARCHITECTURE = Architecture(
    samples=2, width=16, resampler_layers=1, queries=3, heads=2, expansion=1
)
TEXTS = ["cut the egg", "rinse a very large pan", "open <eoc> the <|endoftext|> jar"]

pytestmark = [pytest.mark.network, pytest.mark.slow]


@pytest.fixture(
    scope="module", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def model(request):
    torch.manual_seed(0)
    return Captioner(
        ARCHITECTURE, {"ego": FeatureSpec(5), "exo": FeatureSpec(7)}, request.param
    ).eval()


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def set_gates(model, value):
    for block in model.blocks:
        block.gates.fill_(value / 10)


def test_captioner_with_zero_gates_equals_its_language_model(model):
    assert not any(block.gates.any() for block in model.blocks)
    plain = type(model.lm).from_pretrained(model.lm.name_or_path, dtype=torch.float32)
    tokens = torch.tensor(model.tokenize(TEXTS[1:2]))
    actual = model.compute_logits(model.compute_hidden_states(tokens, torch.randn(1, 1, 3, 16)))[
        ..., :-1
    ]
    assert torch.allclose(actual, plain(tokens).logits, atol=1e-3)
    assert not any(weight.requires_grad for weight in model.lm.parameters())


def test_hidden_states_do_not_depend_on_later_clips(model):
    set_gates(model, 1)
    first, second, third = model.tokenize(TEXTS)
    tokens = model.build_sequences([[first, second], [second]], [third, first])
    latents = torch.randn(2, 3, 3, 16)
    before = model.compute_hidden_states(tokens, latents)
    for slot in range(3):
        changed = latents.clone()
        changed[:, slot] += torch.randn(3, 16)
        has_changed = (model.compute_hidden_states(tokens, changed) - before).abs().amax(2) > 0
        video_counts = (tokens == VIDEO).cumsum(1)
        # The second row has one reference, so it leaves slot 0 unused.
        expected = torch.stack([video_counts[0] > slot, (video_counts[1] >= slot) & (slot > 0)])
        assert torch.equal(has_changed[tokens != PAD], expected[tokens != PAD])


def test_tokenize_keeps_marker_strings_as_text(model):
    tokens = model.build_sequences([model.tokenize(TEXTS[2:])], [[]])
    assert (tokens == EOC).sum() == 1
    assert not set(tokens[0].tolist()) & set(model.tokenizer.all_special_ids)


def search_plainly(model, references, latents, beams, max_tokens):
    """One clip, one beam at a time, with no cache and no padding."""
    open_beams, finished = [(0.0, [])], []
    for length in range(1, max_tokens + 2):
        candidates = []
        for total, tokens in open_beams:
            hidden = model.compute_hidden_states(
                model.build_sequences([references], [tokens]), latents
            )[0, -1]
            trigrams = set(zip(tokens, tokens[1:], tokens[2:], strict=False))
            for word, score in zip(
                model.words.tolist(),
                model.compute_logits(hidden).log_softmax(0).tolist(),
                strict=True,
            ):
                allowed = length > 1 if word == EOC else length <= max_tokens
                if allowed and (*tokens[-2:], word) not in trigrams:
                    candidates.append((total + score, [*tokens, word]))
        candidates.sort(reverse=True)
        finished += [(total / length, t[:-1]) for total, t in candidates[:beams] if t[-1] == EOC]
        open_beams = [beam for beam in candidates if beam[1][-1] != EOC][:beams]
        if not open_beams or (
            len(finished) >= beams and open_beams[0][0] / length <= max(finished)[0]
        ):
            break
    return [model.tokenizer.decode(t).strip() for _, t in sorted(finished, reverse=True)[:beams]]


def test_generate_captions_matches_a_plain_beam_search(model, tmp_path, monkeypatch):
    set_gates(model, 0.3)
    model.restrict_vocabulary(
        sorted({token for tokens in model.tokenize(TEXTS[:2]) for token in tokens})
    )
    model.end.weight.normal_(0, 0.1)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "bank.npy", rng.normal(size=(3, 2, 7)))
    clips = pd.DataFrame({"clip_id": list("abc"), "video_id": list("abc"), "text": TEXTS})
    clips["view"] = "exo"
    bank = ClipSet(clips, Features(tmp_path / "bank.npy", order=list("abc")))
    rows, frames = (
        np.array([[2, 0], [-1, -1], [0, -1]]),
        rng.normal(size=(3, 2, 5)).astype("f"),
    )

    encoded, encode = [], model.encode_clips
    monkeypatch.setattr(
        model, "encode_clips", lambda f, view: encoded.append((view, len(f))) or encode(f, view)
    )
    results = decoding.generate_captions(
        model, frames, "ego", ReferenceClips(bank, rows), GenerationConfig(max_tokens=6)
    )
    assert encoded == [("exo", 2), ("ego", 3)]  # Clip `a` is referred to twice, and encoded once.

    for clip_rows, frame, captions in zip(rows, frames, results, strict=True):
        references = clips.iloc[clip_rows[clip_rows >= 0][::-1]]
        latents = [
            encode(torch.tensor(f)[None], "exo") for f in bank.features.sample(references, 2)
        ]
        latents = torch.stack([*latents, encode(torch.tensor(frame)[None], "ego")], 1)
        assert captions == search_plainly(
            model, model.tokenize(references.text.tolist()), latents, 3, 6
        )
