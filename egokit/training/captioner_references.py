"""The references that a captioner is shown during training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.models.captioning import FeatureRetriever
from egokit.models.protocols import Embedder
from egokit.retrieval.actions import Taxonomy
from egokit.retrieval.references import NONE, ReferenceClips
from egokit.retrieval.selection import ReferenceSelector, SelectionRule
from egokit.utils import storage

SPARE_REFERENCE_COUNT = 2  # A batch samples its references from this many more than it shows.


def split_folds(clips: pd.DataFrame, column: str, fold_count: int) -> list[list[str]]:
    """Return the video ids of each fold. Clips with one value of `column` share a fold."""
    groups = sorted(clips[column].unique(), key=storage.hash_values)
    return [
        sorted(clips.video_id[clips[column].isin(groups[fold::fold_count])].unique())
        for fold in range(min(fold_count, len(groups)))
    ]


def mine_references(
    queries: ClipSet, bank: ClipSet, k: int, taxonomy: Taxonomy, by_scenario: bool
) -> ReferenceClips:
    """As in the paper: by the ground-truth caption's verbs and nouns, from other videos only."""
    from egokit.retrieval.pairing import mine_pairs

    if "partners" in queries.clips and bank.view == "exo":
        return ReferenceSelector(queries.clips, bank, "released", k).references(queries.clips)
    pairs = mine_pairs(
        taxonomy.label(queries.clips), taxonomy.label(bank.clips), 2 * k, by_scenario
    )
    query_videos = queries.clips.video_id.to_numpy()[pairs.ego]
    pairs = pairs[query_videos != bank.clips.video_id.to_numpy()[pairs.exo]]
    return ReferenceClips.from_pairs(bank, queries.count, k, pairs.ego, pairs.exo)


@dataclass(frozen=True)
class TrainingSearch:
    """Selects `k` references by retrieval, optionally through a selector plug-in."""

    source: str | SelectionRule
    k: int
    candidate_count: int

    def retrieve(self, queries: ClipSet, bank: ClipSet, model: Embedder) -> ReferenceClips:
        retriever = FeatureRetriever(model, lambda _: queries.features)
        selector = ReferenceSelector(
            queries.clips,
            bank,
            self.source,
            self.k,
            retriever,
            candidate_count=self.candidate_count,
        )
        return selector.references(queries.clips)

    def cross_fit(
        self, queries: ClipSet, bank: ClipSet, folds: Sequence[tuple[list[str], Embedder]]
    ) -> ReferenceClips:
        """Select each fold's references with a retriever and a bank that exclude its videos.

        A retriever overfits its own training clips, which would teach the captioner to rely on it.
        """
        rows = np.full((queries.count, self.k), NONE)
        for video_ids, model in folds:
            is_in_fold = queries.clips.video_id.isin(video_ids)
            bank_rows = np.flatnonzero(~bank.clips.video_id.isin(video_ids))
            hits = self.retrieve(queries.select_rows(is_in_fold), bank.take(bank_rows), model).rows
            rows[is_in_fold, : hits.shape[1]] = np.where(hits == NONE, NONE, bank_rows[hits])
        return ReferenceClips(bank, rows)
