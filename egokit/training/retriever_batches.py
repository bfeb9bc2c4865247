"""The retriever's training set, and the batches that are sampled from it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import compute

from egokit.datasets.clips import TEXT_COLUMNS, ClipSet, describe_exclusion
from egokit.models.retriever.network import TextInputs
from egokit.models.retriever.settings import RetrieverSettings
from egokit.retrieval.actions import Taxonomy
from egokit.training.losses import list_positives
from egokit.training.packed_features import PackedFeatures
from egokit.utils import distributed
from egokit.utils.errors import InputError, UnsupportedError, log

TEXT_GROUP_SIZE = 2048  # More texts are grouped by length, to reduce padding.


class Batch(NamedTuple):
    """This process's clips of a global batch."""

    frames: dict[str, torch.Tensor]  # By view.
    text_groups: list[TextInputs]  # The distinct texts.
    text_indices: torch.Tensor  # For each clip, an index into the concatenated groups.
    positives: torch.Tensor  # Of the global batch, from `list_positives`.
    global_size: int


def get_text_column(view: str, settings: RetrieverSettings) -> str:
    return settings.exo_text if view == "exo" else "text"


def select_training_clips(
    clip_sets: Mapping[str, ClipSet], settings: RetrieverSettings
) -> dict[str, ClipSet]:
    """Return the `train` clips of `settings.views` that have the required text columns."""
    selected = {}
    for view in ("ego", "exo"):
        if settings.views not in (view, "both") or view not in clip_sets:
            continue
        clip_set = clip_sets[view].split("train")
        columns = [get_text_column(view, settings)]
        if settings.same_clips and view == "exo":
            columns = TEXT_COLUMNS
        has_text = np.all([clip_set.has_text(column) for column in columns], 0)
        if not has_text.any():
            raise UnsupportedError(f"No {view} training clip has {' and '.join(columns)}.")
        if columns == ["text"] and not has_text.all():
            log.warning(describe_exclusion(int((~has_text).sum()), view, "have no text"))
        selected[view] = clip_set.select_rows(has_text)
    return selected


def _resolve_partners(partners: pa.ChunkedArray, exo_ids: pd.Series) -> pd.DataFrame:
    """Convert lists of exo clip ids to index pairs. Ids outside the training set are dropped."""
    flat_partners = compute.list_flatten(partners)
    clip_ids = pa.array(exo_ids).cast(flat_partners.type).to_numpy(zero_copy_only=False)
    partner_ids, order = flat_partners.to_numpy(), np.argsort(clip_ids)
    exo_rows = order[np.searchsorted(clip_ids, partner_ids, sorter=order).clip(max=len(order) - 1)]
    exists = clip_ids[exo_rows] == partner_ids
    ego_rows = compute.list_parent_indices(partners).to_numpy()
    return pd.DataFrame({"ego": ego_rows[exists], "exo": exo_rows[exists]}, dtype=np.int32)


def find_pairs(ego: pd.DataFrame, exo: pd.DataFrame, by_scenario: bool) -> pd.DataFrame:
    """Return the pairs of the column `ego.partners`, or else mined ones, sorted by `ego`."""
    if "partners" in ego and not isinstance(ego.partners.iloc[0], str):
        partners = pa.table({"partners": ego.partners})["partners"]
        if len(compute.list_flatten(partners)):
            return _resolve_partners(partners, exo.clip_id)
    from egokit.retrieval.pairing import mine_pairs  # numba is slow to import.

    pairs = mine_pairs(ego, exo, by_scenario=by_scenario)
    if pairs.empty:
        raise InputError(
            "No ego clip shares a scenario, a verb and a noun with an exo clip. If the views name "
            "their scenarios differently, set `by_scenario: false`."
        )
    return pairs


def _get_classes(clip_set: ClipSet, text_column: str, taxonomy: Taxonomy) -> pd.DataFrame:
    """Return the clips' own `verbs` and `nouns`, or else extract them from `text_column`."""
    classes = clip_set.get_columns("verbs", "nouns")
    if "verbs" in classes and isinstance(classes.verbs.iloc[0], tuple):
        return classes
    blocks = (b.get_columns(text_column).set_axis(["text"], axis=1) for b in clip_set.iter_blocks())
    return pd.concat([taxonomy.label(b)[["verbs", "nouns"]] for b in blocks], ignore_index=True)


