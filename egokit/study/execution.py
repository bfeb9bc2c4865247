"""Run notebooks with papermill on this machine, several at once, until they end or are stopped."""

import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import papermill
import psutil
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from tqdm import tqdm

from egokit.study.jobs import STAGES, Job
from egokit.study.run_directory import RUN_DIRECTORY_VARIABLE, RunDirectory
from egokit.utils import gpus
from egokit.utils.errors import log
from egokit.utils.prefetch import count_cpus
from egokit.utils.progress import LINE_SECONDS, STATUS

MAX_WORKERS = 4
KERNEL_COMMAND = (sys.executable, "-P", "-m", "egokit.study.kernel")


class Execution:
    """One notebook's kernel. `scratch` is a short, private path for its sockets and its status."""

    def __init__(
        self, job: Job, directory: RunDirectory, scratch: Path, environment: dict[str, str]
    ) -> None:
        self.job, self.directory = job, directory
        self.sockets = scratch
        self.status_file = scratch.with_suffix(".status")
        self.environment = environment | {STATUS: str(self.status_file)}
        self.manager: AsyncKernelManager | None = None

    def get_status(self) -> str:
        """Return the job's name and its latest progress line."""
        with suppress(FileNotFoundError):
            return f"{self.job.name}: {self.status_file.read_text('utf-8')}".strip(": ")
        return self.job.name

    def kill(self) -> None:
        """Kill the kernel and its children, whose session does not receive Ctrl-C."""
        if pid := getattr(getattr(self.manager, "provisioner", None), "pid", None):
            with suppress(psutil.NoSuchProcess):
                kernel = psutil.Process(pid)
                for process in [*kernel.children(recursive=True), kernel]:
                    process.kill()

    def _create_manager_class(self) -> type:
        execution = self
        command = [
            *KERNEL_COMMAND,
            self.job.name,
            "-f",
            "{connection_file}",
            "--log-level=CRITICAL",
        ]

        class CurrentPythonKernelManager(AsyncKernelManager):
            """Whatever kernels are registered, run the Python that runs egokit."""

            def __init__(self, **options: Any) -> None:
                if os.name == "posix":  # Other users of a shared machine could listen to a port.
                    options |= {"transport": "ipc", "ip": str(execution.sockets)}
                super().__init__(**options)
                execution.manager = self

            @property
            def kernel_spec(self) -> KernelSpec:
                # Jupyter reads $NAME in these as another variable.
                values = {k: v.replace("$", "$$") for k, v in execution.environment.items()}
                return KernelSpec(argv=command, env=values, language="python")

        return CurrentPythonKernelManager

    def run(self) -> str | None:
        """Execute the notebook into the run's directory, and return its error message, if any."""
        failure = None
        path = self.directory.path / self.job.output_file
        with self.directory.write_file(self.job.output_file) as temporary_path:
            # papermill stores this path in the notebook, and applies `str.format` to it.
            output_path = os.path.relpath(temporary_path).replace("{", "{{").replace("}", "}}")
            try:
                papermill.execute_notebook(
                    self.job.notebook,
                    output_path,
                    self.job.parameters,
                    kernel_name="python3",
                    language="python",
                    kernel_manager_class=self._create_manager_class(),
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                )
            except papermill.PapermillExecutionError as error:
                cell = f"cell [{error.exec_count}] (`{error.source.strip().splitlines()[0]}`)"
                failure = f"{path} failed in {cell}: {error.ename}: {error.evalue}"
            except RuntimeError as error:
                failure = f"{path} lost its kernel, possibly by running out of memory: {error}"
        if not failure:
            record = self.directory.load_record(self.job.name)
            record.finished = True
            self.directory.save_record(record)
        return failure


class _ProgressDisplay:
    """A bar in a terminal, and otherwise a periodic log line."""

    def __init__(self, total: int) -> None:
        self.total, self.done, self.last_log_time = total, 0, time.monotonic()
        self.bar = tqdm(total=total, unit="notebook", disable=not sys.stderr.isatty(), leave=False)

    def update(self, running: Sequence[Execution], completed: int) -> None:
        self.done += completed
        statuses = "; ".join(execution.get_status() for execution in running)
        self.bar.update(completed)
        self.bar.set_postfix_str(statuses)
        if self.bar.disable and running and time.monotonic() - self.last_log_time > LINE_SECONDS:
            log.warning("%s of %s notebooks are done. Running %s", self.done, self.total, statuses)
            self.last_log_time = time.monotonic()


def execute_jobs(
    jobs: Sequence[Job], directory: RunDirectory, workers: int | None = None
) -> list[str]:
    """Execute jobs in stage order, and return their error messages.

    Each worker has its own GPU, unless `workers` outnumber them. No worker waits for a stage to
    end: notebooks share work through the cache, where each waits only for the entry that it needs.
    """
    devices = gpus.list_usable_gpus()
    workers = workers or len(devices) or min(count_cpus(), MAX_WORKERS)
    cpus_per_worker = max(1, count_cpus() // min(workers, len(jobs)))
    threads = os.environ.get("OMP_NUM_THREADS", str(cpus_per_worker))
    # Within a stage, ablations take longest, so they start first.
    pending = sorted(jobs, key=lambda job: (STAGES.index(job.stage), job.benchmark is not None))
    running: dict[Future[str | None], tuple[int, Execution]] = {}
    failures: list[str] = []
    display = _ProgressDisplay(len(jobs))
    # Not under TMPDIR, which can be longer than a socket's path may be.
    scratch = TemporaryDirectory(dir="/tmp" if os.name == "posix" else None)

    def start_job(job: Job) -> None:
        worker = min(set(range(workers)) - {busy for busy, _ in running.values()})
        environment = {"OMP_NUM_THREADS": threads, RUN_DIRECTORY_VARIABLE: str(directory.path)}
        if devices:
            environment["CUDA_VISIBLE_DEVICES"] = devices[worker % len(devices)]
        sockets = Path(scratch.name, str(jobs.index(job)))
        execution = Execution(job, directory, sockets, environment)
        running[pool.submit(execution.run)] = worker, execution

    with scratch, display.bar, ThreadPoolExecutor(workers) as pool:
        try:
            while pending or running:
                while pending and len(running) < workers:
                    start_job(pending.pop(0))
                completed = wait(running, 1, FIRST_COMPLETED).done
                for future in completed:
                    del running[future]
                    failures += filter(None, [future.result()])
                display.update([execution for _, execution in running.values()], len(completed))
        finally:
            while wait(running, 0.05).not_done:  # Repeatedly, since a kernel may be starting.
                for _, execution in running.values():
                    execution.kill()
    return failures
