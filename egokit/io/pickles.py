"""A data-only unpickler: containers, numbers, text, NumPy arrays and pandas indexes.

Nothing that a pickle names is imported or called, not even NumPy's own helpers. Each call is only
recorded, and the calls that construct data are then rebuilt here from their arguments.
"""

import pickle
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np


class UnpickledPlaceholder(dict[Any, Any]):
    """Records a call in place of its result. An `OrderedDict` keeps its items."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        super().__init__()
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def extend(self, items: object) -> None: ...


@cache
def _make_placeholder_type(module: str, name: str) -> type[UnpickledPlaceholder]:
    return type(name, (UnpickledPlaceholder,), {"module": module, "name": name})


def _build_dtype(call: UnpickledPlaceholder) -> np.dtype:
    dtype = np.dtype(call.arguments[0])
    return dtype.newbyteorder(call.state[1]) if call.state else dtype


def _from_bytes(
    content: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"] = "C"
) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _build_array(call: UnpickledPlaceholder) -> np.ndarray:
    _, shape, dtype, is_fortran_order, content = call.state
    if dtype.hasobject:
        return np.fromiter(content, object).reshape(shape)
    return _from_bytes(content, dtype, shape, "F" if is_fortran_order else "C")


def _build_arrow_strings(call: UnpickledPlaceholder) -> object:
    """From version 3, pandas keeps a column of text in Arrow's layout."""
    arrow_type, count, null_count, start_index, buffers, *_ = call.arguments[0]
    if arrow_type.arguments != ("large_string",) or null_count:
        return call
    offsets, content = (buffer.arguments[0] for buffer in buffers[1:])
    boundaries = np.frombuffer(offsets, np.int64)[start_index : start_index + count + 1]
    return np.array([content[start:end].decode() for start, end in pairwise(boundaries)])


def _build_bytes(call: UnpickledPlaceholder) -> bytes:
    """Old protocols write bytes as Latin-1 text, and empty ones with no argument."""
    content = call.arguments[0] if call.arguments else b""
    return content.encode("latin-1") if isinstance(content, str) else b"" + content


BUILDERS: dict[str, Callable[[UnpickledPlaceholder], Any]] = {  # By top-level package and name.
    "_codecs.encode": _build_bytes,
    "builtins.bytes": _build_bytes,
    "builtins.bytearray": _build_bytes,
    "numpy.dtype": _build_dtype,
    "numpy._reconstruct": _build_array,
    "numpy._frombuffer": lambda call: _from_bytes(*call.arguments[:4]),
    "numpy.ndarray": lambda call: _from_bytes(*reversed(call.arguments)),
    "numpy.scalar": lambda call: _from_bytes(call.arguments[1], call.arguments[0], ())[()],
    "pandas._new_Index": lambda call: call.arguments[1].get("data", call),
    "pandas.ArrowStringArray": lambda call: call.state["_pa_array"],
    "pyarrow._restore_array": _build_arrow_strings,
}


class DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _make_placeholder_type(
            module.partition(".")[0].replace("__builtin__", "builtins"), name
        )

    def load(self) -> Any:
        return _rebuild(super().load(), {})


def _rebuild(value: Any, memo: dict[int, Any]) -> Any:
    """Replace the placeholders in `value` by the data that they describe.

    `memo` holds the results by object id, since a short pickle can reference one a billion times.
    """
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) in memo:
        return memo[id(value)][1]
    memo[id(value)] = (value, value)  # The reference keeps the id from being reused.
    if isinstance(value, dict):
        value.update({key: _rebuild(item, memo) for key, item in value.items()})
        result: Any = value
    else:
        result = type(value)(_rebuild(item, memo) for item in value)
    if isinstance(value, UnpickledPlaceholder):
        value.arguments, value.state = _rebuild((value.arguments, value.state), memo)
        if build := BUILDERS.get(f"{value.module}.{value.name}"):
            result = build(value)
    memo[id(value)] = (value, result)
    return result
