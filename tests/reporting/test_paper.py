import numpy as np
import pytest

import egokit
from egokit.reporting.latex import write_latex
from egokit.utils.errors import InputError


def test_table_groups_benchmarks_and_joins_sources_of_one_model():
    sources = [
        egokit.evaluate("chance", ["ek100_mir", "egomcq"], study="demo"),
        egokit.evaluate("ridge", ["egomcq"], study="demo"),
        egokit.evaluate("ridge", ["ek100_mir", "youcook2_clip"], study="demo"),
    ]
    table = egokit.table(*sources)
    assert table.cells["", "Model"].tolist() == ["chance", "ridge"]
    assert table.cells["EgoMCQ", "Inter"][0] == "20.0"
    assert table.cells["YouCook2 clips", "V2T R@5"][0] == "-"
    assert table.bold == {(1, column) for column in range(1, 8)}
    latex = table.latex()
    assert r"\multicolumn{2}{c}{EK100 MIR}" in latex and r"\cmidrule(lr){4-5}" in latex
    assert "ek100" not in latex and "data:" not in latex and "synthetic" in latex
    assert len(egokit.table(*sources, published=True).cells) == 2


@pytest.mark.slow
def test_table_puts_published_rows_below_official_scores(shared):
    scores = egokit.evaluate("chance", "ek100_mir", shared / "ek100")
    _, measured, published = egokit.table(scores, published=True).latex().split("\n\\midrule")
    name, *values = measured.strip("\\\n ").split(" & ")
    assert name == "chance" and list(map(float, values)) == pytest.approx([5.6, 10.8], abs=0.11)
    assert "Xu et al." in published and r"\textbf" in published


def test_table_and_latex_keep_validation_note(own_study):
    table = egokit.table(egokit.evaluate("ridge", "mine", study=own_study(), split="val"))
    assert "val split" in repr(table) and "val split" in table.latex()


def test_table_names_models_that_a_note_concerns(make_scores):
    noted = make_scores([0, 1], "a", note="Oracle references.")
    assert "“a”: Oracle references." in egokit.table(noted, make_scores([1, 1], "b")).latex()


def test_table_does_not_describe_ranks_as_percent():
    scores = egokit.evaluate("chance", "youcook2_clip", study="demo")
    assert "percent" not in egokit.table(scores, metrics=["median rank"]).note
    assert "other than ranks" in egokit.table(scores, metrics=["median rank", "R@1"]).note


def test_latex_keeps_every_cell_of_wide_table_and_escapes_text(make_scores):
    values = np.tile(np.arange(40) / 100, (2, 1))
    latex = egokit.table(make_scores(values, r"[a]_<b>&\input")).latex()
    assert all(rf"\textbf{{{number}.0}}" in latex for number in range(40))
    assert r"{[}a{]}\_\textless{}b\textgreater{}\&\textbackslash{}input &" in latex
    assert r"max width=\linewidth" in latex


def test_write_latex_replaces_only_its_unmodified_file(tmp_path):
    for body in ("first", "second"):
        write_latex(path := tmp_path / "table.tex", body)
    path.write_text(edited := path.read_text() + "My paragraph.\n")
    with pytest.raises(InputError, match="modified or not written by egokit"):
        write_latex(path, "third")
    assert path.read_text() == edited and "second" in edited
