import shutil

import pytest


@pytest.fixture
def release(shared, tmp_path):
    """A writable data directory with the miniatures of all the released models."""
    directory = tmp_path / "data"
    shutil.copytree(shared / "released-models", directory, copy_function=shutil.copyfile)
    for path in [directory, *directory.rglob("*/")]:
        path.chmod(0o755)
    retriever = "retrieval_checkpoint_best.pt"
    shutil.copyfile(shared / "release-mini" / retriever, directory / retriever)
    return directory
