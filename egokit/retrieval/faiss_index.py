"""Approximate search with FAISS, on a GPU where FAISS can run there."""

import os
import subprocess
import sys
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import pandas as pd

from egokit.retrieval.search import (
    compute_search_recall,
    make_hit_table,
    search_top_k,
    validate_vectors,
)
from egokit.utils.errors import InputError, MissingDataError, log
from egokit.utils.progress import make_progress_bar

TARGET_RECALL = 0.96  # Recall@16, which decides how many lists of an inverted file are probed.
ADD_BATCH_SIZE = 65_536
# FAISS accepts a k of 2,048 on a GPU, but its scalar-quantizer kernels abort the process above 512.
GPU_MAX_K, GPU_MAX_PROBES = 512, 2048
GPU_TRIAL = (
    "import faiss, numpy; x = numpy.eye(8, dtype='f');"
    "index = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(8)); index.add(x); index.search(x, 1)"
)

type NativeIndex = Any  # FAISS has no type stubs.


def import_faiss() -> ModuleType:
    """FAISS is an extra, because its CPU and GPU distributions overwrite each other."""
    # On macOS, torch and FAISS each bundle an OpenMP runtime. Two crash unless one stays idle.
    is_macos = sys.platform == "darwin"
    if is_macos:
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    try:
        import faiss
    except ModuleNotFoundError:
        raise MissingDataError("An approximate index needs FAISS: pip install faiss-cpu") from None
    if is_macos:
        faiss.omp_set_num_threads(1)
    return faiss


@cache
def can_use_faiss_gpu() -> bool:
    """Try FAISS in a subprocess, because a build without kernels for this GPU aborts."""
    if import_faiss().get_num_gpus() == 0:
        return False
    trial = subprocess.run([sys.executable, "-c", GPU_TRIAL], capture_output=True, text=True)
    if trial.returncode:
        error = trial.stderr.strip()[-300:]
        log.warning("This FAISS build cannot run on this GPU, so it uses the CPU: %s", error)
    return trial.returncode == 0


def get_approximate_factory(clip_count: int) -> str:
    """Return the factory string of an inverted file whose codes take a quarter of the space."""
    list_count = 2 ** round(np.log2(clip_count**0.5) + 0.5)
    if can_use_faiss_gpu():
        return f"IVF{list_count},SQ8"
    return f"RR,IVF{list_count},RaBitQ7"  # Faster on a CPU, but not implemented for a GPU.


