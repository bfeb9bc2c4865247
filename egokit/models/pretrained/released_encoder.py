"""The authors' two video encoders as registry models. They reproduce the release's features."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from egokit.io.video import Video
from egokit.models.base import ModelContext
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.checkpoints import detect_model_type
from egokit.models.extraction import RowRequest, VideoEncoder
from egokit.utils import storage
from egokit.utils.errors import InputError, MissingDataError
from egokit.utils.precision import ResolvedPrecision, resolve_precision

if TYPE_CHECKING:
    from egokit.models.egoinstructor.extractor import ReleasedEncoder


class ReleasedEncoderModel(VideoEncoder):
    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        if not discovery.is_checkpoint_name(name):
            return False
        try:
            return detect_model_type(context.find(name)) in ("ego encoder", "exo encoder")
        except MissingDataError:  # A study skips an absent checkpoint later, when validating it.
            return Path(name).name in discovery.ENCODERS.values()

    @cached_property
    def precision(self) -> ResolvedPrecision:
        return resolve_precision(self.settings.precision)

    @cached_property
    def network(self) -> ReleasedEncoder:
        from egokit.models.egoinstructor.extractor import ReleasedEncoder

        return ReleasedEncoder(self.context.find(self.name), self.precision)

    @cached_property
    def feature_metadata(self) -> dict[str, str]:
        return {
            "encoder": self.network.name,
            "identity": self.network.identity,
            "checkpoint": str(self.network.checkpoint),
        }

    def get_cache_inputs(self) -> object:
        return [self.network.identity, self.precision]

    def list_source_hashes(self, video: Video) -> list[str]:
        return [storage.hash_values(video.hash_contents(), self.precision)]

    def count_rows(self, video: Video) -> int:
        return self.network.count_rows(video)

    def extract_many(self, requests: Iterable[RowRequest]) -> Generator[np.ndarray | InputError]:
        for request in requests:
            try:
                yield self.network.extract_rows(request.video, request.seconds)
            except InputError as error:
                yield error
