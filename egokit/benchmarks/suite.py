"""The benchmarks that a study file names, and the training clips for their models."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from egokit.benchmarks import declared, paper
from egokit.benchmarks.base import Benchmark
from egokit.datasets import leakage
from egokit.datasets.clips import (
    CLIP_COLUMNS,
    MAX_FIT_CLIPS,
    TEXT_COLUMNS,
    ClipSet,
    describe_exclusion,
)
from egokit.datasets.features import Features
from egokit.datasets.sources import ClipSource, FrameRate, Rate
from egokit.io.data_root import DataRoot
from egokit.utils.errors import (
    InputError,
    MissingDataError,
    UnsupportedError,
    format_items,
    log,
    make_unknown_name_error,
)
from egokit.utils.settings import FILE_NAME, Settings


class Declared(Settings):
    """A benchmark over the test clips of a source, or over all clips of `unseen` scenarios."""

    kind: Literal["ranking", "choice", "captioning"]
    clips: str
    title: str = ""
    relevance: Literal["paired", "same_text", "graded"] = "paired"
    against: str | None = None  # An exo source: the candidates, or a captioner's paired clips.
    questions: str | None = None
    columns: dict[str, str] = {}  # The column of the `questions` for a role.
    unseen: dict[Literal["val", "test"], list[str]] = {}
    captioner: dict[str, Any] = {}  # Overrides the study's settings for this benchmark.


class SuiteSpec(Settings):
    """The keys of a study file that describe its data."""

    split: Literal["test", "val"] = "test"
    validation: float = Field(default=0.15, gt=0, lt=1)  # Of training videos, if none is `val`.
    release: list[str] = []
    rows_per_second: Rate | None = None  # Of `feature_sets` that replace the release's features.
    frames_per_second: FrameRate = None  # Of directories of frames, for the `release` benchmarks.
    clips: dict[str, ClipSource] = {}
    benchmarks: dict[Annotated[str, Field(pattern=FILE_NAME)], Declared] = {}


class Suite:
    """A study's benchmarks and training clips. Each table is read once.

    Args:
        spec: The data keys of the study file.
        root: The data directory.
        path: The study file, for error messages.
        label: Adds the columns `verbs` and `nouns` that graded relevance needs.
    """

    def __init__(
        self,
        spec: SuiteSpec,
        root: DataRoot,
        path: Path,
        label: Callable[[pd.DataFrame], pd.DataFrame],
    ) -> None:
        self.spec, self.root, self.path, self.label = spec, root, path, label
        self.benchmark = cache(self._load_benchmark)
        self.source = cache(self._read_source)
        self._get_source_training = cache(self._read_source_training)
        self._get_release_training = cache(self._read_release_training)
        self._get_training = cache(self._read_training)

    def _load_benchmark(self, name: str) -> Benchmark:
        if name in self.spec.benchmarks:
            return self._load_declared(name, self.spec.benchmarks[name])
        if self.spec.split != "test":
            raise UnsupportedError(f"{name} has a test split only.")
        benchmark = paper.load(name, self.root)
        self._set_missing_rates(benchmark.features.values())
        return benchmark

    def _set_missing_rates(self, release_features: Iterable[Features]) -> None:
        for features in release_features:
            features.rows_per_second = features.rows_per_second or self.spec.rows_per_second

    def _read_source(self, name: str) -> ClipSet:
        if name not in self.spec.clips:
            raise make_unknown_name_error("clip source", name, self.spec.clips)
        return self.spec.clips[name].read(self.root, self.spec.validation)

    def _select_evaluated_clips(self, source: str, spec: Declared) -> ClipSet:
        clip_set, split = self.source(source), self.spec.split
        if spec.unseen and source == spec.clips:
            selected_scenarios = spec.unseen.get(split, [])
            scenarios = list(clip_set.clips.get("scenario", pd.Series(dtype=str)).unique())
            for name in selected_scenarios:
                if name.casefold() not in map(str.casefold, scenarios):
                    raise make_unknown_name_error(f"scenario of {source}", name, scenarios)
            clip_set = clip_set.select_rows(_is_in_scenarios(clip_set.clips, selected_scenarios))
        else:
            clip_set = clip_set.split(split)
        if clip_set.clips.empty:
            raise UnsupportedError(f"{self.spec.clips[source].table} has no {split} clips.")
        return clip_set

    def _get_evaluated_sources(self, spec: Declared) -> dict[str, ClipSet]:
        names = filter(None, [spec.clips, spec.against])
        return {name: self._select_evaluated_clips(name, spec) for name in names}

    def _load_declared(self, name: str, spec: Declared) -> Benchmark:
        clip_sets, notes = self._get_evaluated_sources(spec), []
        tables = {source: clip_set.clips for source, clip_set in clip_sets.items()}
        if spec.relevance == "graded":
            tables = {source: self.label(table) for source, table in tables.items()}
            notes.append(
                "Relevance is model-labelled, and favours losses trained on the same labels."
            )
        if tables[spec.clips].video_id.equals(tables[spec.clips].clip_id):
            notes.append(
                "Each clip counts as a separate video, so the intervals treat clips as independent."
            )
        for source, test in clip_sets.items():
            training = _select_training(self.source(source), self.get_held_out_scenarios(name))
            notes += leakage.describe_shared_videos(self._exclude_evaluated(training, name), test)
        return replace(
            self._build(name, spec, tables[spec.clips], tables.get(spec.against or "")),
            title=spec.title or name,
            features={clip_set.view: clip_set.features for clip_set in clip_sets.values()},
            origin=self.root.origin,
            split=self.spec.split,
            notes=tuple(notes),
        )

    def _build(
        self, name: str, spec: Declared, clips: pd.DataFrame, against: pd.DataFrame | None
    ) -> Benchmark:
        if spec.kind == "captioning":
            return declared.build_captioning(clips, name, against)
        if spec.kind == "choice":
            if not spec.questions:
                raise InputError(f"{self.path}: {name} needs a table of `questions`.")
            return declared.build_choice(clips, self.root.find(spec.questions), name, spec.columns)
        if against is None:
            return declared.TEXT_RANKING_BUILDERS[spec.relevance](clips, name)
        if (clips["view"].iloc[0], against["view"].iloc[0]) != ("ego", "exo"):
            raise InputError(f"{self.path}: {name} needs ego `clips` and exo ones `against`.")
        label_column = {"paired": "pair", "same_text": "text", "graded": None}[spec.relevance]
        return declared.build_cross_view_ranking(clips, against, label_column, name)

    def _get_sources_by_view(self, benchmark: str) -> dict[str, ClipSource]:
        """Return a benchmark's sources. One of the paper's gets a source with default settings."""
        if spec := self.spec.benchmarks.get(benchmark):
            sources = [self.spec.clips[name] for name in self._get_evaluated_sources(spec)]
            return {source.view: source for source in sources}
        rate = "ek100" if benchmark == "ek100_mir" else self.spec.frames_per_second
        source = ClipSource(table="", frames_per_second=rate)
        return dict.fromkeys(self.benchmark(benchmark).features, source)

    def get_video_directories(self, benchmark: str) -> dict[str, Path]:
        """Return by view the directory that contains a benchmark's videos."""
        sources = self._get_sources_by_view(benchmark)
        return {
            view: self.root.find(s.videos) if s.videos else self.root.path
            for view, s in sources.items()
        }

    def get_frame_rates(self, benchmark: str) -> dict[str, FrameRate]:
        """Return by view the rate of any directories of frames among a benchmark's videos."""
        sources = self._get_sources_by_view(benchmark)
        return {view: source.frames_per_second for view, source in sources.items()}

    def get_held_out_scenarios(self, benchmark: str | None) -> tuple[str, ...]:
        """Return the scenarios excluded from training. The test ones are excluded for `val` too."""
        spec = self.spec.benchmarks.get(benchmark or "")
        unseen = spec.unseen if spec else {}
        return tuple(sorted({*unseen.get("test", []), *unseen.get(self.spec.split, [])}))

    def get_training_clips(
        self, benchmark: str | None = None, captions: bool = False
    ) -> dict[str, ClipSet]:
        """Return by view the `train` and `val` clips that a model for `benchmark` may use.

        The release has separate clips for training on `captions`. Each view's `notes` count the
        excluded clips.
        """
        return self._get_training(benchmark or None, captions, tuple(self.spec.release))

    def sample_training_clips(
        self, benchmark: str, captions: bool = False, max_count: int = MAX_FIT_CLIPS
    ) -> dict[str, ClipSet]:
        """Return by view at most `max_count` `train` clips with text, for fitting a baseline."""
        return {
            view: clip_set.split("train").sample_for_fitting(max_count)
            for view, clip_set in self._get_training(benchmark, captions, (benchmark,)).items()
        }

    def _read_training(
        self, benchmark: str | None, captions: bool, release_benchmarks: tuple[str, ...]
    ) -> dict[str, ClipSet]:
        """Test data among a user's clips is an error. A user cannot edit the release's clips, so
        those that overlap any of `release_benchmarks` are excluded, and one model serves all."""
        tests, clip_sets = self._get_test_clips(benchmark), []
        held_out = self.get_held_out_scenarios(benchmark)
        for source, clip_set in self._get_source_training(held_out).items():
            training = self._exclude_evaluated(clip_set, benchmark)
            for test_source, test in tests.items():
                leakage.validate_no_test_overlap(training, test, self.spec.clips[source].table)
                if source != test_source:  # Otherwise the benchmark has this note.
                    clip_set = clip_set.add_notes(*leakage.describe_shared_videos(training, test))
            clip_sets.append(clip_set)
        if not clip_sets and self.spec.release:
            names = tuple(dict.fromkeys(filter(None, [*release_benchmarks, benchmark])))
            for clip_set in self._get_release_training(captions and not self.spec.clips, names):
                for test in tests.values():
                    clip_set = clip_set.add_notes(*leakage.describe_shared_videos(clip_set, test))
                clip_sets.append(clip_set)
        if not clip_sets:
            raise UnsupportedError(f"No clip of {self.path.stem} has the `split` train.")
        views = [clip_set.view for clip_set in clip_sets]
        if len(set(views)) < len(views):
            raise InputError(
                f"{self.path} has training clips for {format_items(views)}. "
                "Merge the sources of each view."
            )
        return dict(zip(views, clip_sets, strict=True))

    def _get_test_clips(self, benchmark: str | None) -> dict[str, ClipSet]:
        """Return by source the test clips of `benchmark`, or of every source if that is None."""
        if benchmark is None:
            return {name: self.source(name).split("test") for name in self.spec.clips}
        if benchmark in self.spec.benchmarks:
            return self._get_evaluated_sources(self.spec.benchmarks[benchmark])
        released = self.benchmark(benchmark)
        return {
            f"{benchmark} {view}": ClipSet(clips, released.features[view])
            for view, clips in released.clips.groupby("view")
        }

    def _exclude_evaluated(self, clip_set: ClipSet, benchmark: str | None) -> ClipSet:
        """With `split: val`, the validation clips are the evaluated ones, and are no leak."""
        return clip_set.split("train") if benchmark and self.spec.split == "val" else clip_set

    def _read_source_training(self, held_out: tuple[str, ...]) -> dict[str, ClipSet]:
        clip_sets = {}
        for name, source in self.spec.clips.items():
            clip_set = _select_training(self.source(name), held_out)
            if (clip_set.clips.split == "train").any():
                if held_out and "scenario" not in [*source.columns, *clip_set.clips]:
                    _validate_no_scenario_column(clip_set.clips, held_out, source.table)
                clip_sets[name] = _log_notes(_drop_unusable(clip_set))
        return clip_sets

    def _read_release_training(self, captions: bool, benchmarks: tuple[str, ...]) -> list[ClipSet]:
        from egokit.datasets.release_training import read_training

        clip_sets = read_training(self.root, captions, self.spec.validation)
        self._set_missing_rates(clip_set.features for clip_set in clip_sets)
        tests: list[ClipSet] = []
        for name in benchmarks:
            with suppress(InputError):  # No model can be scored on an unreadable benchmark.
                tests += self._get_test_clips(name).values()
        return [_log_notes(leakage.drop_test_overlap(_drop_unusable(c), tests)) for c in clip_sets]


