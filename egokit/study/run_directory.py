"""A run's directory: a record of each notebook, and of which files egokit may replace."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from egokit.io.data_root import RUN_MARK, RUN_OUTPUTS
from egokit.io.text import check_version, read_json
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

VERSION = 3
SUMMARY_FILES = ["results.csv", "report.html"]  # Built from all the notebooks' records.
OUTDATED_DIRECTORY = ".outdated"
RUN_DIRECTORY_VARIABLE = "EGOKIT_RUN"  # Tells a run's kernels where it is.


@dataclass
class Record:
    """What one notebook has produced so far. The field names are keys of the stored format."""

    name: str
    study_file: str = ""
    key: str = ""  # A hash of the notebook, its parameters, the study's settings and the code.
    title: str = ""
    finished: bool = False
    repeatable: bool = True  # Whether `key` and `inputs` cover all that decides its outputs.
    results: list[dict[str, Any]] = field(default_factory=list)
    blocks: list[dict[str, Any]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)
    inputs: list[list[str]] = field(default_factory=list)  # Each a directory, a name and a state.


def _hash_output(path: Path) -> str:
    """Only a notebook's sources count, since Jupyter saves one that was merely opened."""
    if path.suffix == ".ipynb":
        with suppress(InputError, LookupError, TypeError):
            sources = ["".join(cell["source"]).strip() for cell in read_json(path)["cells"]]
            return storage.hash_values([source for source in sources if source])
    return storage.hash_file(path)


def is_contained(file: str) -> bool:
    """Whether a path from a stored record stays below the directory that it is relative to."""
    return not Path(file).is_absolute() and ".." not in Path(file).parts


@dataclass(frozen=True)
class RunDirectory:
    """Files are named by paths relative to `path`. The hash of each written file is registered."""

    path: Path

    @property
    def records_path(self) -> Path:
        return self.path / RUN_MARK

    def save_record(self, record: Record) -> None:
        text = json.dumps({"record_version": VERSION, **vars(record)})
        storage.write_text(self.records_path / f"{record.name}.json", text)

    def load_record(self, notebook_name: str) -> Record:
        path = self.records_path / f"{notebook_name}.json"
        fields = read_json(path)
        version = fields.pop("record_version", None)
        if version == 1:
            return self._migrate_version_1(fields)
        if version != 2:  # It only lacks `inputs`.
            check_version(version, VERSION, path)
        return Record(**fields)

    def _migrate_version_1(self, fields: dict[str, Any]) -> Record:
        """Version 1 registered no hashes, so its files are registered as they are now."""
        name = fields["name"]
        files = [*fields["files"], f"notebooks/{name}.ipynb"]
        for file in [*files, *SUMMARY_FILES]:
            if is_contained(file) and (self.path / file).is_file():
                self._register_file(file, self.path / file)
        outputs = {key: fields[key] for key in ("title", "results", "blocks", "left_out", "hashes")}
        record = Record(name, files=files, **outputs)
        self.save_record(record)
        return record

    def load_records(self) -> dict[str, Record]:
        paths = sorted(self.records_path.glob("[!.]*.json"))
        return {path.stem: self.load_record(path.stem) for path in paths}

    def _get_registration_path(self, file: str) -> Path:
        return self.records_path / "written" / storage.hash_values(file)

    def _register_file(self, file: str, content_path: Path) -> None:
        """The present hash stays valid too, in case the process dies before the replacement."""
        versions = filter(Path.is_file, (content_path, self.path / file))
        registration = {"file": file, "hashes": list(map(_hash_output, versions))}
        storage.write_text(self._get_registration_path(file), json.dumps(registration))

    def is_foreign(self, file: str) -> bool:
        """Whether `file` exists, and egokit did not write it or it was edited since."""
        path, registration_path = self.path / file, self._get_registration_path(file)
        if not path.exists():
            return False
        if not (is_contained(file) and registration_path.exists() and path.is_file()):
            return True
        registered_hashes = read_json(registration_path)["hashes"]
        # Some stored runs registered a notebook by its bytes.
        return {_hash_output(path), storage.hash_file(path)}.isdisjoint(registered_hashes)

    def validate_replaceable(self, files: Iterable[str]) -> None:
        if foreign_files := list(filter(self.is_foreign, files)):
            raise InputError(
                f"{self.path} holds {format_items(foreign_files)}, which egokit did not write as "
                "it is now. Move it away, or name another directory with --out."
            )

    def validate_for_study(self, study_name: str) -> None:
        """Raise unless the directory is free for a run, or holds a run of this study."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Name a directory with --out.")
        records = self.load_records()
        self.validate_replaceable(SUMMARY_FILES if records else RUN_OUTPUTS)
        study_names = {Path(record.study_file).stem for record in records.values()}
        if other_names := study_names - {study_name, ""}:
            raise InputError(
                f"{self.path} holds a run of the study {format_items(other_names)}. Name another "
                "directory with --out."
            )

    @contextmanager
    def write_file(self, file: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `file` once the block succeeds."""
        self.validate_replaceable([file])
        with storage.write_atomically(self.path / file) as temporary_path:
            yield temporary_path
            self._register_file(file, temporary_path)

    def write_text(self, file: str, text: str) -> None:
        with self.write_file(file) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def move_outdated_files(self, current_files: Collection[str]) -> None:
        """Move egokit's other files to where they cannot pass for current. Edited ones stay."""
        current_paths = set(map(self._get_registration_path, current_files))
        for registration_path in set(self.records_path.glob("written/[!.]*")) - current_paths:
            file = read_json(registration_path)["file"]
            if (self.path / file).exists() and not self.is_foreign(file):
                destination = self.path / OUTDATED_DIRECTORY / file
                destination.parent.mkdir(parents=True, exist_ok=True)
                (self.path / file).replace(destination)
            registration_path.unlink()
