import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import egokit
from egokit.benchmarks.matching import Embeddings
from egokit.models.baselines.linear import one_part_only
from egokit.utils.errors import InputError

RNG = np.random.default_rng(0)


def get_values(scores):
    return scores.results.set_index(["subset", "metric"]).value


def test_constant_matrix_scores_exactly_chance(make_ranking):
    actual = get_values(make_ranking(list("abcdefghijklmnopqrst")).score(np.zeros((20, 20))))
    assert actual["v2t"].tolist() == pytest.approx([0.05, 0.25, 0.5, 0.8 / 3, 10.5, 10.5])


def test_scores_ignore_row_and_column_order(demo):
    benchmark = demo.benchmark("ek100_mir")
    scores = RNG.integers(3, size=(len(benchmark), len(benchmark.candidates))).astype(np.float16)
    rows, columns = (RNG.permutation(size) for size in scores.shape)
    shuffled = replace(
        benchmark,
        queries=benchmark.queries.iloc[rows].reset_index(drop=True),
        candidates=benchmark.candidates.iloc[columns].reset_index(drop=True),
    )
    actual, expected = shuffled.score(scores[rows][:, columns]), benchmark.score(scores)
    np.testing.assert_allclose(actual.draws, expected.draws, atol=1e-5)


def test_equal_sentences_tie(make_ranking):
    vectors = RNG.normal(size=(37, 301))
    vectors[-1] = vectors[0]
    scores = make_ranking([*map(str, range(36)), "0"]).score(Embeddings(vectors, vectors))
    assert get_values(scores)["v2t", "R@1"] == pytest.approx(36 / 37)
    assert set(scores.results.n) == {37}


def test_invalid_scores_error_names_position(demo, make_ranking):
    benchmark = demo.benchmark("ek100_mir")
    scores = np.zeros(shape := (len(benchmark), len(benchmark.candidates)))
    with pytest.raises(InputError, match=rf"\({shape[1]}, 400\).*\(400, {shape[1]}\).*Transpose"):
        benchmark.score(scores.T)
    with pytest.raises(InputError, match=r"shape \(399, "):
        benchmark.score(scores[1:])
    scores[300, 2] = scores[301, 0] = np.inf
    with pytest.raises(InputError, match=f"{benchmark.queries.clip_id[300]}.*row 300, column 2"):
        benchmark.score(scores)
    with pytest.raises(InputError, match="text 'c1' has NaN"):
        make_ranking(["a", "b"]).score(Embeddings(np.eye(2), np.array([[1, 0], [np.nan, 0]])))


def test_query_without_relevant_candidate_is_counted_in_note(make_ranking):
    benchmark = make_ranking(["a", "b", "c"])
    fewer = replace(benchmark, candidates=benchmark.candidates.head(2))
    first = fewer.score(np.eye(3, 2)).results.iloc[0]
    assert (first.value, first.n) == (1, 2) and "1 v2t queries with nothing relevant" in first.note


def test_embeddings_are_aligned_by_id(tmp_path, make_ranking):
    benchmark, vectors = make_ranking(list("abcd")), RNG.normal(size=(2, 4, 3))
    expected = benchmark.score(Embeddings(*vectors)).results
    stored = {
        "clip_ids": ["c3", "c2", "c1", "c0"],
        "clip_embeddings": torch.tensor(vectors[0, ::-1].copy()),
        "text_ids": ["c0", "c1", "c2", "c3"],
        "text_embeddings": torch.tensor(vectors[1]),
    }
    torch.save(stored, tmp_path / "e.pt")
    for path in (tmp_path / "e.pt", benchmark.save(Embeddings(*vectors), tmp_path / "saved")):
        pd.testing.assert_frame_equal(
            benchmark.score_file(path).results.drop(columns="file"), expected
        )
    torch.save(
        stored | {"clip_ids": ["c3", "c2", "c1"], "clip_embeddings": torch.eye(3)},
        tmp_path / "e.pt",
    )
    with pytest.raises(InputError, match="lacks 'c0'"):
        benchmark.score_file(tmp_path / "e.pt")
    assert (
        "partial:3/4" in benchmark.score_file(tmp_path / "e.pt", partial=True).results.signature[0]
    )


