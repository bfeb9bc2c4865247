"""The released captioner at full depth, against the authors' loop."""

import tempfile
from pathlib import Path

from released import PRECISIONS, compare_captioners
from released_weights import SMALL_SIZES, Sizes


def measure(is_small: bool) -> list[dict]:
    sizes, count, plain_count = (SMALL_SIZES, 2, 1) if is_small else (Sizes(), 20, 3)
    with tempfile.TemporaryDirectory() as directory:
        return compare_captioners(Path(directory), sizes, count, plain_count, PRECISIONS)
