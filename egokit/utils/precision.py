"""The `precision` setting that all models share. It is resolved without torch on a CPU."""

import os
from typing import Literal, get_args

from egokit.utils import gpus
from egokit.utils.errors import make_unknown_name_error

ResolvedPrecision = Literal["float32", "bfloat16"]
Precision = Literal["auto", "float32", "bfloat16"]


def get_requested_precision(precision: str | None = None, default: Precision = "auto") -> Precision:
    """Return `precision` if it is set, else `EGOKIT_PRECISION`, else `default`."""
    requested = precision or os.environ.get("EGOKIT_PRECISION") or default
    choices: tuple[Precision, ...] = get_args(Precision)
    for choice in choices:
        if choice == requested:
            return choice
    source = "precision" if precision else "EGOKIT_PRECISION"
    raise make_unknown_name_error(source, requested, choices)


def resolve_precision(
    precision: str | None = None, default: Precision = "float32"
) -> ResolvedPrecision:
    """Return the dtype name to compute in. "auto" is bfloat16 on a CUDA GPU that supports it."""
    requested = get_requested_precision(precision, default)
    if requested != "auto":
        return requested
    if not gpus.list_visible_gpus():
        return "float32"
    from egokit.utils import devices

    device = devices.get_device()
    return "bfloat16" if device.type == "cuda" and devices.has_bfloat16(device) else "float32"
