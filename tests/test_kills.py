"""Commands are killed at seeded random moments of their work, and then run to the end."""

import hashlib
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import yaml

import egokit

pytestmark = pytest.mark.slow

# Checkpoints at every step, so that a kill is likely to fall in the middle of writing one.
EAGER_CHECKPOINTS = (
    "from egokit.training import checkpointing;"
    "checkpointing.SAVE_INTERVAL_SECONDS, checkpointing.MAX_SAVE_TIME_FRACTION = 0, 1e9;"
    "from egokit.cli import main; main()"
)


def kill_repeatedly(
    arguments, watched, pattern, max_delay_seconds, program=("-m", "egokit"), times=3
):
    """Kill soon after a new file matches. Returns the finished files that each kill snapshots."""

    def list_matches():
        return {str(path) for path in watched.glob(pattern)}

    rng, snapshots = random.Random(0), []
    for _ in range(times):
        before, command = list_matches(), [sys.executable, *program, *map(str, arguments)]
        with subprocess.Popen(command, start_new_session=True) as process:
            while process.poll() is None and not list_matches() - before:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, max_delay_seconds))
            if process.poll() is None:
                kill_tree(process.pid)
        if process.returncode == -signal.SIGKILL:
            snapshots.append(read_visible_files(watched))
    assert snapshots, "The command always finished before it could be killed."
    return snapshots


def kill_tree(pid):
    """Kernels too, which run in sessions of their own."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def read_visible_files(directory):
    names = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    visible_names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    return {str(name): (directory / name).read_bytes() for name in visible_names}


def test_killed_download_resumes(cli, server, tmp_path):
    server.files = {f"{n}.bin": os.urandom(4 << 20) for n in range(12)}
    files = [
        {"name": name, "url": f"{server.url}/{name}", "sha256": hashlib.sha256(body).hexdigest()}
        for name, body in server.files.items()
    ]
    manifest = {"title": "Toy", "source": "a test", "licence": "MIT", "files": files}
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(manifest))
    command = ["data", "fetch", tmp_path / "toy.yaml", "--data", data := tmp_path / "data"]
    snapshots = kill_repeatedly(command, data / "toy", ".*.bin*", 0.03)
    cli(*command)
    expected = read_visible_files(data / "toy")
    assert all(expected[name] == body for name, body in server.files.items())
    assert all(files.items() <= expected.items() for files in snapshots)
    assert len(server.requested) <= 12 + len(snapshots)


def test_killed_extraction_resumes(cli, write_video, tiny_clip, tmp_path):
    for n in range(16):
        write_video(tmp_path / f"in/{n}.mp4", range(0, 9000 + 1000 * n, 500))
    command = ["extract", tmp_path / "in", "--model", tiny_clip, "--out"]
    snapshots = kill_repeatedly([*command, tmp_path / "out"], tmp_path / "out", "[!.]*.npy", 0.05)
    cli(*command, tmp_path / "out")
    egokit.extract(tmp_path / "in", tmp_path / "expected", tiny_clip)
    expected = read_visible_files(tmp_path / "expected")
    assert read_visible_files(tmp_path / "out") == expected
    assert all(files.items() <= expected.items() for files in snapshots)


def test_killed_training_resumes(cli, own_study, tmp_path, monkeypatch):
    command = ["train", "retriever", own_study()]
    command += ["--set=retriever.epochs=30", "--set=retriever.dropout=0.2"]
    cli(*command, "--out", tmp_path / "expected")
    monkeypatch.setenv("EGOKIT_CACHE", str(cache := tmp_path / ".cache"))
    snapshots = kill_repeatedly(
        command, cache / "retrievers", "*/checkpoints/[0-9]*", 0.2, ["-c", EAGER_CHECKPOINTS]
    )
    assert any(name.endswith("optimizer.bin") for name in snapshots[-1])
    cli(*command, "--out", tmp_path / "resumed")
    assert read_visible_files(tmp_path / "resumed") == read_visible_files(tmp_path / "expected")


def test_killed_run_resumes(cli, own_study, tmp_path, monkeypatch):
    benchmarks = {name: {"kind": "ranking", "clips": "ego"} for name in "ab"}
    command = ["run", own_study(benchmarks=benchmarks), "--jobs=1", "--out"]
    cli(*command, tmp_path / "expected")
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".cache"))
    snapshots = kill_repeatedly([*command, out := tmp_path / "out"], out, "*/**/[!.]*.*", 1)
    cli(*command, out)
    expected, resumed = read_visible_files(tmp_path / "expected"), read_visible_files(out)
    assert resumed["results.csv"] == expected["results.csv"] and resumed.keys() == expected.keys()
    for files in snapshots:
        assert all(body == expected[name] for name, body in files.items() if "tables" in name)
