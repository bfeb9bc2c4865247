"""A run's stages as Slurm jobs, through submitit.

Jobs communicate only through the cache. Extraction and training fill it in parallel, and the
notebooks then read it. So a job that is pre-empted can simply start again.
"""

import copy
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import which

import submitit

from egokit.models.base import Model
from egokit.study.execution import execute_jobs
from egokit.study.jobs import Job
from egokit.study.run_directory import RunDirectory
from egokit.study.spec import ClusterSpec
from egokit.study.study import Study
from egokit.utils.errors import InputError, log

LOG_DIRECTORY = ".cluster"
POLL_SECONDS = 30
MAX_TIMEOUTS = 20  # A job that runs out of time is requeued this many times.
Tasks = dict[str, Callable[[], str | None]]  # By name. Each returns its error message, if any.


class RequeueableTask(submitit.helpers.Checkpointable):
    def __call__(self, task: Callable[[], str | None]) -> str | None:
        # Slurm ends a pre-empted job's kernel too. Outliving it, we would report that as a failure.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return task()


def _execute_notebook(job: Job, directory: RunDirectory) -> str | None:
    return "\n".join(execute_jobs([job], directory, workers=1)) or None


def _iter_models(study: Study, benchmark: str) -> Iterator[tuple[Model, int | None]]:
    """Yield the benchmark's models, each with its `samples` setting."""
    context = study.create_context(benchmark)
    for spec in study.get_model_specs(benchmark).values():
        if not spec.predictions:
            yield context.create_model(spec.model, spec.settings), spec.samples


def _extract_features(open_study: Callable[[], Study], benchmarks: list[str]) -> None:
    study = open_study()
    for name in benchmarks:
        for model, samples in _iter_models(study, name):
            if model.extracts_features:
                model.prepare_benchmark(study.benchmark(name), samples)


def _create_training_task(
    study: Study, model_name: str, seed: int, processes: int
) -> Callable[[], str | None]:
    command = [sys.executable]
    if processes > 1:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command += ["-m", "egokit", "train", model_name, str(study.path)]
    if not study.spec.synthetic:
        command.append(f"--data={study.root.path}")
    settings = study.settings | {"seeds": [seed]}
    command += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return lambda: "its command failed." if subprocess.run(command).returncode else None


def _is_seeded(study: Study, job: Job) -> bool:
    if job.benchmark is None:
        return job.requirement == "training"
    return any(model.is_seeded for model, _ in _iter_models(study, job.benchmark))


def _create_seed_tasks(study: Study, jobs: list[Job], log_directory: Path) -> Tasks:
    """Split each notebook that trains a model per seed into one task per seed.

    These only fill the cache, so their outputs go to a scratch directory.
    """
    tasks: Tasks = {}
    if len(study.spec.seeds) == 1:
        return tasks
    scratch = RunDirectory(log_directory / "seeds")
    for job in [job for job in jobs if _is_seeded(study, job)]:
        for seed in study.spec.seeds:
            parameters = job.parameters | {"settings": study.settings | {"seeds": [seed]}}
            seed_job = replace(
                copy.deepcopy(job), name=f"{job.name}-seed{seed}", parameters=parameters
            )
            scratch.save_record(seed_job.create_record(study))
            tasks[seed_job.name] = partial(_execute_notebook, seed_job, scratch)
    return tasks


def _find_dequeued_jobs(jobs: dict[str, submitit.Job], scheduler: str) -> set[str]:
    """submitit would call `sacct`, which never answers on a cluster without accounting."""
    if scheduler == "local":
        return {name for name, job in jobs.items() if job.done()}
    command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
    queue = subprocess.run(command, capture_output=True, text=True)
    absent = {name for name, job in jobs.items() if job.job_id not in queue.stdout.split()}
    return set() if queue.returncode else absent


