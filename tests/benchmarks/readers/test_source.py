"""Predictions from distributed jobs and chat models, and the assumptions that notes state."""

import json
import re

import numpy as np
import pytest

from egokit.benchmarks.readers.choices import UNANSWERED, parse_choices
from egokit.utils.errors import InputError

IDS = np.array([f"c{n}" for n in range(5)])
CLIPS, TEXTS = np.random.default_rng(0).normal(size=(2, 5, 3))
RANK_ROWS = [[0, 2, 4], [1, 3, 0]]  # A sampler pads the second process with a repeat.


@pytest.mark.parametrize("has_embeddings", [False, True])
def test_directory_of_arrays_equals_one_file(make_ranking, tmp_path, has_embeddings):
    benchmark, scores = make_ranking("abcde"), CLIPS @ TEXTS.T
    for rank, rows in enumerate(RANK_ROWS):
        arrays = {"scores": scores[rows], "text_ids": IDS}
        if has_embeddings:
            arrays = {"clip_embeddings": CLIPS[rows], "text_embeddings": TEXTS[rows]}
            arrays |= {"text_ids": IDS[rows], "similarity": "dot"}
        np.savez(tmp_path / f"rank{rank}.npz", clip_ids=IDS[rows], **arrays)
    actual = benchmark.score_file(tmp_path)
    assert actual.to_dict() == benchmark.score(scores).to_dict()
    assert "1 identical repeats" in actual.results.note[0]


def test_conflicting_repeat_raises(make_ranking, tmp_path):
    scores = np.eye(6, 5)
    np.savez(tmp_path / "a.npz", scores=scores, clip_ids=[*IDS, "c0"], text_ids=IDS)
    with pytest.raises(InputError, match="different predictions, 'c0'"):
        make_ranking("abcde").score_file(tmp_path / "a.npz")


def test_directory_needs_ids_and_one_format(make_ranking, tmp_path):
    for rank, rows in enumerate(np.array_split(np.eye(5), 2)):
        np.save(tmp_path / f"rank{rank}.npy", rows)
    with pytest.raises(InputError, match="needs ids, because the row order of several files"):
        make_ranking("abcde").score_file(tmp_path)
    (tmp_path / "job.log").touch()
    with pytest.raises(InputError, match=r"job\.log.*one format"):
        make_ranking("abcde").score_file(tmp_path)


def test_retried_request_replaces_null(make_captioning, tmp_path):
    lines = [{"a": None}, {"b": "y"}, {"a": "x"}, {"b": "y"}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert make_captioning({"a": "cut", "b": "stir"}).read(path)[1] == ["x", "y"]


def test_assumptions_are_noted_until_confirmed(make_ranking, tmp_path):
    benchmark, scores = make_ranking("abcde"), CLIPS @ TEXTS.T
    np.save(path := tmp_path / "a.npy", scores)
    note = benchmark.score_file(path).results.note[0]
    assert "square" in note and "order of the annotations" in note
    columns = dict(re.findall(r"--column (\w+)=(\w*)", note))
    assert columns["rows"] == "clip" and benchmark.read(path, columns=columns)[2] == []
    np.testing.assert_array_equal(benchmark.read(path, columns={"rows": "text"})[1], scores.T)
    np.savez(path := tmp_path / "a.npz", logits_per_text=scores.T, clip_ids=IDS, text_ids=IDS)
    _, matrix, notes = benchmark.read(path)
    assert np.array_equal(matrix, scores) and not notes


def test_unknown_row_order_requires_ids(make_ranking, tmp_path):
    benchmark = make_ranking("abcde", requires_ids=True)
    np.save(tmp_path / "a.npy", np.eye(5))
    with pytest.raises(InputError, match=r"needs ids.*'clip_ids', 'text_ids'"):
        benchmark.score_file(tmp_path / "a.npy")
    assert benchmark.score_file(benchmark.save(np.eye(5), tmp_path / "b")).results.value[0] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A. no match\nB. no match\nC. matches\nAnswer: C", 2),
        ("A man cuts an onion, so the correct option is (b).", 1),
        ("**Answer:** D because it shows a pan", 3),
        ("The answer is A.", 0),
        ("The answer is A because it fits", 0),
        ("I don't think the answer is A. The answer is E.", 4),
        ("The answer is B. On reflection, my final answer is C.", 2),
        ("Clip A shows a pan.\n\nB", 1),
        ("It has to be \\boxed{D}", 3),
        ("Between A and C, <answer>C</answer>", 2),
        ("USER: A or B? Answer: A or B. ASSISTANT: B</s>", 1),
        ("Option C is correct.", 2),
        ("C. cuts the onion", 2),
        ('{"answer": "B"}', 1),
        ("The answer is A or B.", UNANSWERED),
        ("The answer is B. The answer is C.", UNANSWERED),
        ("The answer is not A.", UNANSWERED),
        ("The answer is a man who cuts", UNANSWERED),
        ("A. shows a pan\nB. shows a pot", UNANSWERED),
        ("A. This clip does not match", UNANSWERED),
        ("A man cuts it", UNANSWERED),
        ("F", UNANSWERED),
    ],
)
def test_parse_choices_takes_only_unambiguous_statements(text, expected):
    assert parse_choices([text, "A", "B"], "xyz", 5)[0] == expected
