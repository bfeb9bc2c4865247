import numpy as np
import pytest
import torch

import egokit
from egokit.utils.errors import InputError

SCALED_MODEL = """
import numpy as np

class Scaled:
    def __init__(self, sign, dim=8):
        self.sign, self.dim = sign, dim

    def embed_clips(self, frames, view):
        return self.sign * frames.mean(1)

    def embed_texts(self, texts):
        return np.eye(self.dim)[: len(texts)]
"""


def get_mean_rank(scores):
    return scores.results.query("metric == 'mean rank'").value.iloc[0]


def test_class_receives_arguments_from_study_file_settings_and_name(own_study, tmp_path):
    (tmp_path / "mine.py").write_text(SCALED_MODEL)
    path = own_study(models={"up": {"model": "mine.py:Scaled", "settings": {"sign": 1}}})
    with pytest.raises(InputError, match=r"missing a required argument: 'sign'.*\(key=value\)"):
        egokit.evaluate("mine.py:Scaled", study=path)
    positive = get_mean_rank(egokit.Study(path).evaluate("mine"))
    negative = get_mean_rank(egokit.evaluate("mine.py:Scaled", study=path, settings={"sign": -1}))
    assert get_mean_rank(egokit.evaluate("mine.py:Scaled(sign=-1)", study=path)) == negative
    text_count = len(egokit.load_benchmark("mine", study=path).texts)
    assert positive + negative == pytest.approx(1 + text_count) and positive != negative


@pytest.mark.slow
def test_command_passes_set_options_to_class(cli, own_study, tmp_path):
    (tmp_path / "mine.py").write_text(SCALED_MODEL)
    command = ["evaluate", "--model", "mine.py:Scaled", "--study", own_study(), "--set"]
    assert cli(*command, "sign=0", "--json").value[0] == pytest.approx(1 / 5)
    assert "NaN" in cli(*command, "sign=.nan", fails=True)


def test_open_study_sees_edited_class(own_study, tmp_path):
    study, ranks = egokit.Study(own_study()), []
    for source in (SCALED_MODEL, SCALED_MODEL.replace("self.sign * ", "-self.sign * ")):
        (tmp_path / "mine.py").write_text(source)
        ranks.append(get_mean_rank(study.evaluate("mine", "mine.py:Scaled", sign=1)))
    assert ranks[0] != ranks[1]


class DropoutModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5))
        self.frozen = torch.nn.Dropout(0.5).eval()

    def embed_clips(self, frames, view):
        assert not torch.is_grad_enabled()
        return self.layers(torch.from_numpy(frames).mean(1))

    def embed_texts(self, texts):
        return torch.eye(8)[: len(texts)]


def test_module_runs_in_evaluation_mode_and_gets_its_modes_back(own_study):
    benchmark, model = egokit.load_benchmark("mine", study=own_study()), DropoutModel()
    first, second = (egokit.evaluate(model, benchmark, samples=n) for n in (None, 2))
    assert first.results.value.tolist() == second.results.value.tolist()
    assert model.training and model.layers[1].training and not model.frozen.training


def test_results_record_precision_of_module(own_study):
    benchmark, model = egokit.load_benchmark("mine", study=own_study()), DropoutModel()
    assert set(egokit.evaluate(model, benchmark).results.precision) == {"float32"}
    with torch.autocast("cpu", torch.bfloat16):
        assert set(egokit.evaluate(model, benchmark).results.precision) == {"bfloat16"}


@pytest.mark.parametrize("output", ["one caption", ["too few"], [None] * 24, np.zeros((24, 2))])
def test_malformed_captions_are_rejected(own_study, output):
    class Captioner:
        def caption(self, frames, clips):
            return output

    study = own_study(benchmarks={"words": {"kind": "captioning", "clips": "ego"}})
    with pytest.raises(InputError, match="must return a list of 24 strings"):
        egokit.evaluate(Captioner(), "words", study=study, partial=True)


def test_loaded_built_in_model_is_accepted_as_object(own_study):
    study = egokit.Study(own_study())
    expected = study.evaluate("mine", "nearest").results.value.tolist()
    train_clips = {"ego": study.training()["ego"].split("train")}
    for model in (study.model("nearest", "mine").load(), egokit.baselines.Nearest(train_clips)):
        assert study.evaluate("mine", model).results.value.tolist() == expected
