"""The video files of a set of clips, with the same interface as `Features`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from egokit.io.video import Videos
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items


@dataclass(frozen=True)
class VideoSource:
    """The videos of one view. With `clamp`, clips may extend past the end of their video."""

    videos: Videos
    clamp: bool = False

    def find_available(self, clips: pd.DataFrame) -> np.ndarray:
        return np.array([video_id in self.videos for video_id in clips.video_id], bool)

    def content_hash(self, clips: pd.DataFrame) -> str:
        """Hash the file stats of the clips' videos, which are too large to read for a key."""
        self.require(clips)
        video_ids = clips.video_id.unique()
        return storage.hash_values([self.videos[video_id].hash_stats() for video_id in video_ids])

    def require(self, clips: pd.DataFrame) -> None:
        """Raise `InputError` if the video of any clip is missing."""
        if len(missing := clips.video_id[~self.find_available(clips)].unique()):
            raise InputError(
                f"There are no videos {format_items(missing)} under {self.videos.path}. Add them, "
                "or score the other clips with --partial (`partial: true` in a study)."
            )
