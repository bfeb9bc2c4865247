"""The torch modules inside a model. Nothing here imports torch unless the model already has."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from egokit.utils import distributed

if TYPE_CHECKING:
    from torch import nn


def unwrap_model(model: object) -> object:
    """Remove data-parallel wrappers, which expose no method but `forward`."""
    if (torch := sys.modules.get("torch")) is None:
        return model
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    inner = getattr(model, "_orig_mod", model)  # Set by `torch.compile`.
    return unwrap_model(inner.module) if isinstance(inner, wrappers) else model


def list_torch_modules(model: object) -> list[nn.Module]:
    """Return the model if it is a module, or else the modules among its attributes."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    candidates = [model, *getattr(model, "__dict__", {}).values()]
    return [value for value in candidates if isinstance(value, torch.nn.Module)]


@contextmanager
def use_evaluation_mode(model: object) -> Iterator[None]:
    """Disable dropout and gradients, then restore each layer's mode so that training can resume."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    modules = list_torch_modules(model)
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    for module in modules:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, is_training in modes:  # Parents come first, so a frozen child keeps its mode.
            if layer.training != is_training:
                layer.train(is_training)


def sum_weights(model: object) -> list[float]:
    """Return a cheap checksum of each parameter."""
    weights = (weight for module in list_torch_modules(model) for weight in module.parameters())
    return [weight.detach().float().sum().item() for weight in weights]


def _get_first_weight(model: object) -> object:
    weights = (weight for module in list_torch_modules(model) for weight in module.parameters())
    return next(weights, None)


def get_model_device(model: object) -> str:
    """Return a device such as "cuda:0", or "" if the model exposes none."""
    weight = _get_first_weight(model)
    return str(getattr(model if weight is None else weight, "device", ""))


def get_device_name(model: object) -> str:
    device = get_model_device(model)
    if device.startswith("cuda") and "torch" in sys.modules:
        return str(sys.modules["torch"].cuda.get_device_name(device))
    return device


def get_precision(model: object) -> str:
    """Return the model's `precision`, else its autocast or weight dtype, else ""."""
    if isinstance(precision := getattr(model, "precision", None), str):
        return precision
    if (dtype := getattr(_get_first_weight(model), "dtype", None)) is None:
        return ""
    torch, device_type = sys.modules["torch"], get_model_device(model).partition(":")[0]
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    return str(dtype).removeprefix("torch.")


def synchronize_batch_norm(model: object) -> None:
    """Copy rank 0's running statistics, as `DistributedDataParallel` does before a forward pass."""
    layers = [layer for module in list_torch_modules(model) for layer in module.modules()]
    buffers = [b for layer in layers if hasattr(layer, "running_mean") for b in layer.buffers()]
    if buffers and distributed.get_process_count() > 1:
        values = distributed.run_on_first_process(lambda: [buffer.cpu() for buffer in buffers])
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data.copy_(value)
