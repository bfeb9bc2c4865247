"""The retrievers that a study trains: `retriever`, `hybrid` and `mlp`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from egokit.datasets import leakage
from egokit.datasets.clips import ClipSet
from egokit.models.base import ModelContext
from egokit.models.retriever.model import RetrieverModel
from egokit.models.retriever.settings import (
    MLP_SETTINGS,
    InferenceSettings,
    RetrieverSettings,
    expand_loss_name,
)
from egokit.training.inputs import add_refined_text, get_refiner_identity, hash_training_inputs
from egokit.utils import cache, cache_keys, distributed, hub
from egokit.utils.errors import InputError, UnsupportedError
from egokit.utils.plugins import Plugin, is_plugin


class StudyRetriever(RetrieverModel):
    """Trained once for each seed. `retriever` and `hybrid` share one network."""

    names = ("retriever", "hybrid", "mlp")
    settings_class = RetrieverSettings
    settings: RetrieverSettings
    is_seeded = True
    is_trainable = True
    excluded_videos: Sequence[str] = ()

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        super().__init__(name, expand_loss_name(settings), context)
        if name == "hybrid" and not self.settings.closed_form:
            raise InputError("hybrid needs `closed_form: true`. The network alone is retriever.")

    def get_default_settings(self) -> Mapping[str, object]:
        defaults = (
            MLP_SETTINGS if self.name == "mlp" else self.context.get_study_settings("retriever")
        )
        return expand_loss_name(defaults) | ({"closed_form": True} if self.name == "hybrid" else {})

    def for_training_references(self, excluded_videos: Sequence[str] = ()) -> Self:
        """Return a model that selects references for training clips, whatever the benchmark asks.

        It is trained without `excluded_videos`, for cross-fitting.
        """
        model = type(self)(self.name, dict(self.settings), self.context)
        model.excluded_videos, model.ignores_benchmark = excluded_videos, True
        return model

    @cached_property
    def training_clips(self) -> dict[str, ClipSet]:
        clip_sets = dict(self.context.get_training_clips())
        if self.settings.views not in ("both", *clip_sets):
            raise UnsupportedError(f"There are no {self.settings.views} clips to train on.")
        for view, clips in clip_sets.items() if self.excluded_videos else ():
            codes, video_ids = clips.factorize_videos()
            clip_sets[view] = clips.select_rows(~video_ids.isin(self.excluded_videos)[codes])
        return clip_sets

    @property
    def classifier_clips(self) -> dict[str, ClipSet]:
        if not self.settings.needs_classifier:
            return {}
        return {v: c for v, c in self.training_clips.items() if self.settings.views in (v, "both")}

    @property
    def is_hybrid(self) -> bool:
        # Without a benchmark, only the name `hybrid` loads more than the network.
        has_purpose = self.context.benchmark_name or self.ignores_benchmark or self.name == "hybrid"
        return self.settings.needs_classifier and bool(has_purpose)

    @property
    def needs_refined_text(self) -> bool:
        settings = self.settings
        return settings.views != "ego" and (settings.same_clips or settings.exo_text == "refined")

    @cached_property
    def loss_plugin(self) -> Plugin | None:
        loss = self.settings.loss
        return self.context.load_plugin(loss) if is_plugin(loss) else None

    @property
    def labels(self) -> dict[str, object]:
        if not self.loss_plugin:
            return super().labels
        loss_labels = {"loss": self.loss_plugin.label, "positives": self.settings.positives}
        return super().labels | loss_labels

    @property
    def notes(self) -> list[str]:
        return [note for c in self.training_clips.values() for note in c.notes] + super().notes

    def validate(self) -> None:
        _ = self.training_clips, self.loss_plugin
        super().validate()

    @cached_property
    def _network_key(self) -> str:
        settings, clip_sets = self.settings, self.training_clips
        return cache_keys.make_key(
            ["egokit.training.retriever.train_retriever", leakage.save_training_spans],
            settings.model_dump(exclude={"loss", *InferenceSettings.model_fields}),
            self.loss_plugin and self.loss_plugin.identity,
            hash_training_inputs(settings, clip_sets, self.context),
            settings.text and hub.get_model_identity(settings.text),
            self.needs_refined_text and get_refiner_identity(self.context, clip_sets),
        )

    def hash_weights(self) -> str:
        return self._network_key

    def _train_network(self) -> Path:
        clip_sets, context, plugin = self.training_clips, self.context, self.loss_plugin
        is_cached = cache.is_valid(cache.get_entry_path("retrievers", self._network_key))
        if self.needs_refined_text and not is_cached:
            clip_sets = add_refined_text(context, clip_sets)

        def train_network(directory: Path) -> None:
            from egokit.training.retriever import Loss, train_retriever

            # The copy keeps a loss module's weights from carrying over to the next seed.
            create_loss = (lambda: cast("Loss", copy.deepcopy(plugin.create()))) if plugin else None
            train_retriever(
                clip_sets, self.settings, directory, context.seed, context.taxonomy, create_loss
            )
            if distributed.is_first_process():
                leakage.save_training_spans(directory, self.training_clips)

        return distributed.get_or_train("retrievers", self._network_key, train_network)

    def train(self) -> Path:
        network_directory = self._train_network()
        if not self.classifier_clips:
            return network_directory
        from egokit.models.retriever.hybrid import save_examples

        save_scenarios = bool(self.context.held_out_scenarios)

        def add_examples(directory: Path) -> None:
            from egokit.models.retriever.network import Retriever

            cache.copy_files(network_directory, directory)
            network = Retriever.load(network_directory)
            save_examples(directory, network, self.classifier_clips, save_scenarios)

        key = cache_keys.make_key(save_examples, self._network_key, save_scenarios)
        return cache.get_or_build("retrievers", key, add_examples)

    @cached_property
    def directory(self) -> Path:
        with distributed.use_single_process():  # `ensure_trained` has run in every process.
            return self.train()
