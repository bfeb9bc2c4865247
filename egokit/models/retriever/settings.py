"""The retriever's settings, with the paper's as defaults. Importing them needs no torch."""

from collections.abc import Mapping
from typing import Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from egokit.models.baselines.settings import BayesSettings
from egokit.models.config import OptimizerConfig
from egokit.utils.plugins import is_plugin
from egokit.utils.precision import Precision
from egokit.utils.settings import Settings

EXAMPLES_DIRECTORY = "examples"  # In a saved hybrid: the clips that its classifier is fitted on.

PositiveRule = Literal["InfoNCE", "EgoNCE", "EgoExoNCE", "soft"]


class Architecture(Settings):
    """`text` names a Hugging Face encoder. None trains a causal Transformer from scratch."""

    network: Literal["transformer", "mlp"] = "transformer"
    width: int = Field(default=768, ge=1)
    layers: int = Field(default=4, ge=0)
    heads: int = Field(default=8, ge=1)
    samples: int = Field(default=4, ge=1)
    dropout: float = Field(default=0, ge=0, lt=1)  # On the input features.
    embedding: int = Field(default=256, ge=1)
    text: str | None = "google-bert/bert-base-uncased"
    frozen_text: bool = False
    zero_shot: float = Field(default=0, ge=0)
    text_width: int = 64
    text_layers: int = 1
    text_limit: int = 77

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if self.width % self.heads or (self.text is None and self.text_width % self.heads):
            raise ValueError("`heads` must divide `width` and `text_width`")
        if self.zero_shot and not (self.text and self.frozen_text):
            raise ValueError("`zero_shot` needs a frozen text encoder")
        return self


class InferenceSettings(BayesSettings):
    """The settings that a saved retriever also accepts."""

    # Whether to add the linear classifier. None means no, except for a saved hybrid.
    closed_form: bool | None = None
    precision: Precision | None = None

    @property
    def needs_classifier(self) -> bool:
        return bool(self.closed_form) or self.context == "video"

    @model_validator(mode="after")
    def _validate_context(self) -> Self:
        if self.closed_form is False and self.context == "video":
            raise ValueError("only the linear classifier reads `context`. Set `closed_form: true`")
        return self


def expand_loss_name(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Add the `positives` that a built-in `loss` name implies, unless `values` sets them.

    Apply this to each layer of settings before merging, so that the later layer decides.
    """
    if (loss := values.get(f"{prefix}loss")) in get_args(PositiveRule):
        return {f"{prefix}positives": loss, **values}
    return dict(values)


class RetrieverSettings(Architecture, OptimizerConfig, InferenceSettings):
    loss: object = "EgoExoNCE"  # The built-in loss, named after its `positives`, or a plug-in.
    positives: PositiveRule = "EgoExoNCE"
    views: Literal["ego", "exo", "both"] = "both"
    exo_text: Literal["text", "transcript", "refined"] = "text"
    same_clips: bool = False  # Keep only the exo clips that have all three text columns.
    by_scenario: bool = True

    _expand_loss_name = model_validator(mode="before")(lambda values: expand_loss_name(values))

    @field_validator("loss")
    @classmethod
    def _validate_loss(cls, loss: object) -> object:
        names = get_args(PositiveRule)
        if not (loss in names or callable(loss) or (isinstance(loss, str) and is_plugin(loss))):
            raise ValueError(f"expected {', '.join(names)}, a function or file.py:Name, got {loss}")
        return loss

    @model_validator(mode="after")
    def _validate_classifier_text(self) -> Self:
        uses_all_text = self.views == "ego" or (self.exo_text == "text" and not self.same_clips)
        if self.needs_classifier and not uses_all_text:
            raise ValueError(
                "hybrid, `closed_form` and `context` need `exo_text: text` and `same_clips: false`"
            )
        return self


# The `mlp` baseline: one hidden layer from ego features to frozen sentence embeddings.
MLP_SETTINGS = {
    "network": "mlp",
    "width": 512,
    "samples": 4,
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "frozen_text": True,
    "loss": "InfoNCE",
    "views": "ego",
    "epochs": 80,
    "batch_size": 256,
    "rate": 3e-3,
}
