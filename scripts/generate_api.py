"""Write docs/api.md from the docstrings of egokit's public names. Run it with `make api`."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import griffe
from annotationlib import Format

import egokit

OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """\
# Python API

This page is generated from the docstrings. Invalid input raises `egokit.InputError`, which is a
subclass of `ValueError`. Each command but `egokit cache` calls a function on this page.
"""
# A class is followed by its public members. A module's are in its `__all__`.
SECTIONS = {
    "Scoring and comparing": [
        "load_benchmark", "score", "evaluate", "explain", "write_submission", "read_results",
        "compare", "table", "Benchmark describe preview score score_file",
        "Scores summary labelled to_dict", "InputError",
    ],
    "Studies": [
        "list_data", "fetch_data", "check_data", "run", "verify", "train",
        "copy_notebooks", "setup", "explore",
        "Study evaluate score show benchmark available published training model",
    ],
    "Clips and videos": [
        "extract", "index", "search", "caption", "mine_pairs", "ClipSet split some",
        "Features sample", "Index build search tune save load", "Library",
        "MaximalMarginalRelevance",
    ],
    "Modules for notebooks": [
        "findings", "tables", "plots", "baselines", "losses", "forcing", "quality", "controls",
        "exercises",
    ],
}  # fmt: skip


def format_signature(name: str, function: object) -> str:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [value for key, value in signature.parameters.items() if key != "self"]
    text = signature.replace(parameters=parameters).format(
        max_width=100 - len(name), quote_annotation_strings=False
    )
    return f"```text\n{name}{text}\n```"


def format_docstring(member: object) -> Iterator[str]:
    for section in griffe.Docstring(inspect.getdoc(member) or "").parse("google", warnings=False):
        if isinstance(section.value, str):
            yield section.value
        elif section.kind.value in ("parameters", "attributes"):
            entries = ((entry.name, " ".join(entry.description.split())) for entry in section.value)
            yield "\n".join(f"- `{name}`: {description}" for name, description in entries)
        elif section.kind.value in ("returns", "raises"):
            verb = section.kind.value.capitalize()
            entries = [[getattr(e, "name", ""), e.annotation, e.description] for e in section.value]
            words = [": ".join(map(str, filter(None, entry))) for entry in entries]
            yield f"*{verb}* " + " ".join(" ".join(words).split())


def format_member(name: str, member: object, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    is_property = isinstance(member, property | cached_property)
    is_constructed_by_users = not inspect.isclass(member) or "Args:" in (member.__doc__ or "")
    if callable(member) and not is_property and is_constructed_by_users:
        yield format_signature(name.rpartition(".")[2], member)
    yield from format_docstring(member)


def iter_public_members() -> Iterator[tuple[str, str, object]]:
    """Yield the section, the dotted name and the object of everything on the page."""
    for title, entries in SECTIONS.items():
        for name, *member_names in map(str.split, entries):
            owner = getattr(egokit, name)
            yield title, name, owner
            for member_name in owner.__all__ if inspect.ismodule(owner) else member_names:
                yield title, f"{name}.{member_name}", getattr(owner, member_name)


def render_page() -> str:
    blocks = [INTRODUCTION.strip()]
    for title, name, member in iter_public_members():
        if f"## {title}" not in blocks:
            blocks.append(f"## {title}")
        blocks += format_member(name, member, level=3 + name.count("."))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
