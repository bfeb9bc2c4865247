import numpy as np
import pytest

import egokit
from egokit.benchmarks.scores import ONE_SEED_NOTE, Scores, describe_split
from egokit.utils.errors import InputError

MATRICES = np.random.default_rng(0).random((4, 12, 12))
RECALL = ("toy", "v2t", "mean rank")


@pytest.fixture(scope="module")
def runs(make_ranking):
    benchmark = make_ranking("abcdefghijkl")
    return [benchmark.score(matrix) for matrix in MATRICES]


def test_add_replaces_rerun_in_position(runs):
    first = runs[0].labelled(model="a") + runs[1].labelled(model="b")
    rerun = first + runs[2].labelled(model="a")
    assert rerun.results.model.tolist() == first.results.model.tolist()
    assert rerun.results.value[:12].tolist() == runs[2].results.value.tolist()
    assert rerun.items.query("model == 'a'")["rank"].tolist() == runs[2].items["rank"].tolist()
    assert (
        rerun.draws.shape == (24, 1001)
        and rerun.draws[:, 0].tolist() == rerun.results.value.tolist()
    )


def test_add_keeps_results_that_differ_in_any_label(runs):
    first, second = (
        Scores(run.results.assign(shots=shots), run.items, run.estimates).labelled(model="a")
        for shots, run in enumerate(runs[:2])
    )
    summary = (first + second).summary()
    assert summary.shots.tolist() == [0] * 12 + [1] * 12 and set(summary.seeds) == {1}
    assert len((first + second + second).items) == 2 * len(first.items)


def test_add_keeps_unnamed_results_unless_identical(runs, make_ranking, tmp_path):
    assert len((runs[0] + runs[1] + runs[0]).summary()) == 24
    benchmark, total = make_ranking("abcdefghijkl"), Scores()
    for name in "aba":
        np.save(tmp_path / f"{name}.npy", MATRICES[0])
        total += egokit.score(benchmark, tmp_path / f"{name}.npy")
    assert total.summary().file.nunique() == 2 and len(total.items) == 48


def test_summary_does_not_average_user_matrix_into_seeds(runs):
    seeds = sum(
        (run.labelled(model="retriever", seed=n) for n, run in enumerate(runs[:3])), Scores()
    )
    total = seeds + runs[3].labelled(model="retriever")
    assert total.summary().seeds.tolist() == [3] * 12 + [1] * 12
    with pytest.raises(InputError, match="not seeds of one model"):
        total.compute_difference(RECALL, {"model": "retriever"}, {"seed": 0})


def test_summary_notes_single_seed(runs):
    assert ONE_SEED_NOTE not in runs[0].summary().note[0]
    one = runs[0].labelled(model="a", seed=0)
    assert ONE_SEED_NOTE in one.summary().note[0]
    assert ONE_SEED_NOTE not in (one + runs[1].labelled(model="a", seed=1)).summary().note[0]


def test_to_dict_gives_flat_unique_names(runs):
    assert runs[0].to_dict()["toy/v2t/R@1"] == runs[0].results.value[0]
    values = (runs[0].labelled(model="a") + runs[1].labelled(model="b")).to_dict()
    assert len(values) == 24 and values["model=b/toy/t2v/mean rank"] == runs[1].results.value[11]
    assert {type(value) for value in values.values()} == {float}


def test_decoded_results_give_same_differences(runs):
    scores = runs[0].labelled(model="a") + runs[1].labelled(model="b")
    arguments = RECALL, {"model": "a"}, {"model": "b"}
    decoded = Scores.decode(scores.encode_results())
    assert decoded.compute_difference(*arguments) == scores.compute_difference(*arguments)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"official_items": 3}, "official"),
        ({"official_items": 4, "partial_of": 4}, "part of the official one"),
        ({"official_items": 4}, "not the official one"),
        ({"variant": "other"}, "not the official one"),
        ({"origin": "synthetic"}, "synthetic"),
        ({"split": "val"}, "validation"),
    ],
)
def test_describe_split_follows_signature_and_origin(make_ranking, options, expected):
    assert describe_split(make_ranking("abc", **options).score(np.eye(3)).results) == expected
