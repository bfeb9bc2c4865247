"""The trained captioner as a caption generator."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

from egokit.models.baselines.tfidf import NgramSimilarity
from egokit.models.captioner import decoding
from egokit.models.captioner.network import Captioner
from egokit.models.captioner.settings import GenerationConfig
from egokit.models.captioning import CaptionGenerator, GeneratedCaption
from egokit.retrieval.references import ReferenceClips
from egokit.utils import cache, cache_keys


class TrainedGenerator(CaptionGenerator):
    """`weights_key` identifies the network's weights and precision in the cache."""

    def __init__(self, network: Captioner, weights_key: str, config: GenerationConfig) -> None:
        self.network, self.weights_key, self.config = network, weights_key, config
        self.device = network.device

    def generate_captions(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[GeneratedCaption]:
        clip_beams = self._generate_beams(frames, clips, references)
        if not self.config.rerank:
            return [GeneratedCaption(beams[0]) for beams in clip_beams]
        similarity = NgramSimilarity(references.bank.clips.text)
        return [
            GeneratedCaption(similarity.select_consensus(beams, texts))
            for beams, texts in zip(clip_beams, references.texts(), strict=True)
        ]

    def _generate_beams(
        self, frames: np.ndarray, clips: pd.DataFrame, references: ReferenceClips
    ) -> list[list[str]]:
        """Beams are cached, so that an interrupted job resumes and reranking decodes nothing."""
        view, clip_ids = clips["view"].iloc[0], clips.clip_id.tolist()

        def decode(missing_ids: list[str]) -> Iterator[dict[str, str]]:
            indices = pd.Index(clip_ids).get_indexer(missing_ids)
            subset = ReferenceClips(references.bank, references.rows[indices])
            beams = decoding.generate_captions(
                self.network, frames[indices], view, subset, self.config
            )
            yield dict(zip(missing_ids, map(json.dumps, beams), strict=True))

        cache_key = cache_keys.make_key(
            __name__,
            self.weights_key,
            [view, clip_ids, hashlib.sha256(frames.tobytes()).hexdigest()],
            references.content_hash,
            self.config.model_dump(include={"beams", "max_tokens", "blank"}),
        )
        return list(
            map(json.loads, cache.get_or_compute_many("captions", cache_key, clip_ids, decode))
        )