class BatchLoader:
    """Loads batches by clip index. Ego clips are numbered before exo clips."""

    def __init__(
        self, clip_sets: Mapping[str, ClipSet], settings: RetrieverSettings, taxonomy: Taxonomy
    ) -> None:
        self.settings = settings
        self.clip_count = sum(clip_set.count for clip_set in clip_sets.values())
        self.packs, self.texts, classes = {}, {}, {}
        for view, clip_set in clip_sets.items():
            text_column = get_text_column(view, settings)
            self.packs[view] = PackedFeatures(clip_set, settings.samples)
            self.texts[view] = clip_set.get_columns(text_column)[text_column]
            if settings.positives != "InfoNCE":
                classes[view] = _get_classes(clip_set, text_column, taxonomy)
        self.verbs = self.nouns = np.empty(self.clip_count, object)
        if classes:
            self.verbs = np.concatenate([table.verbs for table in classes.values()])
            self.nouns = np.concatenate([table.nouns for table in classes.values()])
        ego_indices = self.partners = np.empty(0, np.int32)
        if settings.positives == "EgoExoNCE" and len(clip_sets) == 2:
            ego = classes["ego"].join(clip_sets["ego"].get_columns("scenario", "partners"))
            exo = classes["exo"].join(clip_sets["exo"].get_columns("scenario", "clip_id"))
            pairs = find_pairs(ego, exo, settings.by_scenario)
            ego_indices, self.partners = pairs.ego.to_numpy(), len(ego) + pairs.exo.to_numpy()
        partner_counts = np.bincount(ego_indices, minlength=self.clip_count)
        self.partner_offsets = np.r_[0, np.cumsum(partner_counts)]

    def _sample_partners(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random partner for each clip. A clip without partners is its own."""
        offsets = self.partner_offsets[indices]
        counts = self.partner_offsets[indices + 1] - offsets
        choices, partners = (
            offsets + (rng.random(len(indices)) * counts).astype(int),
            indices.copy(),
        )
        partners[counts > 0] = self.partners[choices[counts > 0]]
        return partners

    def load_batch(
        self,
        indices: np.ndarray,
        rng: np.random.Generator,
        prepare_texts: Callable[[list[str]], TextInputs],
    ) -> Batch:
        pair_ids = np.arange(len(indices))
        if self.settings.positives == "EgoExoNCE":
            indices = np.r_[indices, self._sample_partners(indices, rng)]
            pair_ids = np.r_[pair_ids, pair_ids]
        order = np.argsort(indices, kind="stable")  # Groups the clips by view.
        indices, pair_ids = indices[order], pair_ids[order]
        verbs, nouns = self.verbs[indices].tolist(), self.nouns[indices].tolist()
        positives = list_positives(self.settings.positives, verbs, nouns, pair_ids)

        local_indices = distributed.get_local_indices(len(indices))
        jitter = rng.random((len(indices), self.settings.samples))[local_indices]
        rows = indices[local_indices]
        frames, texts = {}, []
        for view, pack in self.packs.items():
            in_view = (rows >= 0) & (rows < len(self.texts[view]))
            if in_view.any():
                frames[view] = torch.from_numpy(pack.sample_frames(rows[in_view], jitter[in_view]))
                texts += self.texts[view].iloc[rows[in_view]].tolist()
            rows = rows - len(self.texts[view])

        distinct_texts = list(dict.fromkeys(texts))
        if len(distinct_texts) > TEXT_GROUP_SIZE:
            distinct_texts.sort(key=len)
        text_groups = [
            prepare_texts(distinct_texts[start : start + TEXT_GROUP_SIZE])
            for start in range(0, len(distinct_texts), TEXT_GROUP_SIZE)
        ]
        text_indices = torch.from_numpy(pd.Index(distinct_texts).get_indexer(texts))
        return Batch(frames, text_groups, text_indices, positives, len(indices))
