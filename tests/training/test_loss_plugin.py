import json

import pytest
import torch

import egokit
from egokit.training import retriever
from egokit.utils.errors import InputError

BUILT_IN_COPY = """
def compute_loss(video_embeddings, text_embeddings, positive_mask, temperature, weight=1):
    logits = video_embeddings @ text_embeddings.T / temperature
    positive_logits = logits.masked_fill(~positive_mask, float("-inf"))
    video_to_text = (logits.logsumexp(1) - positive_logits.logsumexp(1)).mean()
    text_to_video = (logits.logsumexp(0) - positive_logits.logsumexp(0)).mean()
    return video_to_text + weight * text_to_video
"""


class SigmoidLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, video_embeddings, text_embeddings, positive_mask, temperature):
        logits = video_embeddings @ text_embeddings.T / temperature + self.bias
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, positive_mask.float())


@pytest.fixture
def study(own_study, tmp_path):
    (tmp_path / "mine.py").write_text(BUILT_IN_COPY)
    return egokit.Study(own_study(), settings={"retriever.epochs": 1})


def read_weights(study, **settings):
    study.clear_call_cache()
    return (study.model("retriever", **settings).train() / "model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["InfoNCE", "EgoExoNCE"])
def test_copy_of_built_in_loss_reproduces_weights_and_scores(study, rule):
    custom = {"loss": "mine.py:compute_loss", "positives": rule}
    assert read_weights(study, **custom) == read_weights(study, loss=rule)
    actual = study.evaluate("mine", "retriever", settings=custom).results
    expected = study.evaluate("mine", "retriever", loss=rule).results
    assert actual.value.tolist() == expected.value.tolist()
    assert set(actual.loss) == {"mine.py:compute_loss"}


@pytest.mark.slow
def test_edit_or_argument_retrains_and_rerun_is_cached(study, tmp_path, monkeypatch):
    def evaluate_loss(loss="mine.py:compute_loss"):
        return study.evaluate("mine", "retriever", loss=loss).results.value.tolist()

    original = evaluate_loss()
    assert evaluate_loss("mine.py:compute_loss(weight=-1)") != original
    (tmp_path / "mine.py").write_text(BUILT_IN_COPY.replace("return ", "return -3 * "))
    assert (edited := evaluate_loss()) != original
    monkeypatch.delattr(retriever, "train_retriever")
    assert evaluate_loss() == edited


def test_loss_module_is_trained_as_a_copy(study, monkeypatch):
    objectives, objective_class, loss = [], retriever.Objective, SigmoidLoss()

    def record_objective(*arguments):
        objectives.append(objective_class(*arguments))
        return objectives[-1]

    monkeypatch.setattr(retriever, "Objective", record_objective)
    directory = study.model("retriever", loss=loss).train()
    assert objectives[0].loss.bias.item() != 0 and loss.bias.item() == 0
    losses = json.loads((directory / "history.json").read_text())["losses"]
    assert losses[-1] < losses[0]
    assert egokit.evaluate(directory, "mine", study=study.path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "InfoNCE"),
        ({"loss": "mine.py:compute_loss"}, "InfoNCE"),
        ({"loss": "EgoNCE"}, "EgoNCE"),
        ({"positives": "EgoNCE"}, "EgoNCE"),
    ],
)
def test_later_settings_decide_positives(own_study, overrides, expected):
    path = own_study(retriever={"loss": "InfoNCE"})
    assert egokit.Study(path).model("retriever", **overrides).settings.positives == expected
    study = egokit.Study(path, settings={f"retriever.{k}": v for k, v in overrides.items()})
    assert study.model("retriever").settings.positives == expected


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("InfoNEC", "expected InfoNCE"),
        ("mine.py:compute_los", "compute_loss"),
        (lambda video, text, mask, temperature: video @ text.T, "scalar tensor"),
    ],
)
def test_invalid_loss_raises_input_error(study, loss, message):
    with pytest.raises(InputError, match=message):
        read_weights(study, loss=loss)
