"""Files in the layouts that public tools write, each through the command and through Python."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from typer.testing import CliRunner

import egokit
from egokit.cli.scoring import app
from egokit.utils.errors import InputError

CAPTIONS, CHOICES = {"BLEU-4": 0.561, "CIDEr": 2.815}, {"inter": 0.6375, "intra": 0.6}
LMMS = {"id": "doc_id", "prediction": "filtered_resps"}
CASES = [
    (
        "captions",
        "caption-beside-truth/pred_caption.jsonl",
        {"prediction": "pred_caption"},
        CAPTIONS,
    ),
    ("captions", "other-column-names/samples.jsonl", LMMS, CAPTIONS),
    ("captions", "list-in-a-cell/pred.json", {}, CAPTIONS),
    ("captions", "reasoning-tags/pred.json", {}, CAPTIONS),
    ("egomcq", "choice-beside-truth/response.json", {"prediction": "response"}, CHOICES),
    ("egomcq", "choice-beside-truth/control.csv", {}, CHOICES),
    ("egomcq", "choice-forms/letters.json", {}, CHOICES),
    ("egomcq", "choice-forms/stacked.pt", {}, CHOICES),
    ("egomcq", "choice-forms/preds_labels_types.pt", {}, CHOICES),
    ("captions", "gathered-ranks/gathered.json", {}, {"CIDEr": 5.61}),
    ("captions", "gathered-ranks/ranks", {}, {"CIDEr": 5.61}),
    ("captions", "prompt-echo/roles.json", {}, {"CIDEr": 5.61}),
    ("captions", "prompt-echo/chatml.json", {}, {"CIDEr": 5.61}),
    ("captions", "prompt-echo/bracket_tokens.json", {}, {"CIDEr": 5.61}),
    ("captions", "prompt-echo/fullwidth_token.json", {}, {"CIDEr": 5.61}),
    ("egomcq", "verbose-choices/per_option.json", {}, CHOICES),
    ("egomcq", "verbose-choices/sentences.json", {}, CHOICES),
    ("ek100_mir", "gathered-ranks/padded.npz", {}, {"mAP": 0.697}),
    ("ek100_mir", "other-id-names/video_emb_clip_ids.npz", {}, {"mAP": 0.810}),
    ("ek100_mir", "other-id-names/vis_txt_ids.npz", {}, {"mAP": 0.810}),
    ("ek100_mir", "ek100-submission/test.pkl", {}, {"mAP": 0.697}),
    ("ek100_mir", "ek100-submission/submission.zip", {}, {"mAP": 0.697}),
    ("ek100_mir", "ek100-submission/submission.npz", {}, {"mAP": 0.697}),
    ("ek100_mir", "numpy-in-torch/numpy_ids.pt", {}, {"mAP": 0.810}),
    ("ek100_mir", "numpy-in-torch/pandas_ids.npz", {}, {"mAP": 0.810}),
    ("ek100_mir", "numpy-in-torch/numpy_matrix.pt", {}, {"mAP": 0.697}),
]


def run_score(*arguments):
    """Run `egokit score --json` in this process."""
    result = CliRunner().invoke(
        app, ["score", *map(str, arguments), "--json"], catch_exceptions=False
    )
    return pd.DataFrame(json.loads(result.stdout))


def score_both_ways(benchmark, path, columns=(), **options):
    """Return the results of `egokit.score`, which must equal those of the command."""
    results = egokit.score(benchmark, path, columns=dict(columns), **options).results
    flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    flags += [f"--column={role}={column}" for role, column in dict(columns).items()]
    assert run_score(benchmark, path, *flags).value.tolist() == results.value.tolist()
    return results


@pytest.mark.parametrize(
    ("benchmark", "name", "columns", "expected"), CASES, ids=[c[1] for c in CASES]
)
@pytest.mark.slow
def test_case_gives_expected_scores(shared, benchmark, name, columns, expected):
    path, options = shared / "cases" / name, {"data": shared / "release-mini"}
    if benchmark == "captions":
        options = {"references": min(path.parent.glob("*refs.*"))}
    if columns:
        with pytest.raises(InputError, match="--column"):
            egokit.score(benchmark, path, **options)
    results = score_both_ways(benchmark, path, columns, **options)
    last = dict(
        zip(results.subset if benchmark == "egomcq" else results.metric, results.value, strict=True)
    )
    assert {key: last[key] for key in expected} == pytest.approx(expected, abs=6e-4, rel=1e-3)


@pytest.mark.parametrize("name", ["dataset_coco.json", "timed.json"])
def test_nested_ground_truth_error_names_formats(shared, name):
    directory = shared / "cases/nested-references"
    with pytest.raises(InputError, match=r"Captions are read from.*--column"):
        run_score("captions", directory / "pred.json", "--references", directory / name)


@pytest.mark.parametrize("run", ["k0", "k0_xview", "k2", "k4", "k4_resampled"])
@pytest.mark.slow
def test_authors_results_equal_pycocoevalcap(shared, meteor, run):
    directory = shared / "released-models/captioner"
    path = directory / f"expected/results_{run}.txt"
    lines = re.findall("GT: \t(.*)\nPred: \t(.*)", path.read_text())
    corpora = [{n: [line[column]] for n, line in enumerate(lines)} for column in (0, 1)]
    expected = [Bleu(4).compute_score(*corpora, verbose=0)[0][3]]
    expected += [metric.compute_score(*corpora)[0] for metric in (meteor, Rouge(), Cider())]
    results = egokit.score("ego4d_cooking", path, directory / "metadata").results
    assert results.value[:4].tolist() == pytest.approx(expected, abs=1e-9)
    assert ("resample:" in results.signature[0]) == run.endswith("resampled")
    if run.endswith("resampled"):
        resampled = json.loads((directory / "expected/resampled_items.json").read_text())
        assert f"{len({item['id'] for item in resampled})} distinct items of 20" in results.note[0]


@pytest.mark.parametrize(
    ("wording", "logged"), [("default", [0.306, 0.311]), ("#C_C_VBZ", [0.390, 0.369])]
)
@pytest.mark.slow
def test_dual_softmax_gives_egovlp_logged_scores(shared, tmp_path, wording, logged):
    directory = shared / "egovlp"
    ids = pd.read_csv(directory / "4P.csv").narration_id
    clips, texts = (
        np.load(directory / f"{name}.npy") for name in ("video_default", f"text_{wording}")
    )
    path = tmp_path / "egovlp.npz"
    np.savez(path, clip_embeddings=clips, text_embeddings=texts, clip_ids=ids, text_ids=ids)
    rows = egokit.explain("ek100_mir", path, shared / "ek100", partial=True).set_index("convention")
    assert rows.value["dual softmax"].tolist() == pytest.approx(logged, abs=0.001)
    if wording == "default":
        assert rows.value["egokit"].tolist() == pytest.approx([0.299, 0.304], abs=0.0005)


def test_matrix_without_ids_notes_assumed_order(shared):
    path, data = shared / "cases/gathered-ranks/interleaved.npy", shared / "release-mini"
    assert (
        "order of the annotations was assumed"
        in score_both_ways("ek100_mir", path, data=data).note[0]
    )


def test_unanswered_question_counts_as_incorrect(shared):
    directory, data = shared / "cases/verbose-choices", shared / "release-mini"
    assert (
        "1 of 160 answers"
        in score_both_ways("egomcq", directory / "one_unanswered.json", data=data).note[0]
    )
    items = egokit.score("egomcq", directory / "one_unanswered.json", data).items
    expected = egokit.score("egomcq", directory / "sentences.json", data).items
    assert items.accuracy.tolist() == expected.accuracy.mask(expected.id == "3", 0).tolist()


def test_square_matrix_orientation_is_stated_and_selectable(shared):
    directory = shared / "cases/text-rows"
    path, study = directory / "text_by_video.npy", str(directory / "study.yaml")
    assert "--column rows=text" in score_both_ways("mine", path, study=study).note[0]
    results = score_both_ways("mine", path, {"rows": "text"}, study=study).query("metric == 'R@1'")
    assert results.value.tolist() == [0.175, 1] and "square" not in results.note[0]


def test_clips_with_several_captions_rank_perfectly(shared):
    directory = shared / "cases/five-captions"
    results = score_both_ways("mine", directory / "s2x10.npy", study=str(directory / "study.yaml"))
    assert results.query("metric == 'R@1'").value.tolist() == [1, 1]


@pytest.mark.slow
def test_unsegmented_captions_need_character_protocol(shared):
    path, references = (
        shared / "cases/unsegmented-captions" / x for x in ("pred.json", "refs.json")
    )
    with pytest.raises(InputError, match=r"word segmentation.*--protocol character"):
        run_score("captions", path, "--references", references)
    cider = score_both_ways("captions", path, references=references, protocol="character").iloc[3]
    assert cider.value == pytest.approx(4.62, abs=0.005) and "protocol:character" in cider.signature


@pytest.mark.slow
def test_failed_request_needs_partial(shared):
    path, references = (shared / "cases/failed-request" / x for x in ("batch.jsonl", "refs.json"))
    columns = {"id": "custom_id", "prediction": "response.body.choices.message.content"}
    with pytest.raises(InputError, match=r"failed prediction for 'c4'.*--partial"):
        egokit.score("captions", path, references=references, columns=columns)
    cider = score_both_ways("captions", path, columns, references=references, partial=True).iloc[3]
    assert (cider.value, cider.n) == (pytest.approx(5.24, abs=0.005), 6)


@pytest.mark.slow
def test_value_predictions_give_known_youcook2_recall(shared, monkeypatch):
    """Runs the conversion that the manual shows."""
    manual = (Path(__file__).parents[3] / "docs/scoring.md").read_text()
    code = next(block for block in re.findall(r"```py\n(.*?)```", manual, re.S) if "yc2r" in block)
    monkeypatch.chdir(shared / "value-youcook2")
    namespace = {"benchmark": egokit.load_benchmark("youcook2_clip", shared / "youcook2")}
    exec(code, namespace)
    values = namespace["scores"].results.set_index("metric").value
    assert values[:3].tolist() == pytest.approx([0.2185, 0.4233, 0.5143], abs=5e-5)
    assert np.isnan(values["mean rank"])
