"""The authors' released retriever, as a model in the registry."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from egokit.io.arrays import get_array_stem
from egokit.models.base import Model, ModelContext
from egokit.models.egoinstructor import discovery
from egokit.models.protocols import FeatureSpec
from egokit.utils import storage
from egokit.utils.precision import Precision, resolve_precision
from egokit.utils.settings import Settings

if TYPE_CHECKING:
    import torch

    from egokit.models.retriever.network import Retriever

# The authors' evaluation differs between benchmarks.
MAX_TOKENS = {"ek100_mir": 77, "egomcq": 77}
DOT_PRODUCT_BENCHMARKS = ("egomcq", "summmcq")


class ReleasedRetrieverSettings(Settings):
    precision: Precision | None = None


class ReleasedRetriever(Model):
    settings_class = ReleasedRetrieverSettings
    settings: ReleasedRetrieverSettings
    is_shardable = True
    samples = discovery.RETRIEVER_SAMPLES

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        return get_array_stem(name) is not None or discovery.is_checkpoint_name(name)

    def validate(self) -> None:
        self.context.find(self.name)

    @property
    def labels(self) -> dict[str, object]:
        return {"precision": resolve_precision(self.settings.precision)}

    def get_cache_inputs(self) -> object:
        checkpoint = self.context.find(self.name)
        tokenizer = discovery.find_retriever_tokenizer(checkpoint, self.context.root)
        return storage.hash_contents([checkpoint]), storage.hash_contents([tokenizer]), self.labels

    @cached_property
    def network(self) -> Retriever:
        """A shallow copy of the shared network, with this benchmark's token limit."""
        from egokit.models.egoinstructor.retriever import load_released_retriever

        arguments = self.context.find(self.name), self.context.root, self.settings.precision
        network = copy.copy(
            self.context.get_or_load(
                str(self.cache_key), lambda: load_released_retriever(*arguments)
            )
        )
        network.max_tokens = MAX_TOKENS.get(self.context.benchmark_name, network.max_tokens)
        return network

    @property
    def similarity(self) -> str:
        return "dot" if self.context.benchmark_name in DOT_PRODUCT_BENCHMARKS else "cosine"

    @property
    def notes(self) -> list[str]:
        return self.network.notes if "network" in vars(self) else []

    @property
    def expects(self) -> dict[str, FeatureSpec]:
        return self.network.expects

    @property
    def device(self) -> torch.device:
        return self.network.device

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        return self.network.embed_clips(frames, view)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.network.embed_texts(texts)
