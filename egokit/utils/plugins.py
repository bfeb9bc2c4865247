"""A user's model, loss or reference selector: an object, or `file.py:Name(key=value)`."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType

import numpy as np

from egokit.utils.errors import InputError, make_unknown_name_error
from egokit.utils.fingerprint import compute_fingerprint
from egokit.utils.settings import Settings

PLUGIN_NAME = re.compile(r"(?P<module>.+?\.py|[\w.]+):(?P<call>\w+(\(.*\))?)")


@dataclass(frozen=True)
class Plugin:
    """A class, function or object, with its keyword arguments."""

    label: str
    target: object
    arguments: Mapping[str, object] = field(default_factory=dict)

    @cached_property
    def _fingerprint(self) -> tuple[str, set[Path]]:
        return compute_fingerprint((self.target, sorted(self.arguments.items())))

    @property
    def identity(self) -> str:
        """A hash of its code, state and arguments, for cache keys."""
        return self._fingerprint[0]

    @property
    def files(self) -> set[Path]:
        return self._fingerprint[1]

    @cached_property
    def call_result(self) -> object:
        """The result of calling a class or factory function, which happens once."""
        assert callable(self.target)
        return self.target(**self.arguments)

    def create(self) -> object:
        """Instantiate a class, bind a function's arguments, or return an object unchanged."""
        if isinstance(self.target, type):
            return self.target(**self.arguments)
        if self.arguments and callable(self.target):
            return partial(self.target, **self.arguments)
        return self.target


def is_plugin(spec: object) -> bool:
    """Whether `spec` is an object or `module:Name`, as opposed to a built-in name or a path."""
    if isinstance(spec, str):
        return PLUGIN_NAME.fullmatch(spec) is not None
    return not isinstance(spec, Path | None)


def format_plugin(value: object) -> str:
    """Return a readable label, such as `Selector(weight=0.5)`, that has no memory address."""
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, partial):
        name, attributes = format_plugin(value.func), value.keywords
    elif inspect.isroutine(value) or isinstance(value, type):
        name, attributes = value.__name__, {}
    else:
        parameters = inspect.signature(type(value).__init__).parameters
        name = type(value).__name__
        attributes = {key: getattr(value, key, None) for key in parameters}
    scalars = [f"{k}={v!r}" for k, v in attributes.items() if isinstance(v, int | float | str)]
    return f"{name}({', '.join(scalars)})" if scalars else name


def to_json_value(value: object) -> object:
    """Convert settings to plain values, replacing each plug-in object by its label."""
    if isinstance(value, Settings | Mapping):
        return {str(key): to_json_value(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, int | float | None) else format_plugin(value)


def load_plugin(
    spec: object,
    arguments: Mapping[str, object] | None = None,
    find_file: Callable[[str], Path | None] = Path,
) -> Plugin:
    """Resolve a plug-in. A file is executed again on every call, so that edits take effect.

    Args:
        spec: An object, or `file.py:Name` or `package.module:Name`, optionally followed by
            literal keyword arguments in parentheses.
        arguments: More keyword arguments.
        find_file: Resolves a relative file name.

    Raises:
        InputError: If the module, the name or an argument does not exist.
    """
    if not isinstance(spec, str):
        return Plugin(format_plugin(spec), spec, arguments or {})
    if not (match := PLUGIN_NAME.fullmatch(spec)):
        raise InputError(f"Expected a plug-in of the form file.py:Name, got {spec!r}.")
    name = match["call"].partition("(")[0]
    arguments = {**_parse_arguments(match["call"]), **(arguments or {})}
    module = _import_module(match["module"], find_file)
    if not hasattr(module, name):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise make_unknown_name_error(f"name in {match['module']}", name, public_names)
    plugin = Plugin(spec, getattr(module, name), arguments)
    _validate_arguments(plugin)
    return plugin


def _parse_arguments(call: str) -> dict[str, object]:
    try:
        match ast.parse(call, mode="eval").body:
            case ast.Name():
                return {}
            case ast.Call(args=[], keywords=keywords):
                return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(f"Expected literal keyword arguments, as in Name(weight=0.5), got {call!r}.")


def _import_module(name: str, find_file: Callable[[str], Path | None]) -> ModuleType:
    """Import with the search path of `python file.py` or `python -m module`."""
    if not name.endswith(".py"):
        _add_search_path(Path.cwd())
        if not importlib.util.find_spec(name.partition(".")[0]):
            raise InputError(f"There is no module {name!r}. For a file, add `.py`.")
        return importlib.import_module(name)
    path = find_file(name)
    if path is None or not path.is_file():
        raise InputError(f"{name} is not a file.")
    _add_search_path(path.absolute().parent)
    module = sys.modules[f"user_{path.stem}"] = ModuleType(f"user_{path.stem}")
    module.__file__ = str(path)
    # The bytecode cache would miss an edit of equal length within one second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _add_search_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


def _validate_arguments(plugin: Plugin) -> None:
    signature = inspect.signature(plugin.target) if callable(plugin.target) else inspect.Signature()
    parameters = signature.parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in plugin.arguments.keys() - parameters.keys():
            raise make_unknown_name_error(f"setting of {plugin.label}", name, parameters)
    if isinstance(plugin.target, type):
        try:
            signature.bind(**plugin.arguments)
        except TypeError as error:
            raise InputError(
                f"{plugin.label} is {error}. Pass it as in file.py:Name(key=value)."
            ) from None
