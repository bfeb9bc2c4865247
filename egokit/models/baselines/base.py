"""The base class of the baselines that are fitted on a sample of the training clips."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property

from egokit.datasets.clips import ClipSet
from egokit.models.base import Model, ModelContext
from egokit.models.protocols import FeatureSpec
from egokit.utils.errors import UnsupportedError

MAX_BLOCK_VALUES = 1 << 24


def iter_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield slices of the rows of a matrix, each with at most `MAX_BLOCK_VALUES` values."""
    block_size = max(1, MAX_BLOCK_VALUES // column_count)
    return (slice(start, start + block_size) for start in range(0, row_count, block_size))


class FittedModel[Fit](Model):
    """Fits each view on first use.

    The registry passes a name, settings and a context. Outside a study, pass a `ClipSet` for each
    view instead, as in `Ridge({"ego": clips})`.
    """

    output_types = ("embeddings", "captions")
    device = "cpu"

    def __init__(
        self,
        source: str | Mapping[str, ClipSet],
        settings: Mapping[str, object] | None = None,
        context: ModelContext | None = None,
    ) -> None:
        name = source if isinstance(source, str) else self.names[0]
        super().__init__(name, settings or {}, context)  # type: ignore[arg-type]
        if not isinstance(source, str):
            self.training_clips = {v: clips.sample_for_fitting() for v, clips in source.items()}
            self._fits = {}

    @cached_property
    def training_clips(self) -> Mapping[str, ClipSet]:
        benchmark = self.context.benchmark
        clip_sets = self.context.sample_training_clips(benchmark.needs == "captions")
        for view in sorted(set(benchmark.clips["view"]) - clip_sets.keys()):
            raise UnsupportedError(f"{self.context.study_name} has no {view} training clips.")
        return clip_sets

    @property
    def corpus(self) -> list[str]:
        return [text for clips in self.training_clips.values() for text in clips.clips.text]

    @property
    def expects(self) -> dict[str, FeatureSpec]:
        return {v: FeatureSpec.from_features(c.features) for v, c in self.training_clips.items()}

    @property
    def notes(self) -> list[str]:
        return [note for clips in self.training_clips.values() for note in clips.notes]

    def validate(self) -> None:
        _ = self.training_clips

    def get_cache_inputs(self) -> object:
        return [clips.content_hash for clips in self.training_clips.values()]

    @abstractmethod
    def fit_view(self, clip_set: ClipSet) -> Fit: ...

    @cached_property
    def _fits(self) -> dict[str, Fit]:
        return self.context.get_or_load(str(self.cache_key), dict)

    def get_fit(self, view: str) -> Fit:
        if view not in self._fits:
            self._fits[view] = self.fit_view(self.training_clips[view])
        return self._fits[view]
