"""Retrievers in the registry: the network, optionally combined with a linear classifier."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.models.base import Model
from egokit.models.baselines.lda import Bayes, get_video_scenarios
from egokit.models.baselines.settings import BayesSettings
from egokit.models.protocols import FeatureSpec
from egokit.models.retriever.settings import EXAMPLES_DIRECTORY, InferenceSettings
from egokit.models.saved import SavedModel
from egokit.utils.errors import UnsupportedError
from egokit.utils.precision import resolve_precision

if TYPE_CHECKING:  # These import torch and SciPy, which are slow to import.
    from egokit.models.retriever.hybrid import Ensemble
    from egokit.models.retriever.network import Retriever

HYBRID_NOTE = (
    "A hybrid of the paper's network and the linear classifier bayes, not the paper's model."
)


class RetrieverModel(Model):
    settings: InferenceSettings
    ignores_benchmark = False  # Whether the classifier is set up as if there were no benchmark.
    _samples_override: int | None = None

    @property
    @abstractmethod
    def directory(self) -> Path: ...

    @property
    @abstractmethod
    def classifier_clips(self) -> Mapping[str, ClipSet]:
        """By view, the clips that its linear classifier learns from. Empty if it has none."""

    @property
    @abstractmethod
    def is_hybrid(self) -> bool: ...

    @abstractmethod
    def hash_weights(self) -> str: ...

    @property
    def benchmark_views(self) -> set[str]:
        has_benchmark = self.context.benchmark_name and not self.ignores_benchmark
        return set(self.context.benchmark.clips["view"]) if has_benchmark else set()

    def _create_classifier(self, clip_sets: Mapping[str, ClipSet]) -> Bayes:
        settings = self.settings.model_dump(include=set(BayesSettings.model_fields))
        classifier = Bayes(self.name, settings, self.context)
        classifier.training_clips = clip_sets
        if self.ignores_benchmark:
            classifier.benchmark = None
        return classifier

    @property
    def labels(self) -> dict[str, object]:
        precision = resolve_precision(self.settings.precision)
        labels: dict[str, object] = {"context": self.settings.context, "precision": precision}
        return labels | ({"classifier": "bayes"} if self.is_hybrid else {})

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if self.is_hybrid:
            notes += [HYBRID_NOTE, *self._create_classifier(self.classifier_clips).notes]
        for name in ("network", "ensemble"):  # Their notes exist only once they have run.
            notes += getattr(vars(self).get(name), "notes", [])
        return notes

    def validate(self) -> None:
        super().validate()
        if self.settings.needs_classifier and self.benchmark_views - self.classifier_clips.keys():
            raise UnsupportedError(
                f"{self.name} has no linear classifier for the views of "
                f"{self.context.benchmark_name}, which `closed_form` and `context` need. Train "
                "the model hybrid on those views."
            )
        if self.is_hybrid:
            self._create_classifier(self.classifier_clips).validate()

    def get_cache_inputs(self) -> object:
        classifier = self.is_hybrid and self._create_classifier(self.classifier_clips).cache_key
        return [self.hash_weights(), self.labels, classifier]

    @cached_property
    def network(self) -> Retriever:
        from egokit.models.retriever.network import Retriever

        shared = self.context.get_or_load(
            self.hash_weights(), lambda: Retriever.load(self.directory)
        )
        network = shared.for_benchmark(self.context.benchmark_name)
        network.precision = resolve_precision(self.settings.precision)
        network.samples = self._samples_override or network.samples
        return network

    @cached_property
    def ensemble(self) -> Ensemble:
        from egokit.models.retriever.hybrid import Ensemble, load_examples

        classifier = self._create_classifier(load_examples(self.directory, "train"))
        classifier.scenarios = get_video_scenarios(classifier.training_clips)
        classifier.samples = self._samples_override or classifier.samples
        return Ensemble(self.network, classifier, self.directory)

    @property
    def samples(self) -> int:
        """The network's. The classifier has its own default, but follows an override."""
        return self.network.samples

    @samples.setter
    def samples(self, count: int) -> None:
        self._samples_override = count
        for name in ("network", "ensemble"):
            vars(self).pop(name, None)

    @property
    def similarity(self) -> str:
        return "dot" if self.is_hybrid else self.network.similarity

    @property
    def expects(self) -> dict[str, FeatureSpec]:
        return self.network.expects

    @property
    def reads_clip_table(self) -> bool:
        return self.is_hybrid

    @property
    def is_shardable(self) -> bool:  # type: ignore[override]
        return not self.is_hybrid

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        if self.is_hybrid:
            raise UnsupportedError(
                "A hybrid also reads the clips' times. Call `embed_together(clips, features)`."
            )
        return self.network.embed_clips(frames, view)

    def embed_together(self, clips: pd.DataFrame, features: Features) -> np.ndarray:
        return self.ensemble.embed_together(clips, features)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return (self.ensemble if self.is_hybrid else self.network).embed_texts(texts)


class SavedRetriever(SavedModel, RetrieverModel):
    """A directory from `egokit train --out`. It is a hybrid if it was saved as one."""

    model_type = "retriever"
    frozen_model_key = "text"
    settings_class = InferenceSettings

    @cached_property
    def classifier_clips(self) -> Mapping[str, ClipSet]:
        if not (self.directory / EXAMPLES_DIRECTORY).is_dir():
            return {}
        from egokit.models.retriever.hybrid import load_examples

        return load_examples(self.directory, "train")

    @cached_property
    def is_hybrid(self) -> bool:
        views = self.benchmark_views
        is_allowed = bool(views) and self.settings.closed_form is not False
        return is_allowed and views <= self.classifier_clips.keys()
