"""Settings of the linear classifiers."""

from typing import Literal

from egokit.utils.settings import Settings


class ContextSettings(Settings):
    context: Literal["none", "video"] = "none"  # "video": read the other clips of each video.


class BayesSettings(ContextSettings):
    length: bool = True  # Whether to read each clip's duration.
    order: bool = True  # With video context, whether to read the order of the clips.
