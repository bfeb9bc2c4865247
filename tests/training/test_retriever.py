import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import egokit
from egokit.datasets.clips import ClipSet
from egokit.models.encoders import frozen_vectors
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.network import Retriever
from egokit.training import checkpointing, trainer
from egokit.training.losses import expand_positives
from egokit.training.retriever import Objective, train_retriever
from egokit.training.retriever_batches import BatchLoader, find_pairs, select_training_clips
from egokit.utils.errors import InputError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DOWNLOADS = [pytest.mark.slow, pytest.mark.network]


def get_settings(study, changes):
    return study.model("retriever", **changes).settings


def train_model(study, directory, **changes):
    return train_retriever(study.training(), get_settings(study, changes), directory)


@pytest.mark.slow
def test_batch_adds_partner_with_same_action(demo):
    settings = get_settings(demo, {})
    loader = BatchLoader(select_training_clips(demo.training(), settings), settings, demo.taxonomy)
    batch = loader.load_batch(np.array([0, loader.clip_count - 1]), np.random.default_rng(0), list)
    assert (len(batch.frames["ego"]), len(batch.frames["exo"])) == (1, 3)
    texts, positive_mask = (
        np.array(batch.text_groups[0])[batch.text_indices],
        expand_positives(batch.positives, 4),
    )
    assert texts[0].replace("s the", " the") == texts[1] and texts[2] == texts[3]
    assert positive_mask[0, 1] and positive_mask[2, 3]


def test_find_pairs_uses_partners_column():
    ego, exo = (
        pd.DataFrame({"partners": [("9", "gone"), (), ("4",)]}),
        pd.DataFrame({"clip_id": ["4", "9"]}),
    )
    assert find_pairs(ego, exo, True).to_numpy().tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bfloat16"},
        pytest.param({"text": MINILM, "frozen_text": True}, marks=DOWNLOADS),
        pytest.param({"text": MINILM, "rate": 0.001, "epochs": 1}, marks=DOWNLOADS),
    ],
)
@pytest.mark.slow
def test_training_reduces_loss_and_saves_equal_model(own_study, tmp_path, changes):
    study = egokit.Study(own_study())
    model, directory = train_model(study, tmp_path / "model", **changes), tmp_path / "model"
    losses = json.loads((directory / "history.json").read_text())["losses"]
    assert losses[-1] < losses[0]
    assert json.loads((directory / "egokit.json").read_text())["version"] == 1
    before, after = (
        egokit.evaluate(m, study.benchmark("mine")) for m in (model, Retriever.load(directory))
    )
    pd.testing.assert_frame_equal(before.results, after.results)


@pytest.mark.slow
@pytest.mark.network
def test_zero_shot_applies_only_to_matching_encoder(own_study, tmp_path):
    changes = {"text": MINILM, "frozen_text": True, "zero_shot": 1e6}
    settings = get_settings(egokit.Study(own_study()), changes)
    model = Retriever(
        settings, {"exo": FeatureSpec(384, MINILM), "ego": FeatureSpec(384, "other")}
    ).eval()
    texts = ["cut the egg", "rinse the pan", "open a jar"]
    frames = frozen_vectors(MINILM, texts)[:, None]
    assert (model.embed_clips(frames, "exo") @ model.embed_texts(texts).T).argmax(1).tolist() == [
        0,
        1,
        2,
    ]
    assert np.abs(model.embed_clips(frames, "ego") @ model.embed_texts(texts).T).max() <= 1


@pytest.mark.slow
def test_training_ignores_test_split(own_study, tmp_path):
    path = own_study()
    train_model(egokit.Study(path), tmp_path / "before")
    features = np.load(tmp_path / "ego.npy")
    features[72:] = np.nan
    np.save(tmp_path / "ego.npy", features)
    train_model(egokit.Study(path), tmp_path / "after")
    assert_same_model(tmp_path / "before", tmp_path / "after")


@pytest.mark.slow
def test_interrupted_training_resumes_to_same_weights(own_study, tmp_path, monkeypatch):
    study = egokit.Study(own_study())
    train_model(study, tmp_path / "complete", dropout=0.2)
    for last in (7, 12):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_at_step(patch, last)
            train_model(study, tmp_path / "killed", dropout=0.2)
    steps = stop_at_step(monkeypatch, None)
    train_model(study, tmp_path / "killed", dropout=0.2)
    assert len(steps) == 8 * 4 - 6 - 11
    assert_same_model(tmp_path / "complete", tmp_path / "killed")


def assert_same_model(one, other):
    for name in ("model.safetensors", "history.json"):
        assert (one / name).read_bytes() == (other / name).read_bytes()


