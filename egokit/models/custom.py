"""A user's own model: an object, or a class named by `file.py:Class`."""

from collections.abc import Mapping
from typing import Self, cast

from pydantic import ConfigDict

from egokit.models.base import InputType, Model, ModelContext
from egokit.models.protocols import SAMPLES
from egokit.models.torch_modules import unwrap_model
from egokit.utils.errors import InputError
from egokit.utils.plugins import is_plugin
from egokit.utils.settings import Settings


def get_input_type(model: object) -> InputType:
    if isinstance(model, Model):
        return model.input_type
    embeds_features, embeds_pixels = hasattr(model, "embed_clips"), hasattr(model, "embed_videos")
    if isinstance(getattr(model, "frames", None), int) and (embeds_pixels or not embeds_features):
        return "pixels"
    if embeds_pixels and not embeds_features:
        raise InputError("A model with `embed_videos` needs `frames`, the frame count per clip.")
    return "features" if getattr(model, "samples", SAMPLES) else "nothing"


def get_output_types(model: object) -> tuple[str, ...]:
    if isinstance(model, Model):
        return model.output_types
    embeds_clips = hasattr(model, "embed_clips") or hasattr(model, "embed_videos")
    is_supported = {
        "embeddings": embeds_clips and hasattr(model, "embed_texts"),
        "captions": hasattr(model, "caption") or hasattr(model, "caption_together"),
    }
    return tuple(name for name in is_supported if is_supported[name])


class ConstructorArguments(Settings):
    """Accepts any key. The plug-in loader validates them against the class's `__init__`."""

    model_config = ConfigDict(extra="allow")


class CustomModel(Model):
    """Its scores are never cached, since it may read weights from anywhere."""

    settings_class = ConstructorArguments
    # Permissive until `resolve_types`, which has to construct the user's class.
    input_type: InputType = "nothing"
    output_types: tuple[str, ...] = ("embeddings", "captions")

    @classmethod
    def matches_name(cls, name: object, context: ModelContext) -> bool:
        return is_plugin(name)

    def __init__(self, name: object, settings: Mapping[str, object], context: ModelContext) -> None:
        if isinstance(name, type):
            raise InputError(f"{name.__name__} is a class. Pass an instance: {name.__name__}().")
        if not isinstance(name, str):
            Settings.parse(settings, f"The settings of {type(name).__name__}")
        self.plugin = context.load_plugin(unwrap_model(name), settings)
        super().__init__(self.plugin.label, settings, context)
        self.is_factory = isinstance(name, str) and callable(self.plugin.target)

    @property
    def instance(self) -> object:
        return self.plugin.call_result if self.is_factory else self.plugin.target

    def resolve_types(self) -> None:
        self.input_type = get_input_type(self.instance)
        self.output_types = get_output_types(self.instance)
        self.is_shardable = getattr(self.instance, "is_shardable", True)

    def get_cache_inputs(self) -> None:
        return None

    def load(self) -> Self:
        """Return the user's object, which has the embedding or captioning methods."""
        return cast("Self", self.instance)
