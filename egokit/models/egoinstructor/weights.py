"""Assigns stored tensors to a network's parameters, without copying them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from egokit.models.egoinstructor.checkpoints import read_checkpoint_arrays, rename_tensor
from egokit.utils.errors import InputError, format_items

FUSED_PROJECTIONS = ("query", "key", "value")  # Some checkpoints store these as one tensor.
LAYER_INDEX = re.compile(r"\.\d+\.")


def _convert_array(array: np.ndarray) -> torch.Tensor:
    """Convert through DLPack, which accepts a read-only array."""
    if array.dtype.name == "bfloat16":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return memory-mapped tensors, which take memory only once they are used."""
    if path.suffix.lower() != ".safetensors":
        return {name: _convert_array(array) for name, array in read_checkpoint_arrays(path).items()}
    try:  # The NumPy reader would copy each tensor.
        return {name.removeprefix("module."): tensor for name, tensor in load_file(path).items()}
    except SafetensorError as error:
        raise InputError(f"Cannot read {path}: {error}. Fetch it again.") from None


@dataclass
class Weights:
    """Tensors under their stored names. `source` identifies them in error messages."""

    tensors: dict[str, torch.Tensor]
    source: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_tensors(path), str(path))

    def validate_names(self, names: Iterable[str]) -> None:
        if missing_names := [name for name in names if name not in self.tensors]:
            raise InputError(
                f"{self.source} lacks the tensor {format_items(missing_names, 5)}. Fetch it again."
            )

    def get_shape(self, name: str) -> torch.Size:
        self.validate_names([name])
        return self.tensors[name].shape

    def count_layers(self, prefix: str) -> int:
        """Return one more than the highest layer index that follows `prefix`."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
        indices = [int(match[1]) for name in self.tensors if (match := pattern.match(name))]
        return max(indices, default=0) + 1

    def _get_tensor(self, stored_name: str, parameter: torch.Tensor) -> torch.Tensor:
        name, _, projection = stored_name.partition("#")
        tensor = self.tensors[name]
        if projection:
            tensor = tensor.chunk(3)[FUSED_PROJECTIONS.index(projection)]
        if tensor.squeeze().shape != parameter.squeeze().shape:
            raise InputError(
                f"In {self.source}, {name} has the shape {tuple(tensor.shape)}, and the rest of "
                f"the model needs {tuple(parameter.shape)}. Fetch it again."
            )
        return tensor.reshape(parameter.shape)

    def move_into(
        self,
        network: nn.Module,
        substitutions: Mapping[str, str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Assign the parameters of a network on the meta device. Unused tensors remain here.

        `substitutions` rewrites a parameter's name into the stored one. A result such as
        `qkv.weight#key` selects one third of that tensor.
        """
        parameters = dict(network.named_parameters())
        stored_names = {name: rename_tensor(name, substitutions) for name in parameters}
        used_names = dict.fromkeys(name.partition("#")[0] for name in stored_names.values())
        self.validate_names(used_names)
        stacks = tuple({LAYER_INDEX.split(n)[0] for n in used_names if LAYER_INDEX.search(n)})
        if extra_names := [n for n in self.tensors if n.startswith(stacks) and n not in used_names]:
            raise InputError(
                f"{self.source} holds another architecture: the authors' network has no "
                f"{format_items(extra_names, 5)}."
            )
        state = {
            name: self._get_tensor(stored_names[name], parameters[name]) for name in parameters
        }
        for name in used_names:
            del self.tensors[name]
        for name in state:  # One at a time, so that a file is unmapped once it has been converted.
            state[name] = state[name].to(device, dtype)
        network.load_state_dict(state, assign=True)
        network.requires_grad_(False).eval()
