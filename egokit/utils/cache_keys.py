"""The one cache key: a step's inputs, the code that it can reach, and that code's libraries.

Code is compared as syntax trees without docstrings, one top-level definition at a time. A
definition reaches every name that it mentions, including in type annotations.
"""

import ast
import json
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from egokit.utils import storage

# All other libraries are distributed under their import name.
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "PyYAML", "open_clip": "open_clip_torch"}
MODULE_BODY = "<module>"  # Holds the top-level statements that define no name.

type CodeRoot = str | Callable[..., object]


class Definition(NamedTuple):
    code_hash: str
    references: list[str]  # Dotted names, such as "egokit.utils.cache.get_or_build".


def make_key(code: CodeRoot | list[CodeRoot], *inputs: object) -> str:
    """Return the cache key of a step.

    Args:
        code: The function or class that performs the step, or its dotted name, or the name of a
            whole module, or a list of those. A dotted name is not imported.
        inputs: JSON-serialisable values. Represent a file by `storage.hash_contents`, and settings
            by `model_dump()`.
    """
    roots = code if isinstance(code, list) else [code]
    names = [r if isinstance(r, str) else f"{r.__module__}.{r.__qualname__}" for r in roots]
    return storage.hash_values([_hash_code(name) for name in names], inputs)


def list_reachable_code(root: str) -> tuple[dict[str, str], set[str]]:
    """Return the hash of each definition that `root` reaches, and the libraries that those use."""
    code_hashes: dict[str, str] = {}
    libraries, pending, visited = set(), [root], set()
    while pending:
        if (reference := pending.pop()) in visited:
            continue
        visited.add(reference)
        parts = reference.split(".")
        if parts[0] != "egokit":
            libraries.add(parts[0])
            continue
        depth = max(n for n in range(1, len(parts) + 1) if _find_source(".".join(parts[:n])))
        module, name = ".".join(parts[:depth]), parts[depth : depth + 1]
        definitions = _read_definitions(module)
        if name and name[0] not in definitions and reference == root:
            raise LookupError(f"{module} does not define {name[0]}.")
        for key in {MODULE_BODY, *(name or definitions)} & definitions.keys():
            code_hashes[f"{module}.{key}"] = definitions[key].code_hash
            pending += definitions[key].references
    return code_hashes, libraries


@cache
def _hash_code(root: str) -> str:
    code_hashes, libraries = list_reachable_code(root)
    return storage.hash_values(code_hashes, {name: get_library_version(name) for name in libraries})


@cache
def _find_source(module: str) -> Path | None:
    stem = storage.PACKAGE.joinpath(*module.split(".")[1:])
    # A case-insensitive file system would otherwise take the class `Index` for index.py.
    paths = [stem / "__init__.py", stem.with_suffix(".py")] if module.islower() else []
    return next((path for path in paths if path.is_file()), None)


@cache
def _read_definitions(module: str) -> dict[str, Definition]:
    """Parse a module, or load the result from the cache, which is 20 times faster."""
    path = _find_source(module)
    assert path, "The caller has found the module."
    text = storage.get_or_compute_text(
        storage.hash_file_stats([path, Path(__file__)]) + sys.version,
        lambda: json.dumps(_parse_definitions(module, path.read_bytes())),
    )
    return {name: Definition(*fields) for name, fields in json.loads(text).items()}


def _parse_definitions(module: str, source: bytes) -> dict[str, Definition]:
    statements: dict[str, list[ast.AST]] = {}
    for statement in _iter_top_level(_DocstringRemover().visit(ast.parse(source))):
        for name in _list_defined_names(statement) or [MODULE_BODY]:
            statements.setdefault(name, []).append(statement)
    module_scope = {name: [f"{module}.{name}"] for name in statements}
    for name, nodes in statements.items():
        module_scope[name] = _collect_imports(nodes).get(name, module_scope[name])

    definitions = {}
    for name, nodes in statements.items():
        imports = _collect_imports(nodes)
        references = {*imports.get(name, [])}
        for head, *attributes in (chain for node in nodes for chain in _iter_name_chains(node)):
            for target in module_scope.get(head, []) + imports.get(head, []):
                references.add(".".join([target, *attributes]))
        # What a name refers to is part of its code: `from a import f` may become `from b import f`.
        code_hash = storage.hash_values([ast.dump(node) for node in nodes], sorted(references))
        definitions[name] = Definition(code_hash, sorted(references))
    return definitions


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _iter_top_level(node: ast.Module | ast.If) -> Iterator[ast.stmt]:
    for statement in node.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            yield from _iter_top_level(statement)
        else:
            yield statement


def _list_defined_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import() | ast.ImportFrom():
            return list(_collect_imports([statement]))
        case ast.Assign(targets=[node]) | ast.AnnAssign(target=node) | ast.TypeAlias(name=node):
            targets = node.elts if isinstance(node, ast.Tuple) else [node]
            return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _collect_imports(nodes: list[ast.AST]) -> dict[str, list[str]]:
    """Map each name that an import at any depth binds to its dotted targets."""
    targets: dict[str, list[str]] = {}
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    name, target = alias.name, f"{node.module}.{alias.name}"
                else:
                    name = alias.name.partition(".")[0]
                    target = alias.name if alias.asname else name
                targets.setdefault(alias.asname or name, []).append(target)
    return targets


def _iter_name_chains(node: ast.AST) -> Iterator[list[str]]:
    """Yield ["cache", "get_or_build"] for `cache.get_or_build`, also in quoted annotations."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *attributes]
    for annotation in filter(None, (getattr(node, key, None) for key in ("annotation", "returns"))):
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            yield from _iter_name_chains(ast.parse(annotation.value))
    for child in ast.iter_child_nodes(node):
        yield from _iter_name_chains(child)


@cache
def get_library_version(module: str) -> str | None:
    package = module.partition(".")[0]
    if not package or package in sys.stdlib_module_names:
        return None
    try:
        return metadata.version(DISTRIBUTIONS.get(package, package))
    except metadata.PackageNotFoundError:
        return None
