"""The paper's captioner: trained by a study, or loaded from a directory."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from egokit.datasets import leakage
from egokit.datasets.clips import ClipSet
from egokit.evaluation.captioners.base import RetrievalAugmentedCaptioner, resolve_source
from egokit.io.text import read_json
from egokit.models import checkpoints
from egokit.models.captioner.settings import (
    CaptionerSettings,
    SavedCaptionerSettings,
    TrainingConfig,
)
from egokit.models.captioning import CaptionGenerator
from egokit.models.protocols import FeatureSpec, check_features
from egokit.models.saved import SavedModel
from egokit.retrieval.references import ReferenceClips, select_text_column
from egokit.retrieval.selection import SelectionRule
from egokit.training.captioner_references import (
    SPARE_REFERENCE_COUNT,
    TrainingSearch,
    mine_references,
    split_folds,
)
from egokit.training.inputs import hash_training_inputs
from egokit.training.retriever_model import StudyRetriever
from egokit.utils import cache, cache_keys, distributed, hub, storage
from egokit.utils.errors import InputError
from egokit.utils.precision import resolve_precision

if TYPE_CHECKING:
    from egokit.models.captioner.network import Captioner

TRAIN_CAPTIONER = "egokit.training.captioner.train_captioner"
TRAIN_LANGUAGE_MODEL = "egokit.training.tiny_language_model.train_tiny_language_model"


class TrainedCaptioner(RetrievalAugmentedCaptioner):
    settings: SavedCaptionerSettings | CaptionerSettings

    @cached_property
    @abstractmethod
    def weights_key(self) -> str: ...

    @abstractmethod
    def get_weights_directory(self) -> Path: ...

    @property
    def _network_key(self) -> str:
        return storage.hash_values(self.weights_key, resolve_precision(self.settings.precision))

    @cached_property
    def network(self) -> Captioner:
        from egokit.models.captioner.network import Captioner

        load = partial(Captioner.load, self.get_weights_directory(), self.settings.precision)
        return self.context.get_or_load(self._network_key, load)

    @property
    def expects(self) -> Mapping[str, FeatureSpec]:
        return self.network.expects

    @cached_property
    def generator(self) -> CaptionGenerator:
        from egokit.models.captioner.generator import TrainedGenerator

        if self.finder:
            check_features(self, self.bank_view, self.finder.bank.features)
        return TrainedGenerator(self.network, self._network_key, self.settings)

    @property
    def labels(self) -> dict[str, object]:
        return super().labels | {"precision": resolve_precision(self.settings.precision)}

    def get_cache_inputs(self) -> object:
        return [super().get_cache_inputs(), self._network_key]

    def extract_query_frames(self, clips: pd.DataFrame) -> np.ndarray:
        if not self.library:
            raise InputError(
                f"{self.name} needs a library, for its encoder. Give one with --index."
            )
        encoder = self.library.library.query_encoder.feature_metadata["encoder"]
        features, expected = self.library.extract_features(clips, self.samples), self.expects["ego"]
        if expected.encoder not in (None, encoder) or expected.width != features.shape[2]:
            raise InputError(f"{self.name} was not trained on features from {encoder}.")
        return features


class SavedCaptioner(TrainedCaptioner, SavedModel):
    """Its weights are in a directory. Its bank and its retriever are the study's."""

    settings_class = study_settings_class = SavedCaptionerSettings
    model_type = "captioner"
    frozen_model_key = "language_model"

    @cached_property
    def samples(self) -> int:  # type: ignore[override]
        return int(read_json(self.directory / checkpoints.CONFIG)["architecture"]["samples"])

    def list_supported_views(self) -> list[str]:
        return list(read_json(self.directory / checkpoints.CONFIG)["expects"])

    @cached_property
    def weights_key(self) -> str:
        return self.hash_weights()

    def get_weights_directory(self) -> Path:
        return self.directory


