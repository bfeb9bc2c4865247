"""Resumable training state, stored atomically with accelerate's `save_state`."""

import time
import zipfile
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import OPTIMIZER_NAME, RNG_STATE_NAME, WEIGHTS_NAME
from torch import nn

from egokit.models.checkpoints import get_trainable_state
from egokit.utils import storage
from egokit.utils.errors import log

SAVE_INTERVAL_SECONDS = 60
MAX_SAVE_TIME_FRACTION = 0.02  # A slow save lengthens the interval.
HISTORY_FILENAME = "history.pt"


def _is_intact(checkpoint: Path) -> bool:
    """Verify the CRC of each file, which `torch.load` does not do."""
    try:
        for name in (WEIGHTS_NAME, f"{OPTIMIZER_NAME}.bin", HISTORY_FILENAME):
            with zipfile.ZipFile(checkpoint / name) as archive:
                if archive.testzip():
                    return False
    except (zipfile.BadZipFile, FileNotFoundError):
        return False
    return True


class TrainingState:
    """The loss of each step, the validation score of each epoch, and the best epoch's weights.

    It is saved with the prepared model and optimizer, in a subdirectory named after the step.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, directory: Path) -> None:
        self.accelerator, self.model, self.directory = accelerator, model, directory
        self.losses: list[float] = []
        self.scores: list[float] = []
        self.best_weights: dict[str, torch.Tensor] = {}
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

        # Checkpoints omit frozen weights and the DDP wrapper's prefix, so they are small and load
        # with any number of processes.
        def select_weights(_models: object, weights: list[object], _directory: str) -> None:
            weights[0] = get_trainable_state(model)

        def unwrap_model(models: list[nn.Module], _directory: str) -> None:
            models[0] = model

        accelerator.register_save_state_pre_hook(select_weights)
        accelerator.register_load_state_pre_hook(unwrap_model)

    def add_score(self, score: float) -> None:
        """Record an epoch's validation score, and copy the weights if it is the best so far."""
        self.scores.append(score)
        if score >= max(self.scores):
            weights = get_trainable_state(self.model)
            self.best_weights = {name: weights[name].to("cpu", copy=True) for name in weights}

    def save_if_due(self) -> None:
        start_time = time.monotonic()
        if start_time < self._next_save_time or not self.accelerator.is_main_process:
            return
        storage.remove(checkpoint := self.directory / f"{len(self.losses):012}")
        with storage.write_atomically(checkpoint) as temporary_path:
            self.accelerator.save_state(str(temporary_path), safe_serialization=False)
            # Training seeds itself. Restoring this would overwrite the caller's random state.
            (temporary_path / f"{RNG_STATE_NAME}_0.pkl").unlink()
            history = self.losses, self.scores, self.best_weights
            torch.save(history, temporary_path / HISTORY_FILENAME)
        for path in set(self.directory.iterdir()) - {checkpoint}:
            storage.remove(path)
        min_interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
        self._next_save_time = start_time + max(SAVE_INTERVAL_SECONDS, min_interval)

    def load_latest(self) -> None:
        checkpoint = max(self.directory.glob("[0-9]*"), default=None)
        if checkpoint is None:
            return
        if not _is_intact(checkpoint):
            log.warning("The checkpoint %s is damaged, so training restarts.", checkpoint)
            return
        self.accelerator.load_state(str(checkpoint), strict=False, map_location="cpu")
        history = torch.load(checkpoint / HISTORY_FILENAME, weights_only=True)
        self.losses, self.scores, self.best_weights = history
