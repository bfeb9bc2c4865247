"""numba compilation, for the few loops that NumPy cannot vectorize."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba

from egokit.utils import storage


def compile_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile into egokit's cache. By default, numba would write beside the installed source."""
    directory = storage.get_cache_directory() / "numba"
    delete_truncated_files(directory, function.__name__)
    config = vars(numba.config)
    previous_directory, config["CACHE_DIR"] = config["CACHE_DIR"], str(directory)
    kernel = numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    config["CACHE_DIR"] = previous_directory
    return cast(Callable[P, R], kernel)


def delete_truncated_files(directory: Path, function_name: str) -> None:
    """numba replaces a missing cache file, but fails on a truncated one. Each is a pickle."""
    for path in directory.glob(f"*/*.{function_name}-*.nb[ic]"):
        content = path.read_bytes()
        if not (content.startswith(pickle.PROTO) and content.endswith(pickle.STOP)):
            path.unlink(missing_ok=True)
