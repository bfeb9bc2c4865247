"""The captioners' settings, with the paper's values as defaults. They need no torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from egokit.models.config import OptimizerConfig
from egokit.retrieval.selection import CANDIDATE_COUNT, VIDEO_WEIGHT
from egokit.utils.precision import Precision
from egokit.utils.settings import Settings

View = Literal["ego", "exo"]


class Architecture(Settings):
    """Without a `language_model`, a study trains a tiny one on its own captions."""

    language_model: str | None = "HuggingFaceTB/SmolLM2-1.7B"
    vocabulary: Literal["all", "training"] = "all"  # The tokens that it can generate.
    samples: int = Field(default=4, ge=1)
    width: int = Field(default=1024, ge=1)
    resampler_layers: int = Field(default=6, ge=1)
    queries: int = Field(default=64, ge=1)
    heads: int = Field(default=8, ge=1)
    every: int = Field(default=1, ge=1)  # Cross-attention precedes every n-th layer.
    expansion: int = Field(default=4, ge=1)  # Of the added feed-forward layers.
    dropout: float = Field(default=0, ge=0, lt=1)


class TrainingConfig(Architecture, OptimizerConfig):
    """Each batch samples its number of references from `train_shots`, and its bank likewise."""

    epochs: int = Field(default=3, ge=0)
    batch_size: int = Field(default=32, ge=2)
    rate: float = Field(default=1e-5, gt=0)
    train_shots: list[int] = Field(default=[0, 1, 2, 4, 8], min_length=1)
    train_banks: list[View] = Field(default=["exo"], min_length=1)
    train_references: object = "mined"  # Or "retrieved", "diverse" or a selector plug-in.
    train_retriever: Literal["retriever", "hybrid"] | None = None
    folds: int = Field(default=3, ge=2)


class ReferenceSettings(Settings):
    """How any captioner's references are selected."""

    references: object = "retrieved"  # A built-in source, a file of clip ids or a selector plug-in.
    shots: int = Field(default=4, ge=0, le=64)
    bank: View | None = None  # Default: exo, unless it was trained with ego references only.
    library: str | None = None  # Replaces `bank` and `retriever`.
    encoder: str | None = None  # For the query videos, if the library uses the authors' encoders.
    reference_text: Literal["text", "transcript", "refined"] | None = None
    retriever: object = "retriever"
    context: Literal["none", "video"] = "none"  # What the retriever sees besides the clip.
    video_weight: float = Field(default=VIDEO_WEIGHT, ge=0, le=1)
    candidate_count: int = Field(default=CANDIDATE_COUNT, ge=1, le=2048)

    @property
    def has_references(self) -> bool:
        return self.references != "none" and self.shots > 0

    @model_validator(mode="after")
    def _validate_context(self) -> Self:
        is_unused = self.references in ("random", "oracle", "paired", "released")
        if self.context == "video" and (is_unused or self.library or not self.has_references):
            raise ValueError("`context` reaches a captioner only through `references: retrieved`")
        return self


class GenerationConfig(Settings):
    """How the trained captioner decodes."""

    beams: int = Field(default=3, ge=1, le=64)
    max_tokens: int = Field(default=64, ge=1, le=512)
    rerank: bool = False  # Choose the beam that is most similar to the references.
    blank: bool = False  # A control: hide the clip from the captioner, but not from the retriever.


class SavedCaptionerSettings(ReferenceSettings, GenerationConfig):
    precision: Precision | None = None


class CaptionerSettings(TrainingConfig, ReferenceSettings, GenerationConfig):
    seed_count: int | None = Field(default=None, ge=1, exclude=True)  # Default: all seeds.
