import json
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

import egokit
from egokit.reporting.results import NOTEBOOK_KEY, encode_scores, to_csv, to_records
from egokit.utils import storage
from egokit.utils.errors import InputError

STORED = Path(__file__).parents[1] / "stored" / "0.3.0"


def write_notebook(path, *results, **execution):
    outputs = [
        nbformat.v4.new_output(
            "display_data", metadata={NOTEBOOK_KEY: to_records(encode_scores(s))}
        )
        for s in results
    ]
    cells = [nbformat.v4.new_code_cell(outputs=outputs)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"papermill": execution}), path)
    return path


@pytest.fixture
def sweep(make_scores, tmp_path):
    """Notebooks for two losses and two seeds. Each also scored the same baseline."""
    paths, baseline = [], make_scores([0, 0.1, 0.2], "chance")
    for offset, loss in [(0.2, "InfoNCE"), (0.5, "EgoNCE")]:
        for seed in (0, 1):
            settings = {"retriever.loss": loss, "retriever.epochs": 5}
            values = np.array([0, 0.1, 0.2]) + offset + seed / 10
            scores = make_scores(values, "retriever", seed, settings, fingerprint=loss)
            paths.append(write_notebook(tmp_path / f"{loss}-{seed}.ipynb", baseline, scores))
    return paths


def test_read_results_adds_columns_for_differing_settings(sweep):
    scores = egokit.read_results(sweep)
    assert "retriever.epochs" not in scores.results and len(scores.results) == 5
    summary = scores.summary(["model", "retriever.loss"]).set_index("retriever.loss")
    assert summary.value[["InfoNCE", "EgoNCE"]].tolist() == pytest.approx([0.35, 0.65])
    assert egokit.table(scores).cells.equals(egokit.table(*sweep).cells)


def test_table_and_compare_pool_seeds_across_notebooks(sweep):
    assert egokit.table(*sweep).cells.to_numpy().tolist() == [
        ["chance", "", "10.0"],
        ["retriever", "InfoNCE", "35.0"],
        ["retriever", "EgoNCE", "65.0"],
    ]
    row = egokit.compare(*sweep).iloc[-1]
    assert row["retriever.loss"] == "EgoNCE" and row.value == pytest.approx(0.3)
    assert row.baseline == "retriever, retriever.loss=InfoNCE" and row.note == ""


@pytest.mark.parametrize(
    ("seed", "columns", "expected"),
    [
        (0, {}, ["a: net", "b: net"]),
        (1, {"fingerprint": "edited plug-in"}, ["net", "net (2)"]),
        (1, {}, ["net"]),
    ],
)
def test_table_averages_only_seeds_of_one_model(make_scores, tmp_path, seed, columns, expected):
    first = write_notebook(tmp_path / "a.ipynb", make_scores([0, 0.2], "net", 0))
    second = write_notebook(tmp_path / "b.ipynb", make_scores([0, 0.4], "net", seed, **columns))
    assert egokit.table(first, second).cells["", "Model"].tolist() == expected


@pytest.mark.parametrize("name", ["-ablation", "=SUM(A1)", "'-quoted", "'plain", "007"])
def test_csv_round_trip_preserves_model_names(make_scores, tmp_path, name):
    text = to_csv(encode_scores(make_scores([0, 1], name)))
    assert (
        not pd.read_csv(path := write_text(tmp_path, text), dtype=str)
        .model[0]
        .startswith(("-", "="))
    )
    assert egokit.read_results(path).results.model.tolist() == [name]


def write_text(directory, text):
    (path := directory / "results.csv").write_text(text)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": 0.9}, "a bench all m0 does not match"),
        ({"estimate": "AAAA"}, "edited|damaged"),
        ({"format_version": 3}, "format version 3"),
    ],
)
def test_read_results_rejects_edited_rows(make_scores, tmp_path, changes, message):
    rows = encode_scores(make_scores([0, 1], "a")).assign(**changes)
    (path := tmp_path / "saved.json").write_text(json.dumps(to_records(rows)))
    with pytest.raises(InputError, match=message):
        egokit.read_results(path)


def test_read_results_rejects_failed_and_unexecuted_notebooks(make_scores, tmp_path):
    with pytest.raises(InputError, match="failed or is still running"):
        egokit.table(write_notebook(tmp_path / "a.ipynb", make_scores([0, 1], "a"), exception=True))
    with pytest.raises(InputError, match="Execute it with papermill"):
        egokit.table(write_notebook(tmp_path / "b.ipynb"))


def test_bootstrap_results_are_noted_and_never_paired_with_new_ones():
    assert "0.3.0" in egokit.compare(STORED / "run").note[0]
    new = egokit.score(
        "ranks", STORED / "run/predictions/ranks/ridge.npz", study=STORED / "study/study.yaml"
    )
    with pytest.raises(InputError, match="cannot be paired"):
        egokit.compare(STORED / "run", new)
    assert "0.3.0" in egokit.table(STORED / "run", new).note


@pytest.mark.slow
def test_papermill_sweep_gives_table_row_for_each_loss(cli, own_study, tmp_path, monkeypatch):
    study = own_study(models={"chance": None, "retriever": None})
    notebook = storage.get_package_data("notebooks") / "benchmarks/youcook2_clip.ipynb"
    for loss in ("InfoNCE", "EgoNCE"):
        for seed in (0, 1):
            settings = json.dumps({"retriever.loss": loss, "seeds": [seed]})
            command = [sys.executable, "-m", "papermill", notebook, f"{loss}-{seed}.ipynb"]
            command += ["-p", "study", study, "-p", "benchmark", "mine", "-p", "settings", settings]
            subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    notebooks = sorted(tmp_path.glob("*.ipynb"))
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".empty"))
    header, _, *rows = cli("table", *notebooks).stdout.split("\n\n")[0].splitlines()
    assert header.split()[:2] == ["Model", "retriever.loss"]
    assert [row.split()[1] for row in rows if row.startswith("retriever")] == ["EgoNCE", "InfoNCE"]
    assert egokit.read_results(notebooks).summary().query("model == 'retriever'").seeds.eq(2).all()
