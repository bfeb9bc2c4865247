"""What a run needs in order to be verified or repeated elsewhere. It holds no absolute path.

provenance/run.json           Versions, data hashes, and the notebooks that ran
provenance/studies/NAME.yaml  The resolved study file, beside the user's notebooks and plug-ins
"""

import json
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

import egokit
from egokit.io.data_root import DataRoot
from egokit.io.text import check_version, read_json
from egokit.study.inputs import list_files
from egokit.study.jobs import Job
from egokit.study.run_directory import Record, RunDirectory
from egokit.study.study import Study
from egokit.utils import storage
from egokit.utils.errors import InputError
from egokit.utils.settings import Settings

VERSION = 1
MANIFEST_FILE = "provenance/run.json"
STUDY_DIRECTORY = "provenance/studies"
MAX_HASHED_BYTES = 1 << 30  # A larger input is identified by its files' names and sizes.
PLUGIN_NAME = re.compile(r"(?P<file>.+?\.py):\w+(\(.*\))?")


class RunManifest(Settings):
    """The contents of `run.json`."""

    version: int = VERSION
    study: str
    only: list[str]
    parameters: dict[str, Any]  # Overrides of the notebooks' parameters.
    versions: dict[str, str]
    inputs: dict[str, str]  # The hash of each file or directory under the data directory, by name.


def hash_input(root: DataRoot, name: str) -> str | None:
    """Return a hash that is the same on every machine, or None if `name` is not under `root`."""
    files = list_files(root.find_all(name)[:1])
    sizes = [(file.name, file.stat().st_size) for file in files]
    if sum(size for _, size in sizes) > MAX_HASHED_BYTES:
        return storage.hash_values(sizes)
    return storage.hash_contents(files) if files else None


def _list_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "egokit": egokit.__version__}
    with suppress(metadata.PackageNotFoundError):  # A checkout need not be installed.
        for requirement in metadata.requires("ego-instructor-eval") or ():
            with suppress(metadata.PackageNotFoundError):
                name = re.split(r"[^\w.-]", requirement)[0]
                versions[name] = metadata.version(name)
    return versions


class _StudyExporter:
    """Rewrites a study's paths for the run's directory, and collects the sources to copy there."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.sources: dict[str, Path] = {}  # By their path relative to the exported study file.

    def export_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.export_value(k): self.export_value(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(self.export_value, value))
        if not isinstance(value, str):
            return value
        plugin = PLUGIN_NAME.fullmatch(value)
        if plugin or value.endswith(".ipynb"):
            file = plugin["file"] if plugin else value
            if path := self.study.create_context().find_nearby(file):
                return self.add_source(path, file) + value.removeprefix(file)
        if os.path.isabs(value) and os.path.exists(value):  # It will be found under `--data`.
            is_data = Path(value).is_relative_to(self.study.root.path)
            return os.path.relpath(value, self.study.root.path) if is_data else Path(value).name
        return value

    def add_source(self, path: Path, name: str) -> str:
        if os.path.isabs(name) or ".." in Path(name).parts:
            name = f"{path.parent.name}/{path.name}"
        self.sources[name] = path
        return name


def write_provenance(
    directory: RunDirectory,
    study: Study,
    jobs: Sequence[Job],
    records: Iterable[Record],
    only: list[str],
    parameters: Mapping[str, object],
) -> None:
    exporter = _StudyExporter(study)
    spec = exporter.export_value(yaml.safe_load(study.dump_spec()))
    inputs = {}
    if not study.spec.synthetic:
        spec["data"] = os.path.relpath(study.root.path, directory.path / STUDY_DIRECTORY)
        data_path = os.path.relpath(study.root.path, directory.path)
        names = {n for record in records for path, n, _ in record.inputs if path == data_path}
        hashes = {
            exporter.export_value(n): hash_input(study.root, n) for n in sorted(names - {"."})
        }
        inputs = {name: value for name, value in hashes.items() if value}
    manifest = RunManifest(
        study=study.name,
        only=only,
        parameters=exporter.export_value(dict(parameters)),
        versions=_list_library_versions(),
        inputs=inputs,
    )
    for job in jobs:
        if not job.is_built_in and not job.listed_name.endswith(".ipynb"):  # An edited copy.
            exporter.sources[f"../{job.listed_name}.ipynb"] = job.path
    for name, source_path in exporter.sources.items():
        with directory.write_file(os.path.normpath(f"{STUDY_DIRECTORY}/{name}")) as temporary_path:
            temporary_path.write_bytes(source_path.read_bytes())
    spec_text = yaml.safe_dump(spec, sort_keys=False, allow_unicode=True)
    directory.write_text(f"{STUDY_DIRECTORY}/{study.name}.yaml", spec_text)
    directory.write_text(MANIFEST_FILE, json.dumps(manifest.model_dump(mode="json"), indent=1))


def read_provenance(run_path: Path) -> tuple[RunManifest, Path]:
    """Return a run's manifest, and the path of its resolved study file."""
    path = run_path / MANIFEST_FILE
    if not path.is_file():
        raise InputError(
            f"{run_path} has no {MANIFEST_FILE}. If it is a run of egokit 0.3.0 or earlier, run "
            "its study again with this directory as --out."
        )
    values = read_json(path)
    check_version(values.get("version"), VERSION, path)
    manifest = RunManifest.parse(values, path)
    return manifest, run_path / STUDY_DIRECTORY / f"{Path(manifest.study).name}.yaml"