def stop_at_step(monkeypatch, last):
    """Save at every step, and interrupt this one. Returns the batches that were started."""
    forward, steps = Objective.forward, []

    def count_and_forward(self, batch):
        steps.append(batch)
        if len(steps) == last:
            raise KeyboardInterrupt
        return forward(self, batch)

    monkeypatch.setattr(checkpointing, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpointing, "MAX_SAVE_TIME_FRACTION", np.inf)
    monkeypatch.setattr(Objective, "forward", count_and_forward)
    return steps


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(bytes(4), b"xxxx")],
)
@pytest.mark.slow
def test_damaged_checkpoint_restarts_training(own_study, tmp_path, monkeypatch, damage):
    study, directory = egokit.Study(own_study()), tmp_path / "damaged"
    train_model(study, tmp_path / "complete", epochs=2)
    steps = stop_at_step(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train_model(study, directory, epochs=2)
    (path,) = directory.glob("checkpoints/*/pytorch_model.bin")
    path.write_bytes(damage(path.read_bytes()))
    train_model(study, directory, epochs=2)
    assert len(steps) == 3 + 2 * 4 and not (directory / "checkpoints").exists()
    assert_same_model(tmp_path / "complete", directory)


def test_training_preserves_caller_random_state(own_study, tmp_path):
    study, before = egokit.Study(own_study()), torch.get_rng_state()
    train_model(study, tmp_path / "model", epochs=1, dropout=0.2)
    assert torch.equal(before, torch.get_rng_state())


def test_text_grouping_preserves_losses(own_study, tmp_path, monkeypatch):
    study = egokit.Study(own_study())
    train_model(study, tmp_path / "one", epochs=1)
    monkeypatch.setattr("egokit.training.retriever_batches.TEXT_GROUP_SIZE", 2)
    train_model(study, tmp_path / "many", epochs=1)
    one, many = (json.loads((tmp_path / n / "history.json").read_text()) for n in ("one", "many"))
    assert many["losses"] == pytest.approx(one["losses"], rel=1e-4)


@pytest.mark.slow
def test_two_processes_match_single_process(own_study, tmp_path):
    path = own_study()
    model = train_model(
        egokit.Study(path), tmp_path / "one", epochs=2, batch_size=31, loss="EgoNCE"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = [f"--set=retriever.{pair}" for pair in ("epochs=2", "batch_size=31", "loss=EgoNCE")]
    launch = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--no-python",
    ]
    command = [Path(sys.executable).with_name("egokit"), "train", "retriever", path, *settings]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            *command,
            "--out",
            tmp_path / "two",
        ],
        check=True,
        timeout=200,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    one, two = (json.loads((tmp_path / n / "history.json").read_text()) for n in ("one", "two"))
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-3)
    weights = load_file(tmp_path / "two/model.safetensors")["video_projection.weight"]
    assert torch.allclose(weights, model.video_projection.weight.cpu(), atol=1e-4)


def test_disjoint_scenarios_raise_error(own_study, tmp_path):
    study = egokit.Study(own_study())
    data = study.training()
    data["exo"] = ClipSet(data["exo"].clips.assign(scenario="Pie"), data["exo"].features)
    with pytest.raises(InputError, match="by_scenario: false"):
        train_retriever(data, get_settings(study, {}), tmp_path / "model")


def test_out_of_memory_error_names_batch_size(own_study, tmp_path, monkeypatch):
    study, forward = egokit.Study(own_study()), Objective.forward

    def forward_small_batches(self, batch):
        if batch.global_size > 40:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(Objective, "forward", forward_small_batches)
    with pytest.raises(InputError, match="Lower `batch_size`"):
        train_model(study, tmp_path / "model", epochs=1)
    assert train_model(study, tmp_path / "model", epochs=1, batch_size=20)


def test_reader_threads_do_not_change_weights_or_fork(own_study, tmp_path, monkeypatch):
    study, fit = egokit.Study(own_study()), trainer.fit
    train_model(study, tmp_path / "one", epochs=2)
    monkeypatch.delattr(os, "fork")
    monkeypatch.setattr(trainer, "fit", lambda *args, **_: fit(*args, reader_count=3))
    train_model(study, tmp_path / "three", epochs=2)
    assert_same_model(tmp_path / "one", tmp_path / "three")


@pytest.mark.slow
def test_tensorboard_receives_losses_and_validation_scores(own_study, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    study = egokit.Study(own_study())
    tracking = {"log_with": "tensorboard", "log_directory": str(tmp_path / "logs")}
    train_model(study, tmp_path / "model", epochs=2, **tracking)
    history = json.loads((tmp_path / "model/history.json").read_text())
    (run_directory,) = (tmp_path / "logs").iterdir()
    events = EventAccumulator(str(run_directory)).Reload()
    for tag, key in {"train/loss": "losses", "validation/score": "scores"}.items():
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(history[key])
    tracked, untracked = study.model("retriever", **tracking), study.model("retriever")
    assert tracked.hash_weights() == untracked.hash_weights()
    with pytest.raises(InputError, match=r"'tensorbored'.*'tensorboard'"):
        train_model(study, tmp_path / "other", log_with="tensorbored")
