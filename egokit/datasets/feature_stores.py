"""Storage layouts of features: a directory of files, an archive, or the rows of one array."""

import difflib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, islice
from pathlib import Path

import numpy as np

from egokit.io.arrays import as_numeric_array, get_array_stem, read_arrays
from egokit.io.data_root import get_unique_file, walk
from egokit.io.hdf5 import HDF5_SUFFIX
from egokit.io.suffixes import strip_video_suffix
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items

PLACEHOLDER = re.compile(r"\{(video|clip)_id\}")
# Above either limit, files are hashed by size and modification time instead of by content.
MAX_HASHED_FILES, MAX_HASHED_BYTES = 20_000, 4 << 30


def _get_stem(filename: str) -> str | None:
    """Return the name of an array file without its suffix, or None for any other file."""
    stem, is_hdf5 = HDF5_SUFFIX.subn("", filename)
    return stem if is_hdf5 else get_array_stem(filename)


def _normalize_key(key: object) -> str:
    """Return an id with forward slashes and without a video suffix."""
    return strip_video_suffix(str(key).replace("\\", "/"))


def _hash_files(directory: Path, names: Sequence[str], by_content: bool) -> str:
    paths = (directory / name for name in names)
    is_small = by_content and len(names) <= MAX_HASHED_FILES
    if is_small and sum((directory / name).stat().st_size for name in names) <= MAX_HASHED_BYTES:
        return storage.hash_contents(paths)
    return storage.hash_values(list(map(storage.hash_file_stats, batched(paths, 4096))))


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    prefix, _, suffix = PLACEHOLDER.split(pattern)
    directories = "(?:.*/)?" if prefix else ""  # Without a prefix, they are part of the id.
    return re.compile(f"{directories}{re.escape(prefix)}(?P<id>.+){re.escape(suffix)}")


class FeatureStore(ABC):
    """Arrays keyed by the id of a video or a clip."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stat_hashes = {path: storage.hash_file_stats([path])}  # And of any subdirectories.

    def has_changed(self) -> bool:
        """Return whether the file was modified, or the directory's file list, since opening."""
        return any(
            not path.exists() or storage.hash_file_stats([path]) != stat_hash
            for path, stat_hash in self._stat_hashes.items()
        )

    @abstractmethod
    def __contains__(self, key: str) -> bool: ...

    @abstractmethod
    def keys(self) -> Iterable[str]: ...

    @abstractmethod
    def read(self, key: str) -> tuple[object, str]:
        """Return the value stored under `key`, and its location for error messages."""

    def iter_names(self) -> Iterable[str]:
        """Return the stored names of all entries, whether or not they match the pattern."""
        return self.keys()

    def hash_entries(self, keys: Sequence[str], by_content: bool) -> str:
        return _hash_files(self.path.parent, [self.path.name], by_content)

    def get_hint(self, key: str, entry_type: str) -> str:
        """Describe the entries that resemble the missing `key`, and a pattern that reads them."""
        key = _normalize_key(key)
        key_pattern = re.compile(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])")
        if similar := list(islice(filter(key_pattern.search, self.iter_names()), 3)):
            pattern = key_pattern.sub(f"{{{entry_type}_id}}", similar[0], count=1)
            return f'It has {format_items(similar)}: select one, as in `pattern: "{pattern}"`. '
        nearest = difflib.get_close_matches(key, list(islice(self.iter_names(), 1000)), 1, cutoff=0)
        return f"The nearest name there is {nearest[0]!r}. " if nearest else ""


class DirectoryStore(FeatureStore):
    """A file for each id, at any depth. With `is_exact`, an id is first tried as a full path."""

    def __init__(self, path: Path, pattern: str | None, is_exact: bool) -> None:
        super().__init__(path)
        self.is_exact = is_exact
        self.pattern = _compile_pattern(pattern) if pattern else None
        self.files: dict[str, tuple[str, ...]] = {}  # By the last component of the id.
        for name in self.iter_names():
            if key := self._parse_key(name):
                basename = _normalize_key(key).rpartition("/")[2]
                self.files[basename] = (*self.files.get(basename, ()), name)

    def iter_names(self) -> Iterator[str]:
        for directory, filenames in walk(self.path):
            self._stat_hashes.setdefault(directory, storage.hash_file_stats([directory]))
            prefix = "".join(f"{name}/" for name in directory.relative_to(self.path).parts)
            yield from (prefix + name for name in filenames if _get_stem(name))

    def _parse_key(self, name: str) -> str | None:
        if self.pattern is None:
            return _get_stem(name)
        match = self.pattern.fullmatch(name) or self.pattern.fullmatch(str(_get_stem(name)))
        return match["id"] if match else None

    def _find_files(self, key: str) -> Sequence[str]:
        key = key.replace("\\", "/")
        names = self.files.get(strip_video_suffix(key).rpartition("/")[2], ())
        if len(names) < 2 and "/" not in key:
            return names
        paths = {name: f"/{self._parse_key(name)}" for name in names}
        return (
            [name for name in names if self.is_exact and paths[name] == f"/{key}"]
            or [name for name in names if paths[name].endswith(f"/{key}")]
            or [n for n in names if _normalize_key(paths[n]).endswith(_normalize_key(f"/{key}"))]
        )

    def __contains__(self, key: str) -> bool:
        return bool(self._find_files(key))

    def keys(self) -> Iterable[str]:
        return (str(self._parse_key(names[0])) for names in self.files.values())

    def read(self, key: str) -> tuple[object, str]:
        paths = [self.path / name for name in self._find_files(key)]
        path = get_unique_file(paths, f"the features of {key!r}")
        return read_arrays(path), str(path)

    def hash_entries(self, keys: Sequence[str], by_content: bool) -> str:
        names = [name for key in keys for name in self._find_files(key)]
        return _hash_files(self.path, names, by_content)


