"""An output directory of extracted features, with the provenance of each file."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from egokit.datasets.features import METADATA_FILENAME, VERSION
from egokit.io.data_root import is_hidden
from egokit.io.records import read_record
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items


class Provenance(NamedTuple):
    """The lines of a feature file's sidecar in `.sources`. Only the first is required."""

    source_hash: str = ""  # Of all inputs but the encoder. Empty while the file is being replaced.
    checksum: str = ""
    video_path: str = ""  # Relative to the feature directory.


@dataclass
class FeatureDirectory:
    """A user's files are never replaced. With `is_cache`, every file belongs to egokit."""

    path: Path
    is_cache: bool = False

    def read_metadata(self) -> dict[str, str]:
        return read_record(self.path / METADATA_FILENAME, ["encoder", "identity", "per"], VERSION)

    def claim(self, encoder_metadata: Mapping[str, str], per: Literal["video", "clip"]) -> None:
        """Record the encoder, or raise `InputError` if the directory holds other features."""
        self._validate_compatible(encoder_metadata["identity"], per)
        with storage.lock_path(self.path / METADATA_FILENAME):
            # Another process may have claimed it before the lock was acquired.
            self._validate_compatible(encoder_metadata["identity"], per)
            metadata = {"version": VERSION, **encoder_metadata, "per": per}
            storage.write_text(self.path / METADATA_FILENAME, json.dumps(metadata, indent=1))

    def _validate_compatible(self, identity: str, per: str) -> None:
        if self.is_cache:
            return
        metadata = self.read_metadata()
        if metadata and (metadata["identity"], metadata["per"]) != (identity, per):
            raise InputError(
                f"{self.path} has features per {metadata['per']} from {metadata['encoder']} "
                f"({metadata['identity']}), not per {per} from {identity}. Use another directory."
            )
        if not metadata and (names := sorted(path.name for path in self.path.glob("*.npy"))):
            raise InputError(
                f"{self.path} already contains {format_items(names)}. Use another directory."
            )

    def get_path(self, item_id: str) -> Path:
        """Return the feature file of a video or clip. `salad/cam01` is in a subdirectory."""
        segments = item_id.split("/")
        if {"", ".", ".."} & set(segments) or any(map(is_hidden, segments)) or "\0" in item_id:
            raise InputError(f"The id {item_id!r} cannot be a file name. Choose another id.")
        return self.path / f"{item_id}.npy"

    def _get_provenance_path(self, item_id: str) -> Path:
        return self.path / ".sources" / item_id.replace("/", "%2F")

    def _read_provenance(self, item_id: str) -> Provenance | None:
        path = self._get_provenance_path(item_id)
        if not path.exists():
            return None
        return Provenance(*path.read_text("utf-8", "replace").split("\n", 2))

    def lock(self, item_id: str, wait: bool) -> AbstractContextManager[None]:
        self.get_path(item_id)
        return storage.lock_path(self._get_provenance_path(item_id), wait)

    def save(self, item_id: str, rows: np.ndarray, source_hash: str, video: Path | None) -> None:
        path, provenance_path = self.get_path(item_id), self._get_provenance_path(item_id)
        video_path = make_relative_path(video.resolve(), self.path.resolve()) if video else ""
        storage.write_text(provenance_path, "")
        with storage.write_atomically(path) as temporary_path:
            np.save(temporary_path, rows.astype(np.float16))
        provenance = Provenance(source_hash, storage.hash_file(path), video_path)
        storage.write_text(provenance_path, "\n".join(provenance))

    def delete(self, item_id: str) -> None:
        """Delete an item's features, unless egokit did not write the file as it is."""
        path, provenance = self.get_path(item_id), self._read_provenance(item_id)
        if path.exists() and (self.is_cache or _is_unmodified(path, provenance)):
            path.unlink()
            self._get_provenance_path(item_id).unlink(missing_ok=True)

    def is_current(self, item_id: str, source_hashes: Collection[str], video: Path | None) -> bool:
        """Return whether the item's file was made from one of `source_hashes`.

        Raises:
            InputError: The file must not be replaced, because a user wrote it or because it
                belongs to an existing video other than `video`.
        """
        path, provenance = self.get_path(item_id), self._read_provenance(item_id)
        if not path.exists():
            return False
        if provenance is None or not _is_unmodified(path, provenance):
            if self.is_cache or (provenance is not None and not _is_readable_array(path)):
                return False
            raise InputError(
                f"{path} was modified or not written by egokit, so it is not replaced. "
                "Move it away, or use another directory."
            )
        if provenance.source_hash in source_hashes:
            return _is_readable_array(path)
        previous = (self.path / provenance.video_path).resolve()
        if video and provenance.video_path and previous.exists() and not previous.samefile(video):
            raise InputError(
                f"{path} holds the features of {previous}, not of {video}. "
                "Use another output directory, or extract a directory that contains both videos."
            )
        return False


def make_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, as valid Unicode that can be stored."""
    return os.fsencode(os.path.relpath(path, directory)).decode(errors="replace")


def _is_unmodified(path: Path, provenance: Provenance | None) -> bool:
    return provenance is not None and provenance.checksum in ("", storage.hash_file(path))


def _is_readable_array(path: Path) -> bool:
    with suppress(ValueError, EOFError):
        np.load(path, mmap_mode="r")
        return True
    return False
