import numpy as np
import pandas as pd
import pytest

import egokit
from egokit import findings, tables
from egokit.benchmarks.scores import ONE_SEED_NOTE
from egokit.reporting.differences import adjust_p_values

R1, R10 = ("v2t", "R@1"), ("v2t", "R@10")


@pytest.fixture
def scores(own_study):
    study = egokit.Study(own_study(models={"chance": None, "ridge": None}))
    return study.evaluate("mine") + study.evaluate("mine", "ridge", "twin")


def test_holm_correction_matches_worked_example():
    adjusted = adjust_p_values(pd.Series([0.01, 0.04, np.nan, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(adjusted, [0.04, 0.09, np.nan, 0.09, 0.025, 0.9])


def test_claim_gets_verdict_of_its_paired_differences(scores):
    stated = {
        "true": ("ridge", "chance", [R1, R10]),  # R@10 is 1 for both.
        "false": ("chance", "ridge", [R1]),
        "tied": ("ridge", "twin", [R1]),
        "mixed": ("ridge", "chance", [R1, ("v2t", "mean rank")]),
        "missing": ("ridge", "absent", [R1]),
    }
    verdicts = [row["verdict"] for row in findings.claims(scores, stated).verdicts]
    assert verdicts == ["agrees", "disagrees", "cannot tell", "mixed", "cannot tell"]
    assert "not scored" in repr(findings.claims(egokit.Scores(), stated))


def test_exported_claim_rows_show_their_own_verdicts(scores):
    table = findings.claims(scores, {"claim": ("ridge", "chance", [R1, R10])})
    assert table.cells["this run"].tolist() == ["agrees", "agrees", "cannot tell"]
    assert table.cells.score[0].startswith("overall") and table.cells["paired difference"][0] == ""
    assert "Holm" in table.latex() and "family" in table.latex()


@pytest.mark.slow
def test_claim_over_seven_columns_holds_its_level_on_noise(make_scores):
    rng, metrics = np.random.default_rng(0), [f"m{index}" for index in range(7)]
    verdicts, columns = [], [("all", metric) for metric in metrics]
    for _ in range(150):
        scores = make_scores(rng.random((20, 14)), ["a"] * 7 + ["b"] * 7, metric=metrics * 2)
        verdicts += findings.claims(scores, {"noise": ("a", "b", columns)}).verdicts
    assert np.mean([row["verdict"] != "cannot tell" for row in verdicts]) <= 0.07


@pytest.mark.parametrize(("seeds", "has_note"), [([0], True), ([0, 1], False), ([None], False)])
def test_differences_state_when_training_variance_is_omitted(make_scores, seeds, has_note):
    rng, scores, column = np.random.default_rng(0), egokit.Scores(), ("all", "m0")
    for model in "ab":
        for seed in seeds:
            scores += make_scores(rng.random(10), model, seed)
    outputs = [
        findings.claims(scores, {"claim": ("a", "b", [column])}).note,
        findings.versus(scores, column, "a", "b"),
        findings.effect(scores, [column], "It", "a", "b"),
        tables.difference_table("", scores, [column], {"a - b": ("a", "b")}).note,
        egokit.compare(scores).note[1],
    ]
    assert [ONE_SEED_NOTE in output for output in outputs] == [has_note] * 5


def test_leader_names_no_winner_among_ties(scores):
    assert "cannot tell “ridge” from “twin”" in findings.leader(scores, R1)
    assert "“chance” scores below “ridge”" in findings.versus(scores, R1, "chance", "ridge")
    assert findings.best(scores, ("v2t", "median rank")) == "ridge"


def test_gap_clusters_items_by_video():
    accuracy = [1, 1, 1, 0] * 50 + [1, 0, 0, 0] * 50
    items = pd.DataFrame({"kind": ["a"] * 200 + ["b"] * 200, "accuracy": accuracy})
    sentence = findings.gap(items.assign(group=np.arange(400) // 4), "accuracy", "kind", "a", "b")
    assert "75.0 on a and 25.0 on b" in sentence and "is significant" in sentence
    two_videos = items.assign(group=items.kind)
    assert "cannot tell" in findings.gap(two_videos, "accuracy", "kind", "a", "b")
    assert findings.gap(two_videos, "accuracy", "kind", "a", "c") == "There are no c to compare."


def test_effect_describes_significant_differences(scores):
    def describe(columns, after, before):
        return findings.effect(scores, columns, "It", after, before)

    assert describe([R1], "ridge", "chance").startswith("It raises video to text R@1: +")
    assert describe([R1], "chance", {"model": "ridge"}).startswith("It lowers video to text R@1: -")
    assert describe([R1], "ridge", "twin").startswith("It has no clear effect on")
    assert describe([R1], "ridge", "absent") == "It was not scored in this run."
    assert describe([R1, R10], "ridge", "chance") == (
        "It raises 1 of 2 scores (mine: video to text R@1), and has no clear effect on 1."
    )
