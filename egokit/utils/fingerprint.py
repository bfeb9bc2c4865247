"""A hash of a Python object in memory: its state, and the user-written code that it can reach.

Code is hashed as loaded, not as it is on disk, so a stale import never gets an edited file's key.
"""

import dis
import hashlib
import importlib
import io
import os
import pickle
import sys
import sysconfig
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from egokit.utils import cache_keys, storage

LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
IGNORED_CLASS_ATTRIBUTES = {
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__weakref__", "__slotnames__"),
    *("__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "_abc_impl"),
}


def _is_user_module(name: str) -> bool:
    if name.partition(".")[0] in ("egokit", *sys.stdlib_module_names):
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(
        LIBRARY_DIRECTORIES
    )


def _list_code_objects(code: CodeType) -> list[CodeType]:
    nested = [_list_code_objects(value) for value in code.co_consts if isinstance(value, CodeType)]
    return [code, *(inner for objects in nested for inner in objects)]


class _Fingerprinter(pickle.Pickler):
    """Serialises user definitions by value, and library ones by name, version and file."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.visited: dict[int, object] = {}
        self.files: set[Path] = set()

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str | Path) and os.path.isfile(value):
            self.files.add(Path(value).absolute())
            return storage.hash_contents([Path(value)])
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, FunctionType | type):
            return self._describe_definition(value)
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if hasattr(value, "__wrapped__"):  # Such as `staticmethod` and `functools.cache`.
            return [value.__wrapped__]
        if isinstance(value, ModuleType):
            return self._describe_module(value.__name__)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(content).digest()
        return None

    def _describe_module(self, name: str) -> object:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and _is_user_module(name):
            self.files.add(Path(file).absolute())
            return name
        content_hash = file and storage.hash_contents([Path(file)])
        return name, cache_keys.get_library_version(name), content_hash

    def _describe_definition(self, value: FunctionType | type) -> object:
        module_name = value.__module__ or ""
        if module_name.partition(".")[0] == "egokit":
            return cache_keys.make_key(value)
        module = self._describe_module(module_name)
        if id(value) in self.visited or not _is_user_module(module_name):
            return module, value.__qualname__
        self.visited[id(value)] = value
        if isinstance(value, type):
            attributes = vars(value).items()
            return value.__bases__, [a for a in attributes if a[0] not in IGNORED_CLASS_ATTRIBUTES]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, defaults, cells, self._list_referenced_globals(value)

    def _list_referenced_globals(self, function: FunctionType) -> list[object]:
        code_objects = _list_code_objects(function.__code__)
        names = sorted({name for code in code_objects for name in code.co_names})
        values = [function.__globals__[name] for name in names if name in function.__globals__]
        for instruction in (i for code in code_objects for i in dis.get_instructions(code)):
            if instruction.opname == "IMPORT_NAME" and instruction.argval:
                with suppress(ImportError):
                    values.append(importlib.import_module(instruction.argval))
        expanded = set()
        for value in values:  # Grows, so that `helpers.compute` reaches `compute`.
            if isinstance(value, ModuleType) and value not in expanded:
                expanded.add(value)
                if _is_user_module(value.__name__):
                    values += [vars(value)[name] for name in names if name in vars(value)]
        return values


def compute_fingerprint(value: object) -> tuple[str, set[Path]]:
    """Return the hash of `value`, and the files that it covers.

    An object that cannot be serialised gets a random hash, so that nothing cached is reused for it.
    """
    stream = io.BytesIO()
    fingerprinter = _Fingerprinter(stream)
    try:
        fingerprinter.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return uuid.uuid4().hex[:16], fingerprinter.files
    return hashlib.sha256(stream.getbuffer()).hexdigest()[:16], fingerprinter.files
