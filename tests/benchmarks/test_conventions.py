import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

from egokit.benchmarks import declared
from egokit.benchmarks.conventions import apply_dual_softmax, explain


def get_values(rows, metric):
    return rows[rows.metric == metric].groupby("rule", sort=False).value.first()


def test_graded_conventions_equal_naive_definitions(demo):
    benchmark = demo.benchmark("ek100_mir")
    relevance = benchmark.relevance.dense()
    scores = np.round(relevance + np.random.default_rng(0).normal(size=relevance.shape))

    def compute_naive(scores, priority, gain=lambda ranked: ranked, is_truncated=True):
        actual = []
        for matrix, grades in ((scores, relevance), (scores.T, relevance.T)):
            ranked = np.take_along_axis(grades, np.lexsort((-priority * grades, -matrix)), 1)
            ranks = np.arange(1, ranked.shape[1] + 1)
            precision = (gain(ranked).cumsum(1) / ranks).mean(1, where=ranked == 1)
            weights = (ranks <= (ranked > 0).sum(1, keepdims=True)) if is_truncated else 1
            weights = weights / np.log2(ranks + 1)
            ndcg = (ranked * weights).sum(1) / (-np.sort(-grades) * weights).sum(1)
            actual.append([precision.mean(), ndcg.mean()])
        return np.mean(actual, 0)

    rows = explain(benchmark, scores, [])
    for rule, priority in {"the more relevant first": 1, "the less relevant first": -1}.items():
        assert rows.value[rows.rule == rule].tolist() == pytest.approx(
            compute_naive(scores, priority)
        )
    assert rows.value[rows.rule == "in file order"].tolist() == pytest.approx(
        compute_naive(scores, 0)
    )
    assert rows.change.tolist() == pytest.approx(
        (rows.value - rows.groupby("metric").value.transform("first")).tolist()
    )
    untied = scores + np.random.default_rng(1).random(scores.shape)
    rows = explain(benchmark, untied, [])
    textbook = compute_naive(untied, 0, lambda ranked: ranked == 1, is_truncated=False)
    assert rows.value[rows.rule.str.startswith("textbook")].tolist() == pytest.approx(textbook)
    assert not rows.change[rows.convention == "ties"].any()
    backward = benchmark.score(untied).results.query("subset == 't2v'").value
    assert rows.value[rows.rule == "t2v instead"].tolist() == backward.tolist()


def test_authors_tie_rule_counts_extra_queries():
    clips = pd.DataFrame({"clip_id": list("abc"), "video_id": list("abc"), "text": list("xyz")})
    benchmark = declared.build_paired_ranking(clips.assign(view="exo"), name="toy")
    actual = get_values(
        explain(benchmark, np.array([[1.0, 1, 0], [0, 1, 0], [1, 0, 0.5]]), []), "R@1"
    )
    assert actual[:5].tolist() == pytest.approx([1.5 / 3, 2 / 3, 1 / 3, 2 / 3, 2 / 4])


def test_choice_tie_rules_on_constant_scores(demo):
    benchmark = demo.benchmark("egomcq")
    rows = explain(benchmark, np.zeros((len(benchmark), 5)), [])
    first = (benchmark.queries.answer[benchmark.queries.subset == "inter"] == 0).mean()
    assert get_values(rows, "accuracy").tolist() == pytest.approx([0.2, 1, 0, first, 0.2])


@pytest.mark.slow
def test_explain_command_varies_caption_conventions(cli, demo, tmp_path):
    items = demo.benchmark("ego4d_cooking").items
    captions = dict(zip(items.clip_id, items.text + ".", strict=True))
    (path := tmp_path / "mine.json").write_text(json.dumps(captions))
    command = ["score", "ego4d_cooking", path, "--data", demo.root.path, "--explain"]
    cider = cli(*command, "--json").query("metric == 'CIDEr'").set_index("convention").value
    assert cider["tokenizer"] == pytest.approx(10) == cider["full stops"]
    assert cider["narration tags"] < cider["egokit"] < 5
    assert cider["scale"] == pytest.approx(100 * cider["egokit"])
    assert f"10.00 (+{10 - cider['egokit']:.2f})" in cli(*command).stdout


def test_dual_softmax_equals_naive_definition():
    texts, names = list("xyzxxw"), list("abcdef")
    clips = pd.DataFrame({"clip_id": names, "video_id": names, "view": "ego", "text": texts})
    benchmark, rng = declared.build_same_text_ranking(clips, name="toy"), np.random.default_rng(0)
    for _ in range(10):
        scores = 300 * rng.normal(size=(6, 4)) / rng.choice([1, 50])
        by_narration = scores.T[[0, 1, 2, 0, 0, 3]]
        plain = log_softmax(softmax(by_narration / 500, 1) * by_narration, 0).T[:, [0, 1, 2, 5]]
        actual = benchmark.score(apply_dual_softmax(benchmark, scores)).items["rank"]
        assert actual.tolist() == benchmark.score(plain).items["rank"].tolist()
