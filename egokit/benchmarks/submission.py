"""The submission file of EPIC-KITCHENS-100's multi-instance retrieval challenge.

Its fields are those that the challenge's two baselines, JPoSE and MI-MM, write.
"""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from egokit.benchmarks.base import Predictions
from egokit.benchmarks.matching import get_ids
from egokit.benchmarks.ranking import Ranking
from egokit.metrics.arrays import copy_as_floats, to_numpy
from egokit.utils import storage
from egokit.utils.errors import InputError

ZIP_COMMENT = b"egokit submission, version 1"
LEVEL_FIELDS = ("sls_pt", "sls_tl", "sls_td")  # Pre-training, training labels and training data.


class _PortablePickler(pickle.Pickler):
    """NumPy 2 pickles an array under a private name that an older NumPy on a server lacks."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def validate_destination(path: Path) -> None:
    if path.suffix.lower() != ".zip":
        raise InputError(f"The challenge takes a zip file. Name it {path.stem}.zip.")
    if not path.exists():
        return
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if archive.comment == ZIP_COMMENT:
                return
    raise InputError(f"{path} exists, and egokit did not write it. Choose another name.")


def _build_matrix(benchmark: Ranking, predictions: Predictions) -> np.ndarray:
    """Return (clips, sentences) scores from 0 to 1, as the challenge specifies."""
    rows = benchmark.get_score_rows(predictions)
    scores = to_numpy(copy_as_floats(rows["v2t"][:] if "v2t" in rows else rows["t2v"][:].T))
    if isinstance(predictions, dict) and len(rows) > 1:
        raise InputError(
            "A submission has one matrix for both directions, and these predictions have one for "
            "each. Give only those under v2t, or only those under t2v."
        )
    minimum, maximum = min(float(scores.min()), 0), max(float(scores.max()), 1)
    if (minimum, maximum) == (0, 1):
        return scores
    return (scores.astype(float) - minimum) / (maximum - minimum)  # Float32 would create ties.


def write_submission(
    benchmark: Ranking, predictions: Predictions, path: Path, levels: Sequence[int]
) -> None:
    if len(levels) != len(LEVEL_FIELDS) or any(level not in range(6) for level in levels):
        raise InputError(
            "The supervision levels are three numbers from 0 to 5, such as 2 3 3: of pre-training, "
            "training labels and training data."
        )
    fields = {
        "version": "0.1",
        "challenge": "multi_instance_retrieval",
        **dict(zip(LEVEL_FIELDS, map(int, levels), strict=True)),
        "sim_mat": _build_matrix(benchmark, predictions),
        "vis_ids": np.array(get_ids(benchmark.queries).tolist()),
        "txt_ids": np.array(get_ids(benchmark.candidates).tolist()),
    }
    with (
        storage.write_atomically(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.comment = ZIP_COMMENT
        with archive.open("test.pkl", "w") as file:
            _PortablePickler(file, protocol=4).dump(fields)
