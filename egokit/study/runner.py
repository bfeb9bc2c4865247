"""Run a study's notebooks, and collect their outputs into its results and its report."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from egokit.benchmarks.scores import COLUMNS
from egokit.evaluation.predict import split_by_view
from egokit.reporting import page
from egokit.reporting.results import FORMAT_VERSION, to_csv
from egokit.study.inputs import InputTracker
from egokit.study.jobs import Job, plan_jobs, select_jobs
from egokit.study.provenance import read_provenance, write_provenance
from egokit.study.run_directory import SUMMARY_FILES, Record, RunDirectory
from egokit.study.spec import ModelSpec, StudySpec, list_built_in_studies
from egokit.study.study import Study
from egokit.utils import storage
from egokit.utils.errors import SKIPPABLE_ERRORS, InputError, MissingDataError, log


def _validate_settings(study: Study, jobs: Iterable[Job]) -> None:
    """Raise on a misspelt setting before anything runs."""
    study.model("retriever")
    for benchmark in ["", *study.benchmarks]:
        study.model("captioner", benchmark)
    for benchmark in filter(None, (job.benchmark for job in jobs)):
        for spec in study.get_model_specs(benchmark).values():
            if not spec.predictions:
                study.create_context(benchmark).create_model(spec.model, spec.settings)


def _validate_requirement(study: Study, job: Job) -> None:
    """Raise one of `SKIPPABLE_ERRORS` unless the notebook's `requirement` is available."""
    if job.requirement == "faiss" and not find_spec("faiss"):
        raise MissingDataError("It needs FAISS: pip install faiss-cpu")
    parameters = job.defaults | job.parameters
    for checkpoint in parameters.get("checkpoints", ()):  # One that can run needs no training.
        with suppress(*SKIPPABLE_ERRORS):
            spec = ModelSpec(model=checkpoint, settings={"references": "none"})
            study.validate_model(parameters["target"], spec)
            return
    features = []
    if job.requirement in ("training", "captions"):
        features += [clips.features for clips in study.training().values()]
    if job.requirement == "captions":
        features += [clips.features for clips in study.training(captions=True).values()]
        for name in parameters.get("targets") or [parameters["target"]]:
            features += [of_view for _, of_view in split_by_view(study.benchmark(name))]
    for view_features in features:
        _ = view_features.path  # Raises if they are not on disk.


def _list_skip_reasons(study: Study, job: Job) -> list[str]:
    """Return why a notebook has nothing to work on. The notebook itself raises any other error."""
    reasons = []
    try:
        _validate_requirement(study, job)
        if job.benchmark is None:
            return []
        study.benchmark(job.benchmark)
        for name, spec in study.get_model_specs(job.benchmark).items():
            try:
                study.validate_model(job.benchmark, spec)
                return []
            except SKIPPABLE_ERRORS as reason:
                reasons.append(f"{name} on {job.name}: {reason}")
    except SKIPPABLE_ERRORS as reason:
        return [f"{job.name}: {reason}"]
    except InputError:
        return []
    return reasons or [f"{job.name}: The study names no model for it."]


def _load_current_records(directory: RunDirectory, new: Mapping[str, Record]) -> dict[str, Record]:
    """Return the stored records whose key, output files and inputs are all unchanged."""
    tracker = InputTracker(directory.path)
    return {
        name: record
        for name, record in directory.load_records().items()
        if name in new and record.key == new[name].key
        if all((directory.path / file).exists() for file in record.files)
        if tracker.is_unchanged(record.inputs)
    }


def _group_skip_reasons(records: Iterable[Record]) -> list[str]:
    """Return what was skipped, with each reason stated once."""
    names_by_reason: dict[str, list[str]] = {}
    for record in records:
        for text in record.left_out:
            name, _, reason = text.partition(": ")
            names_by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items()]


def _collect_results(records: Iterable[Record]) -> pd.DataFrame:
    rows = [row | {"notebook": record.name} for record in records for row in record.results]
    results = pd.DataFrame(rows, dtype=object)
    columns = dict.fromkeys([*COLUMNS, "model", "seed", "origin", *results])
    return results.reindex(columns=list(columns)).assign(format_version=FORMAT_VERSION)


def _execute_pending(
    study: Study, jobs: list[Job], directory: RunDirectory, workers: int | None
) -> list[str]:
    """Return the error messages. papermill and submitit are imported only if there is work."""
    if not jobs:
        return []
    if study.spec.cluster:
        from egokit.study.cluster import submit_jobs

        return submit_jobs(study, study.spec.cluster, jobs, directory)
    from egokit.study.execution import execute_jobs

    return execute_jobs(jobs, directory, workers)


