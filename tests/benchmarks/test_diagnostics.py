import numpy as np
import pandas as pd
import pytest
import torch

from egokit.benchmarks.captioning import Captioning
from egokit.benchmarks.matching import Embeddings
from egokit.utils.errors import InputError

RNG = np.random.default_rng(0)


def get_note(scores):
    return scores.results.note[0]


def make_informative_scores(benchmark):
    if hasattr(benchmark, "options"):
        relevance = np.eye(5)[benchmark.queries.answer]
    else:
        relevance = next(iter(benchmark.directions.values())).get_relevance_rows(slice(None))
    return relevance + 0.5 * RNG.normal(size=relevance.shape)


@pytest.mark.parametrize("name", ["ek100_mir", "youcook2_clip", "charades_ego", "egomcq"])
def test_note_reports_distances_but_not_chance(demo, name):
    benchmark = demo.benchmark(name)
    scores = make_informative_scores(benchmark)
    assert "far below chance" in get_note(benchmark.score(-scores))
    plain = get_note(benchmark.score(scores))
    assert "chance" not in plain
    for chance in (np.zeros(scores.shape), *RNG.random((5, *scores.shape))):
        assert get_note(benchmark.score(chance)) == plain


def test_notes_report_argsort_zero_vectors_and_labels(demo):
    benchmark = demo.benchmark("youcook2_clip")
    assert "indices from a sort" in get_note(
        benchmark.score(np.argsort(-make_informative_scores(benchmark)))
    )
    clips, texts = RNG.normal(size=(2, len(benchmark), 3))
    clips[:2] = 0
    expected = f"2 of {len(benchmark)} clip embeddings are all zeros"
    assert expected in get_note(benchmark.score(Embeddings(clips, texts)))
    questions = demo.benchmark("egomcq")
    assert "not the labels" in get_note(questions.score(questions.queries.answer))


def test_tensors_and_labelled_predictions_score_as_arrays(demo):
    ranking, questions = demo.benchmark("ek100_mir"), demo.benchmark("egomcq")

    def scores_equally(benchmark, predictions, array):
        return benchmark.score(predictions).results.equals(benchmark.score(array).results)

    for benchmark in (ranking, questions):
        tensor = torch.tensor(make_informative_scores(benchmark), requires_grad=True).bfloat16()
        assert scores_equally(benchmark, tensor, tensor.detach().float().numpy())
    sides = [torch.randn(len(side), 3, requires_grad=True) for side in ranking.tables]
    assert scores_equally(
        ranking, Embeddings(*sides), Embeddings(*(s.detach().numpy() for s in sides))
    )
    scores = make_informative_scores(ranking)
    assert scores_equally(ranking, {"v2t": torch.tensor(scores), "t2v": scores.T}, scores)
    table = pd.DataFrame(scores, ranking.queries.clip_id, ranking.candidates.text_id)
    assert scores_equally(ranking, table.iloc[::-1, ::-1], scores)
    choices = RNG.integers(5, size=len(questions))
    assert scores_equally(
        questions, pd.Series(choices, questions.queries.question_id)[::-1], choices
    )
    with pytest.raises(InputError, match="have shape"):
        ranking.score({"t2v": scores})


@pytest.mark.slow
def test_notes_report_copied_ground_truth_and_markup():
    truths = {"a": "#C C cuts the egg", "b": "#C C rinses a pan"}
    items = {"clip_id": list(truths), "video_id": "v", "references": list(zip(truths.values()))}
    benchmark = Captioning(name="toy", items=pd.DataFrame(items), protocol="coco")
    assert "2 of 2 predictions equal one" in get_note(
        benchmark.score(dict(reversed(truths.items())))
    )
    plain = ["#C C cuts an egg", "#C C rinses it"]
    wrapped = [f"<think>A kitchen.</think>\n{plain[0]}", f"Hm</think><answer>{plain[1]}</answer>"]
    expected, actual = (benchmark.score(texts).results for texts in (plain, wrapped))
    assert "<think>" in actual.note[0] and "equal one" not in expected.note[0]
    without = actual.set_index("tags").value[["narration only", "removed"]]
    assert without.tolist() == expected.value.tolist()
