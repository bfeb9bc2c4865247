import numpy as np
import pytest

import egokit
from egokit import plots, tables


def test_with_recalls_adds_missing_ks_and_keeps_benchmark_rows(demo):
    scores = demo.evaluate("youcook2_clip", "ridge")
    rows = tables.with_recalls(scores, [3, 5]).set_index(["subset", "metric"])
    expected = scores.summary().set_index(["subset", "metric"])
    assert rows.ci_low["v2t", "R@5"] == expected.ci_low["v2t", "R@5"]
    assert rows.value["v2t", "R@1"] < rows.value["v2t", "R@3"] < rows.value["v2t", "R@5"]
    with pytest.raises(egokit.InputError, match="positive integers"):
        tables.with_recalls(scores, [0])


def test_score_table_keeps_results_with_equal_row_labels(make_scores):
    scores = make_scores([0, 0.2], "a", shots=1) + make_scores([0, 0.4], "a", shots=2)
    table = tables.score_table("", scores.summary(), [("all", "m0")], intervals=False)
    assert table.cells[["model", "m0"]].to_numpy().tolist() == [["a", "10.0"], ["a (2)", "20.0"]]


def test_worst_errors_show_paired_exo_clip_as_truth(demo):
    task = demo.benchmark("charades_ego")
    cells = tables.worst_errors(demo.evaluate(task.name, "ridge"), task.headline[0], "rank").cells
    partners = task.queries.merge(task.candidates, on="label").set_index("clip_id_x").clip_id_y
    rows = cells[cells.subset == "ego2exo"]
    assert len(rows) and rows.truth.tolist() == partners[rows.id].tolist()


def test_worst_errors_cover_paper_models_subsets_and_seeds(demo):
    task, rng = demo.benchmark("youcook2_clip"), np.random.default_rng(0)
    scores = demo.evaluate(task.name, "ridge") + demo.evaluate(task.name, "chance")
    for seed in (0, 1):
        matrix = rng.random((len(task), len(task.candidates)))
        scores += task.score(matrix).labelled(model="retriever", seed=seed)
    table = tables.worst_errors(scores, task.headline[0], "rank", 20)
    assert table.cells.groupby(["model", "subset"]).size().to_dict() == {
        (model, subset): 20 for model in ("ridge", "retriever") for subset in ("v2t", "t2v")
    }
    assert set(table.cells.seed) == {"", "0", "1"} and "over all seeds" in table.note
    assert (table.cells.answer != table.cells.truth).all()


def test_chance_items_report_tie_instead_of_answer(demo):
    assert demo.evaluate("egomcq", "chance").items.answer.eq("(5 candidates tie)").all()


def test_score_error_names_working_directory_for_mistyped_file(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(egokit.InputError, match=tmp_path.name) as error:
        demo.score("egomcq", "typo.csv", "mine")
    assert "--data" not in str(error.value)


@pytest.mark.parametrize("plot", ["score_bars", "recall_curves", "by_slice"])
def test_plots_are_legible_with_long_and_underscore_names(demo, plot):
    names = ["_ablation", "checkpoints/" + "a-very-long-model-name/" * 4]
    scores = demo.evaluate("youcook2_clip", "ridge", names[0])
    scores += demo.evaluate("youcook2_clip", "chance", names[1])
    plots.use_theme()
    arguments = {
        "score_bars": (scores.summary(), [("v2t", "R@1"), ("v2t", "R@5")]),
        "recall_curves": (scores.items, [1, 5]),
        "by_slice": (scores.items, "R@5", {"words": "length"}),
    }[plot]
    figure = plots.finalize_figure(getattr(plots, plot)(*arguments), "synthetic")
    figure.draw_without_rendering()
    labels = figure.legends[0].get_texts() if figure.legends else figure.axes[0].get_yticklabels()
    assert [label.get_text().replace("\n", "") for label in labels] == names
    assert all(axis.get_window_extent().width / figure.dpi > 1.2 for axis in figure.axes)
