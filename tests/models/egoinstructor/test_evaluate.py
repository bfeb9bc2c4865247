"""The released captioners on a benchmark, and in Table 4."""

import json
import shutil

import pandas as pd
import pytest

import egokit
from egokit.models.egoinstructor.discovery import ENCODERS, RETRIEVER
from egokit.utils.errors import InputError

TWO_SHOT, FOUR_SHOT = (f"egoinstructor_captioner_{k}shot.pt" for k in (2, 4))
BENCHMARK = "ego4d_cooking"

pytestmark = pytest.mark.slow


def read_expected(release, run):
    items = json.loads((release / "captioner/expected/captions.json").read_text())[run]["items"]
    return pd.DataFrame(items)


def select_reference_ids(release, **settings):
    study = egokit.Study("paper", release)
    captioner = study.model(FOUR_SHOT, BENCHMARK, **settings).load()
    return captioner.finder.references(study.benchmark(BENCHMARK).clips).get_values("clip_id")


@pytest.mark.parametrize(
    ("run", "checkpoint", "settings"),
    [
        ("k2", TWO_SHOT, {}),
        ("k0", FOUR_SHOT, {"references": "none"}),
        ("k0_xview", FOUR_SHOT, {"shots": 0, "xview": True}),
    ],
)
def test_captions_and_ground_truth_equal_authors_output(release, run, checkpoint, settings):
    items = egokit.evaluate(checkpoint, BENCHMARK, release, settings=settings).items
    assert items.answer.tolist() == read_expected(release, run).caption.tolist()
    assert items.truth.tolist() == read_expected(release, run)["gt"].tolist()


def test_scores_equal_those_of_authors_results_file(release):
    scores = egokit.evaluate(FOUR_SHOT, BENCHMARK, release)
    rows = scores.results
    assert scores.items.answer.tolist() == read_expected(release, "k4").caption.tolist()
    assert scores.items.reference_ids.map(len).eq(4).all()
    repeated = scores.items[scores.items.readable_references.between(1, 3)].iloc[0]
    assert len(set(repeated.reference_ids)) == repeated.readable_references
    expected = egokit.score(
        BENCHMARK, release / "captioner/expected/results_k4.txt", release
    ).results
    assert rows.value.tolist() == pytest.approx(expected.value.tolist(), abs=1e-9)
    assert "1 of 20 clips have fewer than 4 readable" in rows.note[0]
    assert "1 of 20 clips have no readable reference" in rows.note[0]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_unreadable_ego_clip_is_error_unless_partial(release, damage):
    damage(next(release.glob("captioner/videos/ego/*/0001.mp4")))
    with pytest.raises(InputError, match=r"E4DOL_INS_000016.*0001\.mp4.*--partial"):
        egokit.evaluate(FOUR_SHOT, BENCHMARK, release)
    scores = egokit.evaluate(FOUR_SHOT, BENCHMARK, release, partial=True)
    captions = read_expected(release, "k4").set_index("id").caption
    assert len(scores.items) == 16 and "partial" in scores.results.signature[0]
    assert scores.items.answer.tolist() == captions[scores.items.id].tolist()


def test_renamed_checkpoint_requires_shots(release):
    (release / "captioner" / TWO_SHOT).rename(release / "best.pt")
    with pytest.raises(InputError, match="--set shots=4"):
        egokit.evaluate("best.pt", BENCHMARK, release)
    items = egokit.evaluate("best.pt", BENCHMARK, release, settings={"shots": 2}).items
    assert items.answer.tolist() == read_expected(release, "k2").caption.tolist()


def test_retrieval_matches_extracted_features_and_ignores_ground_truth(release):
    expected = select_reference_ids(release, references="retrieved")
    path = release / "captioner/metadata/E4DOL_crossview_val_instructions.json"
    stored = json.loads(path.read_text())
    for name in egokit.load_benchmark(BENCHMARK, release).items.clip_id:
        stored["data"][name]["answer"] = "#C C does something else"
    path.write_text(json.dumps(stored))
    assert select_reference_ids(release, references="retrieved") == expected

    features = release / "howto100m_internvideo_features"
    egokit.extract(release / "captioner/videos/exo", features, ENCODERS["exo"], data=release)
    (release / "encoders" / ENCODERS["exo"]).unlink()
    assert select_reference_ids(release, references="retrieved") == expected


@pytest.mark.parametrize("source", ["oracle", "diverse"])
def test_other_sources_reach_released_captioner(release, source):
    items = egokit.evaluate(TWO_SHOT, BENCHMARK, release, settings={"references": source}).items
    assert items.reference_ids.map(len).eq(2).all()
    assert items.answer.tolist() != read_expected(release, "k2").caption.tolist()


def test_retrieval_names_missing_files(release):
    for name, dataset in [(f"encoders/{ENCODERS['ego']}", "encoders"), (RETRIEVER, "retriever")]:
        (release / name).unlink()
        with pytest.raises(InputError, match=f"egokit data fetch {dataset}"):
            egokit.evaluate(FOUR_SHOT, BENCHMARK, release, settings={"references": "retrieved"})
    shutil.rmtree(release / "captioner/videos/exo")
    with pytest.raises(InputError, match="none of their videos"):
        egokit.evaluate(FOUR_SHOT, BENCHMARK, release, settings={"references": "random"})
    note = egokit.evaluate(FOUR_SHOT, BENCHMARK, release).results.note[0]
    assert "20 of 20 clips have no readable reference" in note


def test_table4_needs_no_training_data(cli, release, tmp_path):
    out = tmp_path / "run"
    cli("run", "paper", "--data", release, "--only", "table4", "--out", out)
    table = pd.read_csv(out / "tables/table4.csv")
    rows = set(table[["model", "references", "shots"]].itertuples(index=False, name=None))
    assert rows == {
        (checkpoint, source, 0 if source == "none" else k)
        for checkpoint, k in [(TWO_SHOT, 2), (FOUR_SHOT, 4)]
        for source in ("released", "retrieved", "random", "none")
    }
    assert {path.stem for path in out.glob("figures/*.png")} == {"table4_shots", "table4_sources"}
    results = pd.read_csv(out / "results.csv")
    results = results[(results.model == FOUR_SHOT) & (results.references == "released")]
    rescored = egokit.score(BENCHMARK, out / results.predictions.iloc[0], release).results
    assert rescored.value.tolist() == pytest.approx(results.value.tolist())