def _update_records(
    study: Study, jobs: list[Job], selected: list[Job], directory: RunDirectory, workers: int | None
) -> tuple[list[Record], list[str]]:
    """Run the selected notebooks that are not current. Return the records and error messages."""
    new_records = {job.name: job.create_record(study) for job in jobs}
    current = _load_current_records(directory, new_records)
    pending, reset_records = [], []
    for job in selected:
        record = current.get(job.name)
        if record and record.finished and record.repeatable:
            continue
        current.pop(job.name, None)
        reset_records.append(record := new_records[job.name])
        if reasons := _list_skip_reasons(study, job):
            record.left_out, record.files = reasons, []
        else:
            if job.benchmark:  # Its title says if the items are not the paper's.
                with suppress(InputError):
                    record.title = study.benchmark(job.benchmark).title
            pending.append(job)
    if not pending and not any(record.finished for record in current.values()):
        for reason in _group_skip_reasons(reset_records):
            log.warning("Left out %s", reason)
        raise InputError(f"Nothing in {study.name} can run on {study.root.path}.")
    directory.validate_replaceable(job.output_file for job in pending)

    for name in directory.load_records().keys() - current.keys():
        directory.save_record(Record(name, study.path.name))
    for record in reset_records:
        directory.save_record(record)
    current_files = [file for record in current.values() for file in record.files]
    # The study file of a repeated run may be the one in this directory.
    current_files += [
        os.path.relpath(p, directory.path) for p in directory.path.glob("provenance/**/*")
    ]
    directory.move_outdated_files(current_files if pending else [*current_files, *SUMMARY_FILES])
    failures = _execute_pending(study, pending, directory, workers)

    stored = directory.load_records()
    records = [stored[job.name] for job in jobs if job.name in stored]
    for record in records:
        if not record.key:
            record.left_out = [f"{record.name}: it has not run on the present data and settings."]
    return records, failures


def _format_command(
    study: str | Path, data: str | Path | None, only: list[str], settings: Mapping[str, object]
) -> str:
    """Return the command line that makes this run, with relative paths."""
    arguments = ["egokit", "run", os.path.relpath(study)]
    if data:
        arguments += ["--data", os.path.relpath(Path(data).expanduser())]
    for name in only:
        arguments += ["--only", name]
    for key, value in settings.items():
        arguments += ["--set", f"{key}={json.dumps(value, default=str)}"]
    return shlex.join(arguments)


def run(
    study_name: str | Path = "demo",
    data: str | Path | None = None,
    out: str | Path | None = None,
    only: Iterable[str] = (),
    settings: Mapping[str, object] | None = None,
    jobs: int | None = None,
) -> Path:
    """Run a study's notebooks, and write its results, tables, figures and report.

    Args:
        study_name: "demo", "cooking", "paper", a study file, or the directory of a run to repeat.
        data: The data directory, which is searched recursively.
        out: The run's directory. The default is `runs/STUDY`, or `runs/RUN-repeat` for a repeat.
        only: The notebooks to run. The default is all.
        settings: Overrides of the study file's keys and of the notebooks' parameters.
        jobs: How many notebooks run at once. The default is one per GPU, or per CPU up to 4.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: A setting is invalid, nothing can run, `out` holds files that would be lost, or
            a notebook failed. The other notebooks' results are saved first.
    """
    settings, only, study_path = dict(settings or {}), list(only), study_name
    if Path(study_name).is_dir() and study_name not in list_built_in_studies():
        manifest, study_path = read_provenance(Path(study_name))
        settings, only = manifest.parameters | settings, only or manifest.only
        out = out or Path("runs", f"{Path(study_name).resolve().name}-repeat")
    overrides = {k: v for k, v in settings.items() if k.partition(".")[0] in StudySpec.model_fields}
    parameters = {key: value for key, value in settings.items() if key not in overrides}
    study = Study(study_path, data, overrides)
    directory = RunDirectory(Path(out or Path("runs", study.name)).resolve())
    if study.root.path.is_relative_to(directory.path):
        raise InputError(f"{directory.path} holds the data. Name another directory with --out.")
    directory.validate_for_study(study.name)
    all_jobs = plan_jobs(study, parameters)
    selected = select_jobs(all_jobs, only)
    _validate_settings(study, selected)

    lock_path = storage.get_cache_directory() / "runs" / storage.hash_values(str(directory.path))
    with ExitStack() as stack:
        try:
            stack.enter_context(storage.lock_path(lock_path, wait=False))
        except TimeoutError:
            raise InputError(f"Another run is writing to {directory.path}. Wait for it.") from None
        try:
            records, failures = _update_records(study, all_jobs, selected, directory, jobs)
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes the run.", file=sys.stderr)
            raise
        results, skip_reasons = _collect_results(records), _group_skip_reasons(records)
        directory.write_text("results.csv", to_csv(results))
        # The directory also holds what earlier commands ran with the same settings.
        only = [record.name for record in records if record.key]
        only = only if len(only) < len(all_jobs) else []
        write_provenance(directory, study, all_jobs, records, only, parameters)
        command = _format_command(study_name, data, only, settings)
        report = page.render(
            study, records, results, skip_reasons, failures, command, directory.path
        )
        directory.write_text("report.html", report)
    for reason in skip_reasons:
        log.warning("Left out %s", reason)
    if failures:
        raise InputError("\n".join([*failures, f"Finished results are in {directory.path}."]))
    return directory.path / "report.html"
