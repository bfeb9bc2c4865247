import json
import sys

import faiss
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egokit.retrieval import faiss_index, search
from egokit.retrieval.index import Index
from egokit.utils.errors import InputError

RNG = np.random.default_rng(0)
BANK, QUERIES = (RNG.normal(size=(n, 16)).astype(np.float32) for n in (3000, 30))
CLIPS = pd.DataFrame(
    {"clip_id": [f"c{n}" for n in range(3000)], "video_id": [f"v{n // 100}" for n in range(3000)]}
)
FACTORIES = [
    "exact",
    "Flat",
    "IVF16,Flat",
    "IVF16,SQ8",
    "HNSW8",
    faiss_index.get_approximate_factory(3000),
]


def make_clustered_vectors(count, dim, cluster_count):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((cluster_count, dim), np.float32)
    vectors = rng.standard_normal((count, dim), np.float32)
    vectors += centres[rng.integers(cluster_count, size=count)]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("k", [1, 5, 700, 5000])
def test_top_k_equals_a_full_sort(monkeypatch, tmp_path, k, screen):
    monkeypatch.setattr(search, "CPU_TILE_SHAPE", (7, 512))
    np.save(tmp_path / "bank.npy", BANK.astype(np.float16))
    bank = np.load(tmp_path / "bank.npy", mmap_mode="r")
    scores = QUERIES @ bank.astype(np.float32).T
    hits = search.search_top_k(QUERIES, bank, k, screen=screen)
    assert hits.score.to_numpy() == pytest.approx(-np.sort(-scores)[:, :k].ravel(), abs=1e-4)
    assert hits.score.to_numpy() == pytest.approx(scores[hits["query"], hits.row], abs=1e-4)
    assert not hits.duplicated(["query", "row"]).any()


@given(st.integers(0, 999), st.sampled_from([1e-3, 1, 1e3]), st.integers(1, 20))
def test_screening_finds_neighbours_that_bfloat16_cannot_tell_apart(seed, length, k):
    rng = np.random.default_rng(seed)
    bank = BANK * length
    near_duplicates = rng.choice(len(bank), 40, replace=False)
    bank[near_duplicates] = (
        3 * length * QUERIES[0] * rng.uniform(1, 1.002, (40, 16)).astype(np.float32)
    )
    groups = rng.integers(5, size=len(QUERIES)), rng.integers(5, size=len(bank))
    scores = np.where(groups[0][:, None] == groups[1], -np.inf, QUERIES @ bank.T)
    hits = search.search_top_k(QUERIES, bank, k, groups, screen=True)
    expected = -np.sort(-scores)[:, :k].ravel()
    assert scores[hits["query"], hits.row] == pytest.approx(expected, rel=2e-6)


def test_the_default_index_probes_enough_lists_for_its_data():
    probes = []
    for clusters in (40, 8000):
        queries, bank = np.split(make_clustered_vectors(8100, 32, clusters), [100])
        clips = pd.DataFrame({"video_id": range(len(bank))})
        index = Index.build(bank, clips, "m", "IVF128,Flat")
        assert (
            search.compute_search_recall(
                index.search(queries, "m"), search.search_top_k(queries, bank, 16)
            )
            > 0.93
        )
        probes.append(index.stored.native.nprobe)
    assert probes[0] < probes[1] < 128


@pytest.mark.parametrize("factory", FACTORIES)
def test_k_above_bank_size_returns_all_clips_of_other_videos(factory):
    index = Index.build(BANK, CLIPS, "m", factory)
    hits = index.search(QUERIES[:2], "m", 9999, videos=["v29", "elsewhere"])
    assert sorted(hits.row[hits["query"] == 0]) == list(range(2900))
    assert sorted(hits.row[hits["query"] == 1]) == list(range(3000))
    neighbours = index.search(BANK[:3], "m", 4, videos=["v0"] * 3)
    assert len(neighbours) == 12 and "v0" not in set(neighbours.video_id)