def _is_in_scenarios(clips: pd.DataFrame, scenarios: Iterable[str]) -> pd.Series:
    names = clips.get("scenario", pd.Series("", clips.index))
    return names.str.casefold().isin([name.casefold() for name in scenarios])


def _select_training(source: ClipSet, held_out: Iterable[str]) -> ClipSet:
    return source.select_rows(
        (source.clips.split != "test") & ~_is_in_scenarios(source.clips, held_out)
    )


def _validate_no_scenario_column(clips: pd.DataFrame, held_out: Iterable[str], table: str) -> None:
    for name, values in clips.drop(columns=list(CLIP_COLUMNS), errors="ignore").items():
        if len(matches := values[_is_in_scenarios(values.to_frame("scenario"), held_out)]):
            raise InputError(
                f"{table} has no column `scenario`, but {name} contains {matches.iloc[0]!r}, which "
                f"is held out. Set `columns: {{scenario: {name}}}` on its source, or "
                "`columns: {scenario: null}` if that column has another meaning."
            )


def _drop_unusable(clip_set: ClipSet) -> ClipSet:
    """Exclude and count the clips without text or without features.

    If no clip has text, or none has features, all are retained: some models need only the other.
    """
    clip_set = _filter_with_note(clip_set, clip_set.has_text(*TEXT_COLUMNS), "have no text")
    with suppress(MissingDataError):
        clip_set = _filter_with_note(clip_set, clip_set.has_features(), "have no features")
    return clip_set


def _filter_with_note(clip_set: ClipSet, mask: np.ndarray, reason: str) -> ClipSet:
    if mask.all() or not mask.any():
        return clip_set
    note = describe_exclusion((~mask).sum(), clip_set.view, reason)
    return clip_set.select_rows(mask).add_notes(note)


def _log_notes(clip_set: ClipSet) -> ClipSet:
    for note in clip_set.notes:
        log.warning(note)
    return clip_set
