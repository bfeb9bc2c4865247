"""Reference selection: the built-in sources of references, and the selector plug-in."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.io.tables import read_table
from egokit.metrics.tags import NARRATION_TAG, strip_tags
from egokit.retrieval.references import ReferenceClips
from egokit.utils.errors import InputError, format_items

VIDEO_WEIGHT = 0.5  # The paper weights a bank clip's video and text equally.
CANDIDATE_COUNT = 64


@runtime_checkable
class SelectionRule(Protocol):
    """The interface of a selector plug-in."""

    def select_references(
        self,
        query_embedding: np.ndarray,
        candidate_embeddings: np.ndarray,
        candidates: pd.DataFrame,
        k: int,
    ) -> Iterable[int]:
        """Choose one query clip's references among the retriever's best clips.

        Args:
            query_embedding: The L2-normalised embedding of the query's video.
            candidate_embeddings: One row for each candidate.
            candidates: The best bank clips in rank order, with the retriever's `score`.
            k: The number of references to select.

        Returns:
            At most `k` distinct indices into `candidates`, best first.
        """


@dataclass(frozen=True)
class MaximalMarginalRelevance:
    """A selector that trades a reference's score against its similarity to those before it.

    Args:
        diversity: The weight of the similarity penalty, from 0 (the retriever's order) to 1.

    Raises:
        InputError: If `diversity` is outside that range.
    """

    diversity: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.diversity <= 1:
            raise InputError(f"`diversity` must be from 0 to 1, got {self.diversity}.")

    def select_references(
        self,
        query_embedding: np.ndarray,
        candidate_embeddings: np.ndarray,
        candidates: pd.DataFrame,
        k: int,
    ) -> list[int]:
        """Greedily select `k` candidates, starting with the retriever's best."""
        relevance = (1 - self.diversity) * candidates.score.to_numpy()
        similarities = candidate_embeddings @ candidate_embeddings.T
        indices = [0]
        while len(indices) < min(k, len(candidates)):
            gains = relevance - self.diversity * similarities[indices].max(0)
            gains[indices] = -np.inf
            indices.append(int(gains.argmax()))
        return indices


class BankRetriever(Protocol):
    """Embeds queries and bank clips so that an inner product is the retrieval score."""

    def embed_queries(self, clips: pd.DataFrame) -> np.ndarray:
        """Return the L2-normalised embedding of each clip's video."""

    def embed_query_texts(self, texts: pd.Series) -> np.ndarray:
        """Return the L2-normalised embedding of each text."""

    def embed_bank(self, bank: ClipSet, video_weight: float) -> np.ndarray:
        """Return the weighted mean of each clip's video and text embeddings."""


def convert_to_instruction(text: str) -> str:
    """Rewrite `#C C cuts the onion` as `cut the onion`, so that style does not affect retrieval."""
    from egokit.retrieval.actions import analyse_word

    if not NARRATION_TAG.search(text):
        return text
    first_word, separator, remainder = strip_tags(text).partition(" ")
    return (analyse_word(first_word.lower()).verb or first_word) + separator + remainder


@dataclass
class ReferenceSelector:
    """Selects up to `k` clips of `bank` for each query. Only `oracle` reads ground-truth captions.

    Attributes:
        items: All query clips.
        source: The name of a built-in source, a file of clip ids or a selector plug-in.
        retriever: Needed by `retrieved`, `oracle` and plug-ins.
    """

    items: pd.DataFrame
    bank: ClipSet
    source: str | Path | SelectionRule
    k: int
    retriever: BankRetriever | None = None
    video_weight: float = VIDEO_WEIGHT
    candidate_count: int = CANDIDATE_COUNT
    seed: int = 0

    def references(self, clips: pd.DataFrame) -> ReferenceClips:
        """Return the references of `clips`, which are rows of `items`."""
        if self.bank.clips.empty:
            return ReferenceClips(self.bank, np.empty((len(clips), 0), int))
        item_indices = pd.Index(self.items.clip_id).get_indexer(clips.clip_id)
        if self.source == "random":
            return ReferenceClips(self.bank, self._random_rows[item_indices])
        pairs = self.select_pairs(self.items.iloc[item_indices].reset_index(drop=True))
        return ReferenceClips.from_pairs(self.bank, len(clips), self.k, pairs["query"], pairs.row)

    def select_pairs(self, queries: pd.DataFrame) -> pd.DataFrame:
        """Return a table of `query` indices and bank `row`s, each query's best first."""
        if isinstance(self.source, Path):
            return self._read_pairs(queries, self.source)
        if self.source == "paired":
            pairs = self._join_bank(queries.pair[queries.pair != ""], "pair")
            if len(unpaired_ids := queries.clip_id.drop(pairs["query"])):
                raise InputError(f"No exo clip has the `pair` of {format_items(unpaired_ids)}.")
            return pairs
        if self.source == "released":
            return self._join_bank(queries.partners.explode().dropna(), "clip_id")
        return self._search(queries)

    def _join_bank(self, values: pd.Series, column: str) -> pd.DataFrame:
        """Match `values`, which are indexed by query, with a column of the bank."""
        bank_rows = self.bank.clips[column].reset_index(drop=True).rename_axis("row").reset_index()
        return values.rename(column).rename_axis("query").reset_index().merge(bank_rows, on=column)

    def _read_pairs(self, queries: pd.DataFrame, path: Path) -> pd.DataFrame:
        table = read_table(path, {"clip_id": [], "reference_id": []}, {})
        if len(missing_ids := queries.clip_id[~queries.clip_id.isin(table.clip_id)]):
            raise InputError(
                f"{path} has no row for {format_items(missing_ids)}. For a clip without "
                "references, add a row with an empty `reference_id`."
            )
        table = table[table.reference_id != ""]
        reference_ids = queries[["clip_id"]].join(table.set_index("clip_id"), on="clip_id")
        reference_ids = reference_ids.reference_id.dropna()
        if len(unknown_ids := reference_ids[~reference_ids.isin(self.bank.clips.clip_id)].unique()):
            raise InputError(
                f"{path}: the reference bank has no clips {format_items(unknown_ids)}. It holds "
                "the training clips of the view `bank`, or the clips of `library`."
            )
        return self._join_bank(reference_ids, "clip_id")

    def _search(self, queries: pd.DataFrame) -> pd.DataFrame:
        from egokit.retrieval.search import search_top_k

        assert self.retriever is not None
        if self.source == "oracle":
            embeddings = self.retriever.embed_query_texts(queries.text.map(convert_to_instruction))
        else:
            embeddings = self.retriever.embed_queries(
                queries.filter(["clip_id", "video_id", "view", "start", "end"])
            )
        hits = search_top_k(embeddings, self.bank_embeddings, self.k)
        if not isinstance(self.source, SelectionRule):
            return hits
        # The order of tied scores may depend on k, so the plain top k are placed first.
        candidate_hits = search_top_k(embeddings, self.bank_embeddings, self.candidate_count)
        hits = pd.concat([hits, candidate_hits]).drop_duplicates(["query", "row"])
        selected_hits = []
        for query_index, query_hits in hits.groupby("query"):
            top_hits = query_hits.head(max(self.k, self.candidate_count))
            rows = top_hits.row.to_numpy()
            candidates = self.bank.take(rows).clips.assign(score=top_hits.score.to_numpy())
            indices = self.source.select_references(
                embeddings[query_index], self.bank_embeddings[rows], candidates, self.k
            )
            selected_hits.append(top_hits.iloc[self._validate_indices(indices, len(rows))])
        return pd.concat(selected_hits)

    def _validate_indices(self, result: Iterable[int], candidate_count: int) -> list[int]:
        indices = np.array(list(result) if isinstance(result, Iterable) else None)
        is_integer_list = indices.ndim == 1 and (indices.dtype.kind in "iu" or not indices.size)
        if (
            is_integer_list
            and len(set(indices) & set(range(candidate_count))) == len(indices) <= self.k
        ):
            return list(indices)
        raise InputError(
            f"{type(self.source).__name__}.select_references must return at most {self.k} distinct "
            f"integers from 0 to {candidate_count - 1}, got {str(result)[:200]}."
        )

    @cached_property
    def _random_rows(self) -> np.ndarray:
        """Drawn for all items at once, so that a clip's references do not depend on its batch."""
        rng, bank_size = np.random.default_rng(self.seed), self.bank.count
        k = min(self.k, bank_size)
        return np.array([rng.choice(bank_size, k, replace=False) for _ in range(len(self.items))])

    @cached_property
    def bank_embeddings(self) -> np.ndarray:
        assert self.retriever is not None
        if self.source != "oracle":
            return self.retriever.embed_bank(self.bank, self.video_weight)
        clips = self.bank.clips.assign(text=self.bank.clips.text.map(convert_to_instruction))
        return self.retriever.embed_bank(ClipSet(clips, self.bank.features), 0)
