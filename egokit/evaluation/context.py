"""The implementation of `ModelContext` on top of a study file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, cast

from pydantic import Field

from egokit.benchmarks.base import Benchmark
from egokit.benchmarks.suite import Suite, SuiteSpec
from egokit.datasets.clips import ClipSet
from egokit.datasets.sources import FrameRate
from egokit.datasets.video_source import VideoSource
from egokit.io.video import Videos
from egokit.models.base import Model, ModelContext
from egokit.retrieval.actions import Taxonomy
from egokit.utils.errors import MissingDataError, UnsupportedError
from egokit.utils.plugins import Plugin, load_plugin

MAX_LOADED_MODELS = 3


class ModelSetup(SuiteSpec):
    """The keys of a study file that its benchmarks and models read."""

    partial: bool = False
    seeds: list[int] = Field(default=[0], min_length=1)
    taxonomy: tuple[str, str] | None = None  # A verb file and a noun file.
    refiner: str | None = None
    retriever: dict[str, object] = {}
    captioner: dict[str, object] = {}


@dataclass
class StudyContext:
    """Implements `ModelContext`. Copies made with `replace` share its containers."""

    setup: ModelSetup
    suite: Suite
    model_factory: Callable[[object, Mapping[str, object], ModelContext], Model]
    benchmark_name: str = ""
    seed: int = 0
    benchmark_override: Benchmark | None = None  # Replaces the study's benchmark of that name.
    loaded_models: dict[str, object] = field(default_factory=dict)
    call_cache: dict[str, object] = field(default_factory=dict)  # Cleared per evaluation call.
    # What the models of this context have resolved, which their results therefore depend on.
    resolved_paths: set[Path] = field(default_factory=set)
    plugins: dict[str, Plugin] = field(default_factory=dict)

    def __post_init__(self) -> None:
        setup = self.setup
        self.study_name, self.root = self.suite.path.stem, self.suite.root
        self.split: str = setup.split
        self.partial, self.refiner = setup.partial, setup.refiner
        self.has_own_videos = any(source.videos for source in setup.clips.values())
        self.is_release_benchmark = self.benchmark_name in setup.release
        self.held_out_scenarios = self.suite.get_held_out_scenarios(self.benchmark_name)

    @property
    def benchmark(self) -> Benchmark:
        return self.benchmark_override or self.suite.benchmark(self.benchmark_name)

    @property
    def taxonomy_files(self) -> list[Path]:
        return [self.root.find(name) for name in self.setup.taxonomy or ()]

    @property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(*self.taxonomy_files)

    def get_study_settings(self, section: Literal["retriever", "captioner"]) -> dict[str, object]:
        overrides = getattr(self.setup.benchmarks.get(self.benchmark_name), section, {})
        return {**getattr(self.setup, section), **overrides}

    def get_training_clips(self, captions: bool = False) -> dict[str, ClipSet]:
        return self.suite.get_training_clips(self.benchmark_name, captions)

    def get_training_view(self, view: str, captions: bool = False) -> ClipSet:
        clip_sets = self.get_training_clips(captions)
        if view not in clip_sets:
            raise UnsupportedError(f"{self.study_name} has no {view} training clips.")
        return clip_sets[view]

    def sample_training_clips(self, captions: bool = False) -> dict[str, ClipSet]:
        return self.suite.sample_training_clips(self.benchmark_name, captions)

    def get_video_sources(self) -> dict[str, VideoSource]:
        sources, directories = {}, self.suite.get_video_directories(self.benchmark_name)
        frame_rates = self.suite.get_frame_rates(self.benchmark_name)
        for view, clips in self.benchmark.clips.groupby("view"):
            directory = directories[view]
            videos = self._open_videos(directory, frame_rates.get(view))
            sources[view] = VideoSource(videos, self.benchmark.features[view].clamp)
            if not sources[view].find_available(clips).any():
                raise MissingDataError(
                    f"The model reads videos, and there are none of {self.benchmark_name}, such "
                    f"as {clips.video_id.iloc[0]!r}, under {directory}."
                )
        return sources

    def get_bank_videos(self, view: str) -> Videos:
        for source in self.setup.clips.values():
            if source.view == view and source.videos:
                return self._open_videos(self.root.find(source.videos), source.frames_per_second)
        return self._open_videos(self.root.path)

    def _open_videos(self, directory: Path, frame_rate: FrameRate = None) -> Videos:
        self.resolved_paths.add(directory)
        return self._get_or_create(
            f"videos {directory} {frame_rate}",
            partial(Videos, directory, frames_per_second=frame_rate),
        )

    def find_nearby(self, name: str) -> Path | None:
        for path in (Path(name).expanduser(), self.suite.path.parent / name):
            if path.exists():
                self.resolved_paths.add(path.absolute())
                return path.absolute()
        return None

    def find(self, name: str) -> Path:
        path = self.find_nearby(name) or self.root.find(name)
        self.resolved_paths.add(path)
        return path

    def resolve_model_source(self, name: str) -> str:
        return str(self.find_nearby(name) or name)

    def load_plugin(self, spec: object, arguments: Mapping[str, object] | None = None) -> Plugin:
        key = f"plugin {spec if isinstance(spec, str) else id(spec)} {arguments}"
        load = partial(load_plugin, spec, arguments, self.find_nearby)
        self.plugins[key] = self._get_or_create(key, load)
        return self.plugins[key]

    def _get_or_create[T](self, key: str, create: Callable[[], T]) -> T:
        if key not in self.call_cache:
            self.call_cache[key] = create()
        return cast("T", self.call_cache[key])

    def get_or_load[T](self, key: str, load: Callable[[], T]) -> T:
        models = self.loaded_models
        models[key] = model = models.pop(key) if key in models else load()
        if len(models) > MAX_LOADED_MODELS:
            del models[next(iter(models))]
        return cast("T", model)

    def create_model(self, name: object, settings: Mapping[str, object] | None = None) -> Model:
        return self.model_factory(name, settings or {}, self)