class StudyCaptioner(TrainedCaptioner):
    settings: CaptionerSettings
    settings_class = study_settings_class = CaptionerSettings
    names = ("captioner",)
    is_seeded = True
    is_trainable = True

    @property
    def seed_count(self) -> int | None:
        return self.settings.seed_count

    @cached_property
    def samples(self) -> int:  # type: ignore[override]
        return self.settings.samples

    def list_supported_views(self) -> list[str]:
        return list(self.settings.train_banks)

    @property
    def notes(self) -> list[str]:
        return [*self.context.get_training_view("ego", captions=True).notes, *super().notes]

    @cached_property
    def training_retriever(self) -> StudyRetriever:
        default_name = "hybrid" if self.settings.retriever == "hybrid" else "retriever"
        name = self.settings.train_retriever or default_name
        retriever = self.context.create_model(name, {"context": "none"})
        assert isinstance(retriever, StudyRetriever)
        return retriever

    @cached_property
    def _training_source(self) -> tuple[str | SelectionRule, str]:
        names = ("mined", "retrieved", "diverse")
        return resolve_source(self.settings.train_references, names, self.context)

    def validate(self) -> None:
        for view in ("ego", *self.settings.train_banks):
            self.context.get_training_view(view, captions=True)
        super().validate()

    @cached_property
    def weights_key(self) -> str:
        settings, (source, source_identity) = self.settings, self._training_source
        fields = TrainingConfig.model_fields.keys() - {"train_references", "train_retriever"}
        return cache_keys.make_key(
            [TRAIN_CAPTIONER, TRAIN_LANGUAGE_MODEL, TrainingSearch, mine_references, split_folds],
            settings.model_dump(include=fields),
            [source_identity, isinstance(source, SelectionRule) and settings.candidate_count],
            hash_training_inputs(settings, self.context.get_training_clips(True), self.context),
            settings.language_model and hub.get_model_identity(settings.language_model),
            self.training_retriever.for_training_references().cache_key,
        )

    def _get_split(self, view: str, split: str) -> ClipSet:
        return select_text_column(self.context.get_training_view(view, True).split(split), "text")

    def select_training_references(
        self, ego: ClipSet, validation: ClipSet, banks: Mapping[str, ClipSet]
    ) -> tuple[dict[str, ReferenceClips], dict[str, ReferenceClips]]:
        """Train the retrievers, and return the training and validation references by view."""
        settings, (source, _), retriever = (
            self.settings,
            self._training_source,
            self.training_retriever,
        )
        k = max(settings.train_shots) + SPARE_REFERENCE_COUNT
        search = TrainingSearch(source, k, settings.candidate_count)
        if source == "mined":
            arguments = k, self.context.taxonomy, retriever.settings.by_scenario
            training = {
                view: mine_references(ego, bank, *arguments) for view, bank in banks.items()
            }
        else:
            column = "scenario" if self.context.held_out_scenarios else "video_id"
            folds = [
                (video_ids, retriever.for_training_references(video_ids).load())
                for video_ids in split_folds(ego.clips, column, settings.folds)
            ]
            training = {view: search.cross_fit(ego, bank, folds) for view, bank in banks.items()}
        model = retriever.for_training_references().load()
        return training, {v: search.retrieve(validation, bank, model) for v, bank in banks.items()}

    def _train_language_model(self, clip_sets: list[ClipSet]) -> str:
        from egokit.training.tiny_language_model import train_tiny_language_model

        texts = [text for clips in clip_sets for text in clips.clips.text]
        key = cache_keys.make_key(TRAIN_LANGUAGE_MODEL, texts, distributed.get_process_count())
        fit = partial(train_tiny_language_model, texts)
        return str(distributed.get_or_train("captioners", key, fit))

    def train(self) -> Path:
        directory = cache.get_entry_path("captioners", self.weights_key)
        if distributed.run_on_first_process(lambda: cache.is_valid(directory)):
            return directory
        from egokit.training.captioner import Examples, train_captioner

        settings, seed = self.settings, self.context.seed
        if not self.context.get_training_view("ego", True).split("val").count:
            raise InputError("No ego clip has the `split` val, which selects the epoch. Mark some.")
        ego, validation = self._get_split("ego", "train"), self._get_split("ego", "val")
        banks = {str(view): self._get_split(view, "train") for view in settings.train_banks}
        references = self.select_training_references(ego, validation, banks)
        examples = Examples(ego, references[0]), Examples(validation, references[1])
        language_model = settings.language_model or self._train_language_model(
            [ego, *banks.values()]
        )

        def fit(output_directory: Path) -> None:
            train_captioner(*examples, settings, language_model, output_directory, seed)
            if distributed.is_first_process():
                leakage.save_training_spans(output_directory, self.context.get_training_clips(True))

        return distributed.get_or_train("captioners", self.weights_key, fit)

    def get_weights_directory(self) -> Path:
        return self.train()
