"""The study file: where it is, its keys, and overrides of them."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from egokit.evaluation.context import ModelSetup
from egokit.io.text import check_version, parse_yaml, read_text
from egokit.models.retriever.settings import expand_loss_name
from egokit.utils import storage
from egokit.utils.errors import InputError, make_unknown_name_error
from egokit.utils.settings import FILE_NAME, Settings

VERSION = 1
# A line break would inject commands into the batch script.
SingleLine = Annotated[str, Field(pattern=r"^[^\r\n]*$")]

_copied_studies: dict[str, Path] = {}


class ModelSpec(Settings):
    """A `model` to run (by default, the one named like this entry) or a file of `predictions`."""

    model: object = None  # A name or, from Python, an object.
    settings: dict[str, object] = {}
    samples: int | None = Field(default=None, ge=1, le=1024)
    predictions: str | None = None
    columns: dict[str, str] = {}  # The column of the predictions file for each role.
    benchmarks: list[str] | None = None

    @model_validator(mode="after")
    def _validate_no_unused_keys(self) -> Self:
        if self.predictions and (self.settings or self.samples):
            raise ValueError("a file of `predictions` takes no `settings` or `samples`")
        if self.columns and not self.predictions:
            raise ValueError("`columns` applies only to a file of `predictions`")
        return self


class ClusterSpec(Settings):
    """The resources of each job. The `local` scheduler runs the same jobs on this machine."""

    scheduler: Literal["slurm", "local"] = "slurm"
    partition: SingleLine | None = None
    minutes: int = Field(default=720, ge=1)
    cpus: int = Field(default=4, ge=1)
    gpus: int = Field(default=0, ge=0)  # Per training job. Other jobs request at most one.
    processes: int | None = Field(default=None, ge=1)  # Per training job. Default: one per GPU.
    memory_gb: int | None = Field(default=None, ge=1)
    shards: int = Field(default=4, ge=1, le=1000)  # The number of feature extraction jobs.
    # Further options of sbatch.
    options: dict[Annotated[str, Field(pattern=FILE_NAME)], bool | int | SingleLine] = {}


class StudySpec(ModelSetup):
    version: int = VERSION
    description: str = ""
    data: str | None = None
    synthetic: bool = False  # Whether the data is generated.
    models: dict[str, ModelSpec | None] = dict.fromkeys(["chance", "ridge", "nearest", "lda"])
    feature_sets: dict[str, dict[str, str]] = {}
    notebooks: dict[str, dict[str, object] | None] = {}
    cluster: ClusterSpec | None = None


def list_built_in_studies() -> dict[str, Path]:
    directory = storage.get_package_data("notebooks") / "studies"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def use_copied_studies() -> None:
    """Resolve study names to the nearest `studies` directory at or above the working directory."""
    _copied_studies.clear()
    for directory in reversed([Path.cwd(), *Path.cwd().parents]):
        _copied_studies.update({path.stem: path for path in directory.glob("studies/*.yaml")})


def locate_study(study: str | Path) -> Path:
    study_paths = list_built_in_studies() | _copied_studies
    if str(study) in study_paths:
        return study_paths[str(study)]
    if not Path(study).suffix:
        raise make_unknown_name_error("study", study, study_paths)
    return Path(os.path.abspath(study))


def apply_overrides(
    values: Mapping[str, object], overrides: Mapping[str, object]
) -> dict[str, object]:
    """Return a copy of `values` with overrides such as `{"retriever.epochs": 3}` applied."""
    result = dict(values)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        target = result
        for parent in parents:
            target[parent] = child = copy.copy(target.get(parent) or {})
            if not isinstance(child, dict):
                raise InputError(f"Cannot set {key}: {parent} has no keys.")
            target = child
        target[name] = value
    return result


def read_spec(path: Path, overrides: Mapping[str, object]) -> StudySpec:
    values = parse_yaml(read_text(path), path)
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold keys such as `clips`, `benchmarks` and `models`.")
    check_version(values.get("version", VERSION), VERSION, path)
    if isinstance(values.get("retriever"), dict):
        values["retriever"] = expand_loss_name(values["retriever"])
    overrides = expand_loss_name(overrides, "retriever.")
    return StudySpec.parse(apply_overrides(values, overrides), path)
