"""Optimizer and logging settings of every trained model. Importing them needs no torch."""

from pydantic import Field

from egokit.utils.precision import Precision
from egokit.utils.settings import Settings


class OptimizerConfig(Settings):
    """AdamW with linear warm-up and cosine decay. `batch_size` is the total over all devices."""

    epochs: int = Field(default=5, ge=0)
    batch_size: int = Field(default=4096, ge=2)
    rate: float = Field(default=3e-5, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    precision: Precision | None = None
    # Logging cannot change the weights, so `model_dump` and the cache keys exclude it.
    log_with: str | list[str] = Field(default=[], exclude=True)  # Names of accelerate's trackers.
    log_directory: str = Field(default="logs", exclude=True)
