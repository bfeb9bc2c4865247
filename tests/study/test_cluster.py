"""The jobs of a Slurm run, through submitit's local executor."""

import signal

import pandas as pd
import psutil
import pytest
import submitit

import egokit
from egokit.study import cluster
from egokit.utils.errors import InputError

pytestmark = pytest.mark.slow


def mock_slurm(directory, monkeypatch, **programs):
    for name, body in {"srun": "", **programs}.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:/bin:/usr/bin")


def test_cluster_run_equals_local_run_despite_preemption(own_study, tmp_path, monkeypatch, caplog):
    path = own_study(seeds=[0, 1], models={"retriever": None})
    egokit.run(path, out=tmp_path / "here")
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0)
    done, preempted_logs = submitit.LocalJob.done, []

    def preempt_one_job(job, *arguments):
        log = job.paths.stdout
        if (
            not preempted_logs
            and log.exists()
            and "Starting with" in log.read_text()
            and is_training()
        ):
            preempted_logs.append(log)
            (task,) = psutil.Process(int(job.job_id)).children()
            task.send_signal(signal.SIGUSR2)  # As Slurm warns before it takes the node.
        return done(job, *arguments)

    def is_training():
        return len(list(tmp_path.glob(".cache/retrievers/.*.lock"))) == 2

    monkeypatch.setattr(submitit.LocalJob, "done", preempt_one_job)
    local = {"scheduler": "local", "cpus": 1}
    egokit.run(path, out=tmp_path / "jobs", settings={"cluster": local})
    assert "Requeued job" in preempted_logs[0].read_text()
    assert all(f"Submitted {name} as" in caplog.text for name in ("mine-seed0", "mine-seed1"))
    here, jobs = (pd.read_csv(tmp_path / name / "results.csv") for name in ("here", "jobs"))
    pd.testing.assert_frame_equal(here, jobs, atol=1e-6)


def test_job_without_result_fails_the_run(own_study, tmp_path, monkeypatch):
    mock_slurm(tmp_path, monkeypatch, sbatch="echo Submitted batch job 7", squeue="echo 77")
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0)
    with pytest.raises(InputError, match="The job mine: it ended with no result"):
        egokit.run(own_study(cluster={"cpus": 1}), out=tmp_path / "out")


def test_batch_script_has_the_cluster_settings_and_a_clean_environment(
    own_study, tmp_path, monkeypatch
):
    sbatch = f'cp "$1" {tmp_path}/script; env > {tmp_path}/environment; echo full >&2; exit 1'
    mock_slurm(tmp_path, monkeypatch, sbatch=sbatch)
    monkeypatch.setenv("SLURM_CPU_BIND", "quiet")  # As when the run is itself a Slurm job.
    options = {"account": "lab", "exclusive": True, "nice": 5}
    settings = {"partition": "long", "gpus": 4, "minutes": 30, "options": options}
    with pytest.raises(InputError, match="The scheduler rejected a job"):
        egokit.run(own_study(cluster=settings), out=tmp_path / "out")
    expected = "partition=long gpus-per-node=1 time=30 account=lab requeue exclusive nice=5"
    for option in expected.split():
        assert f"#SBATCH --{option}\n" in (tmp_path / "script").read_text()
    assert "SLURM_CPU_BIND" not in (tmp_path / "environment").read_text()


def test_missing_sbatch_and_multiline_setting_raise_input_error(own_study, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "which", lambda _: None)
    with pytest.raises(InputError, match="no `sbatch`"):
        egokit.run(own_study(cluster={"cpus": 1}), out=tmp_path / "out")
    with pytest.raises(InputError, match="partition"):
        egokit.Study(own_study(cluster={"partition": "long\necho ran"}))