def test_ranked_lists_tie_unlisted_candidates(tmp_path, make_ranking):
    lists = {"c0": ["c0"], "c1": ["c0", "c1"], "c2": ["c0"], "c3": ["c1", "c2", "c0", "c3"]}
    (tmp_path / "r.json").write_text(json.dumps(lists))
    rows = [f"{q},{c},{n}\n" for q, ranked in lists.items() for n, c in enumerate(ranked)]
    (tmp_path / "r.csv").write_text("query_id,candidate_id,rank\n" + "".join(rows[::-1]))
    for name in ("r.json", "r.csv"):
        assert make_ranking(list("abcd")).score_file(tmp_path / name).items["rank"].tolist() == [
            1,
            2,
            3,
            4,
        ]
    (tmp_path / "r.json").write_text(json.dumps(lists | {"c1": ["c1", "c1"]}))
    with pytest.raises(InputError, match="repeats 'c1'"):
        make_ranking(list("abcd")).score_file(tmp_path / "r.json")


def test_choices_score_equally_in_every_format(demo, tmp_path):
    benchmark = demo.benchmark("egomcq")
    questions = benchmark.queries
    choices = questions.answer.where(questions.subset == "inter", (questions.answer + 1) % 5)
    np.save(tmp_path / "c.npy", choices)
    np.save(tmp_path / "m.npy", np.eye(5)[choices])
    (tmp_path / "c.json").write_text(choices[::-1].to_json())
    (tmp_path / "l.json").write_text(choices.to_json(orient="values"))
    choices.to_csv(tmp_path / "c.txt", index=False, header=False)
    choices.rename("Choice").to_csv(tmp_path / "c.csv", index_label="ID", sep=";")
    for path in tmp_path.iterdir():
        assert get_values(benchmark.score_file(path)).to_dict() == {
            ("inter", "accuracy"): 1,
            ("intra", "accuracy"): 0,
        }
    with pytest.raises(InputError, match="count from 0 to 4"):
        benchmark.score(choices.to_numpy() + 1)


def test_egomcq_subsets_follow_question_type(demo, tmp_path):
    stored = json.loads(demo.root.find("egomcq.json").read_text())
    intra = [question for question in stored.values() if question["types"] == 2]
    (tmp_path / "egomcq.json").write_text(json.dumps(dict(enumerate(intra))))
    results = egokit.load_benchmark("egomcq", tmp_path).score(np.zeros((len(intra), 5))).results
    assert results.subset.tolist() == ["intra"] and results.value[0] == pytest.approx(0.2)
    assert (
        "split:unofficial" in results.signature[0] and "Not the official split" in results.note[0]
    )
    del intra[3]["choices"]["2"]["clip_end"]
    (tmp_path / "egomcq.json").write_text(json.dumps(dict(enumerate(intra))))
    with pytest.raises(InputError, match=r"item '3'.*'clip_end'"):
        egokit.load_benchmark("egomcq", tmp_path)


@pytest.mark.slow
def test_ek100_gives_published_chance_and_oracle_scores(shared):
    benchmark = egokit.load_benchmark("ek100_mir", shared / "ek100")
    chance = benchmark.score(RNG.random((9668, 3842), np.float32)).results
    assert chance.value[:4].tolist() == pytest.approx([0.057, 0.108, 0.056, 0.109], abs=0.002)
    assert benchmark.official and not chance.note.any()
    for part, expected in (("verbs", [0.544, 0.816]), ("nouns", [0.722, 0.403])):
        actual = get_values(benchmark.score(one_part_only(*benchmark.tables, part)))["mean"]
        assert actual.tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.slow
