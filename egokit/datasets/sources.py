"""A user's clips with their features or videos, as a study file declares them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from egokit.datasets.clips import ClipSet, assign_validation_split, read_captioned_clips
from egokit.datasets.feature_stores import PLACEHOLDER
from egokit.datasets.features import Features
from egokit.io.data_root import DataRoot
from egokit.utils.settings import Settings

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
FrameRate = Rate | Literal["ek100"] | None  # "ek100" is the owners' rule for `rgb_frames`.


class ClipSource(Settings):
    """A clip table with its features or videos, each searched for under the data directory."""

    table: str
    columns: dict[str, str | None] = {}  # The table's column for a role, or None if it has none.
    view: Literal["ego", "exo"] = "ego"
    features: str = "features"  # Need not exist for a model that reads pixels.
    encoder: str | None = None
    per: Literal["video", "clip"] | None = None
    pattern: str | None = None
    rows_per_second: Rate | None = None
    channels_first: bool | None = None
    videos: str | None = None
    frames_per_second: FrameRate = None  # Of directories of frames.

    @field_validator("pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None and len(PLACEHOLDER.findall(pattern)) != 1:
            raise ValueError("a pattern needs `{video_id}` or `{clip_id}`, once")
        return pattern

    def read(self, root: DataRoot, validation_fraction: float) -> ClipSet:
        """Read the clips of this view. Without a column `split`, all are test clips."""
        columns = {role: name or "" for role, name in self.columns.items()}
        table = read_captioned_clips(root.find(self.table), self.view, columns)
        clips = table[table["view"] == self.view].reset_index(drop=True)
        clips["split"] = clips.get("split", "test")
        clips = assign_validation_split(clips, validation_fraction)
        features = Features(
            self.features,
            root,
            order=table.clip_id.tolist(),
            encoder=None if self.features in root.renames else self.encoder,
            table=clips,
            **self.model_dump(include={"per", "pattern", "rows_per_second", "channels_first"}),
        )
        return ClipSet(clips, features)
