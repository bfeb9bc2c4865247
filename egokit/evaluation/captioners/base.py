"""The one captioner interface, and the baselines that copy a reference."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
import pandas as pd

from egokit.benchmarks.captioning import Captioning
from egokit.datasets.clips import ClipSet, hash_table
from egokit.datasets.features import Features
from egokit.library.references import LibraryBank
from egokit.models.base import Model, ModelContext, create_retriever
from egokit.models.baselines.tfidf import NgramSimilarity
from egokit.models.captioner.settings import CaptionerSettings, ReferenceSettings
from egokit.models.captioning import (
    CaptionGenerator,
    CopyGenerator,
    FeatureRetriever,
    VideoLookup,
)
from egokit.models.protocols import Embedder
from egokit.retrieval.references import ReferenceClips, select_text_column, validate_bank
from egokit.retrieval.selection import (
    BankRetriever,
    MaximalMarginalRelevance,
    ReferenceSelector,
    SelectionRule,
)
from egokit.training.inputs import add_refined_text, get_refiner_identity
from egokit.utils import storage
from egokit.utils.errors import (
    SKIPPABLE_ERRORS,
    InputError,
    UnsupportedError,
    make_unknown_name_error,
)
from egokit.utils.plugins import format_plugin, is_plugin
from egokit.utils.settings import Settings

SOURCES = ("none", "random", "retrieved", "diverse", "oracle", "paired", "released")
# The column of a benchmark's items that each of these sources reads.
REQUIRED_COLUMNS = {"oracle": "text", "paired": "pair", "released": "partners"}
# With the benchmark's identity, these columns determine the references and the prompts.
QUERY_COLUMNS = [
    "clip_id",
    "start",
    "end",
    "pair",
    "partners",
    "instruction",
    "partner_instructions",
]
EMPTY_BANK = ClipSet(pd.DataFrame({"clip_id": [], "video_id": [], "text": []}), Features(""))


def resolve_source(
    value: object, names: tuple[str, ...], context: ModelContext
) -> tuple[str | SelectionRule, str]:
    """Return a built-in source of `names` or a selector plug-in, with its cache identity."""
    if is_plugin(value):
        plugin = context.load_plugin(value)
        if not isinstance(rule := plugin.create(), SelectionRule):
            raise InputError(f"The selector {plugin.label} has no method `select_references`.")
        return rule, plugin.identity
    if value not in names:
        raise make_unknown_name_error("source of references", value, names)
    return MaximalMarginalRelevance() if value == "diverse" else str(value), str(value)


class RetrievalAugmentedCaptioner(Model):
    """A captioner: `finder` selects each clip's references, and `generator` writes its caption."""

    settings: ReferenceSettings
    settings_class: ClassVar[type[ReferenceSettings]] = ReferenceSettings
    study_settings_class: ClassVar[type[Settings]] = ReferenceSettings  # The study file's keys.
    output_types = ("captions",)
    accepts_samples = False
    is_shardable = True
    samples = 0  # The number of feature vectors that the generator reads from each clip.

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        if settings.get("library"):
            settings = {**settings, "library": str(settings["library"])}
            for key in {"bank", "retriever"} & settings.keys():
                raise InputError(f"A `library` is its own bank and retriever. Remove `{key}`.")
        elif settings.get("encoder"):
            raise InputError("--encoder is for searching a library. Give one with --index.")
        super().__init__(name, settings, context)
        self._item_details: dict[str, dict[str, object]] = {}

    def get_default_settings(self) -> Mapping[str, object]:
        values = self.context.get_study_settings("captioner")
        CaptionerSettings.parse(values, "The settings of captioner")
        return {key: values[key] for key in values if key in self.study_settings_class.model_fields}

    @cached_property
    @abstractmethod
    def generator(self) -> CaptionGenerator: ...

    @property
    def device(self) -> object:
        return self.generator.device

    # The query clips. `egokit caption` has no benchmark, and assigns `items` and `query_videos`.

    @property
    def benchmark(self) -> Captioning:
        if not isinstance(benchmark := self.context.benchmark, Captioning):
            raise UnsupportedError(f"{self.name} generates captions, and cannot embed clips.")
        return benchmark

    @cached_property
    def items(self) -> pd.DataFrame:
        return self.benchmark.items

    @cached_property
    def query_videos(self) -> VideoLookup:
        (source,) = self.context.get_video_sources().values()
        return source.videos

    def get_query_features(self, clips: pd.DataFrame) -> Features:
        return self.benchmark.features[clips["view"].iloc[0]]

    def hash_features(self, clips: pd.DataFrame, features: Features) -> object:
        return [features.content_hash(clips), features.encoder]

    # The bank.

    @cached_property
    def _source_and_identity(self) -> tuple[str | Path | SelectionRule, str]:
        value = self.settings.references
        if not is_plugin(value) and Path(str(value)).suffix:
            path = self.context.find(str(value))
            return path, storage.hash_contents([path])
        return resolve_source(value, SOURCES, self.context)

    @property
    def reference_source(self) -> str | Path | SelectionRule:
        return self._source_and_identity[0]

    @property
    def is_listed(self) -> bool:
        """Whether the benchmark itself lists each clip's references."""
        return self.settings.references in ("paired", "released")

    @property
    def searches(self) -> bool:
        source = self.reference_source
        is_search = source in ("retrieved", "oracle") or isinstance(source, SelectionRule)
        return is_search and self.settings.has_references

    @property
    def reads_bank_features(self) -> bool:
        embeds_videos = self.searches and self.reference_source != "oracle"
        return bool(self.samples or (embeds_videos and self.settings.video_weight))

    def list_supported_views(self) -> list[str]:
        return ["exo", "ego"]

    @property
    def bank_view(self) -> str:
        default_view = "exo" if "exo" in self.list_supported_views() else "ego"
        return "exo" if self.is_listed else self.settings.bank or default_view

    @cached_property
    def library(self) -> LibraryBank | None:
        if not self.settings.library:
            return None
        from egokit.library.library import Library  # It imports torch, which is slow to import.

        directory = self.context.find_nearby(self.settings.library) or Path(self.settings.library)
        library = Library(directory, self.context, self.settings.encoder)
        return LibraryBank(library, self.items, self.query_videos)

    @cached_property
    def retriever(self) -> Model | None:
        if self.settings.library or not self.searches:
            return None
        retriever = create_retriever(self.context, self.settings.retriever)
        if retriever.labels.get("context", "none") != self.settings.context:
            settings = {"context": self.settings.context}
            return create_retriever(self.context, self.settings.retriever, settings)
        return retriever

    def get_dependencies(self) -> list[Model]:
        return [self.retriever] if self.retriever else []

    def read_bank_source(self) -> ClipSet:
        """Return the clips that the bank is built from."""
        source = self.reference_source
        column = REQUIRED_COLUMNS.get(str(source))
        if column and column not in self.items:
            raise UnsupportedError(
                f"The clips have no `{column}`, so they have no {source} references. "
                "Set `references` to retrieved, random or none."
            )
        if self.is_listed:
            partners = None if self.library else self.benchmark.partners
            if partners is None or (column == "pair" and column not in partners):
                raise UnsupportedError(f"The bank has no {source} references of these clips.")
            return ClipSet(partners, self.benchmark.features["exo"])
        if self.library:
            return self.library.select_clips(self.bank_view)
        try:
            return self.context.get_training_view(self.bank_view, captions=True).split("train")
        except SKIPPABLE_ERRORS as error:
            raise type(error)(
                f"{error} `shots`={self.settings.shots} needs a bank of references: training clips "
                "or a `library`. Without one, set `shots` to 0."
            ) from None

    @cached_property
    def bank_source(self) -> ClipSet:
        return self.read_bank_source()

    def build_bank(self) -> ClipSet:
        clips, column = self.bank_source, self.settings.reference_text or "text"
        if not (clips.count or self.context.benchmark_name):  # `caption` then shows no references.
            return clips
        if column != "text" and not (self.is_listed or self.library):
            clips = add_refined_text(self.context, {self.bank_view: clips})[self.bank_view]
            if "refined" in clips.clips:  # Raw and refined text are compared on the same clips.
                clips = select_text_column(clips, "refined")
        return select_text_column(clips, column)

    @property
    def bank_videos(self) -> VideoLookup:
        return self.library or self.context.get_bank_videos(self.bank_view)

    @property
    def selected_count(self) -> int:
        return self.settings.shots

    @cached_property
    def finder(self) -> ReferenceSelector | None:
        """Its `ReferenceSelector`, or None if it is shown no references."""
        settings = self.settings
        if not settings.has_references:
            return None
        bank = self.build_bank()
        validate_bank(self.items, bank.clips)
        retriever: BankRetriever | None = self.library
        if self.retriever:
            context_clips = self.benchmark.clips if settings.context == "video" else None
            model = cast(Embedder, self.retriever.load())  # `create_retriever` checked that.
            retriever = FeatureRetriever(model, self.get_query_features, context_clips)
        return ReferenceSelector(
            self.items,
            bank,
            self.reference_source,
            self.selected_count,
            retriever,
            settings.video_weight,
            settings.candidate_count,
            self.context.seed,
        )

    # The interface of `Model`.

    @property
    def labels(self) -> dict[str, object]:
        settings = self.settings
        bank = settings.library or self.bank_view
        return {
            "references": format_plugin(settings.references),
            "shots": settings.shots if settings.has_references else 0,
            "bank": bank if settings.has_references else "",
            "context": settings.context,
            "samples": self.samples,
        }

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if self.settings.has_references:
            if self.reference_source == "oracle":
                notes.append("Oracle references are chosen with the ground-truth caption.")
            elif isinstance(self.reference_source, Path):
                notes.append("The references come from a file, so a leak cannot be ruled out.")
            notes += self.bank_source.notes
        if self.retriever:
            notes += self.retriever.notes
        return notes

    def validate(self) -> None:
        if self.reference_source and self.settings.has_references:
            _ = self.bank_source
            if self.bank_view not in {"ego", *self.list_supported_views()}:
                raise UnsupportedError(
                    f"{self.name} was not trained with {self.bank_view} references. Set "
                    "`bank: ego` with retrieved references, or add exo to its `train_banks`."
                )
        super().validate()

    def get_cache_inputs(self) -> object:
        inputs: list[object] = [
            self.name,
            self.benchmark.identity,
            hash_table(self.items, QUERY_COLUMNS),
        ]
        if not self.settings.has_references:
            return inputs
        bank = self.bank_source
        inputs += [self._source_and_identity[1], self.context.seed, hash_table(bank.clips)]
        if self.library:
            return [inputs, self.library.encoder_key, self.library.video_hashes]
        if self.settings.reference_text in ("transcript", "refined"):
            inputs.append(get_refiner_identity(self.context, {self.bank_view: bank}))
        if self.reads_bank_features:
            inputs.append(self.hash_features(bank.clips, bank.features))
        if self.searches and self.reference_source != "oracle":
            clips = self.benchmark.clips
            features = self.benchmark.features[clips["view"].iloc[0]]
            available = clips[features.find_available(clips)] if self.context.partial else clips
            inputs.append(self.hash_features(available, features))
        return inputs

    def select_references(self, clips: pd.DataFrame) -> ReferenceClips:
        if self.finder:
            return self.finder.references(clips)
        return ReferenceClips(EMPTY_BANK, np.empty((len(clips), 0), int))

    def extract_query_frames(self, clips: pd.DataFrame) -> np.ndarray:
        """Return the generator's `frames` for clips that have only a video."""
        return np.empty((len(clips), 0, 0))

    def caption(self, frames: np.ndarray, clips: pd.DataFrame) -> list[str | None]:
        """Select the references of some clips, and generate their captions.

        Args:
            frames: The clips' features, of shape (clips, `samples`, feature_dim).
            clips: Rows of the benchmark's `clips`.

        Returns:
            A caption for each clip.
        """
        references = self.select_references(clips)
        captions = self.generator.generate_captions(frames, clips, references)
        rows = zip(captions, references.get_values("clip_id"), references.texts(), strict=True)
        for clip_id, (caption, ids, texts) in zip(clips.clip_id, rows, strict=True):
            ranks = caption.list_shown_ranks(len(ids))
            self._item_details[clip_id] = {
                "reference_ids": [ids[rank] for rank in ranks],
                "reference_texts": [texts[rank] for rank in ranks],
                **caption.metadata,
            }
        return [caption.text for caption in captions]

    def describe_items(self, clips: pd.DataFrame) -> pd.DataFrame:
        """Return what each captioned clip was shown, as columns for `scores.items`."""
        return pd.DataFrame([self._item_details[clip_id] for clip_id in clips.clip_id])

    def summarize_items(self, item_details: pd.DataFrame) -> list[str]:
        return self.generator.summarize_items(item_details)


class FeaturelessCaptioner(RetrievalAugmentedCaptioner):
    """A captioner whose generator reads videos itself, or reads nothing."""

    def caption_together(self, clips: pd.DataFrame, source: object) -> list[str | None]:
        return self.caption(self.extract_query_frames(clips), clips)


class CopyCaptioner(FeaturelessCaptioner):
    """`copy` returns the best reference's text, and `consensus` the most typical reference's."""

    names = ("copy", "consensus")
    is_shardable = False

    def resolve_types(self) -> None:
        if self.settings.library:
            self.input_type = "pixels"
        elif not self.searches:
            self.input_type = "nothing"

    def validate(self) -> None:
        if not self.settings.has_references:
            raise UnsupportedError(f"{self.name} needs a reference for every clip.")
        super().validate()

    @cached_property
    def generator(self) -> CopyGenerator:
        if self.name == "consensus" and self.finder:
            return CopyGenerator(NgramSimilarity(self.finder.bank.clips.text))
        return CopyGenerator()
