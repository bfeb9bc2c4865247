"""Vision-language models as captioners: local ones, and those behind a server."""

from collections.abc import Mapping
from functools import cached_property

from pydantic import Field

from egokit.evaluation.captioners.base import FeaturelessCaptioner
from egokit.models.base import ModelContext
from egokit.models.captioner.settings import ReferenceSettings
from egokit.models.captioning import CaptionGenerator
from egokit.models.pretrained.base import HubModel
from egokit.models.prompting import (
    REFERENCES_PLACEHOLDER,
    PromptSettings,
    PromptVideos,
)
from egokit.models.served import ServedGenerator, ServerSettings
from egokit.utils import hub
from egokit.utils.dependencies import require_library
from egokit.utils.errors import InputError
from egokit.utils.precision import Precision, resolve_precision

SERVED_PREFIX = "openai:"


class PromptedSettings(ReferenceSettings, PromptSettings):
    pass


class LocalSettings(PromptedSettings):
    batch_size: int | None = Field(default=None, ge=1)
    precision: Precision | None = None


class ServedSettings(PromptedSettings, ServerSettings):
    pass


class PromptedCaptioner(FeaturelessCaptioner):
    """It is shown no references unless one of its settings concerns them."""

    settings: PromptedSettings
    input_type = "pixels"

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        if all(settings.get(key) is None for key in ReferenceSettings.model_fields):
            settings = {**settings, "references": "none", "context": "none"}
        super().__init__(name, settings, context)
        if self.settings.has_references and REFERENCES_PLACEHOLDER not in self.settings.prompt:
            raise InputError(
                f"`prompt` has no {REFERENCES_PLACEHOLDER}, so {name} would not see its "
                f"{self.settings.shots} references. Add it, or set `shots` to 0."
            )

    @property
    def shows_reference_frames(self) -> bool:
        return self.settings.has_references and self.settings.reference_frames > 0

    @property
    def prompt_videos(self) -> PromptVideos:
        return PromptVideos(
            self.query_videos,
            self.bank_videos if self.shows_reference_frames else {},
            clamp=self.context.is_release_benchmark,
        )

    @property
    def labels(self) -> dict[str, object]:
        changed = self.settings.model_dump(
            include=set(PromptSettings.model_fields), exclude_defaults=True
        )
        return super().labels | changed | {"samples": self.settings.frames}


class VisionLanguageCaptioner(PromptedCaptioner, HubModel):
    settings: LocalSettings
    settings_class = LocalSettings

    is_in_family = staticmethod(hub.is_vision_language_model)

    @property
    def labels(self) -> dict[str, object]:
        return super().labels | {
            "revision": self.revision,
            "precision": resolve_precision(self.settings.precision),
        }

    def get_cache_inputs(self) -> object:
        if self.shows_reference_frames:
            return None  # Only its responses are cached, under the videos that were selected.
        return [super().get_cache_inputs(), self.labels]

    @cached_property
    def generator(self) -> CaptionGenerator:
        from egokit.models.pretrained.vlm import VisionLanguageGenerator

        settings, precision = self.settings, resolve_precision(self.settings.precision)
        return VisionLanguageGenerator(
            self.source, settings, self.prompt_videos, precision, settings.batch_size
        )


class ServedCaptioner(PromptedCaptioner):
    settings: ServedSettings
    settings_class = ServedSettings
    is_shardable = False  # `concurrency` bounds the requests of the whole job.

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        return name.startswith(SERVED_PREFIX)

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        if not settings.get("base_url"):
            raise InputError(
                f"{name} needs the URL of its server: add --set base_url=URL. "
                "There is no default, since the frames are sent there."
            )
        super().__init__(name, settings, context)

    def validate(self) -> None:
        require_library("openai", self.name)
        super().validate()

    def get_cache_inputs(self) -> None:
        """Responses are cached one by one, and a failed request must be retried."""

    @cached_property
    def generator(self) -> ServedGenerator:
        name = self.name.removeprefix(SERVED_PREFIX)
        return ServedGenerator(name, self.settings, self.prompt_videos, self.context.partial)
