"""The base class of models that `egokit train --out` saved."""

from pathlib import Path
from typing import ClassVar

from egokit.datasets import leakage
from egokit.io.data_root import walk
from egokit.io.text import read_json
from egokit.models import checkpoints
from egokit.models.base import Model, ModelContext
from egokit.utils import hub, storage


class SavedModel(Model):
    model_type: ClassVar[str]  # As recorded in the directory's config.
    frozen_model_key: ClassVar[str]  # The architecture key naming weights that are not saved.

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        directory = context.find_nearby(name)
        return directory is not None and checkpoints.get_model_type(directory) == cls.model_type

    @property
    def directory(self) -> Path:
        return self.context.find(self.name)

    @property
    def labels(self) -> dict[str, object]:
        return {"revision": self.hash_weights()[:12], **super().labels}

    @property
    def notes(self) -> list[str]:
        if (self.directory / leakage.SEEN_FILENAME).is_file():
            return super().notes
        note = f"{self.name} does not record its training clips, so no leak can be ruled out."
        return [note, *super().notes]

    def validate(self) -> None:
        context = self.context
        if context.benchmark_name:
            leakage.validate_not_trained_on(
                self.directory, context.benchmark.clips, context.held_out_scenarios, context.split
            )
        super().validate()

    def hash_weights(self) -> str:
        """Hash the directory's files and the identity of the frozen model that it refers to."""
        files = [parent / name for parent, names in walk(self.directory) for name in names]
        architecture = read_json(self.directory / checkpoints.CONFIG).get("architecture", {})
        frozen_model = architecture.get(self.frozen_model_key)
        frozen_identity = frozen_model and hub.get_model_identity(frozen_model)
        return storage.hash_values(storage.hash_contents(files), frozen_identity)
