"""Reference clips: the clips of a bank that a captioner is shown beside each query clip."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.utils import storage
from egokit.utils.errors import InputError, UnsupportedError, format_items

NONE = -1


@dataclass(frozen=True)
class ReferenceClips:
    """The references of a sequence of query clips.

    Attributes:
        bank: The clips that the references are selected from.
        rows: (queries, k) row indices into `bank`, best first and padded with `NONE`.
    """

    bank: ClipSet
    rows: np.ndarray

    @classmethod
    def from_pairs(
        cls, bank: ClipSet, query_count: int, k: int, query_indices: pd.Series, bank_rows: pd.Series
    ) -> Self:
        """Keep each query's first `k` (query index, bank row) pairs."""
        ranks = query_indices.groupby(query_indices.to_numpy()).cumcount().to_numpy()
        is_top_k = ranks < k
        rows = np.full((query_count, k), NONE)
        rows[query_indices.to_numpy(int)[is_top_k], ranks[is_top_k]] = bank_rows.to_numpy(int)[
            is_top_k
        ]
        return cls(bank, rows)

    def get_values(self, column: str) -> list[list[str]]:
        """Return, for each query, its references' values in a column of the bank."""
        values = self.bank.clips[column].array
        return [values[rows[rows != NONE]].tolist() for rows in self.rows]

    def texts(self) -> list[list[str]]:
        """Return the texts of each query's references, best first."""
        return self.get_values("text")

    def get_clips(self, query_index: int) -> pd.DataFrame:
        """Return the bank's rows for one query's references, best first."""
        rows = self.rows[query_index]
        return self.bank.clips.iloc[rows[rows != NONE]]

    def compact(self) -> tuple[ClipSet, np.ndarray]:
        """Return the distinct referenced clips, and `rows` as indices into them."""
        distinct_rows = np.unique(self.rows[self.rows != NONE])
        rows = np.where(self.rows == NONE, NONE, np.searchsorted(distinct_rows, self.rows))
        return ClipSet(self.bank.clips.iloc[distinct_rows], self.bank.features), rows

    @property
    def content_hash(self) -> str:
        if (self.rows == NONE).all():
            return ""
        clips, rows = self.compact()
        return storage.hash_values(rows.tolist(), clips.content_hash)


def select_text_column(bank: ClipSet, column: str) -> ClipSet:
    """Return the clips whose `column` is not empty, with that column as their `text`."""
    has_text = bank.clips.get(column, pd.Series("", bank.clips.index)) != ""
    if not has_text.any():
        raise UnsupportedError(f"No clip of the reference bank has a `{column}`.")
    return ClipSet(bank.clips.assign(text=bank.clips[column]), bank.features).select_rows(has_text)


def validate_bank(queries: pd.DataFrame, bank: pd.DataFrame) -> None:
    """Reject a bank that overlaps the queries' videos, which would leak their captions."""
    same_view_bank = bank[bank["view"].isin(queries["view"])]
    for column, clips in (("clip_id", same_view_bank), ("video_id", bank)):
        if len(leaked_ids := queries[column][queries[column].isin(clips[column])].unique()):
            raise InputError(
                f"The reference bank contains the {column} {format_items(leaked_ids)} of clips "
                "that are being captioned. Split the clips by video."
            )
