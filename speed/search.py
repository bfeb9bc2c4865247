"""Exact search, approximate search and pair mining."""

import numpy as np
from job import Job, TimedFunction, sample_zipf

QUERIES = 2000


def make_clustered_vectors(
    count: int, feature_dim: int, clusters: int, seed: int = 0
) -> np.ndarray:
    """Return unit vectors to search: Gaussian centres plus noise of equal variance."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((clusters, feature_dim), np.float32)
    vectors = rng.standard_normal((count, feature_dim), np.float32)
    for block in np.array_split(vectors, 1 + count // 50_000):
        block += centres[rng.integers(clusters, size=len(block))]
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return vectors


class Search(Job):
    """The exact top 16 of 200,000 x 768, for 2,000 queries."""

    peer_name = "FAISS IndexFlatIP"

    def prepare(self) -> None:
        count = QUERIES + int(200_000 * self.scale)
        np.save(self.directory / "vectors.npy", make_clustered_vectors(count, 768, 2000))

    def load_peer(self) -> TimedFunction:
        import faiss

        vectors, index = (
            np.load(self.directory / "vectors.npy", mmap_mode="r"),
            faiss.IndexFlatIP(768),
        )
        index.add(vectors[QUERIES:])
        queries = np.array(vectors[:QUERIES])
        return lambda: [column.ravel().tolist() for column in index.search(queries, 16)]

    def load_egokit(self) -> TimedFunction:
        from egokit.retrieval.search import search_top_k

        queries, bank = np.split(np.load(self.directory / "vectors.npy"), [QUERIES])
        return lambda: search_top_k(queries, bank, 16)[["score", "row"]].T.to_numpy().tolist()

    def compare_outputs(self, expected: list, actual: list) -> str:
        """Two neighbours whose scores differ only by rounding may swap."""
        same = np.equal(expected[1], actual[1]).mean()
        return f"scores {super().compare_outputs(expected[0], actual[0])}, {same:.2%} of rows"


class Approximate(Job):
    """The top 16 of 2 million x 768 with the default index, for 1,000 queries."""

    peer_name = "exact search (ours)"
    max_scale = 1.0

    def make_vectors(self) -> np.ndarray:
        return make_clustered_vectors(1000 + int(2_000_000 * self.scale), 768, 2000)

    def prepare(self) -> None:
        import pandas as pd

        from egokit.retrieval.faiss_index import get_approximate_factory
        from egokit.retrieval.index import Index

        np.save(self.directory / "vectors.npy", vectors := self.make_vectors())
        clips = pd.DataFrame({"video_id": np.arange(len(vectors) - 1000)})
        Index.build(vectors[1000:], clips, "m", get_approximate_factory(len(clips))).save(
            self.directory
        )

    def load_peer(self) -> TimedFunction:
        from egokit.retrieval.search import search_top_k

        queries, bank = np.split(np.load(self.directory / "vectors.npy"), [1000])
        return lambda: search_top_k(queries, bank, 16).row.tolist()

    def load_egokit(self) -> TimedFunction:
        from egokit.retrieval.index import Index

        queries = np.array(np.load(self.directory / "vectors.npy", mmap_mode="r")[:1000])
        (index := Index.load(self.directory)).search(queries[:1], "m")
        return lambda: index.search(queries, "m").row.tolist()

    def compare_outputs(self, expected: list, actual: list) -> str:
        exact, approximate = (np.reshape(rows, (-1, 16)) for rows in (expected, actual))
        recall = (exact[:, None] == approximate[:, :, None]).any(2).mean()
        size = next(self.directory.glob("parts-*/index.faiss")).stat().st_size
        share = size / (self.directory / "vectors.npy").stat().st_size
        return f"recall {recall:.3f}, at {share:.0%} of the size"


class ApproximateText(Approximate):
    """The same, on MiniLM's vectors of the distinct captions of EK100 and YouCook2."""

    def make_vectors(self) -> np.ndarray:
        import pandas as pd

        from egokit.datasets.manifests import open_data_root
        from egokit.datasets.youcook2 import read_steps
        from egokit.models.embedding import l2_normalize
        from egokit.models.encoders import frozen_vectors

        root = open_data_root(self.data)
        narrations = pd.read_csv(root.find("EPIC_100_retrieval_train_sentence.csv")).narration
        texts = pd.concat([narrations, read_steps(root).text]).drop_duplicates()
        texts = texts.sample(frac=self.scale, random_state=0).tolist()
        return l2_normalize(frozen_vectors("sentence-transformers/all-MiniLM-L6-v2", texts))


class Pairing(Job):
    """15 partners for each of 20,000 ego clips among 100,000 exo clips."""

    peer_name = "a chunked sparse product (ours)"

    def prepare(self) -> None:
        rng, count = np.random.default_rng(0), int(120_000 * self.scale)
        classes = np.stack([sample_zipf(rng, n, count) for n in (118, 118, 582, 582, 582)], 1)
        np.save(self.directory / "classes.npy", classes)

    def _load_clips(self) -> list:
        import pandas as pd

        rows = np.load(self.directory / "classes.npy").tolist()
        sets = [(tuple(sorted(set(row[:2]))), tuple(sorted(set(row[2:])))) for row in rows]
        parts = (sets[: len(sets) // 6], sets[len(sets) // 6 :])
        return [pd.DataFrame(rows, columns=["verbs", "nouns"]) for rows in parts]

    def load_peer(self) -> TimedFunction:
        from scipy.sparse import csr_array

        ego, exo = self._load_clips()
        self.sample_fraction = min(1, 1 / self.scale**2)
        ego = ego.head(round(len(ego) * self.sample_fraction))

        def encode_multi_hot(sets: list) -> csr_array:
            rows, columns = zip(*((n, c) for n, own in enumerate(sets) for c in own), strict=True)
            return csr_array((np.ones(len(rows), np.int8), (rows, columns)), (len(sets), 582))

        matrices = [
            (encode_multi_hot(ego[column]), encode_multi_hot(exo[column]).T.tocsr())
            for column in ("verbs", "nouns")
        ]

        def run_job() -> list[int]:
            totals = []
            for start in range(0, len(ego), 256):
                verbs, nouns = (
                    (own[start : start + 256] @ rest).toarray() for own, rest in matrices
                )
                shared = (verbs + nouns) * ((verbs > 0) & (nouns > 0))
                totals += np.partition(shared, -15)[:, -15:].sum(1).tolist()
            return totals

        return run_job

    def load_egokit(self) -> TimedFunction:
        from egokit.retrieval.pairing import mine_pairs

        ego, exo = self._load_clips()
        mine_pairs(ego[:9], exo[:9])  # Compiles.

        def run_job() -> list[int]:
            pairs = mine_pairs(ego, exo)
            return np.bincount(pairs.ego, pairs.shared, len(ego)).tolist()

        return run_job
