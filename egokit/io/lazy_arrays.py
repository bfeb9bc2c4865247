"""Shared by the array readers: a lazy mapping, a size limit and error wrapping."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from egokit.io.text import wrap_memory_errors
from egokit.utils.errors import InputError

MAX_BYTES = 64 << 30  # For an array that cannot be memory-mapped, after decompression.


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        with wrap_memory_errors(path):
            yield
    except InputError:
        raise
    except Exception as error:  # The parsers raise many unrelated types for a corrupt file.
        raise InputError(f"Cannot read arrays from {path}: {error}. Save it again.") from None


class LazyArchive(Mapping[str, np.ndarray]):
    """An archive whose arrays are read on access."""

    def __init__(self, path: Path, names: Sequence[str], read: Callable[[str], object]) -> None:
        self.path, self.names, self.read = path, dict.fromkeys(names), read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise KeyError(name)
        with wrap_read_errors(self.path):
            return np.asarray(self.read(name))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
