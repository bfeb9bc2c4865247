"""Each exercise accepts a correct answer, and explains plausible incorrect ones."""

from difflib import SequenceMatcher

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch

from egokit import losses
from egokit.lessons import exercises
from egokit.lessons.exercises import EXERCISES
from egokit.utils import storage


def compute_precisions(ranked, first_rank=1):
    return ranked.cumsum() / np.maximum(np.arange(len(ranked)) + first_rank, 1)


def compute_f_score(common, prediction, reference, beta=1.2):
    return (1 + beta**2) * common / (len(prediction) + beta**2 * len(reference))


def get_lcs_length(a, b):
    if not a or not b:
        return 0
    return (
        1 + get_lcs_length(a[1:], b[1:])
        if a[0] == b[0]
        else max(get_lcs_length(a[1:], b), get_lcs_length(a, b[1:]))
    )


def get_shared(a, b, column):
    return set(getattr(a, column)) & set(getattr(b, column))


def compute_softmax(logits, axis=1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def format_study(table, features, view="ego", kind="captioning", name="my_captions", clips="a"):
    return (
        f"clips:\n  a:\n    table: {table}\n    features: {features}\n    view: {view}\n"
        f"benchmarks:\n  {name}:\n    kind: {kind}\n    clips: {clips}\n"
    )


def select_texts(similarities, texts):
    return np.array(texts)[similarities.argmax(1)]


def compute_violations(video, text):
    return 0.2 + video @ text.T - (video * text).sum(1, keepdim=True)


def compute_norms(vectors):
    return np.linalg.norm(vectors, axis=1)


# A correct answer that differs from the reference solution, and then incorrect ones.
ANSWERS = {
    "compute_average_precision": [
        lambda r: np.mean([r[: n + 1].mean() for n in range(len(r)) if r[n] == 1]),
        lambda r: compute_precisions(r == 1)[r == 1].mean(),
        lambda r: compute_precisions(r)[r > 0].mean(),
        lambda r: compute_precisions(r)[r == 1].sum(),
        lambda r: compute_precisions(r)[r == 1].sum() / r.sum(),
        lambda r: compute_precisions(r, 0)[r == 1].mean(),
        lambda r: compute_precisions(r)[r == 1][0],
    ],
    "expected_recall": [
        lambda k, above, others: np.mean(above + 1 + np.arange(others + 1) <= k),
        lambda k, above, others: min((k - above) / (1 + others), 1),
        lambda k, above, others: max((k - above) / (1 + others), 0),
        lambda k, above, others: np.clip((k - above) / others, 0, 1),
        lambda k, above, others: min(k / (1 + above + others), 1),
        lambda k, above, others: float(above + 1 + others / 2 <= k),
    ],
    "compute_rouge_l": [
        lambda p, r: compute_f_score(get_lcs_length(p, r), p, r),
        lambda p, r: compute_f_score(get_lcs_length(p, r), p, r, beta=1),
        lambda p, r: compute_f_score(get_lcs_length(p, r), r, p),
        lambda p, r: compute_f_score(len(set(p) & set(r)), p, r),
        lambda p, r: compute_f_score(SequenceMatcher(None, p, r).find_longest_match().size, p, r),
        lambda p, r: (
            compute_f_score(get_lcs_length(p, r), p, r)
            * get_lcs_length(p, r)
            / get_lcs_length(p, r)
        ),
    ],
    "compute_max_cider": [
        lambda words: 10 * np.mean([words >= n for n in (1, 2, 3, 4)]),
        lambda words: 10,
        lambda words: 2.5 * words,
        lambda words: min(words, 4) / 4,
        lambda words: 10 * (words >= 4),
    ],
    "is_positive": [
        lambda a, b: a.pair == b.pair or (get_shared(a, b, "verbs") and get_shared(a, b, "nouns")),
        lambda a, b: get_shared(a, b, "verbs") and get_shared(a, b, "nouns"),
        lambda a, b: a.pair == b.pair,
        lambda a, b: a.pair == b.pair or get_shared(a, b, "verbs") or get_shared(a, b, "nouns"),
        lambda a, b: a.pair == b.pair or (a.verbs == b.verbs and a.nouns == b.nouns),
        lambda a, b: a.pair == b.pair or get_shared(a, b, "nouns"),
    ],
    "compute_one_way_loss": [
        lambda logits, mask: -np.log(compute_softmax(logits).sum(1, where=mask)).mean(),
        lambda logits, mask: -np.log(compute_softmax(logits)[mask]).mean(),
        lambda logits, mask: -np.log(compute_softmax(logits).sum(1, where=mask)).sum(),
        lambda logits, mask: -np.log(compute_softmax(logits, 0).sum(1, where=mask)).mean(),
        lambda logits, mask: -np.log(compute_softmax(logits).sum(1, where=mask).mean()),
        lambda logits, mask: -np.log2(compute_softmax(logits).sum(1, where=mask)).mean(),
    ],
    "split_clips": [
        lambda c: [c[c.video_id == c.video_id.max()], c[c.video_id != c.video_id.max()]],
        lambda c: (c[:3], c[3:]),
        lambda c: (c[:-1], c[-1:]),
        lambda c: (c[::2], c[1::2]),
        lambda c: (c, c[:0]),
        lambda c: (c[c.video_id == "a"][:1], c[c.video_id != "a"]),
        lambda c: c,
    ],
    "compute_leaked_fraction": [
        lambda reported, retrieved, oracle: np.interp(reported, [retrieved, oracle], [0, 1]),
        lambda reported, retrieved, oracle: reported / oracle,
        lambda reported, retrieved, oracle: (reported - retrieved) / oracle,
        lambda reported, retrieved, oracle: (oracle - reported) / (oracle - retrieved),
        lambda reported, retrieved, oracle: 100 * (reported - retrieved) / (oracle - retrieved),
    ],
    "make_study_file": [
        format_study,
        lambda *files: format_study(*files, kind="ranking"),
        lambda *files: format_study(*files, kind="captions"),
        lambda *files: format_study(*files, name="my_retrieval"),
        lambda *files: format_study(*files, view="exo"),
        lambda *files: format_study(*files, clips="b"),
        lambda *files: format_study("clips.csv", "features.npy"),
    ],
    "select_captions": [
        lambda c, v, texts: select_texts(
            c @ v.T / np.outer(compute_norms(c), compute_norms(v)), texts
        ),
        lambda c, v, texts: select_texts(c @ v.T, texts),
        lambda c, v, texts: select_texts(-np.linalg.norm(c[:, None] - v, axis=2), texts),
        lambda c, v, texts: select_texts(-c @ v.T / compute_norms(v), texts),
        lambda c, v, texts: (c @ v.T / compute_norms(v)).argmax(1),
    ],
    "compute_hinge_loss": [
        lambda v, t, mask, _: (compute_violations(v, t).relu() * ~mask).sum(1).mean(),
        lambda v, t, mask, _: (compute_violations(v, t) * ~mask).sum(1).mean(),
        lambda v, t, mask, _: (compute_violations(v, t).relu() * ~mask).mean(),
        lambda v, t, mask, _: compute_violations(v, t).relu().fill_diagonal_(0).sum(1).mean(),
        lambda v, t, mask, _: (compute_violations(t, v).relu() * ~mask).sum(1).mean(),
    ],
    "select_distinct_videos": [
        lambda q, e, c, k: c.drop_duplicates("video_id").index[:k],
        lambda q, e, c, k: range(k),
        lambda q, e, c, k: c.drop_duplicates("video_id").index,
        lambda q, e, c, k: np.unique(c.video_id, return_index=True)[1][:k],
    ],
}


def get_feedback(name, function, capsys):
    def answer(*arguments):
        return function(*arguments)

    answer.__name__ = name
    exercises.check(answer)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", EXERCISES)
def test_check_accepts_correct_and_rejects_incorrect_answers(name, capsys):
    correct, *incorrect = ANSWERS[name]
    assert get_feedback(name, correct, capsys) == "Right.\n"
    assert get_feedback(name, EXERCISES[name].solution, capsys) == "Right.\n"
    assert len(incorrect) >= 3
    for index, answer in enumerate(incorrect):
        assert get_feedback(name, answer, capsys).startswith(f"Not yet. Take {name}("), index


def test_check_prints_failing_case_and_hint(capsys):
    assert get_feedback("expected_recall", ANSWERS["expected_recall"][1], capsys) == (
        "Not yet. Take expected_recall(5, 9, 1).\n"
        "It returned -2, expected 0.\n"
        "A probability is never below 0.\n"
    )


def test_check_accepts_item_access_on_clips(capsys):
    def answer(a, b):
        overlaps = [set(a[name]) & set(b[name]) for name in ("verbs", "nouns")]
        return a["pair"] == b["pair"] or all(overlaps)

    assert get_feedback("is_positive", answer, capsys) == "Right.\n"


def test_check_omits_hint_after_exception(capsys):
    output = get_feedback("expected_recall", lambda *_: 1 / 0, capsys)
    assert output.endswith("It raised ZeroDivisionError: division by zero\n")


def test_lessons_contain_each_exercise_unsolved(capsys):
    names = []
    for path in sorted(storage.get_package_data("notebooks").glob("lessons/*.ipynb")):
        for cell in nbformat.read(path, 4).cells:
            if "exercise" not in cell.metadata.get("tags", ()):
                continue
            namespace = {"exercises": exercises}
            exec(cell.source, namespace)
            assert capsys.readouterr().out.endswith("Write it, and run this again.\n")
            exec(cell.source.replace("# exercises.solution", "exercises.solution"), namespace)
            *_, name = namespace
            assert f"def {name}(" in capsys.readouterr().out
            exercises.check(namespace[name])
            assert "returns nothing yet" in capsys.readouterr().out
            names.append(name)
    assert names == list(EXERCISES)


def test_solutions_agree_with_package(demo):
    rng = np.random.default_rng(0)
    task = demo.benchmark("ek100_mir")
    matrix = rng.random((len(task), len(task.candidates)))
    ranked = np.take_along_axis(task.relevance.dense(), np.argsort(-matrix), 1)
    actual = list(map(exercises.compute_average_precision, ranked))
    assert actual == pytest.approx(task.score(matrix).items.mAP[: len(task)].tolist(), abs=1e-5)

    task = demo.benchmark("ego4d_cooking")
    items = task.score(task.items.references.str[0].tolist()[::-1]).items
    actual = list(map(exercises.compute_rouge_l, items.answer.str.split(), items.truth.str.split()))
    assert actual == pytest.approx(items["ROUGE-L"].tolist())

    batch = [
        exercises.make_clip(tuple(rng.choice(3, 2)), tuple(rng.choice(5, 1)), n // 2)
        for n in range(12)
    ]
    table = pd.DataFrame(batch)
    mask = losses.positives("EgoExoNCE", table.verbs, table.nouns, table.pair.to_numpy())
    assert mask.tolist() == [[exercises.is_positive(a, b) for b in batch] for a in batch]
    video, text = torch.nn.functional.normalize(torch.tensor(rng.normal(size=(2, 12, 4))), dim=2)
    logits = (video @ text.T / 0.1).numpy()
    both = exercises.compute_one_way_loss(logits, mask.numpy()) + exercises.compute_one_way_loss(
        logits.T, mask.numpy().T
    )
    assert both == pytest.approx(losses.contrastive(video, text, mask, 0.1).item(), rel=1e-4)