def _wait_for_jobs(waiting: dict[str, submitit.Job], scheduler: str) -> list[str]:
    """Remove each job from `waiting` as it ends, and return the error messages."""
    failures, absent, lost, last_poll_time = [], set[str](), set[str](), time.monotonic()
    while waiting:
        time.sleep(0.5)
        if time.monotonic() - last_poll_time > POLL_SECONDS:
            # Absent twice, since a result may be slow to show on a shared disk.
            dequeued, last_poll_time = _find_dequeued_jobs(waiting, scheduler), time.monotonic()
            absent, lost = dequeued, dequeued & absent
        for name, job in list(waiting.items()):
            if job.paths.result_pickle.exists():
                error = job.exception()
                failure = str(error).strip().partition("\n-----")[0] if error else job.result()
            elif name in lost:
                failure = "it ended with no result. It was cancelled, or ran out of memory."
            else:
                continue
            del waiting[name]
            if failure:
                failures.append(f"The job {name}: {failure} Its log is {job.paths.stdout}.")
    return failures


def _submit_tasks(tasks: Tasks, cluster: ClusterSpec, gpus: int, log_directory: Path) -> list[str]:
    """Run the tasks side by side, and wait for all of them."""
    limit = {f"{cluster.scheduler}_max_num_timeout": MAX_TIMEOUTS}
    executor = submitit.AutoExecutor(log_directory, cluster.scheduler, **limit)
    executor.update_parameters(
        timeout_min=cluster.minutes,
        cpus_per_task=cluster.cpus,
        gpus_per_node=gpus or None,
        mem_gb=cluster.memory_gb,
        stderr_to_stdout=True,
        slurm_partition=cluster.partition,
        slurm_additional_parameters={
            name: value
            for name, value in {"requeue": True, **cluster.options}.items()
            if value is not False  # submitit would write `--exclusive=False`.
        },
    )
    running = {}
    try:
        for name, task in tasks.items():
            executor.update_parameters(name=f"egokit-{name}")
            with submitit.helpers.clean_env():  # Or a run that is itself a job passes on its own.
                running[name] = executor.submit(RequeueableTask(), task)
            log.warning("Submitted %s as job %s.", name, running[name].job_id)
        return _wait_for_jobs(running, cluster.scheduler)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"The scheduler rejected a job: {error}") from None
    finally:
        for job in running.values():
            job.cancel(check=False)


def submit_jobs(
    study: Study, cluster: ClusterSpec, jobs: list[Job], directory: RunDirectory
) -> list[str]:
    """Submit extraction, training and then the notebooks, and return the error messages."""
    if cluster.scheduler == "slurm" and not which("sbatch"):
        raise InputError("There is no `sbatch` here. Use a login node, or --set cluster=null.")
    log_directory = directory.path / LOG_DIRECTORY
    processes = cluster.processes or max(1, cluster.gpus)

    def create_notebook_tasks(stage: str) -> Tasks:
        return {
            job.name: partial(_execute_notebook, job, directory)
            for job in jobs
            if job.stage == stage
        }

    def create_training_tasks(model_name: str, seeds: list[int]) -> Tasks:
        if f"method/{model_name}" not in [job.listed_name for job in jobs]:
            return {}
        return {
            f"train-{model_name}-seed{seed}": _create_training_task(
                study, model_name, seed, processes
            )
            for seed in seeds
        }

    shards: Tasks = {}
    video_benchmarks = [
        name
        for name in filter(None, (job.benchmark for job in jobs))
        if any(model.extracts_features for model, _ in _iter_models(study, name))
    ]
    if video_benchmarks:
        open_study = partial(Study, study.path, study.data, study.settings)
        extract = partial(_extract_features, open_study, video_benchmarks)
        shards = {f"extract{shard}": extract for shard in range(cluster.shards)}
    evaluating = [job for job in jobs if job.stage == "evaluate"]
    one_gpu = min(1, cluster.gpus)
    waves = [
        (create_notebook_tasks("prepare") | shards, one_gpu),
        (create_training_tasks("retriever", study.spec.seeds), cluster.gpus),
        (
            create_training_tasks(
                "captioner", study.spec.seeds[: study.model("captioner").seed_count]
            ),
            cluster.gpus,
        ),
        (
            create_notebook_tasks("train") | _create_seed_tasks(study, evaluating, log_directory),
            one_gpu,
        ),
        (create_notebook_tasks("evaluate"), one_gpu),
    ]
    failures = []
    for tasks, gpus in waves:
        if tasks:
            failures += _submit_tasks(tasks, cluster, gpus, log_directory)
    return failures
