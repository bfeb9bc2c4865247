"""Manifests: the files of each dataset or checkpoint, and their sources."""

import os
import shlex
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from egokit.io.data_root import DataRoot
from egokit.io.text import parse_yaml, read_text
from egokit.utils import storage
from egokit.utils.errors import make_unknown_name_error
from egokit.utils.settings import FILE_NAME, Settings


class File(Settings):
    """A file from a `url`, from a Hugging Face `repo`, or to download as `manual` describes."""

    name: str = Field(pattern=FILE_NAME)
    url: str | None = None
    repo: str | None = None
    repo_type: Literal["dataset", "model"] = "dataset"
    revision: str | None = None  # Of the repo. Default: its latest.
    whole_repo: bool = False  # `name` is then a directory for all of its files.
    folder: str | None = Field(None, pattern=FILE_NAME)  # A subdirectory, for a common name.
    manual: str | None = None
    content: Literal["annotations", "features", "weights"] = "annotations"
    alternatives: list[str] = []  # Files that the reader accepts in its absence.
    megabytes: float | None = None
    sha256: str | None = None

    @property
    def path(self) -> str:
        """The path relative to the manifest's directory."""
        return f"{self.folder}/{self.name}" if self.folder else self.name

    @property
    def repo_path(self) -> str:
        """The path of the repository's URL."""
        return f"{'datasets/' if self.repo_type == 'dataset' else ''}{self.repo}"

    @property
    def unpacked(self) -> str:
        """The name that readers search for."""
        return self.path.removesuffix(".tar.gz")


class Manifest(Settings):
    title: str
    source: str
    licence: str
    items: int | None = None  # Of the official split.
    needs: list[str] = []
    files: list[File] = []
    makes: list[str] = []  # Files that are built from the downloads.
    also_needs: str | None = None  # Instructions for data without a fixed name, such as videos.


def load_manifest(name: str) -> Manifest:
    return _read_manifest(storage.get_package_data("data_manifests") / f"{name}.yaml")


@cache
def load_manifests() -> dict[str, Manifest]:
    paths = sorted(storage.get_package_data("data_manifests").glob("*.yaml"))
    return {path.stem: _read_manifest(path) for path in paths}


def _read_manifest(path: Path) -> Manifest:
    return Manifest.parse(parse_yaml(read_text(path), path), path)


def resolve_manifests(name: str) -> dict[str, Manifest]:
    """Return a manifest, given by name or YAML path, followed by its dependencies."""
    manifests = dict(load_manifests())
    if Path(name).suffix in (".yaml", ".yml"):
        manifests[Path(name).stem] = _read_manifest(Path(name))
        name = Path(name).stem
    if name not in manifests:
        raise make_unknown_name_error("dataset", name, manifests)
    resolved = {name: manifests[name]}
    for dependency in manifests[name].needs:
        resolved |= resolve_manifests(dependency)
    return resolved


def get_download_hint(filename: str, root: Path) -> str | None:
    """Return how to obtain the missing `filename`, if a manifest lists it."""
    for name, dataset in load_manifests().items():
        command = f"Get it with: egokit data fetch {name} --data {shlex.quote(str(root))}"
        if filename in dataset.makes:
            return command
        for file in dataset.files:
            if file.unpacked == filename:
                alternatives = "".join(f"\nIt can be replaced by {n}." for n in file.alternatives)
                return (file.manual or command) + alternatives
    return None


def open_data_root(path: str | Path | None, renames: dict[str, str] | None = None) -> DataRoot:
    """Open `path`, or else `EGOKIT_DATA`, or else `./data`."""
    return DataRoot(path or os.environ.get("EGOKIT_DATA") or "data", renames, get_download_hint)
