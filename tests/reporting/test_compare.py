import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import egokit
from egokit.cli import app
from egokit.reporting.compare import make_comparison_table
from egokit.utils.errors import InputError


def invoke(*arguments):
    """Run a command in this process, and return its standard output."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def prediction_files(demo, tmp_path):
    """Choices on EgoMCQ: `good` corrects about half of `base`'s errors, and `near` only one."""
    task, rng = demo.benchmark("egomcq"), np.random.default_rng(0)
    truth, base = task.queries.answer.to_numpy(), rng.integers(5, size=len(task))
    near = np.where(np.arange(len(task)) == np.flatnonzero(base != truth)[0], truth, base)
    good = np.where(rng.random(len(task)) < 0.5, truth, base)
    for name, choices in {"base": base, "near": near, "good_50%": good}.items():
        np.save(tmp_path / f"{name}.npy", choices)
    return [tmp_path / f"{name}.npy" for name in ("base", "near", "good_50%")]


def test_compare_matches_paired_t_test_and_states_family(make_scores):
    first, second = np.random.default_rng(0).random((2, 12, 3))
    rows = egokit.compare(make_scores(first, "a"), make_scores(second, "b"))
    expected = stats.ttest_rel(second, first)
    actual = rows[rows.model == "b"]
    np.testing.assert_allclose(actual.p_value, expected.pvalue, rtol=0.01)
    np.testing.assert_allclose(actual.ci_low, expected.confidence_interval().low, rtol=0.01)
    assert actual.p_adjusted.min() == pytest.approx(min(1, 3 * actual.p_value.min()))
    assert "family is this table's 3 difference" in make_comparison_table(rows).note


@pytest.mark.slow
def test_compare_table_holds_its_level_on_noise(make_scores):
    rng, has_mark = np.random.default_rng(0), []
    for _ in range(100):
        rows = egokit.compare(make_scores(rng.random((20, 6)), name) for name in "abc")
        has_mark.append(rows.significant.any())
    assert np.mean(has_mark) <= 0.07


def test_compare_marks_significant_differences_in_latex(demo, prediction_files, tmp_path):
    options = ["--benchmark", "egomcq", "--data", demo.root.path, "--latex", tmp_path / "t.tex"]
    rows = pd.DataFrame(json.loads(invoke("compare", *prediction_files, *options, "--json")))
    rows = rows.query("subset == 'inter'")
    assert rows.significant.tolist() == rows.best.tolist() == [False, False, True]
    lines = [line for line in (tmp_path / "t.tex").read_text().split("\n") if line[:5] == "inter"]
    assert [r"\textbf" in line and "{*}" in line for line in lines] == [False, False, True]
    assert r"good\_50\%" in lines[2]


def test_compare_lists_items_with_largest_difference(demo, prediction_files):
    base, near, _ = prediction_files
    output = invoke("compare", base, near, "--benchmark=egomcq", "--data", demo.root.path)
    question_ids = demo.benchmark("egomcq").queries.question_id
    (expected,) = question_ids[np.load(base) != np.load(near)]
    _, _, _, _, line, blank, *_ = output[output.index("egomcq: the items") :].split("\n")
    assert line.split()[1] == expected and not blank


def test_saved_json_compares_without_cache(demo, prediction_files, tmp_path, monkeypatch):
    paths = [path.with_suffix(".json") for path in prediction_files]
    for predictions, path in zip(prediction_files, paths, strict=True):
        path.write_text(invoke("score", "egomcq", predictions, "--data", demo.root.path, "--json"))
    expected = egokit.compare(*prediction_files, benchmark="egomcq", data=demo.root.path)
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "empty"))
    pd.testing.assert_frame_equal(egokit.compare(*paths), expected)
    with pytest.raises(InputError, match="add --benchmark"):
        egokit.compare(*prediction_files)
    with pytest.raises(InputError, match="Save it with `--by video_id`"):
        egokit.compare(*paths, by="video_id")
    for predictions, path in zip(prediction_files, paths, strict=True):
        options = ["--data", demo.root.path, "--by=video_id", "--json"]
        path.write_text(invoke("score", "egomcq", predictions, *options))
    assert egokit.compare(*paths, by="video_id").subset.str.contains("video_id=").any()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"signature": "data:1|v:1"}, r"annotations \(their hashes\)"),
        ({"signature": "data:0|protocol:paper|v:1"}, "protocol: none against paper"),
        ({"signature": "data:0|partial:2/3|v:1"}, "scored: none against 2/3"),
        ({"origin": "synthetic"}, "origin: measured against synthetic"),
    ],
)
def test_compare_rejects_results_scored_differently(make_scores, columns, message):
    with pytest.raises(InputError, match=f"cannot be compared .* {message}"):
        egokit.compare(make_scores([0, 1], "a"), make_scores([0, 1], "b", **columns))


@pytest.mark.slow
def test_moved_run_compares_its_models_by_name_and_slice(own_study, tmp_path, monkeypatch):
    study = own_study(models={"chance": None, "-ablation": {"model": "ridge"}})
    egokit.run(study, out=tmp_path / "run")
    moved = shutil.copytree(tmp_path / "run", tmp_path / "moved")
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".elsewhere"))
    rows = egokit.compare(moved, models=["-ablation", "chance"], metrics=["R@1"])
    assert rows.baseline.eq("-ablation").all() and rows.significant[rows.model == "chance"].all()
    assert egokit.table(moved).cells["", "Model"].tolist() == ["-ablation", "chance"]
    assert "largest difference in rank" in invoke("compare", moved)
    assert set(egokit.read_results(moved).items.model) == {"chance", "-ablation"}

    twice = egokit.compare(tmp_path / "run", moved, metrics=["R@1", "mean rank"])
    assert not twice.query("model.str.startswith('moved')")[["value", "ci_high"]].any(axis=None)
    with pytest.raises(InputError, match="Did you mean 'chance'"):
        egokit.compare(moved, models=["chnace"])

    sliced = egokit.compare(moved, by="scenario", data=tmp_path).set_index("subset")
    expected = egokit.evaluate("chance", study=study, by="scenario").results.set_index("subset")
    actual = sliced[sliced.model == "chance"].score["v2t, scenario=Soup"]
    assert actual.tolist() == pytest.approx(expected.value["v2t, scenario=Soup"].tolist())


def test_scores_compare_like_their_prediction_files(demo, prediction_files):
    task = demo.benchmark("egomcq")
    scores = [task.score(np.load(path)).labelled(model=path.stem) for path in prediction_files]
    expected = egokit.compare(*prediction_files, benchmark="egomcq", data=demo.root.path)
    actual = egokit.compare(*scores)
    pd.testing.assert_frame_equal(actual.drop(columns="note"), expected.drop(columns="note"))


def test_compare_rejects_protocol_for_saved_scores(make_scores):
    with pytest.raises(InputError, match="their own protocol"):
        egokit.compare(make_scores([0, 1], "a"), make_scores([1, 1], "b"), protocol="coco")