class _IndexedStore[Location](FeatureStore):
    """One file, with an `index` from each id to the location of its entry."""

    def __init__(self, path: Path, index: Mapping[str, Location]) -> None:
        super().__init__(path)
        self.index = dict(index)
        for key, location in index.items():
            self.index.setdefault(_normalize_key(key), location)

    def locate(self, key: str) -> Location:
        return self.index[key if key in self.index else _normalize_key(key)]

    def __contains__(self, key: str) -> bool:
        return key in self.index or _normalize_key(key) in self.index

    def keys(self) -> Iterable[str]:
        return self.index


class ArchiveStore(_IndexedStore[object]):
    """One file of named arrays."""

    def __init__(self, path: Path, arrays: Mapping[object, object], pattern: str | None) -> None:
        index = {str(name): name for name in arrays}
        if pattern:
            matches = filter(None, map(_compile_pattern(pattern).fullmatch, index))
            index = {match["id"]: match.string for match in matches}
        super().__init__(path, index)
        self.arrays = arrays

    def iter_names(self) -> Iterable[str]:
        return map(str, self.arrays)

    def get_hint(self, key: str, entry_type: str) -> str:
        hint = super().get_hint(key, entry_type)
        if not 1 < len(self.arrays) < 5:
            return hint
        return (
            f"It contains {format_items(self.arrays)}. For one array with a row per clip, save "
            f"`features` with its `clip_ids`. {hint}"
        )

    def read(self, key: str) -> tuple[object, str]:
        return self.arrays[self.locate(key)], f"{self.path}, entry {key!r},"


class MatrixStore(_IndexedStore[int]):
    """One array whose row i belongs to clip i. A clip with several captions may repeat its row."""

    def __init__(self, path: Path, array: np.ndarray, clip_ids: Sequence[str]) -> None:
        unique_ids = list(dict.fromkeys(clip_ids))
        if array.ndim not in (2, 3) or len(array) not in (len(clip_ids), len(unique_ids)):
            raise InputError(
                f"{path} has shape {array.shape}, but needs one entry for each of "
                f"{len(unique_ids):,} distinct clips, in the order of their table."
            )
        index: dict[str, int] = {}
        for row, key in enumerate(clip_ids if len(array) == len(clip_ids) else unique_ids):
            first_row = index.setdefault(key, row)
            if first_row != row and not np.allclose(array[first_row], array[row], 1e-2, 1e-3):
                raise InputError(
                    f"{path}: rows {first_row} and {row} differ, and both belong to {key!r}. "
                    "Give different clips different ids."
                )
        super().__init__(path, index)
        self.array = array

    def take(self, keys: Sequence[str]) -> np.ndarray:
        return self.array[np.fromiter(map(self.locate, keys), int)]

    def read(self, key: str) -> tuple[object, str]:
        return self.array[self.locate(key)], f"{self.path}, entry {key!r},"

    def hash_entries(self, keys: Sequence[str], by_content: bool) -> str:
        return storage.hash_values(
            super().hash_entries(keys, by_content), list(map(self.locate, keys))
        )


def open_feature_store(
    path: Path, clip_ids: Sequence[str], pattern: str | None, is_exact: bool
) -> FeatureStore:
    """Open `path`. `clip_ids` names the rows of a single array, unless the file has its own."""
    if path.is_dir():
        return DirectoryStore(path, pattern, is_exact)
    contents = read_arrays(path)
    if isinstance(contents, Mapping) and {"clip_ids", "features"} <= set(contents):
        contents, clip_ids = contents["features"], list(map(str, contents["clip_ids"]))
    elif isinstance(contents, Mapping) and list(contents) not in (["features"], ["arr_0"]):
        return ArchiveStore(path, contents, pattern)
    return MatrixStore(path, as_numeric_array(contents, path), clip_ids)