@pytest.mark.parametrize("factory", FACTORIES)
def test_save_and_load_keep_clips_and_model(tmp_path, factory):
    Index.build(BANK[:10], CLIPS[:10], "old").save(tmp_path)
    index = Index.build(BANK, CLIPS, "m", factory)
    index.save(tmp_path)
    loaded = Index.load(tmp_path, "m")
    pd.testing.assert_frame_equal(loaded.search(QUERIES, "m"), index.search(QUERIES, "m"))
    assert len(list(tmp_path.glob("parts-*"))) == 1
    for invalid_call in (
        lambda: Index.load(tmp_path, "other"),
        lambda: loaded.search(QUERIES, "other"),
    ):
        with pytest.raises(InputError, match="built with m, not other"):
            invalid_call()
    (tmp_path / "index.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Index.load(tmp_path)


def test_save_keeps_foreign_files(tmp_path):
    index = Index.build(BANK, CLIPS, "m")
    (tmp_path / "index.json").write_text('{"pages": 3}')
    with pytest.raises(InputError, match="not written by egokit"):
        index.save(tmp_path)
    assert (tmp_path / "index.json").rename(tmp_path / "mine").read_text() == '{"pages": 3}'
    index.save(tmp_path)
    (notes := next(tmp_path.glob("parts-*")) / "notes.txt").write_text("mine")
    index.save(tmp_path)
    assert list(notes.parent.iterdir()) == [notes]


def test_default_gpu_factory_loads_on_cpu(monkeypatch, tmp_path):
    queries, bank = np.split(make_clustered_vectors(8200, 64, 100), [200])
    with monkeypatch.context() as gpu_patch:
        gpu_patch.setattr(faiss_index, "can_use_faiss_gpu", lambda: True)
        gpu_patch.setattr("egokit.retrieval.index.MAX_EXACT_CLIPS", 1000)
        Index.build(bank, pd.DataFrame({"video_id": range(len(bank))}), "m").save(tmp_path)
    index = Index.load(tmp_path)
    assert isinstance(index.stored.native, faiss.IndexIVFScalarQuantizer)
    assert index.stored.native.sq.qtype == faiss.ScalarQuantizer.QT_8bit
    assert (
        search.compute_search_recall(
            index.search(queries, "m"), search.search_top_k(queries, bank, 16)
        )
        >= 0.95
    )


def test_recall_rises_to_one_with_the_lists_probed():
    index, exact, recalls = (
        Index.build(BANK, CLIPS, "m", "IVF16,Flat"),
        search.search_top_k(QUERIES, BANK, 16),
        [],
    )
    for probes in (1, 4, 16):
        index.tune(f"nprobe={probes}")
        recalls.append(search.compute_search_recall(index.search(QUERIES, "m"), exact))
    assert recalls[0] < recalls[1] < recalls[2] == 1


def test_invalid_vectors_and_factory_raise_input_error():
    invalid_bank = BANK.copy()
    invalid_bank[77, 3] = np.nan
    with pytest.raises(InputError, match="bank vector 77 has NaN"):
        search.search_top_k(QUERIES, invalid_bank, 3)
    with pytest.raises(InputError, match=r"shape \(30, 8\), not \(n, 16\)"):
        search.search_top_k(QUERIES[:, :8], BANK, 3)
    with pytest.raises(InputError, match="cannot build 'Nonsense'"):
        Index.build(BANK, CLIPS, "m", "Nonsense")


def test_search_uses_cpu_when_faiss_gpu_trial_aborts(monkeypatch, caplog):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(
        faiss_index, "GPU_TRIAL", "import os; os.write(2, b'no kernel image'); os.abort()"
    )
    monkeypatch.setattr(faiss_index, "can_use_faiss_gpu", faiss_index.can_use_faiss_gpu.__wrapped__)
    assert len(Index.build(BANK, CLIPS, "m", "Flat").search(QUERIES, "m", 2)) == 60
    assert "uses the CPU: no kernel image" in caplog.text


def test_faiss_gpu_is_never_asked_for_more_than_512_hits():
    class GpuIndex:
        def search(self, queries, k):
            depths.append(k)
            return index.stored.native.search(queries, k)

    clips = pd.DataFrame({"video_id": np.where(BANK @ QUERIES[0] > 2, "large", "other")})
    assert (clips.video_id == "large").sum() > 600
    index, depths = Index.build(BANK, clips, "m", "Flat"), []
    index.stored.gpu_copy = GpuIndex()
    assert [len(index.search(QUERIES[:1], "m", k)) for k in (512, 513)] == [512, 513]
    hits = index.search(QUERIES, "m", 16, videos=["large"] * 30)
    expected = Index.build(BANK, clips, "m").search(QUERIES, "m", 16, videos=["large"] * 30)
    assert hits.row.tolist() == expected.row.tolist()
    assert depths == [512, 512]


def test_load_succeeds_when_a_save_replaces_the_index_meanwhile(tmp_path, monkeypatch):
    Index.build(BANK[:10], CLIPS[:10], "m").save(tmp_path)

    def read_after_concurrent_save(path):
        monkeypatch.undo()
        Index.build(BANK[:20], CLIPS[:20], "m").save(tmp_path)
        return pd.read_parquet(path)

    monkeypatch.setattr(pd, "read_parquet", read_after_concurrent_save)
    assert len(Index.load(tmp_path).clips) == 20


def test_only_approximate_index_requires_faiss(monkeypatch, tmp_path):
    Index.build(BANK, CLIPS, "m", "Flat").save(tmp_path)
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert len(Index.build(BANK, CLIPS, "m").search(QUERIES, "m", 2)) == 60
    for invalid_call in (
        lambda: Index.load(tmp_path),
        lambda: Index.build(BANK, CLIPS, "m", "Flat"),
    ):
        with pytest.raises(InputError, match="pip install faiss-cpu"):
            invalid_call()