class FaissIndex:
    """A FAISS index of inner products."""

    def __init__(self, native: NativeIndex) -> None:
        self.native = native
        self.inverted_file = import_faiss().try_extract_index_ivf(native)

    @classmethod
    def build(cls, vectors: np.ndarray, factory: str) -> Self:
        faiss = import_faiss()
        try:
            index = cls(faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_INNER_PRODUCT))
            index._add_vectors(vectors)
        except RuntimeError as error:
            raise InputError(
                f"FAISS cannot build {factory!r} from {len(vectors):,} clips: {error}"
            ) from None
        if index.inverted_file:
            index._choose_probe_count(vectors)
        return index

    @classmethod
    def load(cls, path: Path) -> Self:
        faiss = import_faiss()
        # An index may name another file. It is only read, and only from this directory.
        flags = faiss.IO_FLAG_READ_ONLY | faiss.IO_FLAG_ONDISK_SAME_DIR
        return cls(faiss.read_index(str(path), flags))

    def save(self, path: Path) -> None:
        import_faiss().write_index(self.native, str(path))

    def _add_vectors(self, vectors: np.ndarray) -> None:
        if not self.native.is_trained:
            list_count = self.inverted_file.nlist if self.inverted_file else 0
            sample_size = min(len(vectors), max(20_000, 40 * list_count))
            rows = np.random.default_rng(0).choice(len(vectors), sample_size, replace=False)
            sample = np.asarray(vectors[np.sort(rows)], np.float32)
            validate_vectors(sample, "sampled bank")
            self.native.train(sample)
        with make_progress_bar("Indexing", len(vectors)) as bar:
            for start in range(0, len(vectors), ADD_BATCH_SIZE):
                batch = np.asarray(vectors[start : start + ADD_BATCH_SIZE], np.float32)
                validate_vectors(batch, "bank", first_index=start)
                self.native.add(batch)
                bar.update(len(batch))

    def _choose_probe_count(self, vectors: np.ndarray) -> None:
        """Probe as few lists as reach `TARGET_RECALL` for a sample of the bank's own vectors."""
        rows = np.sort(np.random.default_rng(0).permutation(len(vectors))[:256])
        queries = np.asarray(vectors[rows], np.float32)
        exact_hits = search_top_k(queries, vectors, 17)
        exact_hits = exact_hits[exact_hits.row != rows[exact_hits["query"]]]
        lists, previous_recall = self.inverted_file, 0.0
        lists.nprobe = min(2, lists.nlist)
        while lists.nprobe < lists.nlist:
            hits = make_hit_table(*self.native.search(queries, 17))
            recall = compute_search_recall(hits, exact_hits)
            if recall >= TARGET_RECALL or recall <= previous_recall:  # The codes limit the recall.
                return
            lists.nprobe, previous_recall = min(lists.nprobe * 3 // 2, lists.nlist), recall

    def set_parameters(self, parameters: str) -> None:
        import_faiss().ParameterSpace().set_index_parameters(self.native, parameters)
        vars(self).pop("gpu_copy", None)

    @cached_property
    def gpu_copy(self) -> NativeIndex | None:
        probe_count = self.inverted_file.nprobe if self.inverted_file else 0
        if probe_count > GPU_MAX_PROBES or not can_use_faiss_gpu():
            return None
        faiss = import_faiss()
        options = faiss.GpuMultipleClonerOptions()
        options.use_cuvs = False  # cuVS may reject scalar codes.
        try:
            return faiss.index_cpu_to_all_gpus(self.native, options)
        except RuntimeError as error:
            log.warning("FAISS cannot copy this index to the GPU, so it uses the CPU: %s", error)
            return None

    def _search_exhaustively(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        faiss, lists = import_faiss(), self.inverted_file
        if not lists:
            return faiss.knn(queries, self.native.reconstruct_n(), k, faiss.METRIC_INNER_PRODUCT)
        probe_count, lists.nprobe = lists.nprobe, lists.nlist
        try:
            return self.native.search(queries, k)
        finally:
            lists.nprobe = probe_count

    def search(
        self, queries: np.ndarray, k: int, exclude: tuple[np.ndarray, np.ndarray] | None
    ) -> pd.DataFrame:
        """Return the table that `search_top_k` would, but approximately."""
        validate_vectors(queries, "query", self.native.d)
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        max_excluded = 0
        if exclude:
            query_groups, bank_groups = exclude
            excluded_groups = bank_groups[np.isin(bank_groups, query_groups)]
            max_excluded = int(np.bincount(excluded_groups, minlength=1).max())
        k, depth = min(k, self.native.ntotal), int(min(k + max_excluded, self.native.ntotal))
        # Each stage takes the queries that the previous one left with fewer than k hits.
        stages = [(self.native.search, depth), (self._search_exhaustively, depth)]
        if k <= GPU_MAX_K and self.gpu_copy is not None:
            stages.insert(0, (self.gpu_copy.search, min(depth, GPU_MAX_K)))
        scores = np.empty((len(queries), k), np.float32)
        rows, pending = np.full(scores.shape, -1), np.arange(len(queries))
        for search_stage, stage_depth in stages:
            stage_scores, stage_rows = search_stage(queries[pending], stage_depth)
            if exclude:
                stage_rows[exclude[1][stage_rows] == exclude[0][pending, None]] = -1
            order = np.argsort(stage_rows < 0, kind="stable")[:, :k]
            scores[pending] = np.take_along_axis(stage_scores, order, 1)
            rows[pending] = np.take_along_axis(stage_rows, order, 1)
            pending = pending[rows[pending, -1] < 0]
            if not len(pending):
                break
        return make_hit_table(scores, rows)
