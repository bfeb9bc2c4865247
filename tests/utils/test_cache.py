import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import egokit
from egokit.utils import cache, storage

KEY = "0" * 16
WRITERS = {
    "text": lambda path: path.write_text("x" * 99_999),
    "numpy": lambda path: np.save(path, np.ones(99_999)),
    "parquet": lambda path: pd.DataFrame({"a": np.arange(99_999)}).to_parquet(path),
    "safetensors": lambda path: save_file({"a": np.ones(99_999)}, path),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


def get_error_with_file_size_limit(write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(raised.value)


@pytest.mark.parametrize("writer", WRITERS)
def test_full_disk_error_names_path_and_keeps_old_file(tmp_path, cache_directory, writer):
    (path := tmp_path / "result.npy").write_text("old")

    def write_result():
        with storage.write_atomically(path) as temporary_path:
            WRITERS[writer](temporary_path)

    def build_entry():
        cache.get_or_build("scores", KEY, lambda directory: WRITERS[writer](directory / "a.npy"))

    assert str(path) in get_error_with_file_size_limit(write_result)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    assert str(cache_directory / "scores" / KEY) in get_error_with_file_size_limit(build_entry)


def test_full_disk_error_names_database(cache_directory):
    def insert_item():
        cache.get_or_compute_many("answers", KEY, ["a"], lambda keys: [{"a": "x" * 99_999}])

    assert str(cache_directory / "answers") in get_error_with_file_size_limit(insert_item)


def test_read_only_cache_serves_cached_evaluation(
    own_study, cache_directory, tmp_path, monkeypatch
):
    study = own_study()
    expected = egokit.evaluate("ridge", study=study).results.value.tolist()
    # A copy has other file stats, so none of its memoised hashes applies.
    copy = shutil.copytree(cache_directory, tmp_path / ".copy", copy_function=shutil.copy)
    monkeypatch.setenv("EGOKIT_CACHE", str(copy))

    def raise_read_only(*arguments, **options):
        raise OSError(30, "Read-only file system")

    # File permissions would not bind the root user.
    for owner, name in [(os, "utime"), (Path, "mkdir"), (Path, "write_text"), (Path, "unlink")]:
        monkeypatch.setattr(owner, name, raise_read_only)
    assert egokit.evaluate("ridge", study=study).results.value.tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt", [lambda data: data[: len(data) // 2], lambda data: b"\xff" * 99]
)
def test_corrupt_cache_is_rebuilt(own_study, tiny_clip, cache_directory, corrupt):
    frozen = {"text": tiny_clip, "frozen_text": True, "width": 8, "heads": 2, "epochs": 1}
    graded = {"mine": {"kind": "ranking", "clips": "ego", "relevance": "graded"}}
    study = own_study(retriever=frozen | {"layers": 0, "loss": "InfoNCE"}, benchmarks=graded)
    expected = egokit.evaluate("retriever", study=study).results.value.tolist()
    for path in cache_directory.rglob("*"):
        if path.is_file() and path.name != cache.CHECKSUM_FILENAME:
            path.write_bytes(corrupt(path.read_bytes()))
    assert egokit.evaluate("retriever", study=study).results.value.tolist() == expected


def test_prune_deletes_unused_entries_and_no_other_files(own_study, cache_directory):
    study = own_study()
    for model in ("ridge", "nearest"):
        egokit.evaluate(model, study=study)
    storage.write_text(users_file := cache_directory / "scores/thesis.csv", "mine")
    for path in cache_directory.glob("scores/*"):
        os.utime(path, (time.time() - 40 * 24 * 3600,) * 2)
    egokit.evaluate("ridge", study=study)  # Marks its entry as used.
    command = [sys.executable, "-m", "egokit", "cache", "--older-than=30"]
    assert "predictions with their scores" in subprocess.check_output(command, text=True)
    assert [entry.parent.name for entry in cache.list_entries()].count("scores") == 1
    assert users_file.exists()
