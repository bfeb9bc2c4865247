"""Device selection, inference settings, and batches that shrink on out-of-memory errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn

from egokit.utils import gpus
from egokit.utils.errors import log, make_unknown_name_error
from egokit.utils.progress import make_progress_bar

REFERENCE_GPU_BYTES = 64 << 30  # `choose_batch_size` scales down for GPUs with less memory.


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 matrix products."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_device() -> torch.device:
    """Return the device type named by `EGOKIT_DEVICE`, else the first of CUDA, MPS and the CPU.

    Under a distributed launcher, each local rank gets its own CUDA device.
    """
    is_available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    available_types = [name for name in is_available if is_available[name]]
    requested_type = os.environ.get("EGOKIT_DEVICE")
    device_type = requested_type or available_types[0]
    if device_type not in available_types:
        raise make_unknown_name_error("EGOKIT_DEVICE", device_type, available_types)
    if device_type == "cuda" and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if device_type == "cpu" and not requested_type:
        _warn_if_gpu_is_unusable()
    return torch.device(device_type)


@cache
def _warn_if_gpu_is_unusable() -> None:
    if not gpus.list_visible_gpus():
        return
    if torch.version.cuda:
        cause = f"torch was built for CUDA {torch.version.cuda}, and cannot use this driver"
    else:
        cause = "this build of torch has no CUDA"
    log.warning(
        "This machine has a GPU, but %s, so egokit uses the CPU. Install a build of torch for a "
        "CUDA version up to the one that `nvidia-smi` shows (see pytorch.org/get-started), or "
        "upgrade the driver. To use the CPU without this note, set CUDA_VISIBLE_DEVICES=-1.",
        cause,
    )


def choose_batch_size(cpu: int, gpu: int) -> int:
    """Return `cpu`, or on CUDA `gpu`, reduced in proportion for a card with under 64 GiB."""
    device = get_device()
    if device.type != "cuda":
        return cpu
    memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return max(cpu, min(gpu, gpu * memory_bytes // REFERENCE_GPU_BYTES))


def prepare_for_inference[M: nn.Module](model: M) -> M:
    return model.to(get_device()).eval()


def use_autocast(precision: str) -> torch.autocast:
    """Return a context that runs a float32 model in mixed precision if it is "bfloat16"."""
    return torch.autocast(get_device().type, torch.bfloat16, enabled=precision == "bfloat16")


@contextmanager
def use_inference_mode() -> Iterator[None]:
    """Disable gradients, TF32 and reduced-precision sums, and restore the caller's settings."""
    matmul, cudnn, mkldnn = torch.backends.cuda.matmul, torch.backends.cudnn, torch.backends.mkldnn
    operations = [matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv]  # type: ignore[attr-defined]
    precisions = [operation.fp32_precision for operation in operations]
    allows_reduced_sums = matmul.allow_bf16_reduced_precision_reduction
    for operation in operations:
        operation.fp32_precision = "ieee"
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for operation, precision in zip(operations, precisions, strict=True):
            # The getter also reports inherited values, which must keep following their parent.
            operation.fp32_precision = "none"
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision
        matmul.allow_bf16_reduced_precision_reduction = allows_reduced_sums


def map_batches[T](
    function: Callable[[slice], T], count: int, batch_size: int, label: str | None = None
) -> Iterator[T]:
    """Apply `function` to consecutive slices of `range(count)`, in inference mode.

    `batch_size` is halved after each out-of-memory error. `label` enables a progress bar.
    """
    with make_progress_bar(label, count) as progress_bar:
        start = 0
        while start < count:
            batch = slice(start, min(start + batch_size, count))
            try:
                with use_inference_mode():
                    result = function(batch)
            except torch.OutOfMemoryError:
                if batch.stop - start == 1:
                    raise
                batch_size = (batch.stop - start) // 2
            else:
                progress_bar.update(batch.stop - start)
                start = batch.stop
                yield result
