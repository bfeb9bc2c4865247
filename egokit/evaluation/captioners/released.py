"""The authors' released captioners."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pandas as pd
from pydantic import Field

from egokit.benchmarks.base import Benchmark
from egokit.datasets.clips import ClipSet
from egokit.datasets.features import Features
from egokit.evaluation.captioners.base import FeaturelessCaptioner
from egokit.io.arrays import get_array_stem
from egokit.models.base import ModelContext
from egokit.models.captioner.settings import ReferenceSettings
from egokit.models.captioning import VideoLookup
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.checkpoints import detect_model_type, get_trained_shots
from egokit.models.extraction import create_video_encoder, extract_sampled
from egokit.models.protocols import SAMPLES
from egokit.retrieval.references import select_text_column
from egokit.utils import storage
from egokit.utils.errors import InputError, MissingDataError, format_items
from egokit.utils.precision import Precision, resolve_precision
from egokit.utils.settings import Settings

if TYPE_CHECKING:
    from egokit.io.video import Videos
    from egokit.models.egoinstructor.captioner import ReleasedCaptioner
    from egokit.models.egoinstructor.generator import ReleasedGenerator
    from egokit.models.egoinstructor.prompts import Example

SELECTED_COUNT = 15  # As many as the authors list, since some references cannot be read.
XVIEW_EXAMPLE_ID = "E4DOL_INS_000000"


class ReleasedSettings(ReferenceSettings):
    references: object = "released"
    shots: int = Field(default=0, ge=0, le=SELECTED_COUNT)
    retriever: object = discovery.RETRIEVER
    xview: bool = False
    batch_size: int | None = Field(default=None, ge=1)
    precision: Precision | None = None


class ReleasedCaptionerModel(FeaturelessCaptioner):
    settings: ReleasedSettings
    settings_class = ReleasedSettings
    study_settings_class = Settings
    input_type = "pixels"
    selected_count = SELECTED_COUNT

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        if get_array_stem(name) is None and not discovery.is_checkpoint_name(name):
            return False
        try:
            return detect_model_type(context.find(name)) == "captioner"
        except MissingDataError:  # `validate` says how to download it.
            return "captioner" in Path(name).name

    def __init__(self, name: str, settings: Mapping[str, object], context: ModelContext) -> None:
        values = {key: value for key, value in settings.items() if value is not None}
        if values.get("shots") == 0:
            values["references"] = "none"
        elif values.get("references") != "none" and "shots" not in values:
            values["shots"] = get_trained_shots(Path(name))
        if "library" in values:
            values.setdefault("references", "retrieved")
        super().__init__(name, values, context)

    @cached_property
    def network(self) -> "ReleasedCaptioner":
        from egokit.models.egoinstructor.captioner import ReleasedCaptioner

        checkpoint, settings = self.context.find(self.name), self.settings
        return ReleasedCaptioner(
            checkpoint, self.context.root, settings.batch_size, settings.precision
        )

    def read_bank_source(self) -> ClipSet:
        """By default, the exo clips that the benchmark lists and whose videos are on disk."""
        if self.library or self.is_listed:
            return super().read_bank_source()
        if self.settings.bank or self.benchmark.partners is None:
            clip_set = super().read_bank_source()
        else:
            clip_set = ClipSet(self.benchmark.partners, self.benchmark.features["exo"])
        videos, video_ids = self.bank_videos, clip_set.clips.video_id
        available_ids = [name for name in video_ids.unique() if name in videos]
        if not available_ids:
            raise MissingDataError(
                f"{self.name} reads its references' frames, and none of their videos, such as "
                f"{format_items(video_ids.unique(), 3)}, is on disk. Add them, or set `references` "
                "to none."
            )
        return clip_set.select_rows(video_ids.isin(available_ids))

    def build_bank(self) -> ClipSet:
        if self.library:
            return super().build_bank()
        clips, features = self.bank_source.clips, self.bank_source.features
        # The authors' code shows the raw speech.
        column = self.settings.reference_text or ("transcript" if "transcript" in clips else "text")
        if self.is_listed and column in clips:  # It also shows references whose text is empty.
            return ClipSet(clips.assign(text=clips[column]), features)
        if self.reads_bank_features:
            videos = self.bank_videos
            damaged_ids = [name for name in clips.video_id.unique() if _is_damaged(videos, name)]
            clips = clips[~clips.video_id.isin(damaged_ids)].reset_index(drop=True)
            features = self._load_features(clips, features, videos)
        return select_text_column(ClipSet(clips, features), column)

    def _find_encoder(self, clips: pd.DataFrame, features: Features) -> Path | None:
        """Return the released encoder for these clips, or None if their features are on disk."""
        if (
            self.context.root.find_all(str(features.source))
            and features.find_available(clips).all()
        ):
            return None
        return self.context.find(discovery.ENCODERS[clips["view"].iloc[0]])

    def _load_features(
        self, clips: pd.DataFrame, features: Features, videos: VideoLookup
    ) -> Features:
        if encoder := self._find_encoder(clips, features):
            samples = getattr(self.retriever, "samples", SAMPLES)
            return extract_sampled(
                create_video_encoder(self.context, encoder),
                cast("Videos", videos),
                clips,
                samples,
                True,
            )
        return features

    def get_query_features(self, clips: pd.DataFrame) -> Features:
        return self._load_features(clips, super().get_query_features(clips), self.query_videos)

    def hash_features(self, clips: pd.DataFrame, features: Features) -> object:
        if encoder := self._find_encoder(clips, features):
            return storage.hash_contents([encoder])
        return super().hash_features(clips, features)

    @property
    def labels(self) -> dict[str, object]:
        return super().labels | {"precision": resolve_precision(self.settings.precision)}

    @property
    def notes(self) -> list[str]:
        if not self.settings.has_references or self.library:
            return super().notes
        if self.reference_source == "released":
            note = "The authors' references may have been chosen with the ground-truth caption."
        else:
            note = f"The bank is the {self.bank_source.count:,} clips whose videos are on disk."
        return [*super().notes, note]

    def validate(self) -> None:
        checkpoint, root = self.context.find(self.name), self.context.root
        discovery.find_base_directory(checkpoint, root)
        discovery.find_captioner_tokenizer(checkpoint, root)
        has_example = XVIEW_EXAMPLE_ID in set(self.items.clip_id)
        if self.settings.xview and (self.settings.has_references or not has_example):
            raise InputError("`xview` is for ego4d_cooking with no references. Set `shots` to 0.")
        super().validate()

    def get_cache_inputs(self) -> object:
        video_stats = []
        if self.settings.has_references and not self.library:
            videos, video_ids = self.bank_videos, self.bank_source.clips.video_id.unique()
            video_stats = [videos[name].hash_stats() for name in video_ids if name in videos]
        return [super().get_cache_inputs(), self.network.identity, video_stats]

    def prepare_benchmark(self, benchmark: Benchmark, samples: int | None) -> Benchmark:
        """Normalise the ground-truth captions as the authors do, and drop clips if `partial`."""
        from egokit.models.egoinstructor.generator import find_unreadable_clips

        scored = self.benchmark
        if self.context.partial:
            errors = find_unreadable_clips(self.network, self.query_videos, scored.clips)
            scored = scored.keep(set(scored.items.clip_id) - errors.keys())
        normalize = self.network.prompter.normalize_ground_truth
        return scored.apply_respacing([normalize(texts[0]) for texts in scored.items.references])

    def _build_xview_examples(self) -> dict[str, "Example"]:
        """Each clip gets the first item's text, and that item gets its first reference's."""
        from egokit.models.egoinstructor.prompts import Example

        assert self.benchmark.partners is not None
        item = self.items.set_index("clip_id").loc[XVIEW_EXAMPLE_ID]
        partner = self.benchmark.partners.set_index("clip_id").loc[item.partners[0]]
        examples = dict.fromkeys(self.items.clip_id, Example(item.text, item.instruction))
        return examples | {XVIEW_EXAMPLE_ID: Example(partner.transcript, partner.instruction)}

    @cached_property
    def generator(self) -> "ReleasedGenerator":
        from egokit.models.egoinstructor.frames import Clip, make_benchmark_clip
        from egokit.models.egoinstructor.generator import ReleasedGenerator

        settings = self.settings
        columns = ["instruction", *["partner_instructions"] * (self.reference_source == "released")]
        return ReleasedGenerator(
            self.network,
            settings.shots if settings.has_references else 0,
            self.query_videos,
            self.bank_videos if settings.has_references else {},
            Clip if self.library else make_benchmark_clip,  # A user's frame rate may vary.
            self.items.set_index("clip_id").filter(columns).to_dict("index"),
            self._build_xview_examples() if settings.xview else {},
        )


def _is_damaged(videos: VideoLookup, video_id: str) -> bool:
    try:
        _ = videos[video_id].duration
    except InputError:
        return True
    return False