def test_scoring_does_not_import_torch(demo, tmp_path):
    torch.save(torch.eye(60), tmp_path / "s.pt")
    code = (
        "import egokit, sys; assert 'pandas' not in sys.modules;"
        "print(egokit.score('charades_ego', *sys.argv[1:]).results.value[0]);"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "s.pt", demo.root.path]
    assert subprocess.check_output(command, text=True).split() == ["1.0", "False"]


def test_partial_official_split_is_not_unofficial(shared):
    complete = egokit.load_benchmark("ek100_mir", shared / "ek100")
    part = complete.keep(set(complete.clips.clip_id[:50]))
    first = part.score(np.zeros((50, len(part.candidates)))).results.iloc[0]
    assert "Only 50 of 9,668 items" in first.note and "official" not in first.note
    assert "|partial:50/9668" in first.signature and "unofficial" not in first.signature


def test_validation_split_is_in_signature_and_note(make_ranking):
    first = make_ranking("abc", split="val").score(np.eye(3)).results.iloc[0]
    assert "|split:val|" in first.signature and "val split" in first.note


def test_truncated_lists_give_no_mean_rank(make_ranking):
    benchmark = make_ranking("abcde")
    lists = {f"c{n}": [f"c{n}"] for n in range(5)}
    assert get_values(benchmark.score(lists))["v2t", "mean rank"] == 1
    scores = benchmark.score(lists | {"c0": ["c1"]})
    actual = get_values(scores)["v2t"]
    assert np.isnan(actual["mean rank"]) and (actual["R@1"], actual["median rank"]) == (0.8, 1)
    assert "truncated" in scores.results.note[0] and scores.items.top_ids[0] == ["c1"]
    assert np.isnan(get_values(benchmark.score({x: ["c0"] for x in lists}))["v2t", "median rank"])


def test_partial_applies_to_matrices_and_choices_in_memory(demo, make_ranking):
    table = pd.DataFrame(np.eye(2), ["c2", "c0"], ["c2", "c0"])
    with pytest.raises(InputError, match=r"lacks 'c1'.*--partial"):
        egokit.score(make_ranking("abc"), table)
    first = egokit.score(make_ranking("abc"), table, partial=True).results.iloc[0]
    assert first.value == 1 and "partial:2/3" in first.signature
    questions = demo.benchmark("egomcq")
    choices = dict.fromkeys(questions.queries.question_id[:7], "B")
    assert egokit.score(questions, choices, partial=True).results.n.sum() == 7


def test_items_hold_truth_top_candidates_and_ties(demo):
    benchmark = demo.benchmark("charades_ego")
    ego, exo = benchmark.tables
    scores = np.zeros((len(ego), len(exo)))
    scores[0, [4, 2]] = [2, 1]
    items = benchmark.score(scores).items.query("subset == 'ego2exo'")
    assert items.truth_id.tolist() == exo.clip_id.tolist() == items.truth.tolist()
    pd.testing.assert_frame_equal(
        items[["video_id", "start", "end"]], ego[["video_id", "start", "end"]]
    )
    assert (
        items.top_ids[0][:2] == exo.clip_id[[4, 2]].tolist()
        and items.answer_id[0] == exo.clip_id[4]
    )
    assert items.loc[1, ["answer", "answer_id", "top_ids"]].tolist() == [
        f"({len(exo)} candidates tie)",
        "",
        [],
    ]


def test_slices_average_their_queries_and_have_intervals(demo):
    benchmark = demo.benchmark("ek100_mir")
    matrix = RNG.random((len(benchmark), len(benchmark.candidates)))
    scores = benchmark.score(matrix, by="Verb")
    rows = scores.results.query("metric == 'nDCG' and subset.str.startswith('t2v, verb=')")
    expected = scores.items.query("subset == 't2v'").groupby("verb").nDCG.mean()
    assert rows.value.tolist() == pytest.approx(expected.tolist())
    assert (rows.ci_low < rows.value)[rows.n > 1].all() and rows.signature.str.contains(
        "slice:"
    ).all()
    with pytest.raises(InputError, match="Did you mean 'verb'"):
        benchmark.score(matrix, by="verp")
