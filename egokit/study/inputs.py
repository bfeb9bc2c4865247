"""The files that a notebook looked up, so that a later run can tell whether they have changed."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from egokit.io.data_root import DataRoot, walk
from egokit.utils import storage


def list_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths` and below them."""
    files = []
    for path in paths:
        below = [directory / name for directory, names in walk(path) for name in names]
        files += below or [path]
    return list(filter(Path.is_file, files))


class InputTracker:
    """Resolves lookups, each a directory and a name for `DataRoot.find_all`, once each.

    Directories are relative to `base_directory`, so that a run stores no absolute path.
    """

    def __init__(self, base_directory: Path) -> None:
        self.base_directory = base_directory
        self._open_root = cache(DataRoot)
        self.find_files = cache(self._find_files)
        self.hash_state = cache(self._hash_state)

    def make_relative(self, path: Path) -> str:
        return os.path.relpath(path, self.base_directory)

    def _find_files(self, directory: str, name: str) -> list[Path]:
        return list_files(self._open_root(self.base_directory / directory).find_all(name))

    def _hash_state(self, directory: str, name: str) -> str:
        return storage.hash_file_stats(self.find_files(directory, name))

    def is_unchanged(self, inputs: Iterable[list[str]]) -> bool:
        return all(self.hash_state(directory, name) == state for directory, name, state in inputs)
