"""HDF5 files, as mappings from the paths of their datasets to arrays."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from egokit.io.lazy_arrays import MAX_BYTES, LazyArchive, wrap_read_errors
from egokit.utils.errors import InputError

if TYPE_CHECKING:
    import h5py

HDF5_SUFFIX = re.compile(r"\.(h5|hdf5?)$", re.IGNORECASE)
MIN_MAPPED_BYTES = 16 << 20  # A larger dataset is memory-mapped if its layout is contiguous.


def _read_dataset(path: Path, name: str, dataset: "h5py.Dataset") -> np.ndarray:
    try:
        if dataset.dtype.kind in "SO":
            return np.asarray(dataset.asstr("utf-8")[()], str)
        if dataset.nbytes > MIN_MAPPED_BYTES and (offset := dataset.id.get_offset()):
            return np.memmap(path, dataset.dtype, "r", offset, dataset.shape)
        if dataset.nbytes > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
        return np.asarray(dataset[()])
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {name!r} from {path}: {error}.") from None


def read_hdf5(path: Path) -> Mapping[str, np.ndarray]:
    """Return a mapping that reads each dataset on access."""
    import h5py

    names: list[str] = []

    def collect_dataset(name: str, node: object) -> None:
        if isinstance(node, h5py.Dataset):
            names.append(name)

    with wrap_read_errors(path):
        file = h5py.File(path, "r", locking=False)
        file.visititems(collect_dataset)  # It does not follow external links.
    return LazyArchive(path, names, lambda name: _read_dataset(path, name, file[name]))
