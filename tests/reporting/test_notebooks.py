"""The parameters and the text of the packaged notebooks."""

import nbformat
import pandas as pd
import pytest

from egokit.utils import storage

pytestmark = pytest.mark.slow

PLUGINS = """
import torch


def compute_loss(video_embeddings, text_embeddings, positive_mask, temperature):
    logits = video_embeddings @ text_embeddings.T / temperature
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)))


class Selector:
    def select_references(self, query_embedding, candidate_embeddings, candidates, k):
        return range(1, k + 1)
"""


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["table4", "table5"])
@pytest.mark.parametrize(("shots", "expected"), [([0, 2, 4], [0, 2, 4]), (2, [0, 2])])
def test_caption_tables_accept_any_shots_and_selector(
    run_notebook, captioning_study, name, shots, expected
):
    parameters = {"target": "mine", "shots": shots, "selectors": {"own": "plugins.py:Selector"}}
    namespace, output = run_notebook(f"ablations/{name}", study=captioning_study, **parameters)
    rows = namespace["results"].query("model == 'captioner' and metric == 'CIDEr'")
    assert sorted(rows.shots[rows.references.isin(["none", "retrieved"])]) == expected
    assert (rows.shots == 0).sum() == 1 and "own - retrieved" in output


@pytest.mark.parametrize("name", ["table2", "table3"])
def test_retriever_tables_show_extra_row_with_differences(run_notebook, own_study, tmp_path, name):
    study = own_study(seeds=[0, 1])
    clips = pd.read_csv(tmp_path / "exo.csv")
    clips.assign(transcript=clips.text, refined=clips.text).to_csv(
        tmp_path / "exo.csv", index=False
    )
    parameters = {
        "changes": {"epochs": 1},
        "extra_rows": {"own": {"loss": "plugins.py:compute_loss"}},
    }
    namespace, output = run_notebook(f"ablations/{name}", study=study, **parameters)
    assert namespace["results"].seeds[namespace["results"].model.str.endswith("own")].eq(2).all()
    assert "own - full method" in output


def test_table2_marks_baseline_and_full_method(run_notebook):
    settings = {"seeds": [0], "release": ["summmcq"], "models": {}}
    namespace, _ = run_notebook("ablations/table2", settings=settings, changes={"epochs": 1})
    roles = namespace["all_results"].dropna(subset="row").set_index("row").model.to_dict()
    assert roles == {"baseline": "InfoNCE, ASR, both", "full method": "EgoExoNCE, refined, both"}


def test_lesson_1_mentions_egovlp_row_only_with_its_table(run_notebook):
    _, output = run_notebook("lessons/1_retrieval_metrics")
    cells = nbformat.read(
        storage.get_package_data("notebooks") / "lessons/1_retrieval_metrics.ipynb", 4
    ).cells
    text = output + "".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert "dual softmax row" not in text and "Look at the row" not in text


def test_lesson_2_text_agrees_with_its_table(run_notebook):
    namespace, output = run_notebook("lessons/2_caption_metrics")
    assert "check that these" not in output
    values = namespace["results"].pivot(index="model", columns="metric", values="value")
    assert values.loc["words reversed", "BLEU-4"] < 0.01 < values.loc["words reversed", "METEOR"]
    assert (values.loc["said twice"] < values.loc["none"]).all()
    difference = values.loc["a full stop added"] - values.loc["last word wrong"]
    assert difference[["ROUGE-L", "BLEU-4"]].abs().max() < 0.05
