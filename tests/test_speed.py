"""The GPU timing jobs run at small sizes on any device, and agree with their plain versions."""

import runpy

import pytest

from egokit.utils import storage

SPEED_DIRECTORY = storage.PACKAGE.parent / "speed"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SPEED_DIRECTORY.glob("gpu/*.py")), ids=lambda p: p.stem)
def test_gpu_job_agrees_with_its_peer_at_small_size(path, monkeypatch):
    monkeypatch.syspath_prepend(SPEED_DIRECTORY)
    timings = runpy.run_path(path)["measure"](is_small=True)  # It raises if the outputs differ.
    assert timings and all(timing["job"] and timing["seconds"] > 0 for timing in timings)
