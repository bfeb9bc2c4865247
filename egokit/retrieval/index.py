"""A searchable bank of clips, saved with its clip table and the identity of its model."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from egokit.io.arrays import read_arrays
from egokit.io.records import read_record
from egokit.retrieval.faiss_index import FaissIndex, get_approximate_factory, import_faiss
from egokit.retrieval.search import DeviceBank, cache_on_gpu, search_top_k
from egokit.utils import storage
from egokit.utils.errors import InputError

VERSION = 1
RECORD_FILENAME = "index.json"
CLIPS_FILENAME, VECTORS_FILENAME, FAISS_FILENAME = "clips.parquet", "vectors.npy", "index.faiss"
EXACT = "exact"
MAX_EXACT_CLIPS = 500_000


class DamagedIndexError(InputError):
    """An index that egokit wrote, whose vectors or clips cannot be read."""


def read_index_record(directory: Path) -> dict[str, str]:
    """Return the index's metadata, empty if there is none. Raise on a foreign `index.json`."""
    return read_record(directory / RECORD_FILENAME, ["model", "factory", "parts"], VERSION)


@dataclass
class Index:
    """One vector for each clip, searchable by inner product. Create it with `build` or `load`.

    Attributes:
        clips: The clip table, whose row i belongs to vector i.
        model: The name of the model that computed the vectors.
        factory: "exact", or the FAISS factory string of an approximate index.
    """

    clips: pd.DataFrame
    model: str
    factory: str
    stored: np.ndarray | FaissIndex

    @classmethod
    def build(
        cls, vectors: np.ndarray, clips: pd.DataFrame, model: str, factory: str | None = None
    ) -> Self:
        """Build an index.

        Args:
            vectors: A (clips, dim) array, which may be a memory map.
            clips: A table with a row for each vector.
            model: The name of the model that computed the vectors.
            factory: "exact" or a FAISS factory string. The default is exact up to 500,000 clips.

        Returns:
            The index.

        Raises:
            InputError: The row counts differ, or FAISS is missing or cannot build `factory`.
        """
        if len(vectors) != len(clips):
            raise InputError(f"There are {len(vectors):,} vectors for {len(clips):,} clips.")
        if not factory:
            is_small = len(clips) <= MAX_EXACT_CLIPS
            factory = EXACT if is_small else get_approximate_factory(len(clips))
        stored = vectors if factory == EXACT else FaissIndex.build(vectors, factory)
        return cls(clips.reset_index(drop=True), model, factory, stored)

    def _validate_model(self, model: str) -> None:
        if model != self.model:
            raise InputError(f"This index was built with {self.model}, not {model}. Rebuild it.")

    @cached_property
    def _video_codes(self) -> tuple[np.ndarray, pd.Index]:
        return pd.factorize(self.clips.video_id)

    @cached_property
    def _bank(self) -> np.ndarray | DeviceBank:
        return cache_on_gpu(self.vectors())

    def tune(self, parameters: str) -> None:
        """Trade an approximate index's speed for recall.

        Args:
            parameters: FAISS search parameters, such as "nprobe=32" or "efSearch=64".

        Raises:
            InputError: This kind of index has no such parameter.
        """
        if isinstance(self.stored, FaissIndex):
            with suppress(RuntimeError):
                return self.stored.set_parameters(parameters)
        raise InputError(f"An index of type {self.factory} has no parameter {parameters!r}.")

    def search(
        self, queries: np.ndarray, model: str, k: int = 16, videos: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Find each query's best clips. An exact index stays on the GPU between calls if it fits.

        Args:
            queries: A (queries, dim) array.
            model: The name of the model that computed the queries.
            k: Hits per query. A smaller bank gives all of its clips.
            videos: Each query's own video, whose clips it never gets.

        Returns:
            A row for each hit, best first: its `query`, `row`, `score` and the clip's columns.

        Raises:
            InputError: `model` is not the index's, or `queries` has the wrong shape or a NaN.
        """
        self._validate_model(model)
        exclude = None
        if videos is not None:
            if len(videos) != len(queries):
                raise InputError(f"There are {len(videos):,} videos for {len(queries):,} queries.")
            clip_codes, video_ids = self._video_codes
            exclude = video_ids.get_indexer(videos), clip_codes
        return self.search_groups(queries, k, exclude)

    def search_groups(
        self, queries: np.ndarray, k: int, exclude: tuple[np.ndarray, np.ndarray] | None
    ) -> pd.DataFrame:
        """As `search`, with the `exclude` argument of `search_top_k`."""
        queries = np.ascontiguousarray(queries, np.float32)
        if isinstance(self.stored, FaissIndex):
            hits = self.stored.search(queries, k, exclude)
        else:
            hits = search_top_k(queries, self._bank, k, exclude)
        clips = self.clips.take(hits.row).drop(columns=hits.columns, errors="ignore")
        return pd.concat([hits, clips.set_axis(hits.index)], axis=1)

    def vectors(self) -> np.ndarray:
        """Return each clip's vector, as precisely as the index stores it."""
        if isinstance(self.stored, FaissIndex):
            return np.asarray(self.stored.native.reconstruct_n())
        return np.asarray(self.stored)

    def save(self, folder: str | Path) -> None:
        """Save the index. An interrupted save leaves the previous index intact.

        Args:
            folder: The directory, in which an earlier index is replaced.

        Raises:
            InputError: The directory has an `index.json` that egokit did not write.
        """
        directory = Path(folder)
        read_index_record(directory)
        with storage.lock_path(directory / RECORD_FILENAME):
            previous = sorted(directory.glob("parts-" + "[0-9a-f]" * 16))
            name = f"parts-{storage.hash_values(self.model, [path.name for path in previous])}"
            with storage.write_atomically(directory / name) as temporary_path:
                temporary_path.mkdir()
                self.clips.to_parquet(temporary_path / CLIPS_FILENAME)
                if isinstance(self.stored, FaissIndex):
                    self.stored.save(temporary_path / FAISS_FILENAME)
                else:
                    np.save(temporary_path / VECTORS_FILENAME, self.stored)
            record = {"version": VERSION, "model": self.model, "factory": self.factory}
            record_text = json.dumps(record | {"parts": name}, indent=1)
            storage.write_text(directory / RECORD_FILENAME, record_text)
            for outdated in filter(Path.is_dir, previous):
                for filename in (CLIPS_FILENAME, VECTORS_FILENAME, FAISS_FILENAME):
                    (outdated / filename).unlink(missing_ok=True)
                with suppress(OSError):  # It holds a file that egokit did not write.
                    outdated.rmdir()

    @classmethod
    def load(cls, folder: str | Path, model: str | None = None) -> Self:
        """Load a saved index, also while another process replaces it.

        Args:
            folder: The directory that `save` wrote.
            model: If given, the model that must have built the index.

        Returns:
            The index.

        Raises:
            InputError: The directory has no index, a damaged one, or one from another model.
        """
        directory = Path(folder)
        record = read_index_record(directory)
        if not record:
            raise InputError(f"{directory} holds no index.")
        parts_directory, is_exact = (
            directory / Path(record["parts"]).name,
            record["factory"] == EXACT,
        )
        if not is_exact:
            import_faiss()  # A missing library is not damage.
        try:
            clips = pd.read_parquet(parts_directory / CLIPS_FILENAME)
            if is_exact:
                stored = read_arrays(parts_directory / VECTORS_FILENAME)
            else:
                stored = FaissIndex.load(parts_directory / FAISS_FILENAME)
        except (RuntimeError, OSError, ValueError) as error:
            if read_index_record(directory) != record:  # A concurrent save deleted these files.
                return cls.load(directory, model)
            raise DamagedIndexError(
                f"The index in {directory} is damaged: {error}. Rebuild it."
            ) from None
        index = cls(clips, record["model"], record["factory"], stored)
        index._validate_model(model or index.model)
        return index
