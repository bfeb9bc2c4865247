"""The base class of every model, and the interface through which a model sees a study."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, Protocol, Self

from egokit.benchmarks.base import Benchmark
from egokit.datasets.clips import ClipSet
from egokit.datasets.video_source import VideoSource
from egokit.io.data_root import DataRoot
from egokit.io.video import Videos
from egokit.retrieval.actions import Taxonomy
from egokit.utils import cache_keys
from egokit.utils.errors import InputError, UnsupportedError
from egokit.utils.plugins import Plugin, to_json_value
from egokit.utils.settings import Settings

type InputType = Literal["features", "pixels", "nothing"]


class ModelContext(Protocol):
    """One benchmark and one seed of a study. `benchmark_name` is empty if there is no benchmark."""

    study_name: str
    benchmark_name: str
    seed: int
    root: DataRoot
    split: str
    partial: bool
    refiner: str | None
    has_own_videos: bool  # Whether a clip source of the study file declares `videos`.
    is_release_benchmark: bool
    held_out_scenarios: tuple[str, ...]

    @property
    def benchmark(self) -> Benchmark: ...

    @property
    def taxonomy_files(self) -> list[Path]: ...

    @property
    def taxonomy(self) -> Taxonomy: ...

    def get_study_settings(self, section: Literal["retriever", "captioner"]) -> dict[str, object]:
        """Return a section of the study file, with the benchmark's overrides applied."""

    def get_training_clips(self, captions: bool = False) -> dict[str, ClipSet]:
        """Return, by view, the `train` and `val` clips that a model may learn from."""

    def get_training_view(self, view: str, captions: bool = False) -> ClipSet: ...

    def sample_training_clips(self, captions: bool = False) -> dict[str, ClipSet]:
        """Return, by view, the bounded sample of `train` clips on which baselines are fitted."""

    def get_video_sources(self) -> dict[str, VideoSource]:
        """Return the benchmark's videos by view, or raise `MissingDataError`."""

    def get_bank_videos(self, view: str) -> Videos:
        """Return the videos of the clip source for `view`, or else of the data directory."""

    def find_nearby(self, name: str) -> Path | None:
        """Find a path relative to the working directory or to the study file."""

    def find(self, name: str) -> Path:
        """Find a path with `find_nearby`, or else under the data directory."""

    def resolve_model_source(self, name: str) -> str:
        """Return the nearby directory of a Hugging Face model, or else `name`."""

    def load_plugin(self, spec: object, arguments: Mapping[str, object] | None = None) -> Plugin:
        """Resolve an object or `file.py:Name`, once per evaluation call."""

    def get_or_load[T](self, key: str, load: Callable[[], T]) -> T:
        """Share loaded weights between model instances, in a small LRU cache."""

    def create_model(self, name: object, settings: Mapping[str, object] | None = None) -> Model:
        """Resolve another model in the registry, for the same benchmark and seed."""


class Model(ABC):
    """A named model with validated settings. Construction loads no weights and imports no torch.

    A subclass defines the methods in `models.protocols` for its `output_types`, and loads weights
    lazily in a `cached_property`.
    """

    names: ClassVar[tuple[str, ...]] = ()
    settings_class: ClassVar[type[Settings]] = Settings
    is_seeded: ClassVar[bool] = False  # Whether a study evaluates it once per seed.
    is_trainable: ClassVar[bool] = False
    accepts_samples: ClassVar[bool] = True  # Whether `samples` can be overridden for evaluation.
    is_shardable = False  # Whether processes may each predict a part of the clips.
    input_type: InputType = "features"
    # "embeddings" and "captions" answer benchmarks. "features" is for `egokit extract`.
    output_types: tuple[str, ...] = ("embeddings",)

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        return name in cls.names

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        self.name = name
        self.context = context
        values = {**self.get_default_settings(), **settings}
        self.settings = self.settings_class.parse(values, f"The settings of {name}")

    def get_default_settings(self) -> Mapping[str, object]:
        """Return the settings that the study file gives this model."""
        return {}

    @property
    def seed_count(self) -> int | None:
        """If it `is_seeded`, how many of the study's seeds it uses. None means all."""
        return None

    @property
    def labels(self) -> dict[str, object]:
        """Result columns to add to its scores. Read again after prediction."""
        return {}

    @property
    def notes(self) -> list[str]:
        """Remarks for its scores. Read before prediction, for the cache key, and again after."""
        return []

    def get_dependencies(self) -> Sequence[Model]:
        """Return the models that it calls during prediction, such as a captioner's retriever."""
        return []

    def resolve_types(self) -> None:  # noqa: B027
        """Set `input_type` and `output_types`, if that is too expensive for the constructor."""

    def validate(self) -> None:
        """Raise `MissingDataError` or `UnsupportedError` if it cannot run. Must be cheap."""
        for dependency in self.get_dependencies():
            dependency.validate()

    @abstractmethod
    def get_cache_inputs(self) -> object:
        """Return what decides its predictions besides its code, settings and dependencies.

        The value must be JSON-serialisable. None disables the caching of its scores.
        """

    @cached_property
    def cache_key(self) -> str | None:
        inputs = self.get_cache_inputs()
        dependency_keys = [dependency.cache_key for dependency in self.get_dependencies()]
        if inputs is None or None in dependency_keys:
            return None
        settings = to_json_value(self.settings)
        return cache_keys.make_key(type(self), self.name, settings, inputs, dependency_keys)

    def train(self) -> Path:
        """Train the model unless it is cached, and return its directory."""
        raise InputError(
            f"{self.name} is not trained by a study. Name retriever, hybrid, mlp or captioner."
        )

    def ensure_trained(self) -> None:
        """Run the training step of its dependencies, then its own."""
        for dependency in self.get_dependencies():
            dependency.ensure_trained()
        if self.is_trainable:
            self.train()

    def load(self) -> Self:
        """Return the model, trained and ready to embed or caption."""
        self.ensure_trained()
        return self

    @property
    def extracts_features(self) -> bool:
        """Whether `prepare_benchmark` has videos to encode."""
        return False

    def prepare_benchmark(self, benchmark: Benchmark, samples: int | None) -> Benchmark:
        """Return the benchmark with the features that this model reads."""
        return benchmark


def create_retriever(
    context: ModelContext, name: object, settings: Mapping[str, object] | None = None
) -> Model:
    """Resolve the model that selects a captioner's reference clips. It must embed features."""
    retriever = context.create_model(name, settings)
    retriever.resolve_types()
    if "embeddings" not in retriever.output_types:
        raise UnsupportedError(f"{retriever.name} cannot retrieve: it outputs no embeddings.")
    if retriever.input_type == "pixels":
        raise UnsupportedError(
            f"{retriever.name} cannot retrieve: it reads pixels, and reference clips are selected "
            "by their features. Set `retriever` to a model that reads features, such as ridge."
        )
    return retriever
