from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.retrieval.selection import MaximalMarginalRelevance, ReferenceSelector
from egokit.utils.errors import InputError

QUERIES = pd.DataFrame({"clip_id": ["q0", "q1"], "video_id": "v", "view": "ego", "text": "secret"})


def make_selector(source, k=2, bank_embeddings=None, **options):
    if bank_embeddings is None:
        bank_embeddings = [[0.9, 0.1, 0.4], [0.89, 0.1, 0.4], [0.8, 0.2, -0.5], [0, 1, 0]]
    bank_embeddings = np.array(bank_embeddings, np.float32)
    clip_ids = [f"b{row}" for row in range(len(bank_embeddings))]
    bank = ClipSet(pd.DataFrame({"clip_id": clip_ids, "text": clip_ids}), Features(""))
    query_embeddings = dict(zip(QUERIES.clip_id, np.eye(3, dtype=np.float32), strict=False))
    retriever = SimpleNamespace(
        embed_queries=lambda clips: np.stack([query_embeddings[name] for name in clips.clip_id]),
        embed_bank=lambda bank, video_weight: bank_embeddings,
    )
    return ReferenceSelector(QUERIES, bank, source, k, retriever, **options)


def make_rule(select):
    return SimpleNamespace(select_references=select)


def select_texts(*arguments, **options):
    return make_selector(*arguments, **options).references(QUERIES).texts()


@pytest.mark.parametrize("k", [1, 4, 10])
def test_first_k_plugin_equals_retrieved_with_tied_scores(k):
    tied_embeddings = np.random.default_rng(0).integers(3, size=(3000, 3))
    first_k = make_rule(lambda query, embeddings, candidates, k: range(k))
    assert select_texts(first_k, k, tied_embeddings) == select_texts(
        "retrieved", k, tied_embeddings
    )


def test_plugin_receives_ranked_candidates_and_no_ground_truth():
    calls = []
    rule = make_rule(lambda *arguments: calls.append(arguments) or np.array([2, 0]))
    assert select_texts(rule, candidate_count=3)[0] == ["b2", "b0"]
    query_embedding, candidate_embeddings, candidates, k = calls[0]
    assert (candidates.clip_id.tolist(), k) == (["b0", "b1", "b2"], 2)
    assert candidates.index.tolist() == [0, 1, 2]
    np.testing.assert_allclose(candidates.score, candidate_embeddings @ query_embedding)
    assert "secret" not in str(calls)


def test_plugin_may_select_no_references():
    assert select_texts(make_rule(lambda *_: [])) == [[], []]


@pytest.mark.parametrize("result", [[0, 0], [4], [-1], [0, 1, 2], [0.0], [True], ["b0"], None, 1])
def test_plugin_with_invalid_indices_is_rejected(result):
    with pytest.raises(InputError, match="at most 2 distinct integers from 0 to 3"):
        select_texts(make_rule(lambda *_: result))


def test_maximal_marginal_relevance_skips_near_duplicate():
    assert select_texts("retrieved")[0] == ["b0", "b1"]
    assert select_texts(MaximalMarginalRelevance(0.5))[0] == ["b0", "b2"]
    assert select_texts(MaximalMarginalRelevance(0), 3)[0] == select_texts("retrieved", 3)[0]
    assert len(select_texts(MaximalMarginalRelevance(), 9)[0]) == 4
    with pytest.raises(InputError, match="from 0 to 1"):
        MaximalMarginalRelevance(2)


def test_random_references_do_not_depend_on_batch():
    selector = make_selector("random")
    assert selector.references(QUERIES.tail(1)).texts() == selector.references(QUERIES).texts()[1:]


def test_id_file_gives_first_k_rows_of_each_clip(tmp_path):
    (path := tmp_path / "ids.csv").write_text("clip_id,reference_id\nq1,b3\nq0,b2\nq1,b0\nq1,b1\n")
    assert select_texts(path) == [["b2"], ["b3", "b0"]]


def test_id_file_requires_known_ids_and_every_clip(tmp_path):
    (path := tmp_path / "ids.csv").write_text("clip_id,reference_id\nq0,b9\nq1,b0\n")
    with pytest.raises(InputError, match="has no clips 'b9'"):
        select_texts(path)
    path.write_text("clip_id,reference_id\nq0,b1\n")
    with pytest.raises(InputError, match=r"no row for 'q1'.*empty `reference_id`"):
        select_texts(path)
    path.write_text("clip_id,reference_id\nq0,b1\nq1,\n")
    assert select_texts(path) == [["b1"], []]
