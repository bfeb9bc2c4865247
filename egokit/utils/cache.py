"""The one cache. An entry is either complete or rebuilt, and any entry may be deleted."""

import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from egokit.utils import storage

CHECKSUM_FILENAME = ".seal"  # Written last. Holds a hash of the entry's other files.
ENTRY_NAME = re.compile(r"[0-9a-f]{16}(\.sqlite|\.npz)?")
NAMESPACES = {
    "answers": "language model outputs, and interrupted evaluations",
    "captioners": "trained captioners",
    "captions": "generated captions",
    "demo": "synthetic data",
    "features": "features extracted for a benchmark",
    "hashes": "hashes of files and code",
    "meteor": "METEOR's paraphrase index",
    "packs": "packed training features",
    "resamples": "bootstrap samples for `--json` results of version 0.3.0",
    "retrievers": "trained retrievers",
    "scores": "predictions with their scores",
    "tables": "converted training metadata of the release",
    "texts": "text vectors of frozen encoders",
    "tunings": "cross-validated hyperparameters of linear classifiers",
}

type ComputeMissing[T] = Callable[[list[str]], Iterable[dict[str, T]]]


def get_entry_path(namespace: str, key: str) -> Path:
    return storage.get_cache_directory() / namespace / key


def _list_files(entry: Path) -> list[Path]:
    paths = sorted(entry.rglob("*")) if entry.is_dir() else [entry]
    return [path for path in paths if path.is_file() and path.name != CHECKSUM_FILENAME]


def _compute_checksum(directory: Path) -> str:
    files = _list_files(directory)
    names = [path.relative_to(directory).as_posix() for path in files]
    return storage.hash_values(names, storage.hash_contents(files))


def _mark_used(entry: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


def is_valid(directory: Path) -> bool:
    """Whether an entry is complete and unmodified. If it is, it is marked as recently used."""
    path = directory / CHECKSUM_FILENAME
    if is_complete := path.is_file() and path.read_text("latin-1") == _compute_checksum(directory):
        _mark_used(directory)
    return is_complete


def get_or_build(
    namespace: str, key: str, build: Callable[[Path], object], resumes: bool = False
) -> Path:
    """Return the directory of an entry, calling `build` to fill it unless it is valid.

    Args:
        namespace: Cache subdirectory, one of `NAMESPACES`.
        key: From `cache_keys.make_key`.
        build: Writes files into the directory that it is given.
        resumes: Keep the files of an interrupted build, instead of emptying the directory.
    """
    directory = get_entry_path(namespace, key)
    if is_valid(directory):
        return directory
    with storage.wrap_write_errors(directory), storage.lock_path(directory):
        if not is_valid(directory):
            is_corrupt = (directory / CHECKSUM_FILENAME).exists()
            if is_corrupt or not resumes:
                storage.remove(directory)
            directory.mkdir(exist_ok=True)
            build(directory)
            storage.write_text(directory / CHECKSUM_FILENAME, _compute_checksum(directory))
    return directory


def copy_files(entry: Path, destination: Path) -> None:
    """Copy a complete entry's files, except its checksum."""
    ignore = shutil.ignore_patterns(CHECKSUM_FILENAME)
    shutil.copytree(entry, destination, ignore=ignore, dirs_exist_ok=True)


def get_or_compute_many[T](
    namespace: str, key: str, item_keys: Sequence[str], compute_missing: ComputeMissing[T]
) -> list[T]:
    """Return the cached text or bytes of each item key, computing the missing ones.

    Args:
        namespace: Cache subdirectory, one of `NAMESPACES`.
        key: Hash of the inputs that all items share.
        item_keys: Keys to look up. The result has this order.
        compute_missing: Takes the missing keys, shortest first, and yields {key: value} batches.
            Each batch is committed at once, so an interrupted job loses at most one.
    """
    path = get_entry_path(namespace, f"{key}.sqlite")
    with storage.wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            values = _read_or_insert(path, item_keys, compute_missing)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise OSError(f"Cannot write {path}: {error}.") from None
            path.unlink(missing_ok=True)
            values = _read_or_insert(path, item_keys, compute_missing)
    _mark_used(path)
    return [values[item_key] for item_key in item_keys]


def _read_or_insert[T](
    path: Path, item_keys: Sequence[str], compute_missing: ComputeMissing[T]
) -> dict[str, T]:
    with closing(sqlite3.connect(path, timeout=600)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, value)")
        values: dict[str, T] = {}

        def find_missing() -> list[str]:
            for key in set(item_keys) - values.keys():
                values.update(database.execute("SELECT key, value FROM items WHERE key = ?", [key]))
            # Sorted by length, so that a batch needs little padding.
            return sorted(set(item_keys) - values.keys(), key=lambda text: (len(text), text))

        if not find_missing():  # A pure reader does not wait for the writer's lock.
            return values
        with storage.lock_path(path):
            missing_keys = find_missing()
            for batch in compute_missing(missing_keys) if missing_keys else ():
                with database:
                    database.executemany("INSERT INTO items VALUES (?, ?)", batch.items())
                values |= batch
    return values


def delete_entry(namespace: str, key: str) -> None:
    """Delete the items that `get_or_compute_many` stored under `key`."""
    get_entry_path(namespace, f"{key}.sqlite").unlink(missing_ok=True)


def list_entries() -> Iterator[Path]:
    """Yield every entry, skipping unrelated files in the `EGOKIT_CACHE` directory."""
    for namespace in NAMESPACES:
        for path in sorted((storage.get_cache_directory() / namespace).glob("*")):
            if ENTRY_NAME.fullmatch(path.name):
                yield path


def get_entry_size(entry: Path) -> int:
    return sum(path.stat().st_size for path in _list_files(entry))


def prune(days: float) -> int:
    """Delete the unlocked entries that have been unused for `days`, and return the freed bytes."""
    freed_bytes = 0
    for entry in list_entries():
        if time.time() - entry.stat().st_mtime < days * 24 * 3600:
            continue
        with suppress(TimeoutError), storage.lock_path(entry, wait=False):
            freed_bytes += get_entry_size(entry)
            storage.remove(entry)
    return freed_bytes
