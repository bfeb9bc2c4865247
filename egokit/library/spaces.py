"""The models that embed a library's clips and its queries into one vector space."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.datasets.features import sample_clip_rows
from egokit.io.records import read_record
from egokit.io.video import Video
from egokit.models.base import ModelContext
from egokit.models.egoinstructor import discovery
from egokit.models.extraction import VideoEncoder, create_video_encoder
from egokit.models.pretrained.dual_encoder import TwoTowerEncoder
from egokit.models.pretrained.released_encoder import ReleasedEncoderModel
from egokit.models.protocols import SAMPLES, Embedder, FeatureSpec
from egokit.utils import hub, storage
from egokit.utils.errors import InputError

RETRIEVER_FILENAME, VERSION = "retriever.json", 1


class DualEncoderSpace:
    """One model embeds the library's videos, query videos and texts."""

    samples = SAMPLES

    def __init__(self, model: VideoEncoder) -> None:
        if not isinstance(model, TwoTowerEncoder):
            raise InputError(
                f"{model.name} is not a dual encoder: it has no text tower. "
                "Name one, such as google/siglip-base-patch16-224."
            )
        self.name, self.identity = model.source, hub.get_model_identity(model.source)
        self.embedder = self.query_encoder = model

    def select_seconds(self, video: Video, spans: pd.DataFrame, samples: int) -> np.ndarray:
        """Return (spans, samples) seconds, spread evenly over each time range."""
        fractions = (np.arange(samples) + 0.5) / samples
        ranges = [video.list_seconds(*span) for span in spans[["start", "end"]].to_numpy()]
        return np.array([seconds[(fractions * len(seconds)).astype(int)] for seconds in ranges])

    def save(self, library_directory: Path) -> None:
        """Do nothing, since the metadata of the library's features names the model."""


class ReleasedSpace:
    """The authors' retriever, on their encoders' features. A query is an ego video by default."""

    samples = 32

    def __init__(
        self,
        context: ModelContext,
        checkpoint: Path,
        exo_checkpoint: Path,
        query_encoder_name: str | Path | None,
    ) -> None:
        self.name = str(checkpoint)
        self.identity = f"EgoInstructor retriever@{storage.hash_contents([checkpoint])}"
        self._context, self._checkpoint, self._exo_checkpoint = context, checkpoint, exo_checkpoint
        self._query_encoder_name = query_encoder_name or discovery.ENCODERS["ego"]

    @cached_property
    def embedder(self) -> Embedder:
        from egokit.models.egoinstructor.retriever import load_released_retriever

        return load_released_retriever(self._checkpoint, self._context.root)

    @cached_property
    def query_encoder(self) -> VideoEncoder:
        root = self._context.root
        checkpoint = discovery.find_checkpoint(self._query_encoder_name, root, self._exo_checkpoint)
        encoder = create_video_encoder(self._context, checkpoint)
        self.validate_encoder(encoder)
        return encoder

    def validate_encoder(self, encoder: VideoEncoder) -> None:
        assert isinstance(encoder, ReleasedEncoderModel), "only they match a checkpoint's name"
        expects: dict[str, FeatureSpec] = self.embedder.expects  # type: ignore[attr-defined]
        expected, actual = expects[encoder.network.view].width, encoder.network.feature_dim
        if actual != expected:
            raise InputError(
                f"Feature dimension mismatch: {self.name} expects {expected}, and {encoder.name} "
                f"outputs {actual}. Use the two files that belong together."
            )

    def select_seconds(self, video: Video, spans: pd.DataFrame, samples: int) -> np.ndarray:
        """Return (spans, samples) seconds, sampled as the authors do."""
        start, end = spans[["start", "end"]].to_numpy(float).T
        video.validate_range(start.min(), end.max())
        return sample_clip_rows(start, end, self.query_encoder.count_rows(video), samples)

    def save(self, library_directory: Path) -> None:
        record = {"version": VERSION, "checkpoint": self.name}
        storage.write_text(library_directory / RETRIEVER_FILENAME, json.dumps(record, indent=1))


EmbeddingSpace = DualEncoderSpace | ReleasedSpace


def create_space(
    context: ModelContext,
    library_directory: Path,
    metadata: Mapping[str, str],
    retriever: str | Path | None = None,
    query_encoder: str | Path | None = None,
) -> EmbeddingSpace:
    """Return the space for a library whose features have this `metadata`."""
    if "checkpoint" not in metadata:
        if retriever or query_encoder:
            raise InputError(
                f"{metadata['encoder']} embeds everything in {library_directory}. --retriever and "
                f"--encoder are for a library made with --model {discovery.ENCODERS['exo']}."
            )
        return DualEncoderSpace(create_video_encoder(context, metadata["encoder"]))
    exo_checkpoint = Path(metadata["checkpoint"])
    record = read_record(library_directory / RETRIEVER_FILENAME, ["checkpoint"], VERSION)
    if record and not retriever:
        checkpoint = discovery.relocate_checkpoint(record["checkpoint"], context.root)
    else:
        name = retriever or discovery.RETRIEVER
        checkpoint = discovery.find_checkpoint(name, context.root, exo_checkpoint)
    return ReleasedSpace(context, checkpoint, exo_checkpoint, query_encoder)
