"""Arrays from NumPy, safetensors, torch, HDF5 and pickle files. No code in them is executed."""

import json
import mmap
import re
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from egokit.io.hdf5 import HDF5_SUFFIX, read_hdf5
from egokit.io.lazy_arrays import MAX_BYTES, LazyArchive, wrap_read_errors
from egokit.io.pickles import DataOnlyUnpickler, UnpickledPlaceholder
from egokit.utils.errors import InputError, format_items

SUFFIXES = (".pth.tar", ".npy", ".npz", ".safetensors", ".pt", ".pth")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".zip")  # A challenge's submission is a pickle in a zip file.
STORAGE_DTYPES: dict[str, Any] = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": "bfloat16",
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


def _rebuild_tensor(
    flat: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object
) -> np.ndarray:
    if not isinstance(flat, np.ndarray):
        raise ValueError("a tensor has no storage")
    size = flat.itemsize  # NumPy checks that this view stays inside the buffer.
    return np.ndarray(
        shape, flat.dtype, flat.view(np.uint8), offset * size, [s * size for s in strides]
    )


class _TorchUnpickler(DataOnlyUnpickler):
    """Reads a `torch.save` archive as memory-mapped arrays, without importing torch.

    `torch.load(weights_only=True)` rejects the released checkpoint because of its pickled config.
    """

    def __init__(self, archive: zipfile.ZipFile, content: mmap.mmap) -> None:
        self.archive, self.content = archive, content
        self.prefix = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self.prefix}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_DTYPES:
            return np.dtype(STORAGE_DTYPES[name])
        builders = {
            "_rebuild_tensor_v2": lambda *arguments: _rebuild_tensor(*arguments),
            "_rebuild_parameter": lambda data, *_: data,
        }
        if module == "torch._utils" and name in builders:
            return builders[name]
        return super().find_class(module, name)

    def persistent_load(self, record: Any) -> np.ndarray:
        _, dtype, key, _, count = record
        entry = self.archive.getinfo(f"{self.prefix}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED or count * dtype.itemsize > entry.file_size:
            raise ValueError(f"its tensor {key} is compressed or truncated")
        name_length, extra_length = struct.unpack_from(
            "<HH", self.content, entry.header_offset + 26
        )
        offset = entry.header_offset + 30 + name_length + extra_length
        return np.frombuffer(self.content, dtype, count, offset)


def _read_torch(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated, or not from `torch.save` in torch 1.6 or later")
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        return _TorchUnpickler(archive, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).load()


def _validate_entry_sizes(archive: zipfile.ZipFile) -> None:
    if max((entry.file_size for entry in archive.filelist), default=0) > MAX_BYTES:
        raise ValueError(f"an entry is over the limit of {MAX_BYTES >> 30} GiB")


def _read_pickle(path: Path) -> Any:
    if path.suffix.lower() != ".zip":
        with path.open("rb") as file:
            return DataOnlyUnpickler(file).load()
    with zipfile.ZipFile(path) as archive:
        _validate_entry_sizes(archive)
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        pickles = [name for name in names if name.endswith(".pkl")]
        if len(pickles) != 1:
            raise InputError(
                f"{path} contains {format_items(names)}. Unpack it, and give one file."
            )
        return DataOnlyUnpickler(archive.open(pickles[0])).load()


def _read_object_array(file: IO[bytes]) -> np.ndarray | None:
    """Return an `.npy` array of dtype object, such as ids from pandas, or None for other dtypes."""
    formats = np.lib.format
    version, _ = formats.read_magic(file)
    read_header = formats.read_array_header_1_0 if version == 1 else formats.read_array_header_2_0
    _, _, dtype = read_header(file)
    if not dtype.hasobject:
        return None
    objects = np.asarray(DataOnlyUnpickler(file).load())
    if any(isinstance(cell, UnpickledPlaceholder) and not cell for cell in objects.flat):
        raise ValueError("it contains Python objects other than numbers and text")
    return objects


def _read_numpy(path: Path) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError:
        with path.open("rb") as file:
            if (objects := _read_object_array(file)) is None:
                raise
        return objects[()]  # `np.save` wraps a dictionary in an array with zero dimensions.
    if isinstance(loaded, np.ndarray):
        return np.asarray(loaded)
    _validate_entry_sizes(loaded.zip)

    def read_entry(name: str) -> Any:
        objects = _read_object_array(loaded.zip.open(f"{name}.npy"))
        return loaded[name] if objects is None else objects

    return LazyArchive(path, loaded.files, read_entry)


def get_array_stem(name: str) -> str | None:
    """Return `name` without its array suffix, or None if it has none."""
    return next((name[: -len(s)] for s in SUFFIXES if name.lower().endswith(s)), None)


def is_array_file(path: Path) -> bool:
    """Return whether `read_arrays` supports the suffix of `path`."""
    suffix = path.suffix.lower()
    return bool(
        get_array_stem(path.name) is not None
        or suffix in PICKLE_SUFFIXES
        or HDF5_SUFFIX.match(suffix)
    )


def read_arrays(path: Path) -> Any:
    """Return one array, or a mapping from names to arrays."""
    with wrap_read_errors(path):
        if path.suffix.lower() in (".npy", ".npz"):
            return _read_numpy(path)
        if HDF5_SUFFIX.match(path.suffix):
            return read_hdf5(path)
        if path.suffix.lower() in PICKLE_SUFFIXES:
            return _read_pickle(path)
        import ml_dtypes  # noqa: F401 (It registers bfloat16 with NumPy.)
        from safetensors import safe_open

        if path.suffix.lower() != ".safetensors":
            return _read_torch(path)
        file = safe_open(path, "numpy")
        return LazyArchive(path, file.keys(), file.get_tensor)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the lists in a safetensors header, where that format must store string ids."""
    if path.suffix.lower() != ".safetensors":
        return {}
    from safetensors import safe_open

    lists = {}
    for name, text in (safe_open(path, "numpy").metadata() or {}).items():
        try:
            lists[name] = json.loads(text)
        except ValueError:
            lists[name] = [word.strip("'\"") for word in re.findall(r"[^\s,\[\]]+", text)]
    return lists


def as_array(value: Any, description: str) -> np.ndarray:
    """Convert an array, nested lists or a torch tensor on any device to a numeric array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16.
            value = value.float()
    try:
        return as_numeric_array(np.asarray(value), description)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{description} should be one array or tensor of numbers.") from None


def as_numeric_array(value: object, source: object) -> np.ndarray:
    """Validate that `value`, or the only value of a mapping, is an array of real numbers."""
    if isinstance(value, Mapping) and len(value) == 1:
        (value,) = value.values()
    if not isinstance(value, np.ndarray):
        raise InputError(f"{source} should contain one array or tensor of numbers.")
    if value.dtype.kind in "fiub" or value.dtype.name == "bfloat16":
        return value
    raise InputError(f"{source} contains {value.dtype} values, not numbers.")


def find_non_finite(array: np.ndarray) -> tuple[int, ...] | None:
    """Return the index of the first NaN or infinity, or None."""
    for start in range(0, len(array), 256):
        finite = np.isfinite(array[start : start + 256])
        if not finite.all():
            row, *rest = np.argwhere(~finite)[0].tolist()
            return (start + row, *rest)
    return None
