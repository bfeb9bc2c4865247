"""A library as a captioner's reference bank."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.io.video import Video
from egokit.models.captioning import VideoLookup
from egokit.models.embedding import embed_bank, embed_texts, l2_normalize
from egokit.retrieval.selection import VIDEO_WEIGHT
from egokit.utils import cache, cache_keys, storage
from egokit.utils.precision import resolve_precision

if TYPE_CHECKING:
    from egokit.library.library import Library


@dataclass
class LibraryBank:
    """The `BankRetriever` and the `VideoLookup` of a library, for the query clips `items`."""

    library: "Library"
    items: pd.DataFrame
    query_videos: VideoLookup

    @cached_property
    def video_hashes(self) -> dict[str, str]:
        video_ids = [name for name in self.items.video_id.unique() if name in self.query_videos]
        return {name: self.query_videos[name].hash_contents() for name in video_ids}

    def select_clips(self, view: str) -> ClipSet:
        """Return the clips that have text, except those of a query's video under any name."""
        clips = self.library.index.clips
        is_query = clips.source.isin(self.video_hashes.values())
        is_query |= clips.video_id.isin(self.items.video_id)
        note = f"{is_query.sum():,} library clips of the captioned videos were excluded."
        clips = clips.assign(library_row=range(len(clips)), view=view)
        clip_set = ClipSet(clips, self.library.features, [note] if is_query.any() else [])
        return clip_set.select_rows(~is_query & (clips.text != ""))

    @cached_property
    def encoder_key(self) -> str:
        identities = (
            self.library.index.model,
            self.library.query_encoder.feature_metadata["identity"],
        )
        return cache_keys.make_key(LibraryBank, identities, resolve_precision(default="auto"))

    def extract_features(self, clips: pd.DataFrame, samples: int | None = None) -> np.ndarray:
        """Return the (clips, samples, feature_dim) features of query clips from one video."""
        video = self.query_videos[clips.video_id.iloc[0]]
        spans = clips if "start" in clips else clips.assign(start=0, end=video.duration)
        return self.library.extract_query_features(video, spans, samples)

    def embed_queries(self, clips: pd.DataFrame) -> np.ndarray:
        """Embeddings are cached, since a sweep over `shots` would encode each clip again."""
        spans = clips.filter(["start", "end"]).assign(video=clips.video_id.map(self.video_hashes))
        keys = [storage.hash_values(span) for span in spans.to_numpy(object).tolist()]
        clips_by_key = clips.set_axis(keys)[~pd.Index(keys).duplicated()]

        def embed(missing_keys: list[str]) -> Iterator[dict[str, bytes]]:
            for _, batch in clips_by_key.loc[missing_keys].groupby("video_id"):
                output = self.library.embedder.embed_clips(self.extract_features(batch), "ego")
                embeddings = np.asarray(output, np.float32)
                yield dict(zip(batch.index, map(bytes, embeddings), strict=True))

        values = cache.get_or_compute_many("answers", self.encoder_key, keys, embed)
        return l2_normalize(np.stack([np.frombuffer(value, np.float32) for value in values]))

    def embed_query_texts(self, texts: pd.Series) -> np.ndarray:
        return l2_normalize(embed_texts(self.library.embedder, texts))

    def embed_bank(self, bank: ClipSet, video_weight: float) -> np.ndarray:
        if video_weight == VIDEO_WEIGHT:  # The index stores this weighting.
            return np.asarray(self.library.index.vectors()[bank.clips.library_row])
        exo_bank = ClipSet(bank.clips.assign(view="exo"), bank.features)
        return embed_bank(self.library.embedder, exo_bank, video_weight)

    def __contains__(self, video_id: str) -> bool:
        return True  # A video that has moved raises an error when it is opened.

    def __getitem__(self, video_id: str) -> Video:
        return self.library.open_clip_video(
            (self.library.index.clips.video_id == video_id).argmax()
        )
