"""A study's notebooks as jobs, each with its parameters."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import nbformat

from egokit.benchmarks.suite import Declared
from egokit.datasets.manifests import load_manifest
from egokit.io.text import parse_json, read_text
from egokit.study.parameters import parse_assignments, parse_parameters
from egokit.study.run_directory import Record
from egokit.study.spec import StudySpec
from egokit.study.study import Study
from egokit.utils import storage
from egokit.utils.errors import InputError, make_unknown_name_error

STAGES = ["prepare", "train", "evaluate"]
BUILT_IN_DIRECTORY = storage.get_package_data("notebooks")
STUDY_PARAMETERS = {"study", "data", "settings"}


@cache
def _hash_environment() -> str:
    """Hash the package's source files and the version of every installed library."""
    versions = sorted((str(library.name), library.version) for library in metadata.distributions())
    sources = storage.hash_file_stats(sorted(storage.PACKAGE.rglob("*.py")))
    return storage.hash_values(versions, sources)


@dataclass
class Job:
    """One notebook to execute."""

    name: str  # Of its files in the run's directory.
    listed_name: str  # As the study file lists it.
    title: str
    path: Path
    notebook: nbformat.NotebookNode
    benchmark: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def stage(self) -> str:
        return str(self.notebook.metadata.get("egokit", {}).get("stage", "evaluate"))

    @property
    def requirement(self) -> str | None:
        """The retriever's `training` clips, the captioner's too (`captions`), or `faiss`."""
        return self.notebook.metadata.get("egokit", {}).get("needs")

    @property
    def defaults(self) -> dict[str, Any]:
        cells = [c for c in self.notebook.cells if "parameters" in c.metadata.get("tags", ())]
        return parse_assignments(cells[0].source) if cells else {}

    @property
    def output_file(self) -> str:
        return f"notebooks/{self.name}.ipynb"

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of egokit's notebooks, or an unedited copy of one."""
        original = BUILT_IN_DIRECTORY / f"{self.listed_name}.ipynb"
        return original.is_file() and original.read_bytes() == self.path.read_bytes()

    def create_record(self, study: Study) -> Record:
        """A user's notebook may read any file, so it is never skipped as unchanged."""
        key = storage.hash_values(
            [cell.source for cell in self.notebook.cells],
            repr({k: v for k, v in self.parameters.items() if k not in STUDY_PARAMETERS}),
            repr(study.spec.model_dump(exclude={"notebooks", "cluster"})),
            [str(study.path), str(study.root.path)],
            [os.environ.get("EGOKIT_PRECISION"), _hash_environment()],
        )
        return Record(
            self.name,
            study.path.name,
            key,
            self.title,
            repeatable=self.is_built_in,
            files=[self.output_file],
        )


def _find_notebook(study: Study, name: str) -> Path:
    """Find a built-in notebook, such as `ablations/table2`, or a path beside the study file."""
    if name.endswith(".ipynb"):
        candidates = [study.path.parent / name]
    else:
        candidates = [BUILT_IN_DIRECTORY / f"{name}.ipynb"]
        if study.path.parent.name == "studies":  # The layout that `egokit notebooks` copies out.
            candidates.insert(0, study.path.parent.parent / f"{name}.ipynb")
    for path in filter(Path.is_file, candidates):
        return path
    paths = sorted(BUILT_IN_DIRECTORY.glob("*/*.ipynb"))
    raise make_unknown_name_error("notebook", name, [f"{p.parent.name}/{p.stem}" for p in paths])


def _read_notebook(path: Path) -> nbformat.NotebookNode:
    text = read_text(path)
    if "cells" not in parse_json(text, path):
        raise InputError(f"{path} is not a notebook.")
    return nbformat.reads(text, as_version=4)


def _get_similar_benchmark(spec: Declared) -> str:
    """Return the paper's benchmark whose notebook suits a declared benchmark."""
    if spec.kind == "choice":
        return "summmcq"
    if spec.kind == "captioning":
        return "egolearner_captions" if spec.unseen else "ego4d_cooking"
    if spec.relevance == "graded":
        return "ek100_mir"
    return "charades_ego" if spec.against else "youcook2_clip"


def _create_benchmark_job(study: Study, name: str) -> Job:
    spec = study.spec.benchmarks.get(name)
    listed_name = f"benchmarks/{_get_similar_benchmark(spec) if spec else name}"
    path = _find_notebook(study, listed_name)
    notebook = _read_notebook(path)
    if spec:
        heading = f"# `{name}`\n\nDeclared in the study file, as a {spec.kind} task."
        notebook.cells[0] = nbformat.v4.new_markdown_cell(heading, id="heading")
    title = (spec.title or name) if spec else load_manifest(name).title
    return Job(name, listed_name, title, path, notebook, name, {"benchmark": name})


def _find_title(notebook: nbformat.NotebookNode) -> str | None:
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search("^# (.*)", markdown, re.MULTILINE)
    return heading[1] if heading else None


def plan_jobs(study: Study, overrides: Mapping[str, object]) -> list[Job]:
    """Return the study's jobs. `overrides` are parameters for every notebook that has them."""
    jobs = [_create_benchmark_job(study, name) for name in study.benchmarks]
    for listed_name, parameters in study.spec.notebooks.items():
        name = Path(listed_name).stem
        while name.casefold() in [job.name.casefold() for job in jobs]:
            name = f"{Path(listed_name).parent.name.strip('.') or 'notebook'}-{name}"
        notebook = _read_notebook(path := _find_notebook(study, listed_name))
        job = Job(name, listed_name, _find_title(notebook) or name, path, notebook)
        job.parameters = parse_parameters(parameters or {}, job.defaults)
        jobs.append(job)
    # Relative paths, because the executed notebooks are handed over with the run.
    study_parameters = {
        "study": os.path.relpath(study.path),
        "data": None if study.spec.synthetic else os.path.relpath(study.root.path),
        "settings": study.settings,
    }
    valid_names = {name for job in jobs for name in job.defaults} - {*STUDY_PARAMETERS, "benchmark"}
    for name in sorted(overrides.keys() - valid_names):
        raise make_unknown_name_error(
            "setting", name, [*sorted(valid_names), *StudySpec.model_fields]
        )
    for job in jobs:
        values = {k: v for k, v in {**study_parameters, **overrides}.items() if k in job.defaults}
        job.parameters |= parse_parameters(values, job.defaults)
    return jobs


def select_jobs(jobs: list[Job], only: Iterable[str]) -> list[Job]:
    """Select jobs by their names, or as the study file lists them. An empty `only` selects all."""
    selected_names = []
    for name in (name.removesuffix(".ipynb") for name in only):
        listed = [
            j for j in jobs if j.listed_name.removesuffix(".ipynb") == name and not j.benchmark
        ]
        matches = listed or [job for job in jobs if job.name == Path(name).name]
        if not matches:
            raise make_unknown_name_error("notebook", name, [job.name for job in jobs])
        selected_names += [job.name for job in matches]
    return [job for job in jobs if job.name in selected_names or not selected_names]
