"""The retriever's encoding and training on the default device, against plain float32 on the CPU."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from egokit.models.config import OptimizerConfig
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.network import Retriever
from egokit.models.retriever.settings import Architecture
from egokit.models.retriever.tokenizer import train_word_tokenizer
from egokit.training import checkpointing, trainer
from egokit.training.losses import compute_contrastive_loss, list_positives
from egokit.training.retriever import Objective
from egokit.training.retriever_batches import Batch
from egokit.utils.devices import get_device

pytestmark = pytest.mark.gpu

TEXTS = ["cut the egg", "rinse a very large pan", "open the jar", "stir 1 pot"]
FRAMES = torch.randn(4, 4, 24, generator=torch.Generator().manual_seed(0))


def create_model(dropout=0):
    sizes = {"width": 32, "heads": 2, "layers": 2, "embedding": 16, "text_width": 32}
    with trainer.use_seed(0):
        architecture = Architecture(text=None, dropout=dropout, **sizes)
        return Retriever(architecture, {"ego": FeatureSpec(24)}, train_word_tokenizer(TEXTS))


def train_model(model, directory, validate=lambda: 0, steps_per_epoch=1, **settings):
    """Train on one fixed batch, and return the losses."""
    positives = list_positives("InfoNCE", [], [], np.arange(4))
    batch = Batch({"ego": FRAMES}, [model.prepare_texts(TEXTS)], torch.arange(4), positives, 4)
    config = OptimizerConfig(batch_size=4, rate=1e-4, weight_decay=0, **settings)
    objective = Objective(model, compute_contrastive_loss)
    trainer.fit(objective, lambda *_: batch, 4 * steps_per_epoch, validate, config, 0, directory)
    return json.loads((directory / "history.json").read_text())["losses"]


@pytest.mark.parametrize(("precision", "min_cosine"), [("float32", 0.99999), ("bfloat16", 0.999)])
def test_embeddings_match_float32_on_cpu(precision, min_cosine):
    model = create_model().eval()
    texts = model.encode_prepared(model.prepare_texts(TEXTS))
    expected = torch.cat([model.encode_clips(FRAMES, "ego"), texts])
    model.to(get_device()).precision = precision
    actual = np.vstack([model.embed_clips(FRAMES.numpy(), "ego"), model.embed_texts(TEXTS)])
    assert torch.cosine_similarity(torch.from_numpy(actual), expected).min() > min_cosine


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.1)])
def test_losses_match_plain_loop_on_cpu(tmp_path, precision, tolerance):
    model, step_count, expected = create_model(), 8, []
    plain_model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain_model.parameters())
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 1e-4 * (1 + math.cos(math.pi * step / step_count)) / 2
        video = normalize(plain_model.encode_clips(FRAMES, "ego"))
        text = normalize(plain_model.encode_prepared(plain_model.prepare_texts(TEXTS)))
        logits, targets = video @ text.T / plain_model.temperature, torch.arange(4)
        loss = cross_entropy(logits, targets) + cross_entropy(logits.T, targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(plain_model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    actual = train_model(model, tmp_path, steps_per_epoch=4, epochs=2, precision=precision)
    assert model.device.type == get_device().type
    assert actual == pytest.approx(expected, abs=tolerance)
    assert actual[-1] < actual[0] - 5 * tolerance


def test_resumed_training_repeats_dropout_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpointing, "MAX_SAVE_TIME_FRACTION", math.inf)
    monkeypatch.setattr(trainer, "GPU_SYNC_INTERVAL", 2)
    settings = {"steps_per_epoch": 5, "epochs": 1, "precision": "float32"}
    expected = train_model(create_model(0.5), tmp_path / "complete", **settings)
    with pytest.raises(ZeroDivisionError):
        train_model(create_model(0.5), tmp_path / "resumed", lambda: 1 / 0, **settings)
    assert [int(path.name) for path in tmp_path.glob("resumed/checkpoints/*")] == [4]
    actual = train_model(create_model(0.5), tmp_path / "resumed", **settings)
    assert actual == pytest.approx(expected, abs=1e-4)
